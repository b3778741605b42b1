"""Reads the parts of a matrix without expanding them, a few rows at a time."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, chain

import numpy as np

from common.model.quantization.formats import Format, Quantized, plain_format
from common.model.tensors import Matrix, Part
from common.model.weights import Weights

FormatOf = Callable[[str], Format | None]  # a tensor's format, by its name


def _is_whole_rows(part: Part) -> bool:
    is_matrix = len(part.shape) == (2 if part.index is None else 3)
    return is_matrix and not part.transposed and part.inputs is None


def part_format(part: Part, format_of: FormatOf) -> Format | None:
    """A part that cuts across its tensor's blocks is kept as floats, which hold it exactly."""
    stored = format_of(part.name)
    if stored is None or _is_whole_rows(part) or stored.scale_type is None:
        return stored
    return plain_format("float32")


class RowReader:
    """The rows of several parts, numbered as if they were one matrix."""

    def __init__(self, weights: Weights, parts: Sequence[Part]) -> None:
        self._weights, self._parts = weights, parts
        self._firsts = list(accumulate((len(part.kept[0]) for part in parts), initial=0))
        # These are read whole, and a gate and an up matrix are read in turn.
        self._floats = lru_cache(2)(self._read_floats)
        self._stacked = lru_cache(2)(self._read_stacked)

    def read(self, start: int, end: int) -> Quantized:
        """The parts that these rows are from must agree in format."""
        found = [
            self._read_part(part, slice(max(start - first, 0), end - first))
            for part, first in zip(self._parts, self._firsts, strict=False)
            if start < first + len(part.kept[0]) and first < end
        ]
        return found[0] if len(found) == 1 else Quantized.stacked(found)

    def _read_part(self, part: Part, outputs: slice) -> Quantized:
        if not (self._weights.format(part.name) and _is_whole_rows(part)):
            return self._floats(part)[outputs]
        rows = np.array(part.kept[0][outputs])
        if part.rows:
            rows = np.array(list(chain(*part.rows)))[rows]
        if part.index is not None:
            return self._stacked(part)[rows]
        first, end = int(rows.min()), int(rows.max()) + 1
        stored = self._weights.quantized(part.name, *part.shape, rows=slice(first, end))
        return stored[rows - first] if part.rows else stored

    def _read_stacked(self, part: Part) -> Quantized:
        assert part.index is not None
        entry = slice(part.index, part.index + 1)
        return self._weights.quantized(part.name, *part.shape, rows=entry)

    def _read_floats(self, part: Part) -> Quantized:
        own = part_format(part, self._weights.format) or plain_format("bfloat16")
        return Quantized(own, Matrix((part,)).read(self._weights).astype(str(own.float_codes)))
