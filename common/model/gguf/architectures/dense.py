"""Llama, GPT, and the architectures that change a few things in their attention."""

import math

from common.machine.errors import StartupError
from common.model.gguf.architectures.shared import (
    Config,
    by_layer,
    grouped_query,
    has,
    partly_rotated,
    plain_experts,
    rotated_share,
    sizes,
    windowed,
    windows,
)
from common.model.gguf.header import Header
from common.model.gguf.metadata import Keys
from common.model.gguf.rope import local_rope, long_rope, rope_parameters
from common.model.options import FULL, SLIDING, yarn_gain


def llama(keys: Keys, header: Header) -> Config:
    config = windowed(keys, header)
    if keys.size("expert_count", 0):
        return config | plain_experts(keys) | {"model_type": "mixtral"}
    return config | {"model_type": "mistral" if config["sliding_window"] else "llama"}


def qwen2(keys: Keys, header: Header) -> Config:
    return windowed(keys, header) | {"model_type": "qwen2"}


def qwen3(keys: Keys, header: Header) -> Config:
    return windowed(keys, header) | {"model_type": "qwen3"}


def gpt2(keys: Keys, header: Header) -> Config:
    config = sizes(keys, header)
    keys.choice("attention.head_count_kv", config["num_attention_heads"])
    return config | {
        "model_type": "gpt2",
        "n_embd": config["hidden_size"],
        "n_inner": config["intermediate_size"],
        "n_layer": config["num_hidden_layers"],
        "n_head": config["num_attention_heads"],
        "n_positions": config["max_position_embeddings"],
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
    }


def gpt_neox(keys: Keys, header: Header) -> Config:
    config = sizes(keys, header)
    keys.choice("attention.head_count_kv", config["num_attention_heads"])
    width = max(config["hidden_size"] // config["num_attention_heads"], 1)
    rotated, share = rotated_share(keys, width)
    rope = rope_parameters(keys, header, rotated)
    return config | {
        "model_type": "gpt_neox",
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
        "use_parallel_residual": keys.choice("use_parallel_residual", True, False),
        "attention_bias": has(header, "attn_output.bias"),
        "rope_parameters": rope | share,
    }


def smollm3(keys: Keys, header: Header) -> Config:
    config = grouped_query(keys, header) | {"model_type": "smollm3"}
    if "attention.rope_pattern" in keys:  # otherwise, every fourth layer has no rope
        config["no_rope_layers"] = by_layer(keys, "attention.rope_pattern")
    return config


def olmo(keys: Keys, header: Header) -> Config:
    # Earlier converters wrote YaRN's own gain under the key that is meant for a further one.
    gain = keys.number("rope.scaling.attn_factor", 1)
    usual = yarn_gain(keys.number("rope.scaling.factor", 1), 1)
    is_yarns = math.isclose(gain, usual, rel_tol=1e-6)
    config = grouped_query(keys, header, gain=gain if is_yarns else 1) | windows(keys, 4)
    if not config["sliding_window"]:
        return config | {"model_type": "olmo2"}
    rope = config["rope_parameters"]
    ropes = {FULL: rope, SLIDING: local_rope(keys, rope["rope_theta"])}
    return config | {"model_type": "olmo3", "rope_parameters": ropes}


def phi3(keys: Keys, header: Header) -> Config:
    is_long = has(header, "rope_factors_long.weight")
    gain = keys.number("rope.scaling.attn_factor", 1) if is_long else 1
    config = partly_rotated(keys, header, gain=gain)
    if "rope_type" in config["rope_parameters"]:
        raise StartupError("it has a rope.scaling.factor or rope_freqs, which Phi-3 does not use")
    if is_long:
        config["rope_parameters"] |= long_rope(
            keys, header, rotated_share(keys, config["head_dim"])[0], gain
        )
    window = keys.size("attention.sliding_window", 0)
    return config | {"model_type": "phi3", "sliding_window": window}


def mistral3(keys: Keys, header: Header) -> Config:
    config = grouped_query(keys, header)
    rope = config["rope_parameters"]
    # Unlike DeepSeek's files, these have mscale_all_dim itself. llama.cpp takes mscale to be 1.
    if weight := keys.number("rope.scaling.yarn_log_multiplier", 0):
        rope |= {"mscale": 1, "mscale_all_dim": weight}
    rope["llama_4_scaling_beta"] = keys.number("attention.temperature_scale", 0)
    if rope["llama_4_scaling_beta"]:
        rope["original_max_position_embeddings"] = keys.size("rope.scaling.original_context_length")
    return config | {"model_type": "ministral3"}
