"""The families in which most layers are recurrent, and a few have attention."""

import math
from collections.abc import Sequence
from dataclasses import replace

from common.model.edits import (
    with_experts,
    with_mixers,
    with_norms,
)
from common.model.families.dense import granite
from common.model.families.experts import (
    GRANITE_EXPERTS,
    plain_experts,
    qwen_dense_layers,
    qwen_experts,
    sigmoid_routing,
)
from common.model.families.llama import llama, partly_rotated
from common.model.options import (
    FULL,
    LINEAR,
    Config,
    every_nth_is_full,
    layer_kinds,
    require,
    size,
)
from common.model.spec import (
    AttentionSpec,
    ExpertsSpec,
    FeedForwardSpec,
    GatedDeltaSpec,
    LayerSpec,
    Mamba2Spec,
    MixerSpec,
    MlpSpec,
    ModelSpec,
    NormSpec,
    ShortConvolutionSpec,
)
from common.model.weight_names import WeightNames


def _with_recurrent(spec: ModelSpec, kinds: Sequence[str], mixer: MixerSpec) -> ModelSpec:
    """Puts `mixer` in each layer that does not have full attention."""
    pairs = zip(spec.layers, kinds, strict=True)
    layers = (own if kind == FULL else replace(own, mixer=mixer) for own, kind in pairs)
    return replace(spec, layers=tuple(layers))


def qwen3_5(config: Config) -> ModelSpec:
    defaults = {"head_dim": 256, "max_position_embeddings": 32_768}
    spec = with_mixers(partly_rotated(defaults | dict(config), 0.25), qk_norm=True, gated=True)
    usual = every_nth_is_full(len(spec.layers), size(config, "full_attention_interval", 4), LINEAR)
    delta = GatedDeltaSpec(
        size(config, "linear_num_value_heads", 32),
        size(config, "linear_num_key_heads", 16),
        size(config, "linear_key_head_dim", 128),
        size(config, "linear_value_head_dim", 128),
        size(config, "linear_conv_kernel_dim", 4),
    )
    spec = _with_recurrent(spec, layer_kinds(config, usual, LINEAR, FULL), delta)
    names = WeightNames(
        recurrent="model.layers.{0}.linear_attn", shared_expert="model.layers.{0}.mlp.shared_expert"
    )
    return replace(with_norms(spec, replace(spec.final_norm, plus_one=True)), names=names)


def qwen3_5_moe(config: Config) -> ModelSpec:
    config = {"norm_topk_prob": True, "intermediate_size": 5632, **config}
    shared_size = size(config, "shared_expert_intermediate_size")
    experts = replace(qwen_experts(config), shared_size=shared_size, shared_gate=True)
    return with_experts(qwen3_5(config), experts, qwen_dense_layers(config))


def qwen3_next(config: Config) -> ModelSpec:
    spec = qwen3_5_moe(config)
    return replace(spec, names=replace(spec.names, by_key_head=True))


def _step_limits(config: Config) -> tuple[float, float]:
    # transformers 5 writes infinity as {"__float__": "Infinity"}.
    limits = config.get("mamba_dt_limit") or config.get("time_step_limit") or (0, math.inf)
    low, high = (float(own["__float__"] if isinstance(own, dict) else own) for own in limits)
    return low, high


def _granite_mamba(config: Config) -> Mamba2Spec:
    heads = size(config, "mamba_n_heads", 128)
    return Mamba2Spec(
        heads,
        size(config, "mamba_n_groups", 1),
        size(config, "mamba_d_state", 256),
        size(config, "mamba_expand", 2) * size(config, "hidden_size") // heads,
        size(config, "mamba_d_conv", 4),
        bias=bool(config.get("mamba_proj_bias")),
        convolution_bias=bool(config.get("mamba_conv_bias", True)),
        step_limits=_step_limits(config),
    )


def granite_hybrid(config: Config) -> ModelSpec:
    shared_size = size(config, "shared_intermediate_size", 1024)
    spec = granite({**config, "intermediate_size": shared_size})
    if config.get("position_embedding_type") != "rope":
        spec = with_mixers(spec, rope=None)
    kinds = layer_kinds(config, [LINEAR] * len(spec.layers), LINEAR, FULL)
    spec = _with_recurrent(spec, kinds, _granite_mamba(config))
    if config.get("num_local_experts"):
        spec = with_experts(spec, replace(plain_experts(config), shared_size=shared_size))
    up, down = (f"model.layers.{{0}}.shared_mlp.{name}_linear" for name in ("input", "output"))
    names = replace(GRANITE_EXPERTS, gate=up, up=up, down=down, shared_mlp=(up, up, down))
    return replace(spec, names=replace(names, recurrent="model.layers.{0}.mamba"))


