"""A tiny random model of each family, with every option that sets it apart turned on."""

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
}


def auto_class(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def tiny_config(family):
    text = {"vocab_size": 258, "bos_token_id": BOS, "eos_token_id": EOS}
    text |= _SMALL if family != "gpt2" else {}
    if "vision_config" in FAMILIES[family]:
        text |= {"model_type": "llama", "vocab_size": 261}
        text = {"text_config": text, "pad_token_id": EOS}
    return AutoConfig.for_model(family, **text | FAMILIES[family])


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
            if values.ndim == 1 and name.endswith("weight"):
                values.uniform_(0.5, 1.5)
            else:
                values.normal_(0, spread)
    model.to(dtype).save_pretrained(folder)
    _save_tokenizer(config, folder)
    return folder
