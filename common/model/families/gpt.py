"""GPT-2 and GPT-NeoX, which are built from parts of their own."""

from common.model.options import Config, read_partial_rope, require, rope_options, size
from common.model.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, NormSpec
from common.model.weight_names import WeightNames


def gpt2(config: Config) -> ModelSpec:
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


def gpt_neox(config: Config) -> ModelSpec:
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
