"""The GGUF metadata of a transformers config, under the gguf package's own names for the keys."""

import math

from gguf import Keys, TokenType
from tokenizers.pre_tokenizers import ByteLevel

from tests.tiny_models import BOS, CHAT_TEMPLATE, EOS

ARCHITECTURES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "granite", "granitemoe", "gpt2")},
    **dict.fromkeys(("mistral", "mixtral"), "llama"),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), "deepseek2"),
    "qwen3_moe": "qwen3moe",
    "gpt_neox": "gptneox",
    **{name: name for name in ("smollm3", "olmo2", "phi3", "lfm2")},
    "olmo3": "olmo2",
    "ministral3": "mistral3",
    "glm4_moe": "glm4moe",
    "minimax_m2": "minimax-m2",
    "gpt_oss": "gpt-oss",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
    "granitemoehybrid": "granitehybrid",
    "nemotron_h": "nemotron_h_moe",
}
GGUF_FAMILIES = [*ARCHITECTURES, "idefics3"]
IMAGE_MEAN, IMAGE_STD = [0.5, 0.4, 0.3], [0.5, 0.6, 0.4]
_COPIED = {
    Keys.LLM.BLOCK_COUNT: "num_hidden_layers",
    Keys.LLM.CONTEXT_LENGTH: "max_position_embeddings",
    Keys.LLM.EMBEDDING_LENGTH: "hidden_size",
    Keys.LLM.FEED_FORWARD_LENGTH: "intermediate_size n_inner",
    Keys.LLM.USE_PARALLEL_RESIDUAL: "use_parallel_residual",
    Keys.LLM.EXPERT_COUNT: "num_local_experts num_experts n_routed_experts",
    Keys.LLM.EXPERT_USED_COUNT: "num_experts_per_tok top_k_experts",
    Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: "moe_intermediate_size",
    Keys.LLM.EXPERT_SHARED_COUNT: "n_shared_experts",
    Keys.LLM.EXPERT_GROUP_COUNT: "n_group",
    Keys.LLM.EXPERT_GROUP_USED_COUNT: "topk_group",
    Keys.LLM.EXPERT_WEIGHTS_SCALE: "routed_scaling_factor",
    Keys.LLM.EXPERT_WEIGHTS_NORM: "norm_topk_prob",
    Keys.LLM.LEADING_DENSE_BLOCK_COUNT: "first_k_dense_replace",
    Keys.LLM.EMBEDDING_SCALE: "embedding_multiplier",
    Keys.LLM.RESIDUAL_SCALE: "residual_multiplier",
    Keys.LLM.LOGIT_SCALE: "logits_scaling",
    Keys.Attention.SCALE: "attention_multiplier",
    Keys.Attention.HEAD_COUNT: "num_attention_heads",
    Keys.Attention.HEAD_COUNT_KV: "num_key_value_heads",
    Keys.Attention.KEY_LENGTH: "head_dim",
    Keys.Attention.VALUE_LENGTH: "head_dim",
    Keys.Attention.LAYERNORM_RMS_EPS: "rms_norm_eps norm_eps",
    Keys.Attention.LAYERNORM_EPS: "layer_norm_eps layer_norm_epsilon",
    Keys.Attention.SLIDING_WINDOW: "sliding_window",
    Keys.Attention.Q_LORA_RANK: "q_lora_rank",
    Keys.Attention.KV_LORA_RANK: "kv_lora_rank",
    Keys.LLM.FINAL_LOGIT_SOFTCAPPING: "final_logit_softcapping",
    Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH: (
        "shared_intermediate_size shared_expert_intermediate_size "
        "moe_shared_expert_intermediate_size"
    ),
    Keys.LLM.MOE_LATENT_SIZE: "moe_latent_size",
    Keys.LLM.EMBD_LENGTH_PER_LAYER_INP: "hidden_size_per_layer_input",
    Keys.Attention.SHARED_KV_LAYERS: "num_kv_shared_layers",
    Keys.ShortConv.L_CACHE: "conv_L_cache",
    "{arch}.attention.rope_pattern": "no_rope_layers",
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def architecture_of(config):
    if config.model_type == "granitemoehybrid" and set(config.layer_types) == {_FULL}:
        return "granitemoe" if config.num_local_experts else "granite"
    if config.model_type == "nemotron_h" and "moe" not in config.layers_block_type:
        return "nemotron_h"
    return ARCHITECTURES[config.model_type]


def first_layer(config):
    """A config whose layers differ gives some options only for one layer."""
    return config.per_layer_config[0] if config.model_type == "gemma4_text" else config


def _rope(config):
    rope = getattr(config, "rope_parameters", None) or {}
    keys = {Keys.Rope.FREQ_BASE_SWA: rope.get(_SLIDING, {}).get("rope_theta")}
    rope = rope.get(_FULL, rope)
    keys[Keys.Rope.FREQ_BASE] = rope.get("rope_theta")
    if share := rope.get("partial_rotary_factor"):
        width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        keys[Keys.Rope.DIMENSION_COUNT] = int(share * width)
    if rope.get("rope_type") in ("yarn", "linear"):
        keys |= {
            Keys.Rope.SCALING_TYPE: rope["rope_type"],
            Keys.Rope.SCALING_FACTOR: rope["factor"],
            Keys.Rope.SCALING_ORIG_CTX_LEN: rope.get("original_max_position_embeddings"),
            "{arch}.rope.scaling.yarn_truncate": rope.get("truncate"),
        }
    if weight := rope.get("mscale_all_dim"):
        keys[Keys.Rope.SCALING_YARN_LOG_MUL] = 0.1 * weight
    return keys


def _latent(config, older):
    key, value = config.qk_nope_head_dim + config.qk_rope_head_dim, config.v_head_dim
    keys = {
        Keys.Rope.DIMENSION_COUNT: config.qk_rope_head_dim,
        Keys.LLM.EXPERT_GATING_FUNC: 2 if config.model_type == "deepseek_v3" else None,
    }
    if older:
        return keys | {Keys.Attention.KEY_LENGTH: key, Keys.Attention.VALUE_LENGTH: value}
    return keys | {
        Keys.Attention.HEAD_COUNT_KV: 1,
        Keys.Attention.KEY_LENGTH: config.kv_lora_rank + config.qk_rope_head_dim,
        Keys.Attention.VALUE_LENGTH: config.kv_lora_rank,
        Keys.Attention.KEY_LENGTH_MLA: key,
        Keys.Attention.VALUE_LENGTH_MLA: value,
    }


def _recurrence(heads, groups, key_dim, width, taps):
    return {
        Keys.SSM.TIME_STEP_RANK: heads,
        Keys.SSM.GROUP_COUNT: groups,
        Keys.SSM.STATE_SIZE: key_dim,
        Keys.SSM.INNER_SIZE: width,
        Keys.SSM.CONV_KERNEL: taps,
    }


def _kv_heads(config, kinds):
    counts = [config.num_key_value_heads * (kind == _FULL) for kind in kinds]
    return {Keys.Attention.HEAD_COUNT_KV: counts}


def _qwen3_5(config):
    heads, groups = config.linear_num_value_heads, config.linear_num_key_heads
    sizes = (config.linear_key_head_dim, heads * config.linear_value_head_dim)
    return _recurrence(heads, groups, *sizes, config.linear_conv_kernel_dim) | {
        "{arch}.attention.recurrent_layers": [kind != _FULL for kind in config.layer_types],
        Keys.Rope.DIMENSION_SECTIONS: None if config.model_type == "qwen3_next" else [2, 1, 1, 0],
    }


def _granite4(config):
    sizes = (config.mamba_d_state, config.mamba_expand * config.hidden_size, config.mamba_d_conv)
    return _recurrence(config.mamba_n_heads, config.mamba_n_groups, *sizes) | {
        **_kv_heads(config, config.layer_types),
        Keys.Rope.SCALING_FINETUNED: config.position_embedding_type == "rope",
    }


def _nemotron(config):
    heads, kinds = config.mamba_num_heads, config.layers_block_type
    sizes = (config.ssm_state_size, heads * config.mamba_head_dim, config.conv_kernel)
    widths = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
    of_experts = [key for key in _COPIED if "expert" in key or "moe" in key]
    return _recurrence(heads, config.n_groups, *sizes) | {
        **_kv_heads(config, kinds),
        **dict.fromkeys(() if "moe" in kinds else of_experts),
        Keys.LLM.FEED_FORWARD_LENGTH: [widths.get(kind, 0) for kind in kinds],
        Keys.Rope.SCALING_FINETUNED: False,
    }


def _gemma4(config):
    layers, shared = list(config.per_layer_config), config.num_kv_shared_layers
    local, full, doubled = (
        layers[0].head_dim,
        layers[-1].head_dim,
        shared * config.use_double_wide_mlp,
    )
    sizes = [config.intermediate_size] * (len(layers) - doubled)
    return {
        Keys.LLM.FEED_FORWARD_LENGTH: sizes + [2 * config.intermediate_size] * doubled,
        Keys.Attention.HEAD_COUNT_KV: [own.num_key_value_heads for own in layers],
        **dict.fromkeys((Keys.Attention.KEY_LENGTH, Keys.Attention.VALUE_LENGTH), full),
        **dict.fromkeys((Keys.Attention.KEY_LENGTH_SWA, Keys.Attention.VALUE_LENGTH_SWA), local),
        Keys.Rope.DIMENSION_COUNT: full,
        Keys.Rope.DIMENSION_COUNT_SWA: local,
    }


def _phi3(config):
    original = config.original_max_position_embeddings
    gain = math.sqrt(math.log(config.max_position_embeddings) / math.log(original))
    return {Keys.Rope.SCALING_ORIG_CTX_LEN: original, Keys.Rope.SCALING_ATTN_FACTOR: gain}


def _ministral3(config):
    return {
        Keys.Rope.SCALING_YARN_LOG_MUL: config.rope_parameters["mscale_all_dim"],
        Keys.Attention.TEMPERATURE_SCALE: config.rope_parameters["llama_4_scaling_beta"],
    }


def _only_experts(config):
    return {Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: config.intermediate_size}


_OWN_KEYS = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _qwen3_5),
    **dict.fromkeys(("gpt_oss", "minimax_m2"), _only_experts),
    "granitemoehybrid": _granite4,
    "nemotron_h": _nemotron,
    "lfm2": lambda config: _kv_heads(config, config.layer_types),
    "gemma4_text": _gemma4,
    "phi3": _phi3,
    "ministral3": _ministral3,
}


