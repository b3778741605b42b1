"""The compressed copy of a weight holds every value exactly."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from common.engine.ops import _native
from common.engine.ops.packing import SquaresLayout
from common.model.tensors import Matrix, Part
from tests.engine.decoders import KERNELS, native_ops

OUTPUTS, INPUTS = 1024, 256
COMPRESSING = [kernels for kernels in KERNELS if native_ops(kernels).compressed_rows()]


def pack(values):
    layout = SquaresLayout(Matrix((Part("w", (OUTPUTS, INPUTS)),)))
    return layout.squares(layout.pack(SimpleNamespace(tensor=lambda *_, index: values)))


def awkward_weights():
    """One value too small for its square at each of the 256 places, and some squares of many."""
    noise = np.random.default_rng(0)
    values = noise.standard_normal((OUTPUTS, INPUTS))
    values *= np.repeat(2.0 ** noise.integers(-30, 30, OUTPUTS // 16), 16)[:, None]
    for place in range(256):
        values[place // 16 * 17, place % 16 * 17] *= 2.0**-20 if place % 3 else 0
    values[400:403], values[512:528] = values[400:403] * 2.0**-18, 0
    return values.astype(ml_dtypes.bfloat16)


def read_back(ops, weight):
    """Multiplies by each unit vector, as many rows at a time as use the compressed copy."""
    gain = ops.constant(np.full((1, INPUTS), 1 / 16, np.float32))
    most, columns = ops.compressed_rows(), []
    operand, out = ops.operand(most, INPUTS), ops.rows(most, OUTPUTS)
    while (first := len(columns)) < INPUTS:
        rows = min(first % 11 % most + 1, INPUTS - first)
        units = ops.constant(np.eye(INPUTS, dtype=np.float32)[first : first + rows])
        ops.rms_norm(units, gain, 0.0, operand, rows)
        ops.linear(operand, weight, out, rows)
        columns += list(ops.to_numpy(out, rows))
    return np.array(columns).T


@pytest.mark.parametrize("kernels", COMPRESSING)
def test_every_value_comes_back_from_the_compressed_copy_alone(kernels):
    values = awkward_weights()
    weight = _native.Weight(squares := pack(values))
    assert _native.compress_weights([weight]) == 1
    squares[:] = 0
    assert (read_back(native_ops(kernels, 2), weight) == values.astype(np.float32)).all()


def test_pruned_weight_is_left_plain():
    values = awkward_weights()
    values[:, ::2] = 0
    assert _native.compress_weights([_native.Weight(pack(values))]) == 0
