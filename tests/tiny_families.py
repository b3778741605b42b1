"""A tiny random model of each family, with every option that sets it apart turned on."""

from copy import deepcopy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.tiny_models import BOS, EOS, byte_tokenizer

_SMALL = {
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
_GRANITE = {
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "moe_intermediate_size": 24,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
_ROUTED = {name: _DEEPSEEK[name] for name in list(_DEEPSEEK)[5:]}
_WINDOWS = ["sliding_attention", "full_attention", "sliding_attention"]
_GEMMA = {"head_dim": 24, "sliding_window": 20, "final_logit_softcapping": 2.0}
_DELTA = {
    "head_dim": 32,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 24,
}
_SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
TILE_TOKENS = 25  # so that tiles begin and end inside blocks
_ENCODER = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "image_size": 40,
    "patch_size": 4,
}
_TEMPLATE_OF_PARTS = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %};{% endfor %}assistant:"
)
FAMILIES = {
    "llama": {"attention_bias": True, "rope_parameters": YARN | {"rope_theta": 1e4}},
    "mistral": {"sliding_window": 20, "head_dim": 24},
    "qwen2": {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    "qwen3": {"head_dim": 24},
    "granite": _GRANITE,
    "gpt2": {"n_embd": 64, "n_inner": 112, "n_layer": 3, "n_head": 4, "n_positions": 1024},
    "gpt_neox": {"rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.25}},
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 300},
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
    },
    "granitemoe": _GRANITE | {"num_local_experts": 20, "num_experts_per_tok": 8},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK
    | {
        "q_lora_rank": 40,
        "rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 0.6, "mscale_all_dim": 1.0},
    },
    "idefics3": {"vision_config": _ENCODER, "scale_factor": 2, "image_token_id": 258},
    "smollm3": {
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 20,
        "attention_bias": True,
    },
    "olmo2": {"attention_bias": True},
    "olmo3": {
        "sliding_window": 20,
        "layer_types": _WINDOWS,
        "rope_parameters": {
            "full_attention": YARN | {"rope_theta": 1e4},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
    },
    "phi3": {
        "sliding_window": 40,
        "original_max_position_embeddings": 128,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.1, 1.3, 1.5, 2.0, 2.5],
            "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 9.0],
        },
    },
    "ministral3": {
        "head_dim": 24,
        "rope_parameters": YARN
        | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
    },
    "glm4_moe": _ROUTED | {"use_qk_norm": True, "attention_bias": True, "head_dim": 24},
    "minimax_m2": {
        "head_dim": 24,
        "rotary_dim": 8,
        "partial_rotary_factor": 1 / 3,  # transformers 5.17 does not read `rotary_dim`
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
    },
    "gpt_oss": {
        "head_dim": 24,
        "intermediate_size": 96,
        "sliding_window": 20,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "swiglu_alpha": 1.3,
        "swiglu_limit": 1.0,
        "rope_parameters": YARN | {"rope_theta": 1e4, "truncate": False},
    },
    "gemma3_text": _GEMMA
    | {
        "layer_types": _WINDOWS,
        "query_pre_attn_scalar": 40,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
    },
    "gemma4_text": _GEMMA
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 2,
        "vocab_size_per_layer_input": 258,
        "hidden_size_per_layer_input": 24,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 3,
        "moe_intermediate_size": 40,
    },
    "qwen3_5_text": _DELTA | {"attention_bias": True},
    "qwen3_5_moe_text": _DELTA | _SHARED_EXPERT,
    "qwen3_next": _DELTA | _SHARED_EXPERT | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "granitemoehybrid": _GRANITE
    | {
        "layer_types": ["mamba", "attention", "mamba"],
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "shared_intermediate_size": 96,
        "mamba_n_heads": 4,
        "mamba_n_groups": 2,
        "mamba_d_state": 10,
        "mamba_proj_bias": True,
        "mamba_chunk_size": 32,
    },
    "nemotron_h": _ROUTED
    | {
        "hybrid_override_pattern": "M-*ME",
        "num_hidden_layers": 5,
        "head_dim": 24,
        "moe_shared_expert_intermediate_size": 64,
        "moe_latent_size": 32,
        "mamba_num_heads": 4,
        "mamba_head_dim": 24,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 32,
        "time_step_limit": [0.3, 1.0],
    },
    "lfm2": {"full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 32},
}
# Gemma 4 does not scale its scores. In the others, what a layer adds has been through a norm, and
# would drown an embedding of the usual size.
_RESCALED = {
    "gemma4_text": {"q_norm.weight": 0.3},
    **{
        family: {"embed_tokens.weight": 8}
        for family in ("olmo2", "olmo3", "qwen3_5_moe_text", "qwen3_next")
    },
}
# Those of release 0.1.0.
OLDER_FAMILIES = list(FAMILIES)[: list(FAMILIES).index("smollm3")]


def auto_class(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def tiny_config(family, **options):
    text = {"vocab_size": 258, "bos_token_id": BOS, "eos_token_id": EOS}
    text |= _SMALL if family != "gpt2" else {}
    text |= {} if family in OLDER_FAMILIES else {"pad_token_id": None}
    if "vision_config" in FAMILIES[family]:
        text |= {"model_type": "llama", "vocab_size": 261}
        text = {"text_config": text, "pad_token_id": EOS}
    return AutoConfig.for_model(family, **deepcopy(text | FAMILIES[family] | options))


def _save_tokenizer(config, folder):
    tokenizer = byte_tokenizer()
    if hasattr(config, "vision_config"):
        tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<global-img>"], True)
        tokenizer.chat_template = _TEMPLATE_OF_PARTS
        sizes = {"size": {"longest_edge": 80}, "max_image_size": {"longest_edge": 40}}
        levels = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.6, 0.4]}
        Idefics3ImageProcessorPil(**sizes, **levels).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_tiny(family, folder, *, dtype=torch.bfloat16, spread=0.12, config=None):
    """Weights are large enough that attention is peaked, and no norm or bias is neutral."""
    config = config or tiny_config(family)
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        for name, values in model.state_dict().items():
            if values.ndim == 1 and name.endswith(("weight", "scale", "scalar", ".D", "sinks")):
                is_less_one = name.endswith("weight") and not values.any()
                values.uniform_(0.5, 1.5).sub_(int(is_less_one))
            else:
                values.normal_(0, spread)
            for ending, factor in _RESCALED.get(config.model_type, {}).items():
                values *= factor if name.endswith(ending) else 1
    model.to(dtype).save_pretrained(folder)
    _save_tokenizer(config, folder)
    return folder


def save_long(family, folder, **options):
    """With a context that a long prompt or a long reply fits in."""
    config = tiny_config(family, max_position_embeddings=20_000, **options)
    return save_tiny(family, folder, config=config)
