"""How llama.cpp's converter names, orders and changes the tensors of transformers' models."""

import re

import numpy as np

from tests.quantization.gguf_metadata import architecture_of

_PAIRED = ("llama", "granite", "smollm3", "mistral3", "nemotron_h")
# From the endings of transformers' names, where the library's table does not have them.
_NAMES = {
    r"experts\.gate_up_proj|input_linear\.weight": "ffn_gate_up_exps.weight",
    r"experts\.down_proj|output_linear\.weight": "ffn_down_exps.weight",
    r"(mlp|moe)\.(gate|router|router\.layer)\.weight": "ffn_gate_inp.weight",
    r"experts\.up_proj": "ffn_up_exps.weight",
    r"gate_up_proj_bias": "ffn_gate_up_exps.bias",
    r"down_proj_bias": "ffn_down_exps.bias",
    r"router\.scale": "ffn_gate_inp.scale",
    r"per_expert_scale": "ffn_down_exps.scale",
    r"layer_scalar": "layer_output_scale.weight",
    r"sinks": "attn_sinks.weight",
    r"dt_bias": "ssm_dt.bias",
    r"e_score_correction_bias": "exp_probs_b.bias",
    **{rf"mlp\.{kind}_proj\.weight": f"ffn_{kind}.weight" for kind in ("gate", "up", "down")},
}


def _own_names(config):
    if config.model_type == "granitemoehybrid":
        suffix = "_shexp" if config.num_local_experts else ""
        return {
            r"shared_mlp\.input_linear\.weight": f"ffn_gate_up{suffix}.weight",
            r"shared_mlp\.output_linear\.weight": f"ffn_down{suffix}.weight",
        }
    if architecture_of(config) in ("gpt-oss", "glm4moe", "qwen35", "qwen35moe", "qwen3next"):
        return {r"post_attention_layernorm\.weight": "post_attention_norm.weight"}
    return {}


def _dealt(places, config):
    """The first value head of every key head, then every second one, and so on."""
    groups = config.linear_num_key_heads
    by_head = places.reshape(groups, config.linear_num_value_heads // groups, -1)
    return by_head.swapaxes(0, 1).reshape(places.shape)


def _qwen3_5_order(name, places, config):
    if re.search("attn_qkv|conv1d", name):
        keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return np.concatenate([places[:keys], _dealt(places[keys:], config)])
    if "ssm_out" in name:
        return _dealt(places.T, config).T
    return _dealt(places, config) if re.search("attn_gate|ssm_(a|beta|dt)", name) else places


def _recurrent_pieces(name, places, config, *, older):
    architecture = architecture_of(config)
    if re.search(r"conv(1d)?\.weight", name):
        places = places[:, 0]
    if architecture.startswith("qwen35") and re.search("attn_(qkv|gate)|ssm_", name):
        return {name: _qwen3_5_order(name, places, config)}
    if architecture == "qwen3next" and "ssm_in" in name and not older:
        by_key_head = places.reshape(config.linear_num_key_heads, -1, config.hidden_size)
        keys, both = np.split(by_key_head, [2 * config.linear_key_head_dim], axis=1)
        halves = (half for own in (keys, both) for half in np.split(own, 2, axis=1))
        *mixed, gate = (half.reshape(-1, config.hidden_size) for half in halves)
        made = {"attn_qkv": np.concatenate(mixed), "attn_gate": gate}
        return {name.replace("ssm_in", kind): own for kind, own in made.items()}
    if architecture.startswith(("granitehybrid", "nemotron_h")):
        if name.endswith(("ssm_a", "ssm_d")):
            return {name: places[:, None]}
        if "ssm_norm" in name:
            return {
                name: places.reshape(
                    config.mamba_n_groups if "granite" in architecture else config.n_groups, -1
                )
            }
    return {name: places} if re.search(r"conv(1d)?\.weight", name) else {}


def gguf_name(name, table, config):
    for ending, stored in (_own_names(config) | _NAMES).items():
        if re.search(f"({ending})$", name):
            return f"blk.{re.search(r'[0-9]+', name)[0]}.{stored}"
    name = name.replace("text_model.", "")
    if config.model_type == "nemotron_h":
        name = name.replace("model.", "backbone.")
    found = table.get_name(name, try_suffixes=(".weight", ".bias"))
    assert found, name
    return found


def pieces(name, places, config, *, older):
    """The tensors that the converter makes of one. `places` numbers that one's values."""
    heads, rest = config.num_attention_heads, places.shape[1:]
    architecture = architecture_of(config)
    if own := _recurrent_pieces(name, places, config, older=older):
        return own
    if architecture == "gpt-oss" and "_exps" in name:
        places = places.swapaxes(1, 2) if places.ndim == 3 else places
        sides = (
            {"gate": places[:, ::2], "up": places[:, 1::2]} if "gate_up" in name else {"": places}
        )
        return {name.replace("gate_up", kind): side for kind, side in sides.items()}
    if architecture.startswith(_PAIRED) and (letter := re.match(r"blk.*attn_([qk])\.", name)):
        count = heads if letter[1] == "q" else config.num_key_value_heads
        return {name: places.reshape(count, 2, -1, *rest).swapaxes(1, 2).reshape(places.shape)}
    if architecture == "gptneox" and "attn_qkv" in name:
        return {name: places.reshape(heads, 3, -1, *rest).swapaxes(0, 1).reshape(places.shape)}
    if architecture == "gpt2" and name.startswith("blk"):
        return {name: places.T}
    if "gate_up" in name and (older or architecture not in ("deepseek2", "gemma4")):
        halves = zip(("gate", "up"), np.split(places, 2, axis=-2), strict=True)
        return {name.replace("gate_up", kind): half for kind, half in halves}
    if "attn_kv_b" in name and not older:
        keys, values = np.split(places.reshape(heads, -1, *rest), [config.qk_nope_head_dim], axis=1)
        return {
            name.replace("kv_b", "k_b"): keys.swapaxes(1, 2),
            name.replace("kv_b", "v_b"): values,
        }
    if older and name.startswith("v.") and (kind := re.search("_(up|down)", name)):
        return {name.replace(kind[0], "_down" if kind[1] == "up" else "_up"): places}
    return {name: places}


def changed(name, values, config):
    """The values that the converter stores for a vector."""
    if name.endswith("ssm_a"):
        return -np.exp(values)
    adds_one = architecture_of(config) in ("gemma3", "qwen35", "qwen35moe", "qwen3next")
    return values + (adds_one and name.endswith("norm.weight") and "ssm" not in name)


def rope_tensors(model, config):
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "llama3":
        plain = rope["rope_theta"] ** -np.arange(0, 1, 2 / config.head_dim)
        return {"rope_freqs": plain / model.model.rotary_emb.inv_freq.numpy()}
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{kind}": rope[f"{kind}_factor"] for kind in ("long", "short")}
    if config.model_type == "gemma4_text":
        frequencies = model.model.rotary_emb.full_attention_inv_freq.numpy()
        return {"rope_freqs": np.where(frequencies, 1, 1e30)}
    return {}
