"""One description that fits every quantised format, and a matrix in those terms.

    weight = (scale * sub_scale) * level + offset * sub_offset

A code's level is `table[code]`, or `code - zero`, or the code itself if it is a float. With zero
points, the weight is `scale * (level - zero_point)` instead.

Packed weights are cached under a hash that includes their formats' reprs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import ml_dtypes  # noqa: F401 (teaches numpy the names of bfloat16 and float8)
import numpy as np
from numpy.typing import NDArray

GROUP = 32  # inputs that share an activation's scale. A block is a whole number of groups.
FloatType = Literal["float8_e4m3fn", "float16", "bfloat16", "float32"]


@dataclass(frozen=True)
class Format:
    name: str
    bits: int  # of a code
    float_codes: FloatType | None = None
    zero: int = 0  # 8-bit codes must have 128 here, with or without zero points
    table: tuple[int, ...] = ()  # the int8 levels of 4-bit codes
    block: int = GROUP  # inputs that share a scale and an offset; 0 for a whole row
    scale_type: FloatType | None = "float16"  # None if there are no scales
    offset: Literal["minimum", "zero point"] | None = None
    sub_block: int = 0  # 16 or 32, if that many inputs share a sub-scale and a sub-offset
    sub_bits: int = 8  # 4 if sub-scales and sub-offsets are all from 0 to 15
    reordered: bool = False  # the columns of the codes are not in the inputs' order


def plain_format(dtype: FloatType) -> Format:
    """Floats that are kept as they are, where a checkpoint's would be rounded to bfloat16."""
    name = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}[dtype]
    return Format(name, 8 * np.dtype(dtype).itemsize, dtype, block=0, scale_type=None)


_BY_ROW = ("codes", "scales", "offsets", "sub_scales", "sub_offsets")


@dataclass(frozen=True)
class Quantized:
    """Some rows of a matrix. Each array but `order` is [row][input, block or sub-block]."""

    format: Format
    codes: NDArray[Any]  # uint8, one for each weight; or of the format's float type
    scales: NDArray[Any] | None = None  # of `scale_type`
    offsets: NDArray[Any] | None = None  # minimums of `scale_type`, or int8 zero points
    sub_scales: NDArray[np.int8] | None = None
    sub_offsets: NDArray[np.int8] | None = None  # never negative
    order: NDArray[np.int32] | None = None  # if `reordered`, the input of each column of codes

    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {name: own for name in _BY_ROW if (own := getattr(self, name)) is not None}

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | NDArray[np.integer]) -> "Quantized":
        taken: dict[str, Any] = {name: own[rows] for name, own in self._arrays().items()}
        return replace(self, **taken)

    @staticmethod
    def stacked(parts: Sequence["Quantized"]) -> "Quantized":
        """The rows of all the parts, which must agree in format and order."""
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in parts[0]._arrays()
        }
        return replace(parts[0], **joined)

    def is_finite(self) -> bool:
        floats = self.scales, self.offsets, self.codes if self.format.float_codes else None
        return all(np.isfinite(own).all() for own in floats if own is not None)

    def values(self) -> NDArray[np.float32]:
        """The weights, with their columns in the inputs' order."""
        own, inputs = self.format, self.codes.shape[1]

        def spread(factors: NDArray[Any] | None, width: int) -> NDArray[np.float32]:
            if factors is None:
                return np.ones(1, np.float32)
            return np.repeat(factors.astype(np.float32), width or inputs, axis=1)[:, :inputs]

        if own.table:
            levels = np.array(own.table, np.float32)[self.codes]
        else:
            levels = self.codes.astype(np.float32) - np.float32(own.zero)
        if own.offset == "zero point":
            levels -= spread(self.offsets, own.block)
        scales = spread(self.scales, own.block) * spread(self.sub_scales, own.sub_block)
        values: NDArray[np.float32] = scales * levels
        if own.offset == "minimum":
            values += spread(self.offsets, own.block) * spread(self.sub_offsets, own.sub_block)
        return values if self.order is None else values[:, np.argsort(self.order)]
