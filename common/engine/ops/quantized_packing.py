"""Lays quantised weights out for the native kernels, as csrc/formats.h describes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.model.quantization.formats import GROUP, Format, Quantized, plain_format
from common.model.quantized_parts import FormatOf, RowReader, part_format
from common.model.tensors import ByHead, Matrix, Part
from common.model.weights import Weights

_LANES, _STRIP, _LINE = 16, 256, 64
_WEIGHTS_AT_ONCE = 1 << 21  # few enough that the temporaries stay in the processor's cache

Bytes = NDArray[np.uint8]


def links_of(matrix: Matrix, format_of: FormatOf) -> list[Matrix]:
    """Cuts a matrix between parts that are quantised differently, as queries and values often are.

    Each link is one head, which puts its outputs in their place.
    """

    def kind(part: Part) -> object:
        own = part_format(part, format_of)
        return own, own and own.reordered and part.name

    runs = [tuple(parts) for _, parts in groupby(matrix.parts, kind)]
    if len(runs) == 1 or matrix.is_gated:
        return [matrix]
    links, first = [], 0
    for parts in runs:
        links.append(replace(matrix, parts=parts, by_head=ByHead(1, output_first=first)))
        first += links[-1].outputs
    return links


def strip_block(format: Format) -> int:
    """How many inputs share a scale once packed. No block is longer than a strip."""
    return math.gcd(format.block, _STRIP)


def _header_bytes(format: Format) -> int:
    scale = np.dtype(format.scale_type).itemsize if format.scale_type else 0
    offset = {None: 0, "minimum": scale, "zero point": 1}[format.offset]
    size = _STRIP // strip_block(format) * (scale + offset)
    if format.sub_block:
        size += _STRIP // format.sub_block * (2 if format.offset and format.sub_bits == 8 else 1)
    return math.ceil(size * _LANES / _LINE) * _LINE


def _padded(values: NDArray[Any], rows: int, columns: int) -> NDArray[Any]:
    if values.shape == (rows, columns):
        return np.ascontiguousarray(values)
    padded = np.zeros((rows, columns), values.dtype)
    padded[: len(values), : values.shape[1]] = values
    return padded


def _headers(rows: Quantized, panels: int, strips: int) -> list[Bytes]:
    """The fields of the strips' headers in order, each as [panel][strip][byte]."""
    own, inputs = rows.format, rows.codes.shape[1]
    blocks = np.arange(0, inputs, strip_block(own)) // (own.block or inputs)
    fields = [
        (values[:, blocks], strip_block(own))
        for values in (rows.scales, rows.offsets)
        if values is not None
    ]
    subs: list[Any] = [
        values for values in (rows.sub_scales, rows.sub_offsets) if values is not None
    ]
    if own.sub_bits == 4:
        subs = [sum(values << 4 * at for at, values in enumerate(subs))]
    fields += [(values, own.sub_block) for values in subs]

    def by_strip(values: NDArray[Any], width: int) -> Bytes:
        padded = _padded(values, panels * _LANES, strips * _STRIP // width)
        by_lane = np.ascontiguousarray(padded.reshape(panels, _LANES, -1).transpose(0, 2, 1))
        return by_lane.view(np.uint8).reshape(panels, strips, -1)

    return [by_strip(*field) for field in fields]


def _codes(rows: Quantized, panels: int, groups: int) -> Bytes:
    """The codes of each panel's groups, as [panel][byte]."""
    own, codes = rows.format, _padded(rows.codes, panels * _LANES, groups * GROUP)
    if own.float_codes:
        by_lane = codes.view(f"u{codes.itemsize}").reshape(panels, _LANES, -1).transpose(0, 2, 1)
        return np.ascontiguousarray(by_lane).view(np.uint8).reshape(panels, -1)
    quads = codes.view(np.uint32).reshape(panels, _LANES, groups, 8).transpose(0, 2, 3, 1)
    quads, planes, below = np.ascontiguousarray(quads), [], 0
    for width in (width for width in (8, 4, 2, 1) if own.bits & width):
        bits = quads if width == own.bits else quads >> below & ((1 << width) - 1) * 0x01010101
        sharing = bits.reshape(panels, groups, width, 8 // width, _LANES)
        plane = sharing[:, :, :, 0]
        for place in range(1, 8 // width):
            plane = plane | sharing[:, :, :, place] << place * width
        planes.append(plane)
        below += width
    return np.concatenate(planes, axis=2).view(np.uint8).reshape(panels, -1)


def _write_panels(rows: Quantized, out: Bytes) -> None:
    """`out` is [panel][byte], and starts zeroed."""
    groups, header = math.ceil(rows.codes.shape[1] / GROUP), _header_bytes(rows.format)
    strips, strip_codes = math.ceil(groups * GROUP / _STRIP), 8 * rows.format.bits * _LINE
    codes, fields = _codes(rows, len(out), groups), _headers(rows, len(out), strips)
    headers = np.concatenate([np.empty((len(out), strips, 0), np.uint8), *fields], axis=2)
    for strip in range(strips):
        at, first = strip * (header + strip_codes), strip * strip_codes
        out[:, at : at + headers.shape[2]] = headers[:, strip]
        out[:, at + header : at + header + strip_codes] = codes[:, first : first + strip_codes]


@dataclass(frozen=True)
class QuantizedLayout:
    """A packed matrix is its even panels and then its odd ones, each followed by any order."""

    matrix: Matrix
    formats: tuple[Format, Format]  # of those two sides

    @staticmethod
    def of(matrix: Matrix, format_of: FormatOf) -> "QuantizedLayout | None":
        """None for a matrix of bfloat16. `matrix` must be one link."""
        first, last = (part_format(matrix.parts[at], format_of) for at in (0, -1))
        plain = plain_format("bfloat16")
        return QuantizedLayout(matrix, (first or plain, last or plain)) if first or last else None

    @property
    def _pairs(self) -> int:
        return math.ceil(self.matrix.outputs / (2 * _LANES))

    def _sizes(self, format: Format) -> tuple[int, int]:
        """The bytes of one panel, and of the order."""
        groups = math.ceil(self.matrix.inputs / GROUP)
        headers = math.ceil(self.matrix.inputs / _STRIP) * _header_bytes(format)
        return headers + groups * format.bits * _LINE, 4 * GROUP * groups * format.reordered

    @property
    def bytes(self) -> int:
        return sum(self._pairs * panel + order for panel, order in map(self._sizes, self.formats))

    def sides(self, packed: Bytes) -> list[tuple[Bytes, NDArray[np.int32]]]:
        """Each side's panels as [panel][byte], and its order, which may be empty."""
        found = []
        for panel, order in map(self._sizes, self.formats):
            panels, columns, packed = np.split(packed, np.cumsum([self._pairs * panel, order]))
            found.append((panels.reshape(-1, panel), columns.view(np.int32)))
        return found

    def pack(self, weights: Weights) -> Bytes:
        packed, reader = np.zeros(self.bytes, np.uint8), RowReader(weights, self.matrix.parts)
        sides = self.sides(packed)
        step = max(1, _WEIGHTS_AT_ONCE // (2 * _LANES * self.matrix.inputs))
        for first in range(0, self._pairs, step):
            pairs = range(first, min(first + step, self._pairs))
            for (panels, order), rows in zip(sides, self._read(reader.read, pairs), strict=True):
                _write_panels(rows, panels[pairs.start : pairs.stop])
                if rows.order is not None:
                    order[: len(rows.order)], order[len(rows.order) :] = rows.order, -1
        return packed

    def _read(self, read: Callable[[int, int], Quantized], pairs: range) -> Sequence[Quantized]:
        """The rows of these pairs' even panels, and of their odd ones."""
        outputs = self.matrix.outputs
        if self.matrix.is_gated:
            start, end = pairs.start * _LANES, min(pairs.stop * _LANES, outputs // 2)
            return [read(half + start, half + end) for half in (0, outputs // 2)]
        rows = read(pairs.start * 2 * _LANES, min(pairs.stop * 2 * _LANES, outputs))
        sides = np.arange(len(rows)) // _LANES % 2
        return [rows[np.flatnonzero(sides == side)] for side in (0, 1)]
