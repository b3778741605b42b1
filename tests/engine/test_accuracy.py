"""Logits against transformers, which is the oracle."""

import json
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from common.engine.layers.rope import rope_table, rotations
from common.engine.ops.reference import TorchOps
from common.engine.runner.decoder import Capacity, Decoder
from common.kv.blocks import blocks_covering
from common.machine.limits import usable_cores
from common.model.families import read_spec
from common.model.lookup import find_model
from common.model.spec import Rope
from common.model.weights import Checkpoint
from tests.engine.decoders import (
    LLAMA3_ROPE,
    last_logits,
    load_decoder,
    logits_after,
    native_ops,
    random_tokens,
    read_kv,
    rms,
    write_kv,
)
from tests.tiny_families import auto_class
from tests.tiny_models import save_tiny_llama

LENGTHS = [1, 15, 16, 17, 33, 100, 101, 270]


def transformers_logits(folder, tokens, lengths, dtype=torch.float32):
    """One causal pass gives the logits of every prefix."""
    model = auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=dtype)
    with torch.inference_mode():
        output = model(torch.tensor([tokens]), logits_to_keep=torch.tensor(lengths) - 1)
    return output.logits[0].float().numpy()


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG_BANDS = [range(first + 10, first + 501, 10) for first in (0, 500, 1000, 1500)]
REAL_CHECKPOINTS = {
    SMOL: LONG_BANDS,
    "HuggingFaceTB/SmolLM2-360M-Instruct": LONG_BANDS,
    "HuggingFaceTB/SmolVLM-256M-Instruct": LONG_BANDS,
    "ibm-granite/granite-3.1-1b-a400m-instruct": LONG_BANDS,
    "openai-community/gpt2": LONG_BANDS[:2],  # its whole context
    "EleutherAI/pythia-160m": LONG_BANDS,
    "ibm-granite/granite-4.0-350m": LONG_BANDS[:1],
    "allenai/OLMo-2-0425-1B-Instruct": [range(4, 301, 4)],
    "HuggingFaceTB/SmolLM3-3B": [range(2, 101, 2)],  # it needs 20 GB of memory
}
# transformers' bfloat16 is so far off on Pythia that a wrong token would pass, so its bar is lower.
SHARE_OF_THEIR_ERROR = {"EleutherAI/pythia-160m": 1 / 3}


@pytest.mark.parametrize(
    ("name", "bands"),
    [
        pytest.param(
            SMOL,
            [range(1, 2), range(2, 17), range(17, 65), range(66, 257, 2), range(257, 301)],
            id="to-300",
        ),
        *(pytest.param(*own, id=own[0]) for own in REAL_CHECKPOINTS.items()),
    ],
)
@pytest.mark.slow  # `make test` holds the default model to its released bits
@pytest.mark.timeout(1800)
def test_real_logits_are_as_close_to_float32_as_transformers_own_bfloat16(name, bands, tmp_path):
    """Compares bands of prompt lengths: on a single prompt, either side's rounding may be lucky."""
    lengths = [length for band in bands for length in band]
    files = find_model(name, None, weights=True)
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    tokens = AutoTokenizer.from_pretrained(files.folder).encode(text)[: lengths[-1]]
    assert len(tokens) == lengths[-1]
    weights = Checkpoint(files.weight_files(), tmp_path)
    weights.cache = None  # or each run would leave 270 MB in its temporary folder
    capacity = Capacity(len(tokens), 1, len(tokens), blocks_covering(len(tokens)))
    spec = read_spec(files.json("config.json"))
    ops = native_ops(threads=usable_cores(), float32_inputs=spec.float32_inputs)
    decoder = Decoder(spec, weights, ops, capacity)
    torch.set_num_threads(usable_cores())

    exact = transformers_logits(files.folder, tokens, lengths)
    differences = (
        logits_after(decoder, tokens, lengths) - exact,
        transformers_logits(files.folder, tokens, lengths, torch.bfloat16) - exact,
    )
    ours, theirs = map(rms, differences)
    # Without what all of a prompt's logits share, which changes no probability.
    our_spread, their_spread = (each.std(axis=1) for each in differences)

    masks = [np.isin(lengths, band) for band in bands]
    print("\nRMS error against float32\n   tokens  kvrelay  bfloat16  prompts where it is closer")
    for band, mask in zip(bands, masks, strict=True):
        errors = f"{rms(ours[mask]):7.4f}  {rms(theirs[mask]):8.4f}"
        closer = (ours <= theirs)[mask].sum()
        print(f"{band[0]:4}-{band[-1]:<4}  {errors}  {closer} of {len(band)}")
    print(f"centred, over all bands: {rms(our_spread):.3f} and {rms(their_spread):.3f}")
    share = SHARE_OF_THEIR_ERROR.get(name, 1)
    theirs, their_spread = share * theirs, share * their_spread
    assert all(rms(our_spread[mask]) <= rms(their_spread[mask]) for mask in masks)
    assert np.median(ours) <= np.median(theirs)
    assert all(rms(ours[mask]) <= rms(theirs[mask]) for mask in masks)
    # Control: the bar is tight enough to notice one wrong token in the context.
    tokens[-3] += 1
    wrong = last_logits(decoder, tokens, start=len(tokens) - 3)
    assert (wrong - exact[-1]).std() > rms(their_spread[masks[-1]])
    assert rms(wrong - exact[-1]) > rms(theirs[masks[-1]])


