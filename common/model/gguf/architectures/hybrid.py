"""The architectures that may have recurrent layers."""

import math

from common.machine.errors import StartupError
from common.model.gguf.architectures.shared import (
    Config,
    alike,
    by_layer,
    dense_layers,
    grouped_query,
    has,
    heads,
    partly_rotated,
    plain_experts,
    sigmoid_experts,
)
from common.model.gguf.header import Header
from common.model.gguf.metadata import Keys
from common.model.options import FULL, LINEAR

_KV_HEADS = "attention.head_count_kv"  # 0 in a layer that has no attention
_SHARED_SIZE = "expert_shared_feed_forward_length"
_RECURRENCE = ("time_step_rank", "group_count", "state_size", "inner_size", "conv_kernel")


def _recurrence(keys: Keys, *options: str) -> Config:
    """`options` are a family's names for the first five fields of a RecurrenceSpec."""
    count, groups, key_dim, width, taps = (keys.size(f"ssm.{key}") for key in _RECURRENCE)
    if width % count or count % groups:
        raise StartupError(
            f"its ssm.time_step_rank, {count}, does not suit its ssm.inner_size and ssm.group_count"
        )
    return dict(zip(options, (count, groups, key_dim, width // count, taps), strict=True))


def qwen3_5(keys: Keys, header: Header, mlp_size: int = 0) -> Config:
    # These share the frequencies among an image's axes. In text, every axis has the same position.
    keys.ignore("rope.dimension_sections")
    options = ("num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim")
    config = partly_rotated(keys, header, mlp_size) | {
        **_recurrence(keys, *(f"linear_{own}" for own in (*options, "conv_kernel_dim"))),
        "model_type": "qwen3_5_text",
        "full_attention_interval": keys.size("full_attention_interval", 4),
    }
    if "attention.recurrent_layers" in keys:
        flags = by_layer(keys, "attention.recurrent_layers")
        config["layer_types"] = [LINEAR if is_recurrent else FULL for is_recurrent in flags]
    return config


def qwen3_5_moe(keys: Keys, header: Header) -> Config:
    expert_size = keys.size("expert_feed_forward_length")
    mlp_size = keys.size("feed_forward_length", 0) or expert_size  # unless no layer has an MLP
    return qwen3_5(keys, header, mlp_size) | {
        **plain_experts(keys),
        "model_type": "qwen3_5_moe_text",
        "moe_intermediate_size": expert_size,
        "shared_expert_intermediate_size": keys.size(_SHARED_SIZE),
        "mlp_only_layers": dense_layers(keys, header),
    }


def qwen3_next(keys: Keys, header: Header) -> Config:
    return qwen3_5_moe(keys, header) | {"model_type": "qwen3_next"}


def _granite(keys: Keys, header: Header) -> Config:
    config = grouped_query(
        keys, header, kv_heads=alike(keys, _KV_HEADS) if _KV_HEADS in keys else 0
    )
    config |= {
        "attention_multiplier": keys.number("attention.scale", 1 / math.sqrt(config["head_dim"])),
        "embedding_multiplier": keys.number("embedding_scale", 1),
        "residual_multiplier": keys.number("residual_scale", 1),
    }
    if keys.size("expert_count", 0):
        return config | plain_experts(keys) | {"model_type": "granitemoe"}
    return config | {"model_type": "granite"}


def _granite4(keys: Keys, config: Config, *, has_rope: bool) -> Config:
    kinds = [FULL if count else LINEAR for count in by_layer(keys, _KV_HEADS, 1)]
    return config | {
        "model_type": "granitemoehybrid",
        "layer_types": kinds,
        "position_embedding_type": "rope" if has_rope else "nope",
        "shared_intermediate_size": keys.size(_SHARED_SIZE, 0) or config["intermediate_size"],
    }


def granite(keys: Keys, header: Header) -> Config:
    """The converter gives this architecture to a Granite 4 that has no Mamba layer, too."""
    keys.choice("rope.scaling.finetuned", True)  # here, false means that there is no rope
    config = _granite(keys, header) | {"logits_scaling": keys.number("logit_scale")}
    if "ssm.inner_size" not in keys and not has(header, "ffn_up_shexp.weight"):
        return config
    keys.ignore(*(f"ssm.{key}" for key in _RECURRENCE))
    return _granite4(keys, config, has_rope=True)


def granite_hybrid(keys: Keys, header: Header) -> Config:
    has_rope = keys.choice("rope.scaling.finetuned", True, False)
    options = ("n_heads", "n_groups", "d_state", "d_head", "d_conv")
    config = _granite(keys, header) | _recurrence(keys, *(f"mamba_{own}" for own in options))
    expansion, rest = divmod(keys.size("ssm.inner_size"), config["hidden_size"])
    if rest:
        raise StartupError("its ssm.inner_size is not a multiple of its embedding_length")
    return _granite4(keys, config, has_rope=has_rope) | {
        "logits_scaling": keys.number("logit_scale", 1),
        "mamba_expand": expansion,
        "mamba_proj_bias": has(header, "ssm_in.bias"),
        "mamba_conv_bias": has(header, "ssm_conv1d.bias"),
    }


def _nemotron_experts(keys: Keys) -> Config:
    return sigmoid_experts(keys) | {
        "moe_shared_expert_intermediate_size": keys.size(_SHARED_SIZE),
        "moe_latent_size": keys.size("moe_latent_size", 0),
    }


def nemotron_h(keys: Keys, header: Header) -> Config:
    """A layer with neither KV heads nor a feed-forward is a Mamba layer."""
    keys.ignore("rope.dimension_count", "rope.freq_base", "rope.scaling.finetuned")  # it has none
    config = heads(keys, header, alike(keys, "feed_forward_length"), alike(keys, _KV_HEADS))
    has_experts = keys.size("expert_count", 0)
    fed = "moe" if has_experts else "mlp"
    layers = zip(by_layer(keys, _KV_HEADS), by_layer(keys, "feed_forward_length"), strict=True)
    options = ("mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim", "conv_kernel")
    rms_eps = keys.number("attention.layer_norm_rms_epsilon", 0)
    return config | {
        **_recurrence(keys, *options),
        **(_nemotron_experts(keys) if has_experts else {}),
        "model_type": "nemotron_h",
        "layers_block_type": [FULL if kv else fed if size else LINEAR for kv, size in layers],
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon", rms_eps or None),
        "use_bias": has(header, "ssm_in.bias"),
        "use_conv_bias": has(header, "ssm_conv1d.bias"),
    }


def lfm2(keys: Keys, header: Header) -> Config:
    config = grouped_query(keys, header, kv_heads=alike(keys, _KV_HEADS))
    return config | {
        "model_type": "lfm2",
        "layer_types": [FULL if count else "conv" for count in by_layer(keys, _KV_HEADS)],
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "conv_bias": has(header, "shortconv.conv.bias"),
    }
