"""The keys that many architectures have in common."""

import math
from typing import Any

from gguf import ExpertGatingFuncType

from common.machine.errors import StartupError
from common.model.gguf.header import Header
from common.model.gguf.metadata import Keys
from common.model.gguf.rope import rope_parameters
from common.model.options import FULL, SLIDING

Config = dict[str, Any]

MOST_LAYERS = 1024
WIDEST_HEAD = 4096
_MOST_EXPERTS = 4096


def has(header: Header, suffix: str) -> bool:
    return any(name.endswith(suffix) for name in header.tensors)


def layer_count(keys: Keys) -> int:
    # The last blocks may be for predicting further tokens, which kvrelay does not use.
    blocks = keys.size("block_count", most=MOST_LAYERS)
    return blocks - keys.size("nextn_predict_layers", 0, most=blocks - 1)


def by_layer(keys: Keys, key: str, default: Any = None) -> list[int]:
    """A key that has one count or flag for all the layers, or a list of them."""
    blocks = keys.size("block_count", most=MOST_LAYERS)
    return keys.counts(key, blocks, default)[: layer_count(keys)]


def alike(keys: Keys, key: str) -> int:
    """The count that all layers share, apart from those that have none."""
    if len(counts := set(by_layer(keys, key)) - {0}) != 1:
        raise StartupError(
            f"its {keys.prefix}{key} has the counts {sorted(counts)} besides 0; kvrelay needs one"
        )
    return counts.pop()


def sizes(keys: Keys, header: Header, mlp_size: int = 0) -> Config:
    """`mlp_size` is for architectures in which feed_forward_length is not one number."""
    if "token_embd.weight" not in header.tensors:
        raise StartupError("it lacks the tensor token_embd.weight")
    return {
        "num_hidden_layers": layer_count(keys),
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": keys.size("embedding_length"),
        "intermediate_size": mlp_size or keys.size("feed_forward_length"),
        "num_attention_heads": keys.size("attention.head_count"),
        "max_position_embeddings": keys.size("context_length"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }


def heads(keys: Keys, header: Header, mlp_size: int = 0, kv_heads: int = 0) -> Config:
    """The sizes and the attention heads. Any that the caller has read is not read again."""
    config = sizes(keys, header, mlp_size)
    count = config["num_attention_heads"]
    width = keys.size("attention.key_length", max(config["hidden_size"] // count, 1), WIDEST_HEAD)
    keys.choice("attention.value_length", width)
    return config | {
        "num_key_value_heads": kv_heads or keys.size("attention.head_count_kv", count),
        "head_dim": width,
        "attention_bias": has(header, "attn_output.bias"),
    }


def grouped_query(
    keys: Keys, header: Header, mlp_size: int = 0, kv_heads: int = 0, gain: float = 1.0
) -> Config:
    """`gain` is as in `rope_parameters`."""
    config = heads(keys, header, mlp_size, kv_heads)
    keys.choice("rope.dimension_count", width := config["head_dim"])
    return config | {
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(keys, header, width, gain),
    }


def rotated_share(keys: Keys, width: int) -> tuple[int, Config]:
    """How many of a head's dimensions rope rotates, and the option that says so."""
    rotated = keys.size("rope.dimension_count", width, most=width)
    share = math.nextafter(rotated / width, math.inf)  # its product with the width is rounded down
    return rotated, {"partial_rotary_factor": share}


def partly_rotated(keys: Keys, header: Header, mlp_size: int = 0, gain: float = 1.0) -> Config:
    config = heads(keys, header, mlp_size)
    rotated, share = rotated_share(keys, config["head_dim"])
    return config | {
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(keys, header, rotated, gain) | share,
    }


def windows(keys: Keys, period: int = 0) -> Config:
    """`period` is the architecture's own pattern, for files that give none."""
    count = layer_count(keys)
    if not (window := keys.size("attention.sliding_window", 0)):
        return {"sliding_window": None, "layer_types": [FULL] * count}
    pattern = keys.get(
        "attention.sliding_window_pattern",
        period,
        "a period, or a flag for each layer",
        lambda own: len(own) == count if isinstance(own, list) else type(own) is int,
    )
    if not isinstance(pattern, list):  # the last layer of each period sees everything
        pattern = [not pattern or (layer + 1) % pattern for layer in range(count)]
    kinds = [SLIDING if slides else FULL for slides in pattern]
    return {"use_sliding_window": True, "sliding_window": window, "layer_types": kinds}


def windowed(keys: Keys, header: Header) -> Config:
    return grouped_query(keys, header) | windows(keys)


def dense_layers(keys: Keys, header: Header) -> list[int]:
    return [at for at in range(layer_count(keys)) if f"blk.{at}.ffn_up.weight" in header.tensors]


def experts(keys: Keys) -> Config:
    count = keys.size("expert_count", most=_MOST_EXPERTS)
    used = keys.size("expert_used_count", most=count)
    return {"num_local_experts": count, "num_experts_per_tok": used}


def plain_experts(keys: Keys) -> Config:
    keys.choice("expert_weights_norm", True)
    keys.choice("expert_weights_scale", 1.0, 0.0)
    keys.choice("expert_gating_func", ExpertGatingFuncType.SOFTMAX.value, 0)
    return experts(keys)


def grouped_experts(keys: Keys) -> Config:
    config = experts(keys)
    count, groups = config["num_local_experts"], keys.size("expert_group_count", 0) or 1
    used_groups = keys.size("expert_group_used_count", 0, most=groups) or groups
    if count % groups or count // groups * used_groups < config["num_experts_per_tok"]:
        raise StartupError(f"its expert_group_count, {groups}, does not suit its experts")
    return config | {
        "n_routed_experts": count,
        "n_shared_experts": keys.size("expert_shared_count", 0),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1),
        "n_group": groups,
        "topk_group": used_groups,
    }


def sigmoid_experts(keys: Keys, *, normalized: bool = False) -> Config:
    """`normalized` is for files that do not say."""
    keys.choice("expert_gating_func", ExpertGatingFuncType.SIGMOID.value, 0)
    is_normalized = keys.choice("expert_weights_norm", normalized, not normalized)
    return grouped_experts(keys) | {"norm_topk_prob": is_normalized}
