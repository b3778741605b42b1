"""Quantised weights on the device: integer formats against the native ops' very bits."""

from dataclasses import replace

import numpy as np
import pytest

from common.engine.gpu.product_trials import format_trials
from common.engine.gpu.trial import read_operand
from common.engine.ops.cuda import quantized, quantized_tiles
from common.engine.ops.cuda.layout import is_packed
from common.engine.selftest.formats import GivenWeights, noise_matrix
from common.model.quantization.formats import Format, Quantized
from common.model.quantization.ggml import E8M0_HALVED
from common.model.spec import ExpertsSpec, Routing
from common.model.tensors import ByHead, Matrix, Part
from tests.engine.decoders import KERNELS, native_ops, same_bits
from tests.gpu.checks import NOISE, assert_close, check
from tests.gpu.devices import ON_CARD, SMALL_SPEC, cuda_ops, one_quick, slow
from tests.gpu.exact import exact_ops
from tests.quantization.test_kernels import FORMATS as ALL_FORMATS
from tests.quantization.test_kernels import inputs_of, load, product, width_for
from tests.specs import changed

FORMATS = {name: own for name, own in ALL_FORMATS.items() if is_packed(own)} | {
    "FP8 by row": Format("FP8", 8, "float8_e4m3fn", block=0, scale_type="bfloat16"),
    "FP8 by 32": Format("FP8", 8, "float8_e4m3fn", block=32, scale_type="float16"),
}
INTEGERS = [name for name, own in FORMATS.items() if not own.float_codes]
FP8 = [name for name in FORMATS if name not in INTEGERS]
ROWS = 150 if ON_CARD else 11


def on_both(run):
    return run(cuda_ops()), run(native_ops(KERNELS[0]))


def parts_of(*names, outputs=32, inputs=256):
    return [noise_matrix(str(at), FORMATS[name], outputs, inputs) for at, name in enumerate(names)]


def assert_native_bits(parts, x, outputs, **options):
    activate = "activation" in options
    found, expected = on_both(
        lambda ops: product(ops, load(ops, *parts, **options), x, outputs, activate=activate)
    )
    assert same_bits(found, expected) and found.any()


@pytest.mark.parametrize("name", one_quick("Q4_K", *(own for own in INTEGERS if own != "Q4_K")))
def test_an_integer_product_has_the_native_bits(name):
    parts = parts_of(name, outputs=40, inputs=(width := width_for(FORMATS[name])))
    for rows in (1, ROWS):
        assert_native_bits(parts, inputs_of(rows, width), 40)


@slow
@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "MXFP4", "act-order"])
@pytest.mark.parametrize("tile", quantized_tiles.INTEGER_TILES, ids=str)
def test_every_tile_has_the_native_bits(name, tile, monkeypatch):
    monkeypatch.setattr(quantized, "choose_tile", lambda *_: tile)
    inputs = 2304 if ON_CARD else 256
    assert_native_bits(parts_of(name, outputs=70, inputs=inputs), inputs_of(ROWS, inputs), 70)


@slow
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 32), (17, 2880)])
def test_awkward_shapes_have_the_native_bits(outputs, inputs):
    parts = parts_of("Q5_0", outputs=outputs, inputs=inputs)
    assert_native_bits(parts, inputs_of(3, inputs), outputs)


@slow
@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q6_K", "IQ4_NL", "8 bits by row"])
def test_the_largest_codes_and_inputs_overflow_nothing(name):
    (matrix,) = parts_of(name)
    ends = np.array([0, (1 << matrix.format.bits) - 1], np.uint8)
    matrix, x = (
        replace(matrix, codes=np.resize(ends, 32)[:, None].repeat(256, 1)),
        np.ones((2, 256)),
    )
    assert_native_bits([matrix], (x * [[1], [-1]]).astype("f"), 32)


@slow
@pytest.mark.parametrize("rows", [1, 3])
def test_subnormal_scales_and_sums_have_the_native_bits(rows):
    (matrix,) = parts_of("MXFP4")
    matrix = replace(matrix, scales=E8M0_HALVED[:32, None].repeat(8, 1))
    assert_native_bits([matrix], inputs_of(rows, 256) / 2**20, 32)


@slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_table_keeps_its_values_and_about_its_size(name):
    (matrix,) = parts_of(name, outputs=48, inputs=(width := width_for(FORMATS[name])))
    ops, tokens = cuda_ops(), [47, 0, 17, 17, *range(20, 35)]
    ops.embed(table := load(ops, matrix), tokens, 1.0, out := ops.rows(len(tokens), width))
    assert np.array_equal(ops.to_numpy(out, len(tokens)), matrix.values()[tokens])
    size = sum(own.nbytes for own in table.arrays if own is not None)
    assert size == table.layout.bytes(48, width)
    assert 8 * table.layout.bytes(4096, 4096) / 4096**2 <= matrix.format.bits + 1


@slow
@pytest.mark.parametrize("name", FP8)
@pytest.mark.parametrize("inputs", [341, 1024])
def test_fp8_is_right_and_the_same_in_every_tile(name, inputs, monkeypatch):
    (matrix,), ops = parts_of(name, outputs=70, inputs=inputs), cuda_ops()
    weight, x = load(ops, matrix), inputs_of(ROWS, inputs)
    first = product(ops, weight, x, 70)
    assert_close(first, x.astype("d") @ matrix.values().T, 1e-5)
    for tile in quantized_tiles.FP8_TILES:
        monkeypatch.setattr(quantized, "choose_tile", lambda *_, own=tile: own)
        assert same_bits(product(ops, weight, x[::-1].copy(), 70)[::-1], first), tile
        assert same_bits(product(ops, weight, x[7:8], 70), first[7:8]), tile


@slow
def test_every_finite_fp8_code_keeps_its_value():
    codes = np.arange(256).astype("u1").view("float8_e4m3fn")
    codes = np.where(np.isfinite(codes.astype("f")), codes, codes[0]).reshape(-1, 32)
    codes = np.vstack([codes, codes[:, ::-1]])  # each in both halves of a span
    matrix, ops = Quantized(FORMATS["FP8 by 32"], codes, np.ones((16, 1), "f2")), cuda_ops()
    read = product(ops, load(ops, matrix), np.eye(32, dtype="f"), 16)
    assert np.array_equal(read.T, codes.astype("f"))


@slow
@pytest.mark.parametrize(
    ("names", "outputs", "options"),
    [
        (("Q4_K", "Q4_K", "Q6_K"), 96, {"scale": 0.3}),
        (("act-order",) * 2, 64, {}),
        (("Q4_0",) * 2, 32, {"activation": "swiglu"}),
        (("Q8_0",), 32, {"activation": "relu2"}),
        (("Q3_K", "IQ4_XS"), 32, {"activation": "geglu"}),
        (("act-order",) * 2, 32, {"activation": "clamped_swiglu", "clamp": (1.7, 3)}),
        (("Q5_0",) * 2, 64, {"by_head": ByHead(2, 32, 256, 0, 32)}),
    ],
    ids=str,
)
def test_matrices_of_several_parts_have_the_native_bits(names, outputs, options):
    x = inputs_of(ROWS, 544 if "by_head" in options else 256) / 64
    assert_native_bits(parts_of(*names), x, outputs, **options)


@slow
@pytest.mark.parametrize("activation", ["", "swiglu"])
def test_a_ranks_share_has_the_bits_of_its_columns_in_the_whole(activation):
    weights, ops = GivenWeights(dict(zip("ab", parts_of("Q4_K", "Q4_K"), strict=True))), cuda_ops()
    x, sides, found = inputs_of(3, 256) / 64, 1 if activation else 2, []
    for share in (range(32), range(5, 26)):
        matrix = Matrix(tuple(Part(own, (32, 256), outputs=share) for own in "ab"), activation)
        (weight,) = ops.matrices(weights, [matrix])
        result = product(ops, weight, x, sides * len(share), activate=bool(activation))
        found.append(result.reshape(3, sides, -1))
    assert same_bits(found[0][:, :, 5:26].copy(), found[1]) and found[1].any()


@slow
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_that_is_not_finite_shows_it_and_spoils_no_other(poison):
    ops, x = cuda_ops(), inputs_of(3, 64)
    weight = load(ops, *parts_of("Q4_0", inputs=64))
    expected, x[1, 40] = product(ops, weight, x, 32), poison
    found = product(ops, weight, x, 32)
    assert not np.isfinite(found[1]).any() and same_bits(found[::2], expected[::2])


