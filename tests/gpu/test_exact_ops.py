"""Under `--gpu-numerics cpu`, each op has the native ops' very bits."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import LogitAdjustments, SamplingParams
from common.engine.gpu.trial import read_operand
from common.engine.layers.rope import rope_table
from common.engine.ops.cuda.exact import weights as exact_weights
from common.engine.ops.interface import Columns, Combination
from common.engine.selftest.formats import GivenWeights, format_digest, noise_matrix
from common.kv.layout import KvLayout
from common.model.quantization.formats import Format, plain_format
from common.model.spec import Activation, Rope, Routing
from common.model.tensors import ByHead, Matrix, Part
from tests.engine.decoders import same_bits
from tests.gpu.checks import NOISE
from tests.gpu.devices import ON_CARD, cuda_ops, one_quick, pages_of, slow
from tests.gpu.exact import assert_native_bits, exact_ops

ROWS = 150 if ON_CARD else 5
FLOAT_FORMATS = [
    *map(plain_format, ("float16", "bfloat16", "float32")),
    Format("FP8 by row", 8, "float8_e4m3fn", block=0, scale_type="bfloat16"),
    Format("FP8 by 128", 8, "float8_e4m3fn", block=128, scale_type="float32"),
]


def spread(name, *shape):
    """Noise of many sizes, so that the order of a sum shows in its last bits."""
    return NOISE.tensor(name, *shape) * np.exp2(4 * NOISE.tensor(f"{name} size", *shape))


def operand_of(ops, values):
    ops.to_operand(ops.constant(values), x := ops.operand(*values.shape), len(values))
    return x


def product(ops, matrix, x, weights=NOISE, width=None):
    (weight,), rows = ops.matrices(weights, [matrix]), len(x)
    if matrix.activation:
        width = matrix.outputs // (1 + matrix.is_gated)
        ops.activate(operand_of(ops, x), weight, out := ops.operand(rows, width), rows)
        return read_operand(ops, out, rows, width)
    out = ops.constant(NOISE.tensor("residual", rows, width or matrix.outputs))
    ops.linear_add(operand_of(ops, x), weight, out, rows)
    return ops.to_numpy(out, rows)


def test_a_product_has_the_native_bits_which_the_fast_one_lacks():
    matrix, x = Matrix((Part("w", (70, 341), bias="b"),), scale=0.3), spread("x", ROWS, 341)
    found = assert_native_bits(lambda ops: product(ops, matrix, x))
    assert not same_bits(product(cuda_ops(), matrix, x), found)


@slow
@pytest.mark.parametrize("float32_inputs", [False, True])
@pytest.mark.parametrize("tile", exact_weights.CHAIN_TILES, ids=str)
def test_every_tile(tile, float32_inputs, monkeypatch):
    monkeypatch.setattr(exact_weights, "CHAIN_TILES", (tile,))
    inputs = 4096 if ON_CARD else 144
    matrix, x = Matrix((Part("w", (160, inputs)),)), spread("x", ROWS, inputs)
    assert_native_bits(lambda ops: product(ops, matrix, x), float32_inputs=float32_inputs)


@slow
@pytest.mark.parametrize("activation", get_args(Activation))
def test_activations(activation):
    matrix = Matrix((Part("w", (1200, 48), bias="b"),), activation, clamp=(1.7, 3))
    x = spread("x", ROWS, 48) * np.geomspace(0.01, 20, ROWS, dtype="f")[:, None]
    # Float32 operands keep the last bits that bfloat16 would round away.
    assert_native_bits(lambda ops: product(ops, matrix, x), float32_inputs=True)
    assert_native_bits(lambda ops: product(ops, matrix, x))


@slow
def test_a_product_by_head():
    matrix = Matrix((Part("w", (64, 48)),), by_head=ByHead(2, 16, 64, 32, 48))
    assert_native_bits(lambda ops: product(ops, matrix, spread("x", ROWS, 128), width=128))


@slow
@pytest.mark.parametrize("float32_inputs", [False, True])
def test_tiny_inputs_and_weights_become_zero(float32_inputs):
    class Tiny:
        identity, cache, format = NOISE.identity, None, NOISE.format

        def tensor(self, name, *shape, index=None):
            return NOISE.tensor(name, *shape) * np.float32(2**-54)

    def run(ops):
        x = NOISE.tensor("x", ROWS, 64) * np.float32(2**-38 if float32_inputs else 2**-54)
        (weight,) = ops.matrices(Tiny(), [Matrix((Part("w", (32, 64)),))])
        ops.linear(operand_of(ops, x), weight, out := ops.rows(ROWS, 32), ROWS)
        ops.embed(weight, [31, 0] * 16, 1.5, rows := ops.rows(32, 64))
        return np.append(ops.to_numpy(out, ROWS), ops.to_numpy(rows, 32))

    assert_native_bits(run, float32_inputs=float32_inputs)


@slow
@pytest.mark.parametrize("format", FLOAT_FORMATS, ids=lambda own: own.name)
def test_floats_of_a_quantised_checkpoint(format):
    weights = GivenWeights({"w": noise_matrix("w", format, 70, 341)})
    matrix, x = Matrix((Part("w", (70, 341)),)), spread("x", ROWS, 341)
    assert_native_bits(lambda ops: product(ops, matrix, x, weights))
    assert format_digest(ops := exact_ops(), format) == format_digest(ops.native, format)


@slow
def test_integer_weights_with_float32_inputs():
    weights = GivenWeights({"w": noise_matrix("w", Format("Q8_0", 8, zero=128), 64, 256)})
    matrix, x = Matrix((Part("w", (64, 256)),), "gelu"), spread("x", ROWS, 256)
    assert_native_bits(lambda ops: product(ops, matrix, x, weights), float32_inputs=True)


@pytest.mark.parametrize(
    ("width", "centred"), one_quick((75, True), (75, False), (4096, False), (1600, True))
)
def test_norms(width, centred):
    def run(ops):
        x, gain = ops.constant(spread("x", ROWS, width)), ops.constant(spread("gain", 2, width))
        out, plain = ops.operand(ROWS, width), ops.constant(spread("gain", 1, width))
        (ops.layer_norm if centred else ops.rms_norm)(
            x, gain if centred else plain, 1e-5, out, ROWS
        )
        return read_operand(ops, out, ROWS, width)

    assert_native_bits(run, float32_inputs=True)
    assert_native_bits(run)


@slow
@pytest.mark.parametrize("width", [18, 128, 512])
def test_head_norms(width):
    def run(ops):
        x = ops.constant(spread("x", ROWS, 5 * width))
        ops.norm_heads(x, ops.constant(spread("gain", 1, width)), 1e-6, width, 3, ROWS)
        return ops.to_numpy(x, ROWS)

    assert_native_bits(run)


@slow
@pytest.mark.parametrize("how", get_args(Combination))
def test_combinations(how):
    def run(ops):
        x = ops.constant(8 * spread("x", ROWS, 300))
        for name, rows, width in (("y", ROWS, 93), ("row", 1, 93), ("column", ROWS, 1)):
            y = ops.constant(8 * spread(name, rows, 100))
            ops.combine(how, Columns(x, len(name) * 31, 93), Columns(y, 3, width), ROWS)
            ops.run()
        return ops.to_numpy(x, ROWS)

    assert_native_bits(run)


@slow
@pytest.mark.parametrize(
    ("count", "routing"),
    [
        (5, Routing(2)),
        (40, Routing(6, normalize=False, scale=1.3)),
        (16, Routing(3, True, 2.5, True, 4, 2)),
        (16, Routing(3, groups=4, groups_per_token=2)),
    ],
    ids=str,
)
def test_experts(count, routing):
    def run(ops):
        ups = [Matrix((Part(f"up {at}", (48, 40), bias="b"),), "swiglu") for at in range(count)]
        downs = [Matrix((Part(f"down {at}", (40, 24)),), scale=at / 7) for at in range(count)]
        bias = (NOISE.tensor("bias", count) / 8 * routing.sigmoid).tolist()
        layer = ops.experts(ops.matrices(NOISE, ups), ops.matrices(NOISE, downs), routing, bias, 0)
        scores, out = ops.constant(spread("scores", ROWS, count)), ops.rows(ROWS, 40)
        ops.from_numpy(NOISE.tensor("residual", ROWS, 40), out)
        ops.add_experts(operand_of(ops, spread("x", ROWS, 40)), scores, layer, out, ROWS)
        return ops.to_numpy(out, ROWS)

    assert_native_bits(run)


def attend(ops, layout, heads, *, window=0, sinks=False, causal=True, gain=1.0):
    """A prompt across two segments' ends, and then streams. Unused slots hold NaN."""
    layout, dim = replace(layout, dtype=ops.kv_dtype), layout.head_dim
    pages, own = ops.pages(layout, 64), pages_of(3, 0, 2)
    pages.write([0] * 64, list(range(64)), b"\xff" * (64 * layout.piece_bytes))
    rope = ops.constant(rope_table(Rope(1e4), dim // 4 * 2, 600))
    sinks = ops.constant(spread("sinks", 1, heads)) if sinks else None
    width, results = (heads + layout.kv_heads * (2 - layout.latent)) * dim, []
    first = 0 if ON_CARD else 490  # the interpreter only stores the tokens before this
    for start, end in ((0, first), (first, 530), (530, 531), (531, 534)):
        if start == end:
            continue
        chunks = [ScheduledChunk([0] * (end - start), start, own, 0)]
        chunks += [ScheduledChunk([0], 0, pages_of(1), 0)] * (start == 531)
        rows, batch = end - start + len(chunks) - 1, ops.batch(chunks, causal=causal)
        qkv = ops.constant(spread(f"qkv {start}", rows, width) * np.float32(gain))
        ops.rope_and_store(qkv, rope, pages, 0, batch)
        if end > first:
            out = ops.operand(rows, heads * dim)
            ops.attend(qkv, pages, 0, batch, 0.2 * dim**-0.5, window, out, sinks)
            results.append(read_operand(ops, out, rows, heads * dim).ravel())
        ops.run()
    ops.rest()
    stored = np.frombuffer(pages.read([0] * 33, own[:33]), np.uint8)
    return np.concatenate([*results, stored.astype(np.float32)])


@slow
@pytest.mark.parametrize(
    ("kv_heads", "dim", "heads", "options"),
    [
        (2, 128, 8, {}),
        (1, 64, 7, {"window": 37}),
        (1, 64, 2, {"window": 270, "sinks": True}),
        (2, 24, 2, {"causal": False}),
        (1, 80, 3, {}),
        (1, 256, 2, {"window": 16}),
        (1, 16, 1, {"gain": 2.0**-56}),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "mode", [{}, {"int8": True}, {"float32_inputs": True}], ids=["bf16", "int8", "float32"]
)
def test_attention_and_its_kv(kv_heads, dim, heads, options, mode):
    layout = KvLayout(1, kv_heads, dim, "bfloat16")
    assert_native_bits(lambda ops: attend(ops, layout, heads, **options), **mode)


@slow
@pytest.mark.parametrize(("dim", "heads"), [(96, 4), (576, 16 if ON_CARD else 1)])
def test_latent_attention(dim, heads):
    layout = KvLayout(1, 1, dim, "bfloat16", latent=True)
    assert_native_bits(lambda ops: attend(ops, layout, heads))


@slow
def test_an_overflow_is_not_lost_on_its_way_to_the_logits():
    """A card's NaN has other bits than a CPU's, which a rounding by bits would turn into zero."""
    ops, x = exact_ops(), NOISE.tensor("x", 2, 64)
    x[1, 5] = np.inf
    normed = ops.operand(2, 64)
    ops.rms_norm(ops.constant(x), ops.constant(x[:1]), 1e-5, normed, 2)
    for activation in get_args(Activation):
        matrix = Matrix((Part("w", (64, 64)),), activation, clamp=(1.7, 3))
        found = product(ops, matrix, read_operand(ops, normed, 2, 64))
        assert np.isfinite(found[0]).all() and np.isnan(found[1]).all()


@slow
@pytest.mark.parametrize("greedy", [False, True])
def test_sampling(greedy):
    history = np.arange(0, 900, 7, dtype=np.int32)
    adjustments = LogitAdjustments([(9, 1.5)], history, 20, 1.3, 0.2, 0.4, b"\x7b" * 125)
    params = [SamplingParams(), SamplingParams(suppress=[3]), SamplingParams(forced_token=5)]
    params += [SamplingParams()] + [
        SamplingParams(0.7, 40, 0.9, 0.6, 3),
        SamplingParams(3, 0, 1, 0.3, 0, min_p=0.05, adjustments=adjustments),
    ] * (not greedy)
    logits = spread("logits", len(params), 999)
    logits[:2, [3, 700]], logits[3, 8] = 20, np.nan  # a tie, and a row that overflowed
    ops = exact_ops()
    found, expected = (own.sample(own.constant(logits), params) for own in (ops, ops.native))
    assert found == expected and [own.token for own in found[:4]] == [3, 700, 5, -1]