def model_metadata(config, *, older):
    architecture, first = architecture_of(config), first_layer(config)
    keys = {
        key: next((getattr(first, name) for name in names.split() if hasattr(first, name)), None)
        for key, names in _COPIED.items()
    }
    keys |= _rope(first) | (_latent(config, older) if architecture == "deepseek2" else {})
    keys |= _OWN_KEYS[config.model_type](config) if config.model_type in _OWN_KEYS else {}
    if architecture in ("gpt2", "gptneox"):
        del keys[Keys.Attention.HEAD_COUNT_KV]
    if keys[Keys.Attention.SLIDING_WINDOW] and (kinds := getattr(config, "layer_types", None)):
        keys[Keys.Attention.SLIDING_WINDOW_PATTERN] = [own == _SLIDING for own in kinds]
    found = {key.format(arch=architecture): own for key, own in keys.items() if own is not None}
    return {Keys.General.ARCHITECTURE: architecture} | found


def tokenizer_metadata(vocab_size):
    """The tokenizer of tests/tiny_models.py, with the image tokens if there is room for them."""
    added = ["<s>", "</s>", "<image>", "<fake_token_around_image>", "<global-img>"]
    added += [f"<unused {token}>" for token in range(261, vocab_size)]
    # A file needs a merge. UTF-8 has neither of the bytes 0xFE and 0xFF, so no text is affected.
    pieces = [piece.replace("\xff", "\xfe\xfe") for piece in sorted(ByteLevel.alphabet())]
    kinds = [TokenType.NORMAL.value] * 256 + [TokenType.CONTROL.value] * (vocab_size - 256)
    return {
        Keys.Tokenizer.MODEL: "gpt2",
        Keys.Tokenizer.PRE: "gpt-2",
        Keys.Tokenizer.LIST: [*pieces, *added][:vocab_size],
        Keys.Tokenizer.MERGES: ["\xfe \xfe"],
        Keys.Tokenizer.TOKEN_TYPE: kinds,
        Keys.Tokenizer.BOS_ID: BOS,
        Keys.Tokenizer.EOS_ID: EOS,
        Keys.Tokenizer.ADD_BOS: True,
        Keys.Tokenizer.CHAT_TEMPLATE: CHAT_TEMPLATE,
    }


def projector_metadata(config):
    vision, keys = config.vision_config, Keys.ClipVision
    return {
        Keys.General.ARCHITECTURE: "clip",
        Keys.Clip.PROJECTOR_TYPE: "idefics3",
        keys.USE_GELU: True,
        keys.IMAGE_SIZE: vision.image_size,
        keys.PREPROC_IMAGE_SIZE: 2 * vision.image_size,
        keys.PATCH_SIZE: vision.patch_size,
        keys.EMBEDDING_LENGTH: vision.hidden_size,
        keys.FEED_FORWARD_LENGTH: vision.intermediate_size,
        keys.PROJECTION_DIM: config.text_config.hidden_size,
        keys.BLOCK_COUNT: vision.num_hidden_layers,
        keys.IMAGE_MEAN: IMAGE_MEAN,
        keys.IMAGE_STD: IMAGE_STD,
        keys.Attention.HEAD_COUNT: vision.num_attention_heads,
        keys.Attention.LAYERNORM_EPS: vision.layer_norm_eps,
        keys.Projector.SCALE_FACTOR: config.scale_factor,
    }
