"""Checkpoints as their makers publish them, where that differs from a tiny family's own form."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from common.cluster.settings import EngineSettings, ModelSettings, ShardSettings, WorkerSettings
from common.engine.ops.reference import TorchOps
from common.machine.errors import StartupError
from common.model.families import read_spec
from common.model.plans import choose_grid
from common.worker.loading import load_model
from tests.engine.decoders import (
    KERNELS,
    load_decoder,
    logits_after,
    native_ops,
    random_tokens,
    rms,
    same_bits,
)
from tests.engine.test_accuracy import transformers_logits
from tests.tiny_families import FAMILIES, save_tiny, tiny_config

TOKENS, ENDS = random_tokens(60), [1, 21, 60]


def exact_logits(folder):
    return logits_after(load_decoder(folder, TorchOps("float32", 1)), TOKENS, ENDS)


def copy_with(folder, other, tensors, config):
    shutil.copytree(folder, other, ignore=shutil.ignore_patterns("cache"))
    save_file(tensors, other / "model.safetensors", {"format": "pt"})
    (other / "config.json").write_text(json.dumps(config))
    return other


@pytest.mark.parametrize(
    ("wrapper", "family", "prefix"),
    [
        ("mistral3", "ministral3", "language_model.model."),
        ("gemma4", "gemma4_text", "model.language_model."),
    ],
)
def test_text_model_of_a_multimodal_checkpoint_is_served(tmp_path, wrapper, family, prefix):
    folder = save_tiny(family, tmp_path / "text")
    tensors = load_file(folder / "model.safetensors") | {"vision_tower.weight": torch.ones(2)}
    tensors = {name.replace("model.", prefix, 1): values for name, values in tensors.items()}
    config = {
        "model_type": wrapper,
        "text_config": json.loads((folder / "config.json").read_text()),
    }
    whole = copy_with(folder, tmp_path / "whole", tensors, config)
    assert same_bits(exact_logits(whole), exact_logits(folder))


def test_mxfp4_experts_have_the_values_that_transformers_gives_them(tmp_path):
    folder, chance = save_tiny("gpt_oss", tmp_path / "floats"), torch.Generator().manual_seed(0)
    floats, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    packed = dict(floats)
    for name in [name for name in floats if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        shape, options = (
            (experts, outputs, inputs // 32),
            {"dtype": torch.uint8, "generator": chance},
        )
        blocks, scales = (
            torch.randint(256, (*shape, 16), **options),
            torch.randint(121, 124, shape, **options),
        )
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    expected = transformers_logits(
        copy_with(folder, tmp_path / "expanded", floats, config), TOKENS, ENDS
    )
    config["quantization_config"] = {"quant_method": "mxfp4"}
    folder = copy_with(folder, tmp_path / "packed", packed, config)

    assert np.abs(exact_logits(folder) - expected).max() < 1e-4
    first, *others = (
        logits_after(load_decoder(folder, native_ops(own)), TOKENS, ENDS) for own in KERNELS
    )
    assert np.median(rms(first - expected) / rms(expected)) < 0.03
    assert all(same_bits(first, other) for other in others)


def test_longrope_is_fixed_by_max_model_len_and_is_in_the_fingerprint(tmp_path):
    folder, fingerprints = save_tiny("phi3", tmp_path / "phi"), []
    short = transformers_logits(folder, TOKENS, ENDS)
    for length, is_short in ((64, True), (128, True), (129, False)):
        engine = EngineSettings(kv_cache_memory="1MiB", cache_dir=str(tmp_path), threads=1)
        loaded = load_model(
            WorkerSettings(
                ModelSettings(str(folder), max_model_len=length),
                engine,
                ShardSettings(),
                samples=False,
            )
        )
        found = logits_after(loaded.decoder, TOKENS, ENDS)
        assert (rms(found - short)[-1] < 0.03 * rms(short)[-1]) == is_short
        fingerprints.append(loaded.identity.system_fingerprint)
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


_SIZES = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
# As transformers 4 and the makers' own code wrote them.
OLDER_CONFIGS = {
    "gemma3_text": {
        "rope_theta": 5e5,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 3,
    },
    "gemma4_text": {
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "vocab_size_per_layer_input": 99,
    },
    "olmo3": {"rope_theta": 500_000, "rope_scaling": _YARN, "sliding_window": 20},
    "smollm3": {"rope_theta": 5e6, "no_rope_layers": [1, 1, 0, 1, 1, 0]},
    "phi3": {
        "rope_scaling": {"type": "su", "short_factor": [1] * 6, "long_factor": [2] * 6},
        "partial_rotary_factor": 0.75,
        "max_position_embeddings": 8192,
    },
    "glm4_moe": FAMILIES["glm4_moe"]
    | {
        "n_shared_experts": 1,
        "partial_rotary_factor": 0.5,
        "rope_theta": 1e6,
        "max_position_embeddings": 99,
    },
    "minimax_m2": {"max_position_embeddings": 99}
    | {key: own for key, own in FAMILIES["minimax_m2"].items() if key != "partial_rotary_factor"},
    "qwen3_next": FAMILIES["qwen3_next"] | {"partial_rotary_factor": 0.5, "rope_theta": 1e7},
    "granitemoehybrid": FAMILIES["granitemoehybrid"]
    | {"num_hidden_layers": 3, "position_embedding_type": "nope"},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "nemotron_h": FAMILIES["nemotron_h"],
    "lfm2": {"block_ff_dim": 6656, "full_attn_idxs": [2, 5], "max_position_embeddings": 99},
}


@pytest.mark.parametrize("family", OLDER_CONFIGS)
def test_older_config_means_what_it_means_to_transformers(family):
    older = _SIZES | OLDER_CONFIGS[family]
    newer = AutoConfig.for_model(family, **json.loads(json.dumps(older))).to_json_string(False)
    assert read_spec({"model_type": family, **older}) == read_spec(json.loads(newer))


@pytest.mark.parametrize(
    ("family", "lacking"),
    [
        ("gemma2", "a soft cap on attention's scores"),
        ("t5", "an encoder with cross-attention"),
        ("jamba", "Mamba-1 layers"),
        ("llama4", "chunked attention"),
        ("cohere", "a function that reads its config.json"),
    ],
)
def test_refusal_says_what_is_lacking(family, lacking):
    with pytest.raises(StartupError, match=f"'{family}'.*lacks {lacking}.*docs/models.md"):
        read_spec(AutoConfig.for_model(family).to_dict())


def test_pipeline_that_would_part_what_layers_share_is_refused():
    config = tiny_config("gemma4_text").to_dict()
    with pytest.raises(StartupError, match="per-layer embeddings cannot be a pipeline"):
        choose_grid(read_spec(config), 2, 1, None)
    config["hidden_size_per_layer_input"] = 0
    with pytest.raises(StartupError, match="layer 2 reads the KV of layer 0"):
        choose_grid(read_spec(config), 2, 1, None)
    assert choose_grid(read_spec(config | {"num_kv_shared_layers": 0}), 2, 1, None).size == 2
