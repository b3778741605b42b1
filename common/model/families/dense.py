"""The families that change a few things in Llama's attention, and have no experts."""

from dataclasses import replace

from common.model.edits import with_each_mixer, with_layers, with_mixers, with_windows
from common.model.families.llama import (
    llama,
    partly_rotated,
    ropes_by_kind,
    sliding,
    text_of,
    with_rope,
)
from common.model.options import (
    FULL,
    SLIDING,
    Config,
    every_nth_is_full,
    layer_kinds,
    read_long_scaling,
    read_rope,
    require,
    rope_options,
    size,
)
from common.model.spec import ModelSpec, QueryScaling
from common.model.weight_names import WeightNames


def _windowed(spec: ModelSpec, config: Config, first_layer: int = 0) -> ModelSpec:
    if not config.get("sliding_window"):
        return spec
    usual = [SLIDING if layer >= first_layer else FULL for layer in range(len(spec.layers))]
    kinds = layer_kinds(config, usual, SLIDING, FULL)
    window = size(config, "sliding_window")
    return with_windows(spec, [window if kind == SLIDING else 0 for kind in kinds])


def mistral(config: Config) -> ModelSpec:
    config = {"sliding_window": 4096, "num_key_value_heads": 8, **config}
    return _windowed(llama(config), config)


def qwen(config: Config, first_windowed: int) -> ModelSpec:
    if not config.get("use_sliding_window"):
        return llama(config)
    return _windowed(llama(config), {"sliding_window": 4096, **config}, first_windowed)


def qwen2(config: Config) -> ModelSpec:
    spec = qwen(config, config.get("max_window_layers", 28))
    return with_mixers(spec, qkv_bias=True, out_bias=False)


def qwen3(config: Config) -> ModelSpec:
    spec = qwen({"head_dim": 128, **config}, config.get("max_window_layers", 28))
    return with_mixers(spec, qk_norm=True)


def granite(config: Config) -> ModelSpec:
    spec = with_mixers(llama(config), scale=float(config.get("attention_multiplier", 1)))
    return replace(
        with_layers(spec, residual_scale=float(config.get("residual_multiplier", 1))),
        embedding_scale=float(config.get("embedding_multiplier", 1)),
        logit_scale=1 / float(config.get("logits_scaling", 1)),
    )


def smollm3(config: Config) -> ModelSpec:
    defaults = {"rope_theta": 2e6, "max_position_embeddings": 32_768, "tie_word_embeddings": True}
    spec, interval = llama(defaults | dict(config)), size(config, "no_rope_layer_interval", 4)
    usual = [(layer + 1) % interval for layer in range(len(spec.layers))]
    has_rope = (config.get("no_rope_layers") or usual)[: len(usual)]  # 1 for a layer that has rope
    spec = with_each_mixer(spec, ({} if own else {"rope": None} for own in has_rope))
    kinds = layer_kinds(config, [FULL if own else SLIDING for own in has_rope], SLIDING, FULL)
    return sliding(spec, config.get("use_sliding_window") and config.get("sliding_window"), kinds)


def olmo2(config: Config) -> ModelSpec:
    spec = llama({"rms_norm_eps": 1e-5, **config})
    spec = with_mixers(spec, qk_norm=True, qk_norm_across_heads=True)
    names = WeightNames(
        attention_after_norm="model.layers.{0}.post_attention_layernorm",
        mlp_after_norm="model.layers.{0}.post_feedforward_layernorm",
    )
    return replace(with_layers(spec, norm_before=False, norm_after=True), names=names)


def olmo3(config: Config) -> ModelSpec:
    ropes = ropes_by_kind(config, 500_000, config.get("rope_theta") or 500_000)
    spec = olmo2(with_rope(config, ropes[FULL]))
    kinds = layer_kinds(config, every_nth_is_full(len(spec.layers), 4, SLIDING), SLIDING, FULL)
    local = {"rope": read_rope(with_rope(config, ropes[SLIDING]), spec.context)}
    spec = with_each_mixer(spec, (local if kind == SLIDING else {} for kind in kinds))
    return sliding(spec, config.get("sliding_window", 4096), kinds)


def phi3(config: Config) -> ModelSpec:
    config = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, **config}
    options = dict(rope_options(config))
    # Phi's configs have called longrope by each of these names.
    is_long = options.get("rope_type", options.get("type")) in ("longrope", "su", "yarn")
    plain = options | {"rope_type": "default"} if is_long else options
    spec = partly_rotated({**config, "rope_scaling": plain, "attention_bias": False}, 1.0)
    if is_long and (rope := (mixer := spec.attentions[0]).rope):
        original = "original_max_position_embeddings"
        options[original] = config.get(original) or options.get(original) or 4096
        scaling = read_long_scaling(options, spec.context, mixer.rope_dim)
        spec = with_mixers(spec, rope=replace(rope, scaling=scaling))
    both = "model.layers.{0}.mlp.gate_up_proj"
    names = WeightNames(fused_qkv="model.layers.{0}.self_attn.qkv_proj", gate=both, up=both)
    spec = sliding(spec, config.get("sliding_window"), [SLIDING] * len(spec.layers))
    return replace(spec, names=names)


def ministral3(config: Config) -> ModelSpec:
    defaults = {"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
    spec, options = llama(defaults | dict(config)), rope_options(config)
    if beta := options["llama_4_scaling_beta"]:
        scaling = QueryScaling(float(beta), size(options, "original_max_position_embeddings"))
        spec = with_mixers(spec, query_scaling=scaling)
    return sliding(spec, config.get("sliding_window"), [SLIDING] * len(spec.layers))


def mistral3(config: Config) -> ModelSpec:
    """Ministral 3 and Mistral Small, without their vision encoder."""
    require(text := config["text_config"], "model_type", "mistral", "ministral3")
    return text_of(ministral3 if text.get("model_type") == "ministral3" else mistral, tied=True)(
        config
    )