def float32_error(folder, expected=None):
    tokens = random_tokens(LENGTHS[-1])
    if expected is None:
        expected = transformers_logits(folder, tokens, LENGTHS)
    decoder = load_decoder(folder, TorchOps("float32", 1))
    return np.abs(logits_after(decoder, tokens, LENGTHS) - expected).max()


def edit_config(folder, **changes):
    """None removes an option."""
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


FLOAT32_MODELS = {
    "grouped-query": {},
    "multi-head": {"num_key_value_heads": 4},
    "multi-query": {"num_key_value_heads": 1},
    "tied": {"tie_word_embeddings": True},
    "llama3-rope": {"rope_parameters": LLAMA3_ROPE},
    "explicit-head-dim": {"head_dim": 24},
    "large-norm-eps": {"rms_norm_eps": 0.1},
}


@pytest.mark.parametrize("name", FLOAT32_MODELS)
def test_torch_ops_match_transformers_in_float32(name, tmp_path):
    save_tiny_llama(tmp_path, dtype=torch.float32, **FLOAT32_MODELS[name])
    assert float32_error(tmp_path) < 1e-4


def test_sharded_checkpoint_matches_transformers(tmp_path):
    whole = save_tiny_llama(tmp_path / "whole", dtype=torch.float32)
    sharded = tmp_path / "sharded"
    AutoModelForCausalLM.from_pretrained(whole).save_pretrained(sharded, max_shard_size="100KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert float32_error(sharded) < 1e-4


def test_old_spelling_of_rope_means_the_same_as_the_new(tmp_path):
    save_tiny_llama(tmp_path, dtype=torch.float32, rope_parameters=LLAMA3_ROPE)
    expected = transformers_logits(tmp_path, random_tokens(LENGTHS[-1]), LENGTHS)
    scaling = dict(LLAMA3_ROPE)
    theta = scaling.pop("rope_theta")

    edit_config(tmp_path, rope_parameters=None, rope_theta=theta, rope_scaling=scaling)
    assert float32_error(tmp_path, expected) < 1e-4
    # Controls: both of the old options count.
    edit_config(tmp_path, rope_theta=None)
    assert float32_error(tmp_path, expected) > 0.1
    edit_config(tmp_path, rope_theta=theta, rope_scaling=None)
    assert float32_error(tmp_path, expected) > 0.1


NATIVE_MODELS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "multi-head": {"num_key_value_heads": 4},
    "head-8": {"head_dim": 8},
    "head-24": {"head_dim": 24},
    "head-128": {"head_dim": 128},
    "mlp-37": {"intermediate_size": 37},
    "vocabulary-99": {"vocab_size": 99, "bos_token_id": 1, "eos_token_id": 2},
    "seven-heads-to-one": {"hidden_size": 70, "num_attention_heads": 7, "num_key_value_heads": 1},
    "one-layer": {"num_hidden_layers": 1},
    "llama3-rope": {"rope_parameters": LLAMA3_ROPE},
    "float16": {"dtype": torch.float16},
    "float32": {"dtype": torch.float32},
}


