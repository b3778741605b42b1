"""From each architecture's GGUF metadata to the config.json of its family."""

import math
from collections.abc import Callable
from typing import Any

from gguf import ExpertGatingFuncType

from common.machine.errors import StartupError
from common.model.gguf.header import Header
from common.model.gguf.metadata import Keys
from common.model.gguf.rope import rope_parameters

Config = dict[str, Any]

MOST_LAYERS = 1024
_MOST_EXPERTS = 4096
_WIDEST_HEAD = 4096
# Keys that change nothing, or that only repeat what the tensors' shapes say.
_INERT = ("vocab_size", "tensor_data_layout", "expert_shared_feed_forward_length")


def _has(header: Header, suffix: str) -> bool:
    return any(name.endswith(suffix) for name in header.tensors)


def _sizes(keys: Keys, header: Header) -> Config:
    if "token_embd.weight" not in header.tensors:
        raise StartupError("it lacks the tensor token_embd.weight")
    # The last blocks may be for predicting further tokens, which kvrelay does not use.
    blocks = keys.size("block_count", most=MOST_LAYERS)
    return {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": keys.size("embedding_length"),
        "intermediate_size": keys.size("feed_forward_length"),
        "num_hidden_layers": blocks - keys.size("nextn_predict_layers", 0, most=blocks - 1),
        "num_attention_heads": keys.size("attention.head_count"),
        "max_position_embeddings": keys.size("context_length"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }


def _grouped_query(keys: Keys, header: Header) -> Config:
    config = _sizes(keys, header)
    heads = config["num_attention_heads"]
    width = keys.size("attention.key_length", max(config["hidden_size"] // heads, 1), _WIDEST_HEAD)
    keys.choice("attention.value_length", width)
    keys.choice("rope.dimension_count", width)
    return config | {
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": width,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": _has(header, "attn_output.bias"),
        "rope_parameters": rope_parameters(keys, header, width),
    }


def _windowed(keys: Keys, header: Header) -> Config:
    config: Config = _grouped_query(keys, header) | {"sliding_window": None}
    if not (window := keys.size("attention.sliding_window", 0)):
        return config
    count = config["num_hidden_layers"]
    pattern = keys.get(
        "attention.sliding_window_pattern",
        0,
        "a period, or a flag for each layer",
        lambda own: len(own) == count if isinstance(own, list) else type(own) is int,
    )
    if not isinstance(pattern, list):  # the last layer of each period sees everything
        pattern = [not pattern or (layer + 1) % pattern for layer in range(count)]
    kinds = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    return config | {"use_sliding_window": True, "sliding_window": window, "layer_types": kinds}


def _experts(keys: Keys) -> Config:
    count = keys.size("expert_count", most=_MOST_EXPERTS)
    used = keys.size("expert_used_count", most=count)
    return {"num_local_experts": count, "num_experts_per_tok": used}


def _plain_experts(keys: Keys) -> Config:
    keys.choice("expert_weights_norm", True)
    keys.choice("expert_weights_scale", 1.0, 0.0)
    keys.choice("expert_gating_func", ExpertGatingFuncType.SOFTMAX.value, 0)
    return _experts(keys)


def _llama(keys: Keys, header: Header) -> Config:
    config = _windowed(keys, header)
    if keys.size("expert_count", 0):
        return config | _plain_experts(keys) | {"model_type": "mixtral"}
    return config | {"model_type": "mistral" if config["sliding_window"] else "llama"}


def _qwen2(keys: Keys, header: Header) -> Config:
    return _windowed(keys, header) | {"model_type": "qwen2"}


def _qwen3(keys: Keys, header: Header) -> Config:
    return _windowed(keys, header) | {"model_type": "qwen3"}


def _qwen3_moe(keys: Keys, header: Header) -> Config:
    config = _windowed(keys, header) | _plain_experts(keys)
    layers = range(config["num_hidden_layers"])
    usual_size = config["intermediate_size"] // config["num_experts_per_tok"]
    return config | {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": keys.size("expert_feed_forward_length", usual_size),
        "norm_topk_prob": True,
        "mlp_only_layers": [at for at in layers if f"blk.{at}.ffn_up.weight" in header.tensors],
    }


def _granite(keys: Keys, header: Header) -> Config:
    keys.choice("rope.scaling.finetuned", True)  # here, false means that there is no rope
    config = _grouped_query(keys, header)
    config |= {
        "attention_multiplier": keys.number("attention.scale", 1 / math.sqrt(config["head_dim"])),
        "embedding_multiplier": keys.number("embedding_scale", 1),
        "residual_multiplier": keys.number("residual_scale", 1),
        "logits_scaling": keys.number("logit_scale"),
    }
    if keys.size("expert_count", 0):
        return config | _plain_experts(keys) | {"model_type": "granitemoe"}
    return config | {"model_type": "granite"}


def _gpt2(keys: Keys, header: Header) -> Config:
    config = _sizes(keys, header)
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


def _gpt_neox(keys: Keys, header: Header) -> Config:
    config = _sizes(keys, header)
    keys.choice("attention.head_count_kv", config["num_attention_heads"])
    width = max(config["hidden_size"] // config["num_attention_heads"], 1)
    rotated = keys.size("rope.dimension_count", width, most=width)
    share = math.nextafter(rotated / width, math.inf)  # its product with the width is rounded down
    rope = rope_parameters(keys, header, rotated)
    return config | {
        "model_type": "gpt_neox",
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
        "use_parallel_residual": keys.choice("use_parallel_residual", True, False),
        "attention_bias": _has(header, "attn_output.bias"),
        "rope_parameters": rope | {"partial_rotary_factor": share},
    }


def _deepseek_routing(keys: Keys, header: Header) -> Config:
    config = _experts(keys)
    count, groups = config["num_local_experts"], keys.size("expert_group_count", 0) or 1
    used_groups = keys.size("expert_group_used_count", 0, most=groups) or groups
    if count % groups or count // groups * used_groups < config["num_experts_per_tok"]:
        raise StartupError(f"its expert_group_count, {groups}, does not suit its experts")
    # Some converters leave out the function. Only sigmoid routing has a bias.
    sigmoid, softmax = ExpertGatingFuncType.SIGMOID.value, ExpertGatingFuncType.SOFTMAX.value
    function = keys.choice("expert_gating_func", 0, softmax, sigmoid)
    is_v3 = function == sigmoid if function else _has(header, "exp_probs_b.bias")
    return config | {
        "model_type": "deepseek_v3" if is_v3 else "deepseek_v2",
        "n_routed_experts": count,
        "n_shared_experts": keys.size("expert_shared_count", 0),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "first_k_dense_replace": keys.size("leading_dense_block_count", 0, most=MOST_LAYERS),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1),
        "norm_topk_prob": keys.choice("expert_weights_norm", False, *[True] * is_v3),
        "topk_method": "group_limited_greedy" if groups > 1 else "greedy",
        "n_group": groups,
        "topk_group": used_groups,
    }


def _deepseek(keys: Keys, header: Header) -> Config:
    # Where attn_kv_b is split in two, the plain keys describe the latent as one wide head.
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    keys.ignore("attention.head_count_kv", "attention.key_length", "attention.value_length")
    rope_dim = keys.size("rope.dimension_count", most=_WIDEST_HEAD)
    rope = rope_parameters(keys, header, rope_dim)
    # The file has a tenth of mscale_all_dim. Like llama.cpp, we take mscale to be the same.
    if weight := round(10 * keys.number("rope.scaling.yarn_log_multiplier", 0), 6):
        rope |= {"mscale": weight, "mscale_all_dim": weight}
    return _sizes(keys, header) | {
        **_deepseek_routing(keys, header),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "q_lora_rank": keys.size("attention.q_lora_rank", 0),
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": keys.size(f"attention.key_length{suffix}") - rope_dim,
        "v_head_dim": keys.size(f"attention.value_length{suffix}"),
        "rope_parameters": rope,
    }


ARCHITECTURES: dict[str, Callable[[Keys, Header], Config]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "granite": _granite,
    "granitemoe": _granite,
    "gpt2": _gpt2,
    "gptneox": _gpt_neox,
    "deepseek2": _deepseek,
}


def architecture_of(header: Header) -> str:
    name, kind = (header.metadata.get(f"general.{key}") for key in ("architecture", "type"))
    if kind == "adapter" or "adapter.type" in header.metadata:
        raise StartupError("it is a LoRA adapter; merge it into its model with llama-export-lora")
    if kind == "imatrix":
        raise StartupError("it is an importance matrix, not a model")
    if name == "clip":
        raise StartupError("it is an mmproj file; give the language model's file, which finds it")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise StartupError(
            f"the {name!r:.60} architecture is not supported; from GGUF files, kvrelay serves: "
            + ", ".join(ARCHITECTURES)
        )
    return name


def read_config(header: Header) -> Config:
    """Refuses by name any key of the architecture's that it does not follow."""
    architecture = architecture_of(header)
    keys = Keys(header.metadata, f"{architecture}.")
    config = ARCHITECTURES[architecture](keys, header)
    keys.choice("attention.causal", True)
    keys.ignore(*_INERT)
    keys.refuse_unread()
    Keys(header.metadata, "prism.").refuse_unread()  # weights that need their inputs rotated
    return config
