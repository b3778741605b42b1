"""Llama, and the ways in which other families read its options."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from common.model.edits import with_each_mixer, with_mixers
from common.model.options import (
    FULL,
    SLIDING,
    Config,
    read_partial_rope,
    read_rope,
    require,
    rope_options,
    size,
)
from common.model.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, NormSpec, YarnScaling


def llama(config: Config) -> ModelSpec:
    require(config, "hidden_act", "silu")
    require(config, "mlp_bias", False)
    heads, hidden = size(config, "num_attention_heads"), size(config, "hidden_size")
    context = size(config, "max_position_embeddings", 2048)
    rope = read_rope(config, context)
    if isinstance(yarn := rope.scaling, YarnScaling):
        context = max(context, int(yarn.factor * yarn.original_max_position_embeddings))
    attention = AttentionSpec(
        heads=heads,
        kv_heads=size(config, "num_key_value_heads", heads),
        head_dim=size(config, "head_dim", hidden // heads),
        rope=rope,
        qkv_bias=bool(config.get("attention_bias")),
        out_bias=bool(config.get("attention_bias")),
    )
    norm = NormSpec(float(config.get("rms_norm_eps", 1e-6)))
    layer = LayerSpec(attention, MlpSpec(size(config, "intermediate_size")), norm)
    return ModelSpec(
        vocab_size=size(config, "vocab_size"),
        hidden_size=hidden,
        context=context,
        layers=(layer,) * size(config, "num_hidden_layers"),
        final_norm=norm,
        tied_embeddings=config.get("tie_word_embeddings", False),
    )


def partly_rotated(config: Config, share: float) -> ModelSpec:
    """A Llama whose rope covers `share` of each head, unless the config says otherwise."""
    options = {
        "rope_theta": config.get("rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor") or share,
        **rope_options(config),
    }
    spec = llama(with_rope(config, options | {"partial_rotary_factor": 1.0}))
    _, rotated = read_partial_rope(options, spec.context, spec.attentions[0].head_dim)
    return with_mixers(spec, partial_rope=rotated)


def with_rope(config: Config, options: Config) -> Config:
    """The config with these as its only options for rope."""
    return {**config, "rope_scaling": options, "rope_parameters": {}, "partial_rotary_factor": 1.0}


def ropes_by_kind(config: Config, full_theta: float, sliding_theta: float) -> dict[str, Config]:
    """Rope's options for each kind of layer. In older configs, only full attention is scaled."""
    given = config.get("rope_parameters") or {}
    return {
        FULL: {
            "rope_theta": config.get("rope_theta") or full_theta,
            **(given.get(FULL) or {}),
            **(config.get("rope_scaling") or {}),
        },
        SLIDING: {"rope_theta": sliding_theta, **(given.get(SLIDING) or {})},
    }


def sliding(spec: ModelSpec, window: int | None, kinds: Sequence[str]) -> ModelSpec:
    """Gives the sliding layers their window. One that covers the whole context is left out."""
    if not window or window >= spec.context or SLIDING not in kinds:
        return spec
    window = size({"sliding_window": window}, "sliding_window")
    changes = ({"window": window} if kind == SLIDING else {} for kind in kinds)
    return replace(with_each_mixer(spec, changes), keeps_only_windows=True)


def text_of(family: Callable[[Config], ModelSpec], *, tied: bool) -> Callable[[Config], ModelSpec]:
    """The family of the multimodal checkpoints that have `family` as their text model."""

    def read(config: Config) -> ModelSpec:
        text = config["text_config"]
        is_tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", tied))
        return family({**text, "tie_word_embeddings": is_tied})

    return read
