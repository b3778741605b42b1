"""Every family against transformers, and bit for bit against itself."""

import hashlib
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from common.engine.core.chunk import ScheduledChunk
from common.engine.ops.reference import TorchOps
from common.engine.runner.decoder import Capacity, Decoder
from common.engine.selftest.tiny_model import NoiseWeights
from common.model.families import FAMILIES, read_spec
from common.model.files import ModelFiles
from common.model.opening import open_weights
from common.model.spec import Rope
from common.model.tensors import Matrix, Part
from tests.engine.decoders import (
    KERNELS,
    fill_with_nan,
    last_logits,
    load_decoder,
    logits_after,
    native_ops,
    random_tokens,
    read_kv,
    read_needed,
    rms,
    same_bits,
    step,
    write_kv,
    write_needed,
)
from tests.engine.golden import GOLDEN, SmallNoise
from tests.engine.test_accuracy import transformers_logits
from tests.specs import changed
from tests.tiny_families import save_tiny, tiny_config

TOKENS = random_tokens(600)  # past every window, and into a third attention segment
ENDS = [1, 2, 17, 21, 45, 100, 255, 256, 257, 270, 275, 276, 277, 301, 400, 554, 555, 556, 600]
PAGES = list(range(38))
every_family = pytest.mark.parametrize("family", FAMILIES)
VARIANTS = [(family, {}) for family in FAMILIES] + [
    ("mistral", {"int8": True}),
    ("granitemoe", {"int8": True}),
    ("gpt_oss", {"int8": True}),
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


def test_large_key_bias_costs_no_precision_where_rope_leaves_it_alone(model, tmp_path):
    """Pythia's is like this. In the rotated dimensions, which are the control, it must be kept."""
    folder, _ = model("gpt_neox")
    shutil.copy(folder / "config.json", tmp_path)

    def error_with_bias_in(dimensions):
        tensors = load_file(folder / "model.safetensors")
        for name in (name for name in tensors if name.endswith("query_key_value.bias")):
            tensors[name].view(4, 3, 16)[:, 1, dimensions] = 200
        save_file(tensors, tmp_path / "model.safetensors")
        return error(load_decoder(tmp_path), transformers_logits(tmp_path, TOKENS, ENDS))

    assert error_with_bias_in(slice(4, None)) < 0.02 < error_with_bias_in(slice(4))


MISTAKES = {
    "no yarn": ("llama", {"scaling": None}),
    "no bias": ("qwen2", {"qkv_bias": False}),
    "window too wide by one": ("mistral", {"window": 21}),
    "window in every layer": ("qwen2", {"window": 40}),
    "no norm on heads": ("qwen3", {"qk_norm": False}),
    "attention multiplier": ("granite", {"scale": None}),
    "embedding multiplier": ("granite", {"embedding_scale": 2.5}),
    "residual multiplier": ("granitemoe", {"residual_scale": 0.5}),
    "logit multiplier": ("granite", {"logit_scale": 0.55}),
    "no mean or bias in norms": ("gpt2", {"centred": False}),
    "residual not parallel": ("gpt_neox", {"parallel": False}),
    "whole head rotated": ("gpt_neox", {"partial_rope": 0}),
    "qkv not by head": ("gpt_neox", {"qkv_by_head": False}),
    "one expert fewer": ("mixtral", {"per_token": 1}),
    "weights normalized": ("qwen3_moe", {"normalize": True}),
    "groups ignored": ("deepseek_v3", {"groups_per_token": 4}),
    "halves rotated": ("deepseek_v2", {"interleaved": False}),
    "a large epsilon": ("idefics3", {"eps": 0.01}),
    "rope in every layer": ("smollm3", {"rope": Rope(2e6)}),
    "norms left out after": ("olmo2", {"norm_after": False, "norm_before": False}),
    "one rope for both kinds of layer": ("olmo3", {"theta": 1e4}),
    "short factors": ("phi3", {"divisors": (1.0, 1.1, 1.3, 1.5, 2.0, 2.5)}),
    "queries not scaled": ("ministral3", {"query_scaling": None}),
    "whole head rotated in GLM": ("glm4_moe", {"partial_rope": 0}),
    "softmax routing": ("minimax_m2", {"sigmoid": False}),
    "no sinks": ("gpt_oss", {"sinks": False}),
    "the usual clamp": ("gpt_oss", {"clamp": (1.702, 7.0)}),
    "no cap on logits": ("gemma3_text", {"logit_cap": 0.0}),
    "gains as they are stored": ("gemma3_text", {"plus_one": False}),
    "no per-layer embeddings": ("gemma4_text", {"layer_input_size": 0}),
    "no norm on values": ("gemma4_text", {"value_norm": False}),
    "every frequency kept": ("gemma4_text", {"share": 1.0}),
    "no norm on heads beside a gate": ("qwen3_5_text", {"qk_norm": False}),
    "shared expert without its gate": ("qwen3_5_moe_text", {"shared_gate": False}),
    "weights normalized in Qwen3-Next": ("qwen3_next", {"normalize": True}),
    "no bias in Mamba's convolution": ("granitemoehybrid", {"convolution_bias": False}),
    "other limits on steps": ("nemotron_h", {"step_limits": (30.0, 40.0)}),
    "no bias in short convolutions": ("lfm2", {"bias": False}),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_that_bar_is_tight_enough_to_notice(model, mistake):
    family, change = MISTAKES[mistake]
    folder, expected = model(family)
    spec, weights = open_weights(ModelFiles(folder, ""), folder, None, None)
    wrong = Decoder(changed(spec, **change), weights, native_ops(), Capacity(600, 1, 600, 38))
    assert error(wrong, expected) > 0.04


def test_every_family_has_a_mistake():
    assert {family for family, _ in MISTAKES.values()} == FAMILIES.keys()


@every_family
def test_logits_have_their_golden_digest(family):
    """These are the same on every machine, and change only if a family's replies were wrong."""
    spec = read_spec(tiny_config(family).to_dict())
    ops = native_ops(threads=2, float32_inputs=spec.float32_inputs)
    decoder = Decoder(spec, SmallNoise(), ops, Capacity(300, 1, 320, 20))
    logits = logits_after(decoder, TOKENS[:301], [1, 300, 301])
    assert np.isfinite(logits).all()
    assert hashlib.sha256(logits.tobytes()).hexdigest()[:12] == GOLDEN[family]


@every_variant
def test_chunks_kernels_threads_and_compression_change_no_bit(model, family, options):
    folder, _ = model(family)
    plain = load_decoder(folder, native_ops(**options))
    expected = logits_after(plain, TOKENS, range(1, len(TOKENS) + 1))[np.array(ENDS) - 1]
    for threads, kernels in enumerate(KERNELS, 2):
        decoder = load_decoder(folder, native_ops(kernels, threads, compress=True, **options))
        assert same_bits(logits_after(decoder, TOKENS, ENDS), expected)
        assert read_needed(decoder, PAGES[:37]) == read_needed(plain, PAGES[:37])


@every_variant
def test_neighbours_junk_and_a_trip_over_the_wire_change_no_bit(model, family, options):
    first, second = (load_decoder(model(family)[0], native_ops(**options)) for _ in range(2))
    expected = last_logits(first, TOKENS)
    moved = list(range(90, 128))
    last_logits(first, TOKENS[:592])
    fill_with_nan(second)
    write_needed(second, moved[:37], read_needed(first, PAGES[:37]))
    others = [
        ScheduledChunk(random_tokens(count, count), 0, [count, 50 + count], 1)
        for count in (1, 7, 30)
    ]
    logits = step(second, [*others[:2], ScheduledChunk(TOKENS[592:], 592, moved, 1), others[2]])
    assert same_bits(logits[2], expected)


@pytest.mark.parametrize("kernels", KERNELS)
def test_huge_values_just_before_a_window_have_no_effect(model, kernels):
    decoder = load_decoder(model("mistral")[0], native_ops(kernels))
    attention, tokens, pages = decoder.spec.attentions[0], TOKENS[:599], PAGES[:38]
    first_seen = len(tokens) - attention.window
    assert first_seen % 16  # so one block has both masked keys and seen ones
    expected = last_logits(decoder, tokens)
    shape = (len(pages), -1, 2, attention.kv_heads, 16, attention.head_dim)
    kv = np.frombuffer(read_kv(decoder, pages), np.uint16).reshape(shape).copy()

    def with_huge_values(positions):
        for position in positions:
            kv[position // 16, :, 1, :, position % 16] = 0x5F80  # 2 ** 64
        write_kv(decoder, pages, kv.tobytes())
        return last_logits(decoder, tokens, start=len(tokens) - 1)

    assert same_bits(with_huge_values(range(first_seen)), expected)
    assert not np.array_equal(with_huge_values([first_seen]), expected)


@pytest.mark.parametrize(
    ("family", "int8"), [("mistral", True), ("deepseek_v3", False), ("nemotron_h", False)]
)
def test_torch_ops_read_the_same_wire_layout(model, family, int8):
    folder, expected = model(family)
    native = load_decoder(folder, native_ops(int8=int8))
    reference = load_decoder(folder, TorchOps("bfloat16", 1, int8=int8))
    last_logits(native, TOKENS[:592])
    write_needed(reference, PAGES[:37], read_needed(native, PAGES[:37]))
    assert rms(last_logits(reference, TOKENS, start=592) - expected[-1]) < 0.03 * rms(expected[-1])
    parts = {"mistral": "k v k_scale v_scale", "deepseek_v3": "latent", "nemotron_h": "k v state"}
    assert [part for layout, _ in native.groups for part in layout.parts] == parts[family].split()


@pytest.mark.parametrize("kernels", KERNELS)
def test_exact_gelu_is_within_rounding_of_torchs_and_the_approximation_is_not(kernels):
    values = np.float32([[*np.linspace(-9, 9, 61), -1e30, 1e30, -0.0]])
    expected = torch.nn.functional.gelu(torch.tensor(values).double()).numpy()

    def is_close(activation):
        ops, weights = native_ops(kernels, float32_inputs=True), NoiseWeights()
        weights.tensor = lambda *_, **__: np.eye(64, dtype=np.float32)
        (weight,) = ops.matrices(weights, [Matrix((Part("w", (64, 64)),), activation)])
        ops.to_operand(rows := ops.constant(values), x := ops.operand(1, 64), 1)
        ops.activate(x, weight, activated := ops.operand(1, 64), 1)
        ops.to_rows(activated, rows, 1)
        return np.allclose(ops.to_numpy(rows, 1), expected, rtol=2e-7, atol=5e-7)

    assert is_close("gelu_erf") and not is_close("gelu")


def test_routed_tokens_are_counted_by_layer_and_expert(model):
    folder, _ = model("qwen3_moe")
    counts = []
    for ops in (native_ops(), TorchOps("bfloat16", 1)):
        last_logits(decoder := load_decoder(folder, ops), TOKENS)
        counts.append(decoder.routed_tokens())
    # Layer 1 is dense, and the last layer computes only the token that has logits.
    assert {layer: sum(own) for layer, own in counts[0].items()} == {0: 3 * 600, 2: 3}
    assert np.abs(np.subtract(counts[0][0], counts[1][0])).max() < 10 < np.ptp(counts[0][0])
