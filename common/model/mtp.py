"""Finds the multi-token prediction (MTP) head that some families ship inside their checkpoints."""

from dataclasses import dataclass, fields, replace
from typing import Any

from common.machine.errors import StartupError
from common.model.families import read_spec
from common.model.options import Config
from common.model.spec import Declared, ModelSpec
from common.model.weight_names import WeightNames
from common.model.weights import Checkpoint

_LAYER = "model.layers.{0}"
_AFTER_LAST_LAYER = ("deepseek_v3", "glm4_moe")
_UNDER_MTP = ("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")


@dataclass(frozen=True)
class HeadSpec:
    """One layer that reads a projection of a token's embedding and the hidden state before it."""

    model: ModelSpec  # of that layer, and the norm after it
    # Tensor names. The projection's first inputs are the embedding's.
    token_norm: str = "enorm"
    state_norm: str = "hnorm"
    projection: str = "eh_proj"
    # An MTP head reads hidden states after their final norm, begins at a text's second token, and
    # makes logits with the model's matrix.
    is_mtp: bool = False

    @property
    def modules(self) -> tuple[str, ...]:
        """Those under which all its tensors are."""
        names = self.model.names
        return (self.token_norm, self.state_norm, self.projection, names.layer, names.final_norm)


def _layer_at(names: WeightNames, layer: str) -> WeightNames:
    """The names of one layer's tensors, if its module is `layer`."""

    def moved(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(moved, value))
        return value.replace(_LAYER, layer) if isinstance(value, str) else value

    return replace(names, **{own.name: moved(getattr(names, own.name)) for own in fields(names)})


def read_mtp(config: Config, tensors: Checkpoint) -> HeadSpec:
    """Only a checkpoint's first MTP layer is read. It is used again for each further token."""
    spec, family = read_spec(config), config["model_type"]
    if family in _AFTER_LAST_LAYER:
        module = _LAYER.format(len(spec.layers))
        final_norm = f"{module}.shared_head.norm"
        inputs = [f"{module}.{name}" for name in ("enorm", "hnorm", "eh_proj")]
    elif family in _UNDER_MTP:
        module, final_norm = "mtp.layers.0", "mtp.norm"
        inputs = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"]
    else:
        raise StartupError(
            f"kvrelay knows of no MTP head in {family} models, only in DeepSeek V3, GLM-4 MoE, "
            "Qwen3-Next and Qwen3.5; use ngram or a draft model"
        )
    token_norm, state_norm, projection = inputs
    if f"{projection}.weight" not in tensors:
        raise StartupError(
            f"this checkpoint has no MTP head, since it lacks {projection}.weight; use ngram or a "
            "draft model"
        )
    names = replace(_layer_at(spec.names, module), final_norm=final_norm)
    # A head's experts may be stacked even if the model's are not, and the other way round.
    stacks = (f"{module}.mlp.experts.gate_up_proj", f"{module}.mlp.experts.down_proj")
    if stacks[0] in tensors:
        names = replace(names, expert=stacks)
    feed_forward = (spec.experts or spec.feed_forwards)[0]
    layer = replace(spec.layers[-1], mixer=spec.attentions[0], feed_forward=feed_forward)
    model = replace(spec, layers=(layer,), names=names, declared=Declared())
    return HeadSpec(model, token_norm, state_norm, projection, is_mtp=True)