def _nemotron_part(config: Config, kind: str) -> tuple[MixerSpec | None, FeedForwardSpec | None]:
    if kind == FULL:
        heads, kv_heads = size(config, "num_attention_heads"), size(config, "num_key_value_heads")
        head_dim = size(config, "head_dim", config.get("attention_head_dim") or 128)
        return AttentionSpec(heads, kv_heads, head_dim, None), None
    if kind == LINEAR:
        return Mamba2Spec(
            size(config, "mamba_num_heads"),
            size(config, "mamba_n_groups", config.get("n_groups", 8)),
            size(config, "ssm_state_size", 128),
            size(config, "mamba_head_dim", 64),
            size(config, "mamba_d_conv", config.get("conv_kernel", 4)),
            bias=bool(config.get("use_bias")),
            convolution_bias=bool(config.get("mamba_conv_bias", config.get("use_conv_bias", True))),
            step_limits=_step_limits(config),
        ), None
    if kind == "mlp":
        return None, MlpSpec(size(config, "intermediate_size"), "relu2")
    return None, ExpertsSpec(
        size(config, "n_routed_experts"),
        size(config, "moe_intermediate_size"),
        sigmoid_routing(config),
        size(config, "moe_shared_expert_intermediate_size"),
        activation="relu2",
        latent=config.get("moe_latent_size") or 0,
    )


def nemotron_h(config: Config) -> ModelSpec:
    """Each of its layers is only a mixer, or only a feed-forward."""
    require(config, "mlp_hidden_act", "relu2")
    require(config, "mamba_hidden_act", "silu")
    require(config, "mlp_bias", False)
    by_letter = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
    given = config.get("layers_block_type") or [
        by_letter.get(letter, letter) for letter in config["hybrid_override_pattern"]
    ]
    kinds = layer_kinds(config, given, *by_letter.values())
    norm = NormSpec(float(config.get("layer_norm_epsilon", 1e-5)))
    mixer, layer_norm = "model.layers.{0}.mixer", "model.layers.{0}.norm"
    return ModelSpec(
        vocab_size=size(config, "vocab_size"),
        hidden_size=size(config, "hidden_size"),
        context=size(config, "max_position_embeddings", 4096),
        layers=tuple(LayerSpec(*_nemotron_part(config, kind), norm) for kind in kinds),
        final_norm=norm,
        tied_embeddings=config.get("tie_word_embeddings", False),
        names=WeightNames(
            embedding="model.embeddings",
            attention_norm=layer_norm,
            attention=mixer,
            attention_out=f"{mixer}.o_proj",
            recurrent=mixer,
            mlp_norm=layer_norm,
            up=f"{mixer}.up_proj",
            down=f"{mixer}.down_proj",
            router=f"{mixer}.gate",
            expert=(f"{mixer}.experts.{{1}}.up_proj", f"{mixer}.experts.{{1}}.down_proj"),
            shared_expert=f"{mixer}.shared_experts",
            final_norm="model.norm_f",
        ),
    )


def _lfm2_mlp_size(config: Config) -> int:
    mlp_size = size(config, "block_ff_dim", config.get("intermediate_size"))
    if not config.get("block_auto_adjust_ff_dim", True):
        return mlp_size
    mlp_size, multiple = 2 * mlp_size // 3, size(config, "block_multiple_of", 256)
    if (multiplier := config.get("block_ffn_dim_multiplier", 1)) is None:
        return mlp_size
    return math.ceil(int(multiplier * mlp_size) / multiple) * multiple


def lfm2(config: Config) -> ModelSpec:
    renamed = {
        "intermediate_size": _lfm2_mlp_size(config),
        "rms_norm_eps": config.get("norm_eps", 1e-5),
        "tie_word_embeddings": config.get("tie_embedding", config.get("tie_word_embeddings", True)),
    }
    spec = with_mixers(llama({"rope_theta": 1e6, **config, **renamed}), qk_norm=True)
    layers, full = range(len(spec.layers)), config.get("full_attn_idxs")
    usual = [FULL if full is None or layer in full else "conv" for layer in layers]
    taps, bias = size(config, "conv_L_cache", 3), bool(config.get("conv_bias"))
    convolution = ShortConvolutionSpec(spec.hidden_size, taps, bias)
    names = WeightNames(
        attention_norm="model.layers.{0}.operator_norm",
        attention_out="model.layers.{0}.self_attn.out_proj",
        head_norm="layernorm",
        recurrent="model.layers.{0}.conv",
        mlp_norm="model.layers.{0}.ffn_norm",
        gate="model.layers.{0}.feed_forward.w1",
        up="model.layers.{0}.feed_forward.w3",
        down="model.layers.{0}.feed_forward.w2",
        final_norm="model.embedding_norm",
    )
    spec = _with_recurrent(spec, layer_kinds(config, usual, "conv", FULL), convolution)
    return replace(spec, names=names)
