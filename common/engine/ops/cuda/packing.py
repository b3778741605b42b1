"""Packs quantised rows as layout.py describes. The device does the work, so loading is quick."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from common.engine.ops.cuda.layout import PANEL, PART_BYTES, Factor, Layout, Plane
from common.model.quantization.formats import GROUP, Quantized

_WEIGHTS_AT_ONCE = 1 << 24

Arrays = tuple[Tensor | None, ...]  # two planes of codes, and then `Layout.factors`


def pack(
    read: Callable[[int, int], Quantized],
    layout: Layout,
    shape: tuple[int, int],
    where: torch.device,
) -> Arrays:
    """`read` gives the rows from one number to another. Both are even, if `shape[0]` is."""
    outputs, inputs = shape
    step = PANEL * max(1, _WEIGHTS_AT_ONCE // (PANEL * inputs))
    pieces = [
        _pack_rows(read(first, min(first + step, outputs)), layout, where)
        for first in range(0, outputs, step)
    ]
    return joined(pieces)


def joined(parts: list[Arrays]) -> Arrays:
    """The panels of all the parts."""
    by_array: Any = zip(*parts, strict=True)
    return tuple(None if own[0] is None else torch.cat(own) for own in by_array)


def _pack_rows(rows: Quantized, layout: Layout, where: torch.device) -> Arrays:
    own, codes = rows.format, _upload(rows.codes, where)
    planes: list[Tensor | None] = [None, None]
    if layout.is_fp8:
        halves = _padded(codes, layout.span).view(-1, 2, layout.span // 2)
        planes[0] = _panels(halves.transpose(1, 2), len(codes), PART_BYTES).view(torch.int16)
    else:
        codes = codes ^ own.zero  # this makes `code - zero` of it, in two's complement
        planes[: len(layout.planes)] = (_plane(codes, plane) for plane in layout.planes)
    inputs = codes.shape[1]
    sources = zip(
        (rows.scales, rows.offsets, rows.sub_scales, rows.sub_offsets),
        (own.block or inputs, own.block or inputs, own.sub_block, own.sub_block),
        layout.factors,
        strict=True,
    )
    words = (
        None if values is None or factor is None else _words(values, block, inputs, factor, where)
        for values, block, factor in sources
    )
    return *planes, *words


def _upload(values: NDArray[Any], where: torch.device) -> Tensor:
    """As [row][byte]."""
    return torch.from_numpy(np.require(values, None, ["C", "W"]).view(np.uint8)).to(where)


def _padded(rows: Tensor, size: int) -> Tensor:
    return functional.pad(rows, (0, -rows.shape[1] % size))


def _panels(data: Tensor, outputs: int, size: int) -> Tensor:
    """Lays each output's bytes out as [panel][piece][output][`size` bytes]."""
    rows = functional.pad(data.reshape(outputs, -1), (0, 0, 0, -outputs % PANEL))
    return rows.view(len(rows) // PANEL, PANEL, -1, size).transpose(1, 2).contiguous()


def _merged(fields: Tensor, width: int) -> Tensor:
    """Puts the fields along the second axis into one byte, the first in its lowest bits."""
    merged, *others = fields.unbind(1)
    for place, field in enumerate(others, 1):
        merged = merged | field << place * width
    return merged


def _plane(codes: Tensor, plane: Plane) -> Tensor:
    bits = codes >> plane.below & (1 << plane.bits) - 1
    chunks = _padded(bits, 8 // plane.bits * GROUP).view(-1, 8 // plane.bits, GROUP)
    return _panels(_merged(chunks, plane.bits), len(codes), PART_BYTES)


def _words(
    values: NDArray[Any], block: int, inputs: int, factor: Factor, where: torch.device
) -> Tensor:
    if block != factor.covers:
        values = values[:, np.arange(0, inputs, factor.covers) // block]
    entries = _padded(_upload(values, where), 8 if factor.bits == 4 else 4)
    if factor.bits == 4:
        entries = _merged(entries.view(-1, 2), 4)
    return _panels(entries, len(values), 4).view(torch.int32)
