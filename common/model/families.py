"""From each family's config.json to a ModelSpec."""

import math
from collections.abc import Callable
from dataclasses import replace

from common.machine.errors import StartupError
from common.model.edits import with_experts, with_layers, with_mixers, with_windows
from common.model.options import (
    Config,
    read_partial_rope,
    read_rope,
    require,
    rope_options,
    size,
    yarn_gain,
)
from common.model.spec import (
    AttentionSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LayerSpec,
    Llama3Scaling,
    MlpSpec,
    ModelSpec,
    NormSpec,
    Routing,
    Vision,
    YarnScaling,
)
from common.model.weight_names import WeightNames

_MOE = "model.layers.{0}.block_sparse_moe."


def _llama(config: Config) -> ModelSpec:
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


def _windowed(spec: ModelSpec, config: Config, first_layer: int = 0) -> ModelSpec:
    if not config.get("sliding_window"):
        return spec
    kinds = config.get("layer_types") or [
        "sliding_attention" if layer >= first_layer else "full_attention"
        for layer in range(len(spec.layers))
    ]
    if len(kinds) != len(spec.layers) or set(kinds) - {"sliding_attention", "full_attention"}:
        raise ValueError("layer_types must be sliding_attention or full_attention for each layer")
    window = size(config, "sliding_window")
    return with_windows(spec, [window if kind == "sliding_attention" else 0 for kind in kinds])


def _mistral(config: Config) -> ModelSpec:
    config = {"sliding_window": 4096, "num_key_value_heads": 8, **config}
    return _windowed(_llama(config), config)


def _qwen(config: Config, first_windowed: int) -> ModelSpec:
    if not config.get("use_sliding_window"):
        return _llama(config)
    return _windowed(_llama(config), {"sliding_window": 4096, **config}, first_windowed)


def _qwen2(config: Config) -> ModelSpec:
    spec = _qwen(config, config.get("max_window_layers", 28))
    return with_mixers(spec, qkv_bias=True, out_bias=False)


def _qwen3(config: Config) -> ModelSpec:
    spec = _qwen({"head_dim": 128, **config}, config.get("max_window_layers", 28))
    return with_mixers(spec, qk_norm=True)


def _granite(config: Config) -> ModelSpec:
    spec = with_mixers(_llama(config), scale=float(config.get("attention_multiplier", 1)))
    return replace(
        with_layers(spec, residual_scale=float(config.get("residual_multiplier", 1))),
        embedding_scale=float(config.get("embedding_multiplier", 1)),
        logit_scale=1 / float(config.get("logits_scaling", 1)),
    )


