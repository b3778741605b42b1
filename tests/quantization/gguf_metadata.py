"""The GGUF metadata of a transformers config, under the gguf package's own names for the keys."""

from gguf import Keys, TokenType
from tokenizers.pre_tokenizers import ByteLevel

from tests.tiny_models import BOS, CHAT_TEMPLATE, EOS

ARCHITECTURES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "granite", "granitemoe", "gpt2")},
    **dict.fromkeys(("mistral", "mixtral"), "llama"),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), "deepseek2"),
    "qwen3_moe": "qwen3moe",
    "gpt_neox": "gptneox",
}
IMAGE_MEAN, IMAGE_STD = [0.5, 0.4, 0.3], [0.5, 0.6, 0.4]
_COPIED = {
    Keys.LLM.BLOCK_COUNT: "num_hidden_layers",
    Keys.LLM.CONTEXT_LENGTH: "max_position_embeddings",
    Keys.LLM.EMBEDDING_LENGTH: "hidden_size",
    Keys.LLM.FEED_FORWARD_LENGTH: "intermediate_size n_inner",
    Keys.LLM.USE_PARALLEL_RESIDUAL: "use_parallel_residual",
    Keys.LLM.EXPERT_COUNT: "num_local_experts num_experts n_routed_experts",
    Keys.LLM.EXPERT_USED_COUNT: "num_experts_per_tok",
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
    Keys.Attention.LAYERNORM_RMS_EPS: "rms_norm_eps",
    Keys.Attention.LAYERNORM_EPS: "layer_norm_eps layer_norm_epsilon",
    Keys.Attention.SLIDING_WINDOW: "sliding_window",
    Keys.Attention.Q_LORA_RANK: "q_lora_rank",
    Keys.Attention.KV_LORA_RANK: "kv_lora_rank",
}


def _rope(config):
    rope = getattr(config, "rope_parameters", None) or {}
    keys = {Keys.Rope.FREQ_BASE: rope.get("rope_theta")}
    if share := rope.get("partial_rotary_factor"):
        width = config.hidden_size // config.num_attention_heads
        keys[Keys.Rope.DIMENSION_COUNT] = int(share * width)
    if rope.get("rope_type") in ("yarn", "linear"):
        keys |= {
            Keys.Rope.SCALING_TYPE: rope["rope_type"],
            Keys.Rope.SCALING_FACTOR: rope["factor"],
            Keys.Rope.SCALING_ORIG_CTX_LEN: rope.get("original_max_position_embeddings"),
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


def model_metadata(config, *, older):
    architecture = ARCHITECTURES[config.model_type]
    keys = {
        key: next((getattr(config, name) for name in names.split() if hasattr(config, name)), None)
        for key, names in _COPIED.items()
    }
    keys |= _rope(config) | (_latent(config, older) if architecture == "deepseek2" else {})
    if architecture in ("gpt2", "gptneox"):
        del keys[Keys.Attention.HEAD_COUNT_KV]
    if keys[Keys.Attention.SLIDING_WINDOW] and (kinds := getattr(config, "layer_types", None)):
        keys[Keys.Attention.SLIDING_WINDOW_PATTERN] = [own == "sliding_attention" for own in kinds]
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
