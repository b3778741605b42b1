"""Gemma 3 and Gemma 4."""

import math

from common.machine.errors import StartupError
from common.model.gguf.architectures.shared import (
    WIDEST_HEAD,
    Config,
    by_layer,
    grouped_query,
    layer_count,
    plain_experts,
    windows,
)
from common.model.gguf.header import Header
from common.model.gguf.metadata import Keys
from common.model.gguf.rope import local_rope
from common.model.options import FULL, SLIDING

_LAYERS_OF_27B = 62
_UNROTATED = 1e29  # a divisor above this stands for a frequency of zero


def _gemma(keys: Keys, header: Header, mlp_size: int = 0, kv_heads: int = 0) -> Config:
    config = grouped_query(keys, header, mlp_size, kv_heads) | windows(keys, 6)
    return config | {
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: local_rope(keys, 10_000)},
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0),
    }


def gemma3(keys: Keys, header: Header) -> Config:
    config = _gemma(keys, header)
    # The file does not say how queries are scaled, so llama.cpp too goes by the model's size.
    scalar = config["head_dim"]
    if config["num_hidden_layers"] == _LAYERS_OF_27B:
        scalar = config["hidden_size"] // config["num_attention_heads"]
    return config | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}


def _proportional(rope: Config) -> Config:
    """The converter stops the slower frequencies by dividing them by a huge number."""
    divisors = rope.get("divisors", [])
    turning = [divisor for divisor in divisors if divisor < _UNROTATED]
    if len(set(turning)) != 1 or divisors[: len(turning)] != turning:
        return rope
    return {
        "rope_type": "proportional",
        "rope_theta": rope["rope_theta"],
        "factor": turning[0],
        "partial_rotary_factor": math.nextafter(len(turning) / len(divisors), math.inf),
    }


def _gemma4_heads(keys: Keys, config: Config, kv_heads: list[int]) -> Config:
    """The plain keys are for full attention, and those that end in `_swa` for the other layers."""
    local = keys.size("attention.key_length_swa", most=WIDEST_HEAD)
    keys.choice("attention.value_length_swa", local)
    keys.choice("rope.dimension_count_swa", local)
    widths = {FULL: config["head_dim"], SLIDING: local}
    return {
        str(layer): {"head_dim": widths[kind], "num_key_value_heads": count}
        for layer, (kind, count) in enumerate(zip(config["layer_types"], kv_heads, strict=True))
    }


def _gemma4_experts(keys: Keys) -> Config:
    if not keys.size("expert_count", 0):
        keys.ignore("expert_used_count", "expert_feed_forward_length")
        return {}
    config = plain_experts(keys)
    return {
        "enable_moe_block": True,
        "num_experts": config["num_local_experts"],
        "top_k_experts": config["num_experts_per_tok"],
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
    }


def gemma4(keys: Keys, header: Header) -> Config:
    mlp_sizes = by_layer(keys, "feed_forward_length")
    kv_heads = by_layer(keys, "attention.head_count_kv")
    config = _gemma(keys, header, mlp_sizes[0], kv_heads[0])
    if (kinds := config["layer_types"])[-1] != FULL:
        raise StartupError("its attention.sliding_window_pattern must end with full attention")
    ropes, first_full = config["rope_parameters"], f"blk.{kinds.index(FULL)}"
    values = (f"{first_full}.attn_{letters}.weight" for letters in ("v", "qkv"))
    return config | {
        **_gemma4_experts(keys),
        "model_type": "gemma4_text",
        "rope_parameters": ropes | {FULL: _proportional(ropes[FULL])},
        "per_layer_config": _gemma4_heads(keys, config, kv_heads),
        "attention_k_eq_v": header.tensors.keys().isdisjoint(values),
        "num_kv_shared_layers": keys.size("attention.shared_kv_layers", 0, layer_count(keys) - 1),
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
    }