def _gpt2(config: Config) -> ModelSpec:
    require(config, "activation_function", "gelu_new", "gelu_pytorch_tanh")
    require(config, "scale_attn_weights", True)
    require(config, "scale_attn_by_inverse_layer_idx", False)
    require(config, "add_cross_attention", False)
    heads, hidden = size(config, "n_head"), size(config, "n_embd")
    attention = AttentionSpec(heads, heads, hidden // heads, None, qkv_bias=True, out_bias=True)
    norm = NormSpec(float(config.get("layer_norm_epsilon", 1e-5)), centred=True)
    layer = LayerSpec(attention, MlpSpec(size(config, "n_inner", 4 * hidden), "gelu"), norm)
    return ModelSpec(
        vocab_size=size(config, "vocab_size"),
        hidden_size=hidden,
        context=size(config, "n_positions"),
        layers=(layer,) * size(config, "n_layer"),
        final_norm=norm,
        tied_embeddings=config.get("tie_word_embeddings", True),
        learned_positions=True,
        float32_inputs=True,  # attention in its early layers magnifies their rounding
        names=WeightNames(
            embedding="wte",
            positions="wpe",
            attention_norm="h.{0}.ln_1",
            fused_qkv="h.{0}.attn.c_attn",
            attention_out="h.{0}.attn.c_proj",
            mlp_norm="h.{0}.ln_2",
            up="h.{0}.mlp.c_fc",
            down="h.{0}.mlp.c_proj",
            final_norm="ln_f",
            inputs_first=True,
        ),
    )


def _gpt_neox(config: Config) -> ModelSpec:
    require(config, "hidden_act", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
    heads, hidden = size(config, "num_attention_heads"), size(config, "hidden_size")
    context, bias = (
        size(config, "max_position_embeddings", 2048),
        config.get("attention_bias", True),
    )
    # transformers 4 wrote rope's options under names of this family's own.
    older = {
        "rope_theta": config.get("rotary_emb_base"),
        "partial_rotary_factor": config.get("rotary_pct", 0.25),
    }
    rope, rotated = read_partial_rope(older | dict(rope_options(config)), context, hidden // heads)
    attention = AttentionSpec(
        heads, heads, hidden // heads, rope, qkv_bias=bias, out_bias=bias, partial_rope=rotated
    )
    is_exact = config.get("hidden_act", "gelu") == "gelu"
    mlp = MlpSpec(size(config, "intermediate_size"), "gelu_erf" if is_exact else "gelu")
    norm = NormSpec(float(config.get("layer_norm_eps", 1e-5)), centred=True)
    layer = LayerSpec(attention, mlp, norm, parallel=config.get("use_parallel_residual", True))
    return ModelSpec(
        vocab_size=size(config, "vocab_size"),
        hidden_size=hidden,
        context=context,
        layers=(layer,) * size(config, "num_hidden_layers"),
        final_norm=norm,
        tied_embeddings=config.get("tie_word_embeddings", False),
        names=WeightNames(
            embedding="gpt_neox.embed_in",
            attention_norm="gpt_neox.layers.{0}.input_layernorm",
            fused_qkv="gpt_neox.layers.{0}.attention.query_key_value",
            attention_out="gpt_neox.layers.{0}.attention.dense",
            mlp_norm="gpt_neox.layers.{0}.post_attention_layernorm",
            up="gpt_neox.layers.{0}.mlp.dense_h_to_4h",
            down="gpt_neox.layers.{0}.mlp.dense_4h_to_h",
            final_norm="gpt_neox.final_layer_norm",
            head="embed_out",
            qkv_by_head=True,
        ),
    )


def _plain_experts(config: Config) -> ExpertsSpec:
    routing = Routing(size(config, "num_experts_per_tok"))
    return ExpertsSpec(
        size(config, "num_local_experts"), size(config, "intermediate_size"), routing
    )


def _mixtral(config: Config) -> ModelSpec:
    spec = _mistral({"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5, **config})
    expert = tuple(f"{_MOE}experts.{{1}}.{name}" for name in ("w1", "w3", "w2"))
    names = WeightNames(router=_MOE + "gate", expert=expert)
    return replace(with_experts(spec, _plain_experts(config)), names=names)


def _granite_moe(config: Config) -> ModelSpec:
    stacks = (_MOE + "input_linear", _MOE + "output_linear")
    names = WeightNames(router=_MOE + "router.layer", expert=stacks)
    return replace(with_experts(_granite(config), _plain_experts(config)), names=names)


def _qwen3_moe(config: Config) -> ModelSpec:
    spec, every = _qwen(config, 0), size(config, "decoder_sparse_step", 1)
    experts = ExpertsSpec(
        size(config, "num_experts", config.get("num_local_experts")),
        size(config, "moe_intermediate_size"),
        Routing(size(config, "num_experts_per_tok"), bool(config.get("norm_topk_prob"))),
    )
    named = config.get("mlp_only_layers") or ()
    dense = [layer for layer in range(len(spec.layers)) if layer in named or (layer + 1) % every]
    return with_experts(with_mixers(spec, qk_norm=True), experts, dense)


def _deepseek(config: Config, routing: Routing, *, interleaved: bool) -> ModelSpec:
    require(config, "attention_bias", False)
    require(config, "moe_layer_freq", 1)
    names = ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
    rank, rope_dim, key_dim, value_dim = (size(config, name, multiple=32) for name in names)
    spec, gain = _llama(config), 1.0
    rope = spec.layers[0].mixer.rope
    if rope and isinstance(rope.scaling, Llama3Scaling | YarnScaling):
        gain = yarn_gain(rope.scaling.factor, rope_options(config).get("mscale_all_dim") or 0)
    attention = LatentAttentionSpec(
        *(size(config, "num_attention_heads"), rank, rope_dim, key_dim, value_dim),
        query_rank=size(config, "q_lora_rank") if config["q_lora_rank"] else 0,
        interleaved=interleaved,
        rope=rope,
        scale=gain * gain / math.sqrt(key_dim + rope_dim),
    )
    expert_size = size(config, "moe_intermediate_size")
    experts = ExpertsSpec(
        size(config, "n_routed_experts"),
        expert_size,
        replace(routing, scale=float(config["routed_scaling_factor"])),
        shared_size=expert_size * (config["n_shared_experts"] or 0),
    )
    dense = range(config["first_k_dense_replace"])
    return with_experts(with_layers(spec, mixer=attention), experts, dense)


def _grouped(routing: Routing, config: Config) -> Routing:
    groups, per_token = size(config, "n_group"), size(config, "topk_group")
    return replace(routing, groups=groups, groups_per_token=per_token)


def _deepseek_v2(config: Config) -> ModelSpec:
    require(config, "topk_method", "greedy", "group_limited_greedy")
    require(config, "scoring_func", "softmax")
    require(config, "norm_topk_prob", False)
    routing = Routing(size(config, "num_experts_per_tok"), normalize=False)
    if config.get("topk_method") == "group_limited_greedy":
        routing = _grouped(routing, config)
    return _deepseek(config, routing, interleaved=True)


def _deepseek_v3(config: Config) -> ModelSpec:
    require(config, "scoring_func", "sigmoid")
    normalize = bool(config.get("norm_topk_prob", True))
    routing = Routing(size(config, "num_experts_per_tok"), normalize, sigmoid=True)
    interleaved = bool(config.get("rope_interleave", True))
    return _deepseek(config, _grouped(routing, config), interleaved=interleaved)


def _siglip(config: Config) -> ModelSpec:
    require(config, "hidden_act", "gelu_pytorch_tanh")
    require(config, "num_channels", 3)
    heads, hidden = size(config, "num_attention_heads", 16), size(config, "hidden_size", 1152)
    attention = AttentionSpec(heads, heads, hidden // heads, None, qkv_bias=True, out_bias=True)
    mlp = MlpSpec(size(config, "intermediate_size", 3072), "gelu")
    norm = NormSpec(float(config.get("layer_norm_eps", 1e-6)), centred=True)
    encoder = "model.vision_model."
    layer = encoder + "encoder.layers.{0}."
    return ModelSpec(
        vocab_size=0,
        hidden_size=hidden,
        context=(size(config, "image_size", 224) // size(config, "patch_size", 32)) ** 2,
        layers=(LayerSpec(attention, mlp, norm),) * size(config, "num_hidden_layers", 12),
        final_norm=norm,
        learned_positions=True,
        names=WeightNames(
            embedding=encoder + "embeddings.patch_embedding",
            positions=encoder + "embeddings.position_embedding",
            attention_norm=layer + "layer_norm1",
            attention=layer + "self_attn",
            attention_out=layer + "self_attn.out_proj",
            mlp_norm=layer + "layer_norm2",
            up=layer + "mlp.fc1",
            down=layer + "mlp.fc2",
            final_norm=encoder + "post_layernorm",
            head="model.connector.modality_projection.proj",
        ),
    )


def _idefics3(config: Config) -> ModelSpec:
    require(config["text_config"], "model_type", "llama")
    text, vision = _llama(config["text_config"]), config["vision_config"]
    patch, shuffle = size(vision, "patch_size", 32), size(config, "scale_factor", 2)
    tile = size(vision, "image_size", 224, multiple=patch * shuffle)
    image_token = size(config, "image_token_id", 128_257)
    return replace(
        text,
        tied_embeddings=config.get("tie_word_embeddings", False),
        names=text.names.moved("model.", "model.text_model."),
        vision=Vision(_siglip(vision), tile, patch, shuffle, image_token),
    )


FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "granite": _granite,
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    "mixtral": _mixtral,
    "qwen3_moe": _qwen3_moe,
    "granitemoe": _granite_moe,
    "deepseek_v2": _deepseek_v2,
    "deepseek_v3": _deepseek_v3,
    "idefics3": _idefics3,
}


def read_spec(config: Config) -> ModelSpec:
    """Reads config.json, and refuses by name any option that the layers would get wrong."""
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise StartupError(
            f"the {family!r} architecture is not supported; kvrelay serves: {', '.join(FAMILIES)}"
        )
    try:
        return FAMILIES[family](config)
    except KeyError as missing:
        raise StartupError(f"the model's config.json lacks {missing}") from None
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"the model's config.json has a wrong value: {error}") from None
