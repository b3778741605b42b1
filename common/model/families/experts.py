"""The families that have experts, and attention in every layer."""

import math
from dataclasses import replace

from common.model.edits import (
    with_experts,
    with_layers,
    with_mixers,
)
from common.model.families.dense import granite, mistral, qwen
from common.model.families.llama import llama, partly_rotated, sliding
from common.model.options import (
    FULL,
    SLIDING,
    Config,
    every_nth_is_full,
    layer_kinds,
    require,
    rope_options,
    size,
    yarn_gain,
)
from common.model.spec import (
    ExpertsSpec,
    LatentAttentionSpec,
    Llama3Scaling,
    ModelSpec,
    Routing,
    YarnScaling,
)
from common.model.weight_names import WeightNames

_MOE = "model.layers.{0}.block_sparse_moe."
GRANITE_EXPERTS = WeightNames(
    router=_MOE + "router.layer", expert=(_MOE + "input_linear", _MOE + "output_linear")
)
_MIXTRAL_EXPERTS = WeightNames(
    router=_MOE + "gate", expert=tuple(f"{_MOE}experts.{{1}}.{name}" for name in ("w1", "w3", "w2"))
)
_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


def plain_experts(config: Config) -> ExpertsSpec:
    routing = Routing(size(config, "num_experts_per_tok"))
    return ExpertsSpec(
        size(config, "num_local_experts"), size(config, "intermediate_size"), routing
    )


def mixtral(config: Config) -> ModelSpec:
    spec = mistral({"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5, **config})
    return replace(with_experts(spec, plain_experts(config)), names=_MIXTRAL_EXPERTS)


def granite_moe(config: Config) -> ModelSpec:
    return replace(with_experts(granite(config), plain_experts(config)), names=GRANITE_EXPERTS)


def qwen_experts(config: Config) -> ExpertsSpec:
    return ExpertsSpec(
        size(config, "num_experts", config.get("num_local_experts")),
        size(config, "moe_intermediate_size"),
        Routing(size(config, "num_experts_per_tok"), bool(config.get("norm_topk_prob"))),
    )


def qwen_dense_layers(config: Config) -> list[int]:
    named, every = config.get("mlp_only_layers") or (), size(config, "decoder_sparse_step", 1)
    layers = range(size(config, "num_hidden_layers"))
    return [layer for layer in layers if layer in named or (layer + 1) % every]


def qwen3_moe(config: Config) -> ModelSpec:
    spec = with_mixers(qwen(config, 0), qk_norm=True)
    return with_experts(spec, qwen_experts(config), qwen_dense_layers(config))


def sigmoid_routing(config: Config) -> Routing:
    """DeepSeek V3's, which GLM and Nemotron use too."""
    return Routing(
        size(config, "num_experts_per_tok"),
        normalize=bool(config.get("norm_topk_prob", True)),
        scale=float(config.get("routed_scaling_factor", 1)),
        sigmoid=True,
        groups=size(config, "n_group", 1),
        groups_per_token=size(config, "topk_group", 1),
    )


def _with_routed_experts(spec: ModelSpec, config: Config, routing: Routing) -> ModelSpec:
    expert_size = size(config, "moe_intermediate_size")
    shared_size = expert_size * (config["n_shared_experts"] or 0)
    experts = ExpertsSpec(size(config, "n_routed_experts"), expert_size, routing, shared_size)
    return with_experts(spec, experts, range(config["first_k_dense_replace"]))


def _deepseek(config: Config, routing: Routing, *, interleaved: bool) -> ModelSpec:
    require(config, "attention_bias", False)
    require(config, "moe_layer_freq", 1)
    names = ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
    rank, rope_dim, key_dim, value_dim = (size(config, name, multiple=32) for name in names)
    spec, gain = llama(config), 1.0
    rope = spec.attentions[0].rope
    if rope and isinstance(rope.scaling, Llama3Scaling | YarnScaling):
        gain = yarn_gain(rope.scaling.factor, rope_options(config).get("mscale_all_dim") or 0)
    attention = LatentAttentionSpec(
        *(size(config, "num_attention_heads"), rank, rope_dim, key_dim, value_dim),
        query_rank=size(config, "q_lora_rank") if config["q_lora_rank"] else 0,
        interleaved=interleaved,
        rope=rope,
        scale=gain * gain / math.sqrt(key_dim + rope_dim),
    )
    routing = replace(routing, scale=float(config["routed_scaling_factor"]))
    return _with_routed_experts(with_layers(spec, mixer=attention), config, routing)


def _grouped(routing: Routing, config: Config) -> Routing:
    groups, per_token = size(config, "n_group"), size(config, "topk_group")
    return replace(routing, groups=groups, groups_per_token=per_token)


def deepseek_v2(config: Config) -> ModelSpec:
    require(config, "topk_method", "greedy", "group_limited_greedy")
    require(config, "scoring_func", "softmax")
    require(config, "norm_topk_prob", False)
    routing = Routing(size(config, "num_experts_per_tok"), normalize=False)
    if config.get("topk_method") == "group_limited_greedy":
        routing = _grouped(routing, config)
    return _deepseek(config, routing, interleaved=True)


def deepseek_v3(config: Config) -> ModelSpec:
    require(config, "scoring_func", "sigmoid")
    interleaved = bool(config.get("rope_interleave", True))
    return _deepseek(config, _grouped(sigmoid_routing(config), config), interleaved=interleaved)


def glm4_moe(config: Config) -> ModelSpec:
    spec = partly_rotated({"rms_norm_eps": 1e-5, "num_key_value_heads": 8, **config}, 0.5)
    spec = with_mixers(spec, out_bias=False, qk_norm=bool(config.get("use_qk_norm")))
    return _with_routed_experts(spec, config, sigmoid_routing(config))


def minimax_m2(config: Config) -> ModelSpec:
    require(config, "scoring_func", "sigmoid")
    require(config, "qk_norm_type", "per_layer")
    config = {"head_dim": 128, "rope_theta": 5e6, "num_key_value_heads": 8, **config}
    spec = partly_rotated(
        config, (config.get("rotary_dim") or config["head_dim"]) / config["head_dim"]
    )
    spec = with_mixers(spec, qk_norm=True, qk_norm_across_heads=True)
    experts = replace(plain_experts(config), routing=sigmoid_routing(config))
    names = replace(_MIXTRAL_EXPERTS, bias_beside_router=True)
    return replace(with_experts(spec, experts), names=names)


def gpt_oss(config: Config) -> ModelSpec:
    defaults = {"head_dim": 64, "rope_theta": 150_000, "rms_norm_eps": 1e-5, "attention_bias": True}
    config = {**defaults, **config, "rope_scaling": rope_options(config) or _GPT_OSS_ROPE}
    spec = with_mixers(llama(config), sinks=True)
    clamp = float(config.get("swiglu_alpha", 1.702)), float(config.get("swiglu_limit", 7))
    experts = replace(plain_experts(config), activation="clamped_swiglu", clamp=clamp, bias=True)
    kinds = layer_kinds(config, every_nth_is_full(len(spec.layers), 2, SLIDING), SLIDING, FULL)
    names = WeightNames(
        router="model.layers.{0}.mlp.router",
        expert=tuple(f"model.layers.{{0}}.mlp.experts.{name}_proj" for name in ("gate_up", "down")),
        interleaved_experts=True,
    )
    spec = sliding(with_experts(spec, experts), config.get("sliding_window", 128), kinds)
    return replace(spec, names=names)
