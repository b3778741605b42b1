"""A matrix that stays quantised on the device: its products, and look-ups in it."""

from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.interface import Queues
from common.engine.ops.cuda.kernels import quantized as kernels
from common.engine.ops.cuda.kernels.rounding import OCTET, round_inputs
from common.engine.ops.cuda.layout import STRIP, Layout
from common.engine.ops.cuda.packing import joined, pack
from common.engine.ops.cuda.quantized_tiles import choose_tile, constants
from common.engine.ops.cuda.tiles import Tile
from common.model.quantization.formats import GROUP, Quantized
from common.model.quantized_parts import RowReader
from common.model.tensors import Matrix
from common.model.weights import Weights

_OCTET: int = OCTET.value
_LOOK_UP_ROWS = 16


class QuantizedWeight:
    """The matrix's parts must agree in their format, and in the order of their columns."""

    def __init__(self, matrix: Matrix, weights: Weights, device: Device) -> None:
        self.matrix, self._device = matrix, device
        self._heads, reader = matrix.by_head.heads or 1, RowReader(weights, matrix.parts)
        self._outputs, self._inputs = matrix.outputs // self._heads, matrix.inputs
        sample = reader.read(0, 1)
        self.layout = Layout.of(sample.format)
        self.order = None if sample.order is None else torch.tensor(sample.order).to(device.where)
        shape, firsts = (self._outputs, self._inputs), range(0, matrix.outputs, self._outputs)
        heads = (partial(self._read, reader, first) for first in firsts)
        self.arrays = joined([pack(read, self.layout, shape, device.where) for read in heads])
        bias = np.array(matrix.read_bias(weights), np.float32)
        bias = bias.reshape(2, -1).T.ravel() if matrix.is_gated else bias
        self.bias = torch.tensor(bias).to(device.where) if len(bias) else None

    def _read(self, reader: RowReader, first: int, start: int, end: int) -> Quantized:
        """Gate and up outputs are interleaved, so that one tile has both of a pair."""
        if not self.matrix.is_gated:
            return reader.read(first + start, first + end)
        sides = [reader.read(at + start // 2, at + end // 2) for at in (0, self._outputs // 2)]
        return Quantized.stacked(sides)[np.arange(end - start).reshape(2, -1).T.ravel()]

    @property
    def kind(self) -> Hashable:
        return self.layout, self.order is None

    def multiply(
        self, x: Tensor, out: Tensor, rows: int, tiles: Sequence[Tile], *, add: bool = False
    ) -> None:
        by_head, device = self.matrix.by_head, self._device
        x = x[:, by_head.input_first :] if by_head.input_first else x
        tile = choose_tile(self.layout, tiles, rows, self._heads * self._outputs, device)
        device.launch(
            kernels.quantized_linear,
            (cdiv(rows, tile.rows), cdiv(self._outputs, tile.columns), self._heads),
            *(self.operand(x, rows, self.order), self.arrays, self.bias),
            out[:, by_head.output_first :] if by_head.output_first else out,
            *(float(self.matrix.scale), rows, self._outputs, self._inputs),
            *(x.stride(0), by_head.input_stride, out.stride(0), by_head.output_stride),
            ACTIVATION=self.matrix.activation,
            ADD=add,
            SLOPE=float(self.matrix.clamp[0]),
            LIMIT=float(self.matrix.clamp[1]),
            **constants(tile, self.layout, self._inputs, device),
            # It lets the next kernel start early, but does not itself. Its programs would crowd
            # onto the multiprocessors that are free first.
            EARLY=bool(device.early),
        )

    def operand(
        self, x: Tensor, rows: int, orders: Tensor | None, queues: Queues | None = None
    ) -> tuple[Tensor | None, ...]:
        """`x` as the kernels take it. With `queues`, it has a row for each term."""
        if self.layout.is_fp8:
            return (x,)
        grid = cdiv(rows, _OCTET), cdiv(self._inputs, STRIP), self._heads
        spans = grid[0] * _OCTET * grid[1] * STRIP // self.layout.span * self._heads
        scales = x.new_empty(spans, dtype=torch.float32)
        sums = torch.empty_like(scales) if self.layout.offsets else None
        rounded = x.new_empty(spans * GROUP, dtype=torch.int8), scales, sums
        self._device.launch(
            round_inputs,
            grid,
            *(x, rounded, orders, queues and queues.chosen, rows, queues.first if queues else 0),
            *(0 if orders is None else len(orders), self._inputs),
            *(x.stride(0), self.matrix.by_head.input_stride),
            COPIES=queues.terms_per_row if queues else 1,
            SPAN=self.layout.span,
            **self._device.early,
        )
        return rounded

    def look_up(self, tokens: Tensor) -> Tensor:
        out = tokens.new_empty(len(tokens), self._inputs, dtype=torch.float32)
        self._device.launch(
            kernels.look_up,
            (cdiv(len(tokens), _LOOK_UP_ROWS), cdiv(self._inputs, STRIP)),
            *(self.arrays, self.order, tokens, out, len(tokens), self._inputs),
            LAYOUT=self.layout,
            ROWS=_LOOK_UP_ROWS,
        )
        return out

    def stack(self, weights: Sequence["QuantizedWeight"]) -> "_Stack":
        return _Stack(weights, self._device)


class _Stack:
    def __init__(self, weights: Sequence[QuantizedWeight], device: Device) -> None:
        self._first, self._held, self._device = weights[0], len(weights), device
        self._arrays = joined([own.arrays for own in weights])
        views = [None if own is None else own.chunk(len(weights)) for own in self._arrays]
        for at, weight in enumerate(weights):
            weight.arrays = tuple(None if own is None else own[at] for own in views)
        self._bias = _stacked([own.bias for own in weights])
        self._orders = _stacked([own.order for own in weights])
        self._scales = torch.tensor([float(own.matrix.scale) for own in weights]).to(device.where)

    def multiply(self, x: Tensor, out: Tensor, queues: Queues, tiles: Sequence[Tile]) -> None:
        first, terms_per_row = self._first, queues.terms_per_row
        if self._orders is None:
            operand = first.operand(x, queues.chosen.numel() // terms_per_row, None)
        else:
            operand = first.operand(x, queues.chosen.numel(), self._orders, queues)
            terms_per_row = 1
        (rows, busy), matrix = queues.load(self._held), first.matrix
        if len(queues.chosen) > 1:  # a tile of one row would read a weight again for each term
            rows = max(rows, 2)
        tile = choose_tile(first.layout, tiles, rows, busy * matrix.outputs, self._device)
        self._device.launch(
            kernels.quantized_experts,
            (cdiv(matrix.outputs, tile.columns), busy),
            *(operand, self._arrays, self._bias, self._scales, out),
            *queues.arguments(self._held),
            *(matrix.outputs, matrix.inputs, out.stride(0)),
            TERMS_PER_ROW=terms_per_row,
            ACTIVATION=matrix.activation,
            SLOPE=float(matrix.clamp[0]),
            LIMIT=float(matrix.clamp[1]),
            **constants(tile, first.layout, matrix.inputs, self._device),
        )


def _stacked(tensors: list[Tensor | None]) -> Tensor | None:
    present = [own for own in tensors if own is not None]
    return torch.stack(present) if present else None
