"""Where a family's checkpoints keep each tensor."""

from dataclasses import dataclass, fields, replace
from typing import Any

# How the names end of masks and tables that older checkpoints store, and nothing reads.
STORED_CONSTANTS = (".inv_freq", ".attn.bias", ".attention.bias", ".masked_bias", ".position_ids")
LAYER_EMBEDDING = "model.embed_tokens_per_layer"
# What is in the names of the parts that a checkpoint may have beside its text model.
OTHER_MODELS = ("vision", "visual.", "audio", "multi_modal_projector.", "mtp.")


@dataclass(frozen=True)
class WeightNames:
    """Tensor names without `.weight`, which default to Llama's.

    `{0}` stands for the layer's number, and `{1}` for the expert's.
    """

    embedding: str = "model.embed_tokens"
    positions: str = ""
    attention_norm: str = "model.layers.{0}.input_layernorm"
    attention: str = "model.layers.{0}.self_attn"
    fused_qkv: str = ""  # one tensor for queries, keys and values, if the family has one
    attention_out: str = "model.layers.{0}.self_attn.o_proj"
    mlp_norm: str = "model.layers.{0}.post_attention_layernorm"
    gate: str = "model.layers.{0}.mlp.gate_proj"  # the same as `up` if one tensor has both
    up: str = "model.layers.{0}.mlp.up_proj"
    down: str = "model.layers.{0}.mlp.down_proj"
    router: str = "model.layers.{0}.mlp.gate"
    # Each expert's gate, if it has one, up and down. Names without `{1}` are of two tensors that
    # stack all experts: gate above up, and down.
    expert: tuple[str, ...] = tuple(
        f"model.layers.{{0}}.mlp.experts.{{1}}.{name}_proj" for name in ("gate", "up", "down")
    )
    shared_expert: str = "model.layers.{0}.mlp.shared_experts"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    inputs_first: bool = False  # a layer's matrices are stored as [inputs][outputs]
    qkv_by_head: bool = False  # `fused_qkv` has each head's query, key and value together
    # Latent attention's kv_b_proj is stored as k_b_proj, transposed for each head, and v_b_proj.
    absorbed: bool = False
    attention_after_norm: str = ""
    mlp_after_norm: str = ""
    head_norm: str = "norm"  # how the names of the queries' and the keys' norms end
    shared_mlp: tuple[str, ...] = ()  # the shared expert's gate, up and down, if not as usual
    bias_beside_router: bool = False  # the bias for choosing experts belongs to the router's parent
    # Stacked experts alternate gate and up outputs. As floats they are [expert][inputs][outputs].
    interleaved_experts: bool = False
    recurrent: str = ""  # a recurrent mixer's module
    by_key_head: bool = False  # its projections are in two tensors, sorted by key head
    qkv: tuple[str, str, str] = ("q_proj", "k_proj", "v_proj")  # within `attention`

    @property
    def layer(self) -> str:
        """The module of a whole layer."""
        return self.attention.rpartition(".")[0]

    @property
    def shared_names(self) -> tuple[str, ...]:
        usual = (f"{self.shared_expert}.{name}_proj" for name in ("gate", "up", "down"))
        return self.shared_mlp or tuple(usual)

    def moved(self, old: str, new: str) -> "WeightNames":
        """The same names, with the prefix `new` in place of `old`."""
        names = ((field.name, getattr(self, field.name)) for field in fields(self))
        changes: dict[str, Any] = {
            key: new + name.removeprefix(old)
            for key, name in names
            if isinstance(name, str) and name.startswith(old)
        }
        return replace(self, **changes)


LLAMA_NAMES = WeightNames()
