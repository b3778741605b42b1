"""Every family against transformers, and bit for bit against itself."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from common.engine.decoder import Capacity, Decoder
from common.engine.ops.interface import Span
from common.engine.ops.reference import TorchOps
from common.engine.weights import Checkpoint
from common.model.families import FAMILIES, read_spec
from common.model.files import ModelFiles
from tests.engine.decoders import (
    KERNELS,
    last_logits,
    load_decoder,
    logits_after,
    native_ops,
    random_tokens,
    read_kv,
    rms,
    same_bits,
    step,
    write_kv,
)
from tests.engine.test_accuracy import transformers_logits
from tests.tiny_families import save_tiny

TOKENS = random_tokens(600)  # past every window, and into a third attention segment
ENDS = [1, 2, 17, 21, 45, 100, 255, 256, 257, 270, 275, 276, 277, 301, 400, 554, 555, 556, 600]
PAGES = list(range(38))
every_family = pytest.mark.parametrize("family", FAMILIES)
VARIANTS = [(family, {}) for family in FAMILIES] + [
    ("mistral", {"int8": True}),
    ("granitemoe", {"int8": True}),
    ("gpt2", {"float32_inputs": True}),
    ("gpt2", {"float32_inputs": True, "int8": True}),
    ("deepseek_v3", {"float32_inputs": True}),
]
every_variant = pytest.mark.parametrize(("family", "options"), VARIANTS, ids=str)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def make(family):
        folder = save_tiny(family, tmp_path_factory.mktemp(family))
        return folder, transformers_logits(folder, TOKENS, ENDS)

    return make


def error(decoder, expected):
    """The median, since one token near a tie between experts may go to the other."""
    return np.median(rms(logits_after(decoder, TOKENS, ENDS) - expected) / rms(expected))


@every_family
def test_torch_ops_match_transformers_in_float32(model, family):
    folder, expected = model(family)
    decoder = load_decoder(folder, TorchOps("float32", 1))
    assert np.abs(logits_after(decoder, TOKENS, ENDS) - expected).max() < 1e-4


@every_variant
def test_native_ops_match_transformers(model, family, options):
    folder, expected = model(family)
    assert error(load_decoder(folder, native_ops(threads=2, **options)), expected) < 0.02


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_float32_inputs_come_closer(model, family):
    folder, expected = model(family)
    rounded, kept = (
        error(load_decoder(folder, native_ops(float32_inputs=flag)), expected)
        for flag in (False, True)
    )
    assert kept < 0.9 * rounded


def routed(**change):
    return lambda spec: {
        "experts": replace(spec.experts, routing=replace(spec.experts.routing, **change))
    }


MISTAKES = {
    "no yarn": ("llama", lambda spec: {"rope": replace(spec.rope, scaling=None)}),
    "no bias": ("qwen2", lambda _: {"qkv_bias": False}),
    "window too wide by one": ("mistral", lambda _: {"windows": (21,) * 3}),
    "window in every layer": ("qwen2", lambda _: {"windows": (40,) * 3}),
    "no norm on heads": ("qwen3", lambda _: {"qk_norm": False}),
    "attention multiplier": ("granite", lambda _: {"attention_scale": None}),
    "embedding multiplier": ("granite", lambda _: {"embedding_scale": 2.5}),
    "residual multiplier": ("granitemoe", lambda _: {"residual_scale": 0.5}),
    "logit multiplier": ("granite", lambda _: {"logit_scale": 0.55}),
    "no mean or bias in norms": ("gpt2", lambda _: {"layer_norm": False}),
    "one expert fewer": ("mixtral", routed(per_token=1)),
    "weights normalized": ("qwen3_moe", routed(normalize=True)),
    "groups ignored": ("deepseek_v3", routed(groups_per_token=4)),
    "halves rotated": ("deepseek_v2", lambda s: {"latent": replace(s.latent, interleaved=False)}),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_that_bar_is_tight_enough_to_notice(model, mistake):
    family, change = MISTAKES[mistake]
    folder, expected = model(family)
    files = ModelFiles(folder, "")
    spec, weights = read_spec(files.json("config.json")), Checkpoint(files.weight_files(), folder)
    wrong = Decoder(replace(spec, **change(spec)), weights, native_ops(), Capacity(600, 1, 600, 38))
    assert error(wrong, expected) > 0.04


@every_variant
def test_chunks_kernels_threads_and_compression_change_no_bit(model, family, options):
    folder, _ = model(family)
    plain = load_decoder(folder, native_ops(**options))
    expected = logits_after(plain, TOKENS, range(1, len(TOKENS) + 1))[np.array(ENDS) - 1]
    for threads, kernels in enumerate(KERNELS, 2):
        decoder = load_decoder(folder, native_ops(kernels, threads, compress=True, **options))
        assert same_bits(logits_after(decoder, TOKENS, ENDS), expected)
        assert read_kv(decoder, PAGES[:37]) == read_kv(plain, PAGES[:37])


@every_variant
def test_neighbours_junk_and_a_trip_over_the_wire_change_no_bit(model, family, options):
    first, second = (load_decoder(model(family)[0], native_ops(**options)) for _ in range(2))
    expected = last_logits(first, TOKENS)
    everywhere, moved = list(range(128)), list(range(90, 128))
    write_kv(second, everywhere, b"\xff" * (128 * second.layout.block_bytes))  # NaN
    write_kv(second, moved[:37], read_kv(first, PAGES[:37]))
    others = [Span(random_tokens(count, count), 0, [count, 50 + count], 1) for count in (1, 7, 30)]
    logits = step(second, [*others[:2], Span(TOKENS[592:], 592, moved, 1), others[2]])
    assert same_bits(logits[2], expected)


@pytest.mark.parametrize(("family", "int8"), [("mistral", True), ("deepseek_v3", False)])
def test_torch_ops_read_the_same_wire_layout(model, family, int8):
    folder, expected = model(family)
    native = load_decoder(folder, native_ops(int8=int8))
    reference = load_decoder(folder, TorchOps("bfloat16", 1, int8=int8))
    last_logits(native, TOKENS)
    write_kv(reference, PAGES[:37], read_kv(native, PAGES[:37]))
    assert rms(last_logits(reference, TOKENS, start=592) - expected[-1]) < 0.03 * rms(expected[-1])
    assert list(native.layout.parts) == (["k", "v", "k_scale", "v_scale"] if int8 else ["latent"])


def test_routed_tokens_are_counted_by_layer_and_expert(model):
    folder, _ = model("qwen3_moe")
    counts = []
    for ops in (native_ops(), TorchOps("bfloat16", 1)):
        last_logits(decoder := load_decoder(folder, ops), TOKENS)
        counts.append(decoder.routed_tokens())
    # Layer 1 is dense, and the last layer computes only the token that has logits.
    assert {layer: sum(own) for layer, own in counts[0].items()} == {0: 3 * 600, 2: 3}
    assert np.abs(np.subtract(counts[0][0], counts[1][0])).max() < 10 < np.ptp(counts[0][0])
