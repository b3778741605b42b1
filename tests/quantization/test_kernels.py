"""Every set of kernels multiplies quantised weights in the documented order, to the last bit."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from common.engine.selftest.formats import GivenWeights, noise_matrix
from common.model.quantization.formats import Format, Quantized, plain_format
from common.model.quantization.ggml import FORMATS as GGML_FORMATS
from common.model.tensors import ByHead, Matrix, Part
from tests.engine.decoders import KERNELS, native_ops, same_bits

FORMATS = {
    own.name: own
    for own in (
        *GGML_FORMATS.values(),
        *map(plain_format, ("float16", "bfloat16", "float32")),
        Format("2 bits", 2, zero=2, block=64),
        Format("3 bits, zero points", 3, block=128, offset="zero point"),
        Format("act-order", 4, block=128, offset="zero point", reordered=True),
        Format("blocks of 96", 4, zero=8, block=96, scale_type="bfloat16"),
        Format("8 bits by row", 8, zero=128, block=0, scale_type="float32"),
        Format("8 bits, zero points", 8, zero=128, block=512, offset="zero point"),
        Format("FP8", 8, "float8_e4m3fn", block=128, scale_type="float32"),
    )
    if own
}


def fma(a, b, c):
    return (a.astype(np.longdouble) * b + c).astype(np.float32)


def expected_product(x, matrix):
    """The order of docs/quantization.md, a span at a time."""
    own, inputs = matrix.format, x.shape[1]
    x = x if matrix.order is None else x[:, matrix.order]
    total = np.zeros((len(x), len(matrix)), np.float32)

    def factor(values, width, at):
        return np.float32(1) if values is None else values[:, at // (width or inputs)].astype("f")

    for at in range(0, inputs, span := own.sub_block or 32):
        codes, part = matrix.codes[:, at : at + span], x[:, at : at + span]
        scale = factor(matrix.scales, own.block, at) * factor(matrix.sub_scales, own.sub_block, at)
        if own.float_codes:
            dot = np.zeros_like(total)
            for column in range(part.shape[1]):
                dot = fma(part[:, [column]], codes[:, column].astype("f"), dot)
            total = fma(dot, scale, total)
            continue
        size = np.abs(x[:, at // 32 * 32 :][:, :32]).max(1, keepdims=True).clip(2.0**-56)
        rounded, step = np.rint(part.astype("d") * (127 / size)), size / 127
        levels = np.array(own.table)[codes] if own.table else codes.astype(int) - own.zero
        total = fma((rounded @ levels.T).astype("f") * scale, step, total)
        if own.offset:
            offset = factor(matrix.offsets, own.block, at)
            offset = offset * factor(matrix.sub_offsets, own.sub_block, at)
            offset = offset if own.offset == "minimum" else -scale * offset
            total = fma(offset, rounded.sum(1, keepdims=True).astype("f") * step, total)
    return total


def inputs_of(rows, width):
    """Exact in bfloat16, with groups of very different sizes and one of zeros."""
    noise = np.random.default_rng(rows)
    x = noise.standard_normal((rows, width)) * np.resize(np.repeat([1, 300, 0, 1e-4], 32), width)
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def load(ops, *parts, **options):
    weights = GivenWeights({str(at): part for at, part in enumerate(parts)})
    names = (Part(name, own.codes.shape) for name, own in weights.matrices.items())
    return ops.matrices(weights, [Matrix(tuple(names), **options)])[0]


def product(ops, weight, x, outputs, *, activate=False):
    rows, values = len(x), ops.constant(x)
    operand, out = ops.operand(*x.shape), ops.rows(rows, outputs)
    ops.to_operand(values, operand, rows)
    if activate:
        ops.activate(operand, weight, activated := ops.operand(rows, outputs), rows)
        ops.to_rows(activated, out, rows)
    else:
        ops.linear(operand, weight, out, rows)
    return ops.to_numpy(out, rows)


def width_for(own):
    """Whole strips and then a short one, which ends inside a group if the format allows that."""
    return 2 * own.block if own.block >= 256 else 384 if own.block == 32 else 341


@pytest.mark.parametrize("name", FORMATS)
def test_any_rows_on_any_kernels_give_the_documented_bits(name):
    matrix = noise_matrix(name, FORMATS[name], 70, width := width_for(FORMATS[name]))
    expected = expected_product(x := inputs_of(43, width), matrix)
    exact = x.astype("d") @ matrix.values().T
    assert np.linalg.norm(expected - exact) < 0.01 * np.linalg.norm(exact)
    for kernels in KERNELS:
        weight = load(ops := native_ops(kernels, 2), matrix)
        for rows in (1, 2, 3, 5, 6, 7, 8, 9, 16, 19, 32, 35, 43):
            assert same_bits(product(ops, weight, x[:rows], 70), expected[:rows]), (kernels, rows)


@pytest.mark.parametrize("name", [name for name, own in FORMATS.items() if not own.float_codes])
def test_the_largest_codes_and_inputs_overflow_nothing(name):
    matrix = noise_matrix(name, own := FORMATS[name], 32, 512 if own.block != 96 else 384)
    ends = [0, (1 << own.bits) - 1, *([7] if own.table else [])]
    codes = np.resize(np.array(ends, np.uint8), 32)[:, None].repeat(matrix.codes.shape[1], 1)
    matrix, x = replace(matrix, codes=codes), np.ones_like(codes, "f")
    x[1::2] = -1
    for kernels in KERNELS:
        weight = load(ops := native_ops(kernels), matrix)
        for rows in (x[:1], x[1:2], x[:2], x):
            assert same_bits(product(ops, weight, rows, 32), expected_product(rows, matrix))


@pytest.mark.parametrize("name", FORMATS)
def test_every_packed_weight_keeps_its_value(name):
    matrix = noise_matrix(name, FORMATS[name], 40, width := width_for(FORMATS[name]))
    for kernels in KERNELS:
        ops = native_ops(kernels)
        ops.embed(table := load(ops, matrix), list(range(40)), 1.0, out := ops.rows(40, width))
        assert table and np.array_equal(ops.to_numpy(out, 40), matrix.values())


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float16"])
def test_every_finite_float_code_keeps_its_value(dtype):
    bits = 8 * np.dtype(dtype).itemsize
    codes = np.arange(1 << bits).astype(f"u{bits // 8}").view(dtype)
    codes = np.where(np.isfinite(codes.astype("f")), codes, codes[0]).reshape(-1, 32)
    matrix = Quantized(Format(dtype, bits, dtype, block=0, scale_type=None), codes)
    for kernels in KERNELS:
        weight = load(ops := native_ops(kernels), matrix)
        read = product(ops, weight, np.eye(32, dtype="f"), len(codes))
        assert np.array_equal(read.T, codes.astype("f"))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("rows", [265, 601])
def test_more_rows_than_one_band_change_no_bit(kernels, rows):
    matrix, x = noise_matrix("w", FORMATS["Q4_K"], 64, 512), inputs_of(rows, 512)
    weight = load(ops := native_ops(kernels, 3), matrix)
    assert same_bits(product(ops, weight, x, 64), expected_product(x, matrix))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("rows", [1, 9, 41])
class TestPartsOfSeveralFormats:
    def parts(self, *names, outputs=32):
        return [noise_matrix(str(at), FORMATS[name], outputs, 256) for at, name in enumerate(names)]

    @pytest.mark.parametrize("names", [("Q4_K", "Q4_K", "Q6_K"), ("act-order",) * 2 + ("F16",)])
    @pytest.mark.parametrize("outputs", [32, 21])
    def test_each_part_gives_what_it_gives_alone(self, kernels, rows, names, outputs):
        parts, x, ops = (
            self.parts(*names, outputs=outputs),
            inputs_of(rows, 256),
            native_ops(kernels, 2),
        )
        expected = np.hstack([expected_product(x, part) for part in parts])
        assert same_bits(product(ops, load(ops, *parts), x, 3 * outputs), expected)

    @pytest.mark.parametrize("names", [("Q4_0",) * 2, ("Q3_K", "IQ4_XS"), ("act-order",) * 2])
    def test_a_gate_and_its_up_matrix_may_differ(self, kernels, rows, names):
        parts, x, ops = self.parts(*names), inputs_of(rows, 256) / 4096, native_ops(kernels, 2)
        gate, up = (expected_product(x, part).astype("d") for part in parts)
        found = product(ops, load(ops, *parts, activation="swiglu"), x, 32, activate=True)
        np.testing.assert_allclose(found, gate / (1 + np.exp(-gate)) * up, 2**-7, 1e-12)

    def test_each_head_reads_its_own_columns(self, kernels, rows):
        parts, x, ops = self.parts("Q5_0", "Q5_0"), inputs_of(rows, 544), native_ops(kernels, 2)
        weight = load(ops, *parts, by_head=ByHead(2, 32, 256, 0, 32))
        expected = map(expected_product, np.hsplit(x[:, 32:], 2), parts)
        assert same_bits(product(ops, weight, x, 64), np.hstack(list(expected)))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("rows", [3, 19, 35])
def test_a_row_that_is_not_finite_shows_it_and_spoils_no_other(kernels, poison, rows):
    matrix, x = noise_matrix("w", FORMATS["Q4_0"], 32, 64), inputs_of(rows, 64)
    expected, x[1, 40] = expected_product(x, matrix), poison
    found = product(ops := native_ops(kernels), load(ops, matrix), x, 32)
    assert not np.isfinite(found[1]).any()
    assert same_bits(found[::2], expected[::2])