@pytest.mark.parametrize("name", NATIVE_MODELS)
def test_native_ops_match_torch_ops(name, tmp_path):
    save_tiny_llama(tmp_path, initializer_range=0.1, **NATIVE_MODELS[name])
    tokens = random_tokens(LENGTHS[-1], vocabulary=99)
    native = load_decoder(tmp_path, native_ops(threads=2))
    expected = logits_after(load_decoder(tmp_path, TorchOps("bfloat16", 1)), tokens, LENGTHS)

    def errors(tokens):
        return rms(logits_after(native, tokens, LENGTHS) - expected) / rms(expected)

    assert errors(tokens).max() < 0.03
    assert errors([tokens[-2], *tokens[1:-2], tokens[0], tokens[-1]]).max() > 0.1


def test_native_and_torch_ops_share_a_wire_layout(any_llama):
    tokens, pages = random_tokens(49), [0, 1, 2]
    native, reference = load_decoder(any_llama), load_decoder(any_llama, TorchOps("bfloat16", 1))
    expected = last_logits(reference, tokens)
    last_logits(native, tokens)
    sent = read_kv(native, pages)
    ours, theirs = (
        np.frombuffer(data, ml_dtypes.bfloat16).astype(np.float32)
        for data in (sent, read_kv(reference, pages))
    )
    assert len(sent) == len(pages) * native.layout.block_bytes
    assert rms(ours - theirs) < 0.03 * rms(theirs) < rms(np.roll(ours, 1) - theirs)

    write_kv(reference, [4, 5, 6], sent)
    resumed = last_logits(reference, tokens, start=48, pages=[4, 5, 6, 7])
    assert rms(resumed - expected) < 0.05 * rms(expected)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default", "rope_theta": 10_000.0},
        {"rope_type": "default", "rope_theta": 100_000.0},
        LLAMA3_ROPE | {"rope_theta": 500_000.0, "original_max_position_embeddings": 8192},
    ],
    ids=["llama2", "smollm2", "llama3"],
)
@pytest.mark.parametrize("head_dim", [24, 64, 128])
def test_rope_table_matches_transformers(rope, head_dim):
    config = LlamaConfig(head_dim=head_dim, rope_parameters=rope, max_position_embeddings=65536)
    positions = torch.arange(8192)
    cos, sin = LlamaRotaryEmbedding(config)(torch.zeros(1), positions[None])
    expected = torch.cat([cos[0, :, : head_dim // 2], sin[0, :, : head_dim // 2]], 1).numpy()

    table = rope_table(read_spec(config.to_dict()).mixers[0].rope, head_dim, len(positions))

    # torch's pow may be off by one in the last bit, and that grows with the position.
    allowed = 2e-7 * (1 + positions.numpy())
    assert (np.abs(table - expected).max(axis=1) <= allowed).all()
    assert (np.abs(table[1:] - expected[:-1]).max(axis=1) > allowed[1:]).all()


def test_rope_table_of_a_long_context_needs_little_memory_beside_itself():
    rope, positions = Rope(theta=500_000.0), 131_071
    tracemalloc.start()
    try:
        table = rope_table(rope, 24, positions)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < 1.2 * table.nbytes
    some = np.r_[0:positions:37, positions - 1]
    assert np.array_equal(table[some], rotations(rope, 24, some).astype(np.float32))
