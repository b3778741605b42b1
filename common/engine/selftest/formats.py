"""What a back end computes from weights of each quantised format."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.engine.ops.interface import Ops
from common.engine.selftest.tiny_model import NoiseWeights
from common.model.quantization.formats import Format, Quantized
from common.model.tensors import Matrix, Part
from common.model.weight_cache import WeightCache

_OUTPUTS, _INPUTS, _ROWS = 32, 512, 11


def noise_matrix(name: str, format: Format, outputs: int, inputs: int) -> Quantized:
    """A matrix made from a hash of its name. Each field takes its whole range of values."""

    def integers(field: str, width: int, low: int, count: int) -> NDArray[Any]:
        shape = outputs, math.ceil(inputs / (width or inputs))
        noise = hashlib.shake_128(f"{name} {field}".encode()).digest(2 * math.prod(shape))
        return np.asarray(np.frombuffer(noise, "<u2") % count, np.int32).reshape(shape) + np.int32(
            low
        )

    def floats(field: str, width: int, dtype: str | None) -> NDArray[Any]:
        return np.asarray(integers(field, width, -2000, 4000) / 2**15, str(dtype))

    fields: dict[str, NDArray[Any]] = {}
    if format.float_codes:
        fields["codes"] = floats("codes", 1, format.float_codes)
    else:
        fields["codes"] = integers("codes", 1, 0, 1 << format.bits).astype(np.uint8)
    if format.scale_type:
        fields["scales"] = floats("scales", format.block, format.scale_type)
    if format.offset == "minimum":
        fields["offsets"] = floats("offsets", format.block, format.scale_type)
    elif format.offset:
        points = integers("offsets", format.block, -format.zero, 1 << format.bits)
        fields["offsets"] = points.astype(np.int8)
    if width := format.sub_block:
        signed = (0, 16) if format.sub_bits == 4 else (-128, 256)
        fields["sub_scales"] = integers("sub-scales", width, *signed).astype(np.int8)
        if format.offset:
            unsigned = (0, 16 if format.sub_bits == 4 else 128)
            fields["sub_offsets"] = integers("sub-offsets", width, *unsigned).astype(np.int8)
    if format.reordered:
        fields["order"] = np.argsort(integers("order", 1, 0, 1 << 15)[0], stable=True).astype(
            np.int32
        )
    return Quantized(format, **fields)


@dataclass
class GivenWeights:
    """Matrices that are in memory already, by name."""

    matrices: Mapping[str, Quantized]
    identity: str = "self-test"
    cache: WeightCache | None = None

    def tensor(self, name: str, *shape: int, index: int | None = None) -> NDArray[np.float32]:
        return self.matrices[name].values()

    def format(self, name: str) -> Format | None:
        return self.matrices[name].format

    def quantized(self, name: str, *shape: int, rows: slice) -> Quantized:
        return self.matrices[name][rows]


def format_digest(ops: Ops, format: Format) -> str:
    """Of a look-up, and of products of one row and of many, which take different kernels."""
    weights = GivenWeights({"w": noise_matrix("w", format, _OUTPUTS, _INPUTS)})
    (weight,) = ops.matrices(weights, [Matrix((Part("w", (_OUTPUTS, _INPUTS)),))])
    x, operand = (
        ops.constant(NoiseWeights().tensor("x", _ROWS, _INPUTS)),
        ops.operand(_ROWS, _INPUTS),
    )
    out, digest = ops.rows(_ROWS, _OUTPUTS), hashlib.sha256()
    ops.to_operand(x, operand, _ROWS)
    for rows in (1, _ROWS):
        ops.linear(operand, weight, out, rows)
        digest.update(ops.to_numpy(out, rows).tobytes())
    ops.embed(weight, [3, 20], 1.0, x)
    digest.update(ops.to_numpy(x, 2).tobytes())
    return digest.hexdigest()[:8]