@slow
@pytest.mark.parametrize("make_ops", [cuda_ops, exact_ops])
@pytest.mark.parametrize(
    ("names", "activation"),
    [
        (("F16", "F16"), "swiglu"),
        (("Q4_K", "Q4_K"), "geglu"),
        (("FP8", "FP8"), "swiglu"),
        (("Q4_0", "F16"), "swiglu"),
        (("Q4_0", "Q8_0"), "gelu"),
    ],
    ids=str,
)
def test_an_activation_apart_from_its_product_has_the_same_bits(make_ops, names, activation):
    ops, x = make_ops(), inputs_of(3, 256) / 64
    parts = [noise_matrix(str(at), ALL_FORMATS[own], 48, 256) for at, own in enumerate(names)]
    weight = load(ops, *parts, activation=activation)
    size = 48 if weight.matrix.is_gated else 96
    ops.to_operand(ops.constant(x), operand := ops.operand(3, 256), 3)
    ops.preactivate(operand, weight, plain := ops.rows(3, 96), 3)
    ops.apply_activation(plain, weight, activated := ops.operand(3, size), 3)
    fused = product(ops, weight, x, size, activate=True)
    assert same_bits(read_operand(ops, activated, 3, size), fused) and fused.any()
    first = ops.to_numpy(plain, 3)[:, slice(0, 96, 2) if size == 48 else slice(48)]
    assert_close(first, x @ parts[0].values().T, 0.02)


class BiasedWeights(GivenWeights):
    def tensor(self, name, *shape, index=None):
        return super().tensor(name) if name in self.matrices else NOISE.tensor(name, *shape)


def expert_terms(formats, held, ops, rows=ROWS):
    """`formats` has each expert's gate, up and down formats."""
    shapes = {"gate": (64, 256), "up": (64, 256), "down": (256, 64)}
    parts, matrices = [], {}
    for expert in held:
        names = [f"{side} {expert}" for side in shapes]
        for name, own, shape in zip(names, formats[expert], shapes.values(), strict=True):
            matrices[name] = noise_matrix(name, FORMATS[own], *shape)
        parts.append([Part(own, matrices[own].codes.shape, bias=f"{own} bias") for own in names])
    weights = BiasedWeights(matrices)
    ups = [Matrix((gate, up), "clamped_swiglu", clamp=(1.7, 7)) for gate, up, _ in parts]
    downs = [Matrix((own[2],), scale=1 + at) for at, own in enumerate(parts)]
    sides = [ops.matrices(weights, own) for own in (ups, downs)]
    experts = ops.experts(*sides, Routing(2), [0.0] * len(formats), held.start)
    values = ops.constant(inputs_of(rows, 256) / 256)
    ops.to_operand(values, x := ops.operand(rows, 256), rows)
    scores = ops.constant(NOISE.tensor("scores", rows, len(formats)))
    ops.expert_terms(
        x, scores, experts, chosen := ops.rows(rows, 2), terms := ops.rows(2 * rows, 256), rows
    )
    return ops.to_numpy(terms, int(np.isin(ops.to_numpy(chosen, rows), held).sum()))


@slow
@pytest.mark.parametrize(
    ("formats", "held"),
    [
        ([("MXFP4",) * 3] * 3, range(3)),
        ([("Q4_K", "Q4_K", "Q8_0")] * 4, range(1, 3)),
        ([("act-order",) * 3] * 4, range(1, 4)),
        ([("Q4_0",) * 3, ("Q4_0", "Q6_K", "Q5_1"), ("Q8_0",) * 3], range(3)),
    ],
    ids=["alike", "a share", "act-order", "unlike"],
)
def test_integer_experts_have_the_native_bits(formats, held):
    found, expected = on_both(lambda ops: expert_terms(formats, held, ops))
    assert same_bits(found, expected) and found.any()


@slow
@pytest.mark.parametrize("rows", [1, 3])
def test_fewer_terms_than_experts_have_the_native_bits(rows):
    formats = [("Q4_0",) * 3] * 9
    found, expected = on_both(lambda ops: expert_terms(formats, range(1, 8), ops, rows))
    assert same_bits(found, expected) and found.any()


@slow
def test_fp8_experts_are_close_to_the_native_ones():
    assert_close(*on_both(lambda ops: expert_terms([("FP8",) * 3] * 3, range(3), ops)), 1e-3)


@slow
@pytest.mark.parametrize("name", FORMATS if ON_CARD else ["Q4_K", "FP8"])
def test_a_format_passes_its_trials(name):
    spec = changed(SMALL_SPEC, feed_forward=ExpertsSpec(4, 32, Routing(2)))
    product_trial, experts_trial = format_trials(spec, [FORMATS[name], ALL_FORMATS["F16"]])
    for trial in (product_trial, experts_trial):
        check(trial if ON_CARD else trial._replace(steps=(range(1), range(1, 5))))
