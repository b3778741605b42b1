"""Gemma 3 and Gemma 4."""

import math
from collections.abc import Sequence
from dataclasses import replace

from common.model.edits import (
    with_each_mixer,
    with_layers,
    with_mixers,
    with_norms,
)
from common.model.families.llama import llama, ropes_by_kind, sliding, with_rope
from common.model.options import (
    FULL,
    SLIDING,
    Config,
    every_nth_is_full,
    layer_kinds,
    read_rope,
    require,
    size,
)
from common.model.spec import (
    ExpertsSpec,
    FeedForwardSpec,
    LinearScaling,
    MlpAndExpertsSpec,
    MlpSpec,
    ModelSpec,
    Rope,
    Routing,
)
from common.model.weight_names import WeightNames

_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
_NAMES = WeightNames(
    attention_after_norm="model.layers.{0}.post_attention_layernorm",
    mlp_norm="model.layers.{0}.pre_feedforward_layernorm",
    mlp_after_norm="model.layers.{0}.post_feedforward_layernorm",
)


def _rope(options: Config, context: int) -> Rope:
    if options.get("rope_type") != "proportional":
        return read_rope({"rope_parameters": options}, context)
    factor, share = (float(options.get(name, 1)) for name in ("factor", "partial_rotary_factor"))
    return Rope(float(options["rope_theta"]), LinearScaling(factor, share))


def _gemma(config: Config, kinds: Sequence[str]) -> ModelSpec:
    require(config, "hidden_activation", "gelu_pytorch_tanh")
    require(config, "attn_logit_softcapping", None)
    spec = llama(with_rope({**config, "hidden_act": "silu"}, {}))
    ropes = ropes_by_kind(config, 1e6, config.get("rope_local_base_freq") or 10_000)
    changes = ({"rope": _rope(ropes[kind], spec.context), "qk_norm": True} for kind in kinds)
    mlp = MlpSpec(size(config, "intermediate_size"), "geglu")
    spec = with_layers(with_each_mixer(spec, changes), feed_forward=mlp, norm_after=True)
    return replace(
        sliding(spec, config["sliding_window"], kinds),
        names=_NAMES,
        embedding_scale=math.sqrt(spec.hidden_size),
        logit_cap=float(config.get("final_logit_softcapping") or 0),
    )


def _kinds(config: Config) -> list[str]:
    layers, pattern = size(config, "num_hidden_layers"), size(config, "sliding_window_pattern", 6)
    return layer_kinds(config, every_nth_is_full(layers, pattern, SLIDING), SLIDING, FULL)


def gemma3(config: Config) -> ModelSpec:
    require(config, "use_bidirectional_attention", False, None)
    defaults = {"vocab_size": 262_208, "num_hidden_layers": 26, "sliding_window": 4096}
    config = {**_DEFAULTS, **defaults, **config}
    spec = _gemma(config, _kinds(config))
    spec = with_mixers(spec, scale=1 / math.sqrt(config.get("query_pre_attn_scalar", 256)))
    return with_norms(spec, replace(spec.final_norm, plus_one=True))


def _head_shapes(config: Config, kinds: Sequence[str]) -> list[Config]:
    """Each layer's config, in which full attention has heads of another shape."""
    if "per_layer_config" in config:
        by_layer = {int(layer): own for layer, own in (config["per_layer_config"] or {}).items()}
        for option in {option for own in by_layer.values() for option in own}:
            if option not in ("head_dim", "num_key_value_heads"):
                raise ValueError(
                    f"per_layer_config sets {option}, which must be alike in all layers"
                )
        return [{**config, **by_layer.get(layer, {})} for layer in range(len(kinds))]
    full = {**config, "head_dim": config.get("global_head_dim", 512)}
    if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
        full["num_key_value_heads"] = config["num_global_key_value_heads"]
    return [full if kind == FULL else config for kind in kinds]


def _gemma4_feed_forward(config: Config, *, shares_kv: bool) -> FeedForwardSpec:
    times = 2 if shares_kv and config.get("use_double_wide_mlp") else 1
    mlp = MlpSpec(times * size(config, "intermediate_size"), "geglu")
    if not config.get("enable_moe_block"):
        return mlp
    count, expert_size = size(config, "num_experts"), size(config, "moe_intermediate_size")
    routing = Routing(size(config, "top_k_experts"))
    return MlpAndExpertsSpec(mlp, ExpertsSpec(count, expert_size, routing, activation="geglu"))


def gemma4(config: Config) -> ModelSpec:
    require(config, "use_bidirectional_attention", None, "vision")
    defaults = {"vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512}
    ropes = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
    config = {**_DEFAULTS, **defaults, **config}
    config = {**config, "rope_parameters": config.get("rope_parameters") or ropes}
    kinds = [
        *_kinds(config)[:-1],
        FULL,
    ]  # transformers makes the last layer full, whatever is asked
    first_sharing = len(kinds) - (config.get("num_kv_shared_layers") or 0)
    sources = {kind: layer for layer, kind in enumerate(kinds[:first_sharing])}
    if sources.keys() != set(kinds):
        raise ValueError("num_kv_shared_layers leaves a kind of layer with no KV to share")
    changes = (
        {
            "head_dim": size(own, "head_dim"),
            "kv_heads": size(own, "num_key_value_heads"),
            "keys_as_values": kind == FULL and bool(config.get("attention_k_eq_v")),
            "kv_of": sources[kind] if layer >= first_sharing else None,
        }
        for layer, (kind, own) in enumerate(zip(kinds, _head_shapes(config, kinds), strict=True))
    )
    spec = with_mixers(with_each_mixer(_gemma(config, kinds), changes), scale=1.0, value_norm=True)
    layers = (
        replace(own, feed_forward=_gemma4_feed_forward(config, shares_kv=at >= first_sharing))
        for at, own in enumerate(spec.layers)
    )
    if input_size := config.get("hidden_size_per_layer_input", 256) or 0:
        require(
            {"vocab_size_per_layer_input": 262_144, **config},
            "vocab_size_per_layer_input",
            spec.vocab_size,
        )
    names = replace(
        _NAMES,
        router="model.layers.{0}.router.proj",
        expert=tuple(f"model.layers.{{0}}.experts.{name}_proj" for name in ("gate_up", "down")),
    )
    spec = replace(spec, layers=tuple(layers), names=names, layer_input_size=input_size)
    return with_layers(spec, scaled=True)
