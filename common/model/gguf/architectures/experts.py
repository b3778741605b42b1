"""The architectures that have experts, and attention in every layer."""

from gguf import ExpertGatingFuncType

from common.model.gguf.architectures.shared import (
    MOST_LAYERS,
    WIDEST_HEAD,
    Config,
    dense_layers,
    grouped_experts,
    grouped_query,
    has,
    partly_rotated,
    plain_experts,
    sigmoid_experts,
    sizes,
    windowed,
    windows,
)
from common.model.gguf.header import Header
from common.model.gguf.metadata import Keys
from common.model.gguf.rope import rope_parameters


def qwen3_moe(keys: Keys, header: Header) -> Config:
    config = windowed(keys, header) | plain_experts(keys)
    usual_size = config["intermediate_size"] // config["num_experts_per_tok"]
    return config | {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": keys.size("expert_feed_forward_length", usual_size),
        "norm_topk_prob": True,
        "mlp_only_layers": dense_layers(keys, header),
    }


def _leading_dense(keys: Keys) -> Config:
    return {"first_k_dense_replace": keys.size("leading_dense_block_count", 0, most=MOST_LAYERS)}


def _deepseek_routing(keys: Keys, header: Header) -> Config:
    config = grouped_experts(keys) | _leading_dense(keys)
    # Some converters leave out the function. Only sigmoid routing has a bias.
    sigmoid, softmax = ExpertGatingFuncType.SIGMOID.value, ExpertGatingFuncType.SOFTMAX.value
    function = keys.choice("expert_gating_func", 0, softmax, sigmoid)
    is_v3 = function == sigmoid if function else has(header, "exp_probs_b.bias")
    return config | {
        "model_type": "deepseek_v3" if is_v3 else "deepseek_v2",
        "norm_topk_prob": keys.choice("expert_weights_norm", False, *[True] * is_v3),
        "topk_method": "group_limited_greedy" if config["n_group"] > 1 else "greedy",
    }


def deepseek(keys: Keys, header: Header) -> Config:
    # Where attn_kv_b is split in two, the plain keys describe the latent as one wide head.
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    keys.ignore("attention.head_count_kv", "attention.key_length", "attention.value_length")
    rope_dim = keys.size("rope.dimension_count", most=WIDEST_HEAD)
    rope = rope_parameters(keys, header, rope_dim)
    # The file has a tenth of mscale_all_dim. Like llama.cpp, we take mscale to be the same.
    if weight := round(10 * keys.number("rope.scaling.yarn_log_multiplier", 0), 6):
        rope |= {"mscale": weight, "mscale_all_dim": weight}
    return sizes(keys, header) | {
        **_deepseek_routing(keys, header),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "q_lora_rank": keys.size("attention.q_lora_rank", 0),
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": keys.size(f"attention.key_length{suffix}") - rope_dim,
        "v_head_dim": keys.size(f"attention.value_length{suffix}"),
        "rope_parameters": rope,
    }


def glm4_moe(keys: Keys, header: Header) -> Config:
    return partly_rotated(keys, header) | {
        **sigmoid_experts(keys),
        **_leading_dense(keys),
        "model_type": "glm4_moe",
        "attention_bias": has(header, "attn_q.bias") or has(header, "attn_qkv.bias"),
        "use_qk_norm": has(header, "attn_q_norm.weight"),
    }


def minimax_m2(keys: Keys, header: Header) -> Config:
    keys.choice("expert_shared_count", 0)
    config = partly_rotated(keys, header) | sigmoid_experts(keys, normalized=True)
    expert_size = config["moe_intermediate_size"]
    return config | {"model_type": "minimax_m2", "intermediate_size": expert_size}


def gpt_oss(keys: Keys, header: Header) -> Config:
    config = grouped_query(keys, header) | windows(keys, 2) | plain_experts(keys)
    # Earlier converters left this key out, and the published models do not truncate.
    config["rope_parameters"]["truncate"] = keys.choice("rope.scaling.yarn_truncate", False, True)
    expert_size = keys.size("expert_feed_forward_length")
    return config | {"model_type": "gpt_oss", "intermediate_size": expert_size}
