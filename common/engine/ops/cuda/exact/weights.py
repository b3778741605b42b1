"""A matrix of floats on the device, and its product as the native ops compute it."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv

from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.exact.kernels.matmul import chained_linear
from common.engine.ops.cuda.interface import Queues
from common.engine.ops.cuda.kernels.elementary import LEAST_BFLOAT16
from common.engine.ops.cuda.tiles import Tile
from common.model.quantization.formats import GROUP
from common.model.quantized_parts import RowReader, part_format
from common.model.tensors import Matrix
from common.model.weights import Weights

_ALIGNMENT = 16  # of a row of outputs, so that it is loaded in whole vectors
_SPAN_VALUES = 2048
_FLOAT8_GAIN = 256  # see `_levels` in the kernel
# From the largest to the smallest. Each output is one thread's chain, so no tile changes a bit.
CHAIN_TILES = (
    Tile(64, 128, 16, 4, 3),
    Tile(32, 64, 64, 4, 4),
    Tile(16, 128, 32, 4, 4),
    Tile(16, 32, 128, 4, 4),
    Tile(4, 64, 64, 4, 6),
    Tile(4, 32, 128, 4, 6),
    Tile(1, 128, 64, 4, 4),
    Tile(1, 32, 256, 4, 4),
)


class ChainedWeight:
    """Its tensors are [group][input or span][output]. A group is a head, or an expert."""

    def __init__(self, matrix: Matrix, weights: Weights, device: Device) -> None:
        self.matrix, self._device = matrix, device
        self._groups = matrix.by_head.heads or 1
        self._outputs = matrix.outputs // self._groups
        self.kind, self._span_scales = part_format(matrix.parts[0], weights.format), None
        if self.kind is None:
            values = self._arranged(matrix.read(weights).astype(ml_dtypes.bfloat16, copy=False))
            self._values = values.masked_fill_(values.abs() < LEAST_BFLOAT16.value, 0)
        else:
            stored = RowReader(weights, matrix.parts).read(0, matrix.outputs)
            self._values = self._arranged(stored.codes)
            if stored.scales is not None:
                blocks = np.arange(0, matrix.inputs, GROUP) // (self.kind.block or matrix.inputs)
                scales = stored.scales[:, blocks].astype(np.float32)
                self._span_scales = self._arranged(scales * _FLOAT8_GAIN)
        bias = np.array(matrix.read_bias(weights), np.float32)[:, None]
        self._biases = self._arranged(bias) if len(bias) else None
        self._scales = torch.full((self._groups,), float(matrix.scale), device=device.where)

    def _arranged(self, by_output: NDArray[Any]) -> Tensor:
        """A gate's outputs and its up projection's alternate, as the epilogue takes them."""
        bits = np.require(by_output, None, ["C", "W"]).view(f"i{by_output.itemsize}")
        dtype = torch.int8 if by_output.itemsize == 1 else getattr(torch, by_output.dtype.name)
        moved = torch.from_numpy(bits).view(dtype).to(self._device.where)
        if self.matrix.is_gated:
            moved = torch.stack(moved.chunk(2), 1).flatten(0, 1)
        padded = cdiv(self._outputs, _ALIGNMENT) * _ALIGNMENT
        arranged = moved.new_zeros(self._groups, moved.shape[1], padded)
        arranged[:, :, : self._outputs] = moved.view(self._groups, self._outputs, -1).mT
        return arranged

    def stack(self, weights: Sequence["ChainedWeight"]) -> "_Stack":
        stacked = copy(self)
        for name in ("_values", "_span_scales", "_biases", "_scales"):
            if getattr(self, name) is not None:
                setattr(stacked, name, joined := torch.cat([getattr(own, name) for own in weights]))
                for weight, view in zip(weights, joined[:, None], strict=True):
                    setattr(weight, name, view)
        return _Stack(stacked)

    def look_up(self, tokens: Tensor) -> Tensor:
        rows = self._values[0].index_select(1, tokens)
        if self._span_scales is None:
            return rows.T.float()
        levels = rows.view(torch.float8_e4m3fn).float() / _FLOAT8_GAIN
        scales = self._span_scales[0].index_select(1, tokens).repeat_interleave(GROUP, 0)
        return (levels * scales[: len(rows)]).T

    def multiply(
        self, x: Tensor, out: Tensor, rows: int, tiles: Sequence[Tile], *, add: bool = False
    ) -> None:
        by_head = self.matrix.by_head
        x, out = x[:, by_head.input_first :], out[:, by_head.output_first :]
        self.launch(x, out, rows, add=add)

    def _tile(self, rows: int, groups: int) -> Tile:
        """The largest tile that the rows half fill, and that keeps most multiprocessors busy."""
        fitting = [tile for tile in CHAIN_TILES if tile.rows < 2 * rows] or CHAIN_TILES[-1:]
        wanted = 0.9 * self._device.processors / groups
        busy = (tile for tile in fitting if tile.programs(rows, self._outputs) >= wanted)
        return next(busy, fitting[-1])

    def launch(
        self, x: Tensor, out: Tensor, rows: int, queues: Queues | None = None, *, add: bool = False
    ) -> None:
        matrix, (groups, inputs, padded) = self.matrix, self._values.shape
        usual_rows, busy = queues.load(groups) if queues else (rows, groups)
        tile = self._tile(usual_rows, busy)
        if self.kind:  # a span's sums need registers beside the totals
            tile = tile._replace(columns=min(tile.columns, _SPAN_VALUES // tile.rows))
        self._device.launch(
            chained_linear,
            (cdiv(usual_rows, tile.rows), cdiv(self._outputs, tile.columns), groups),
            *(x, self._values, self._span_scales, self._biases, self._scales, out),
            *((queues.weights, queues.counts, queues.terms) if queues else (None,) * 3),
            queues.first if queues else 0,
            *(rows, self._outputs, inputs, padded),
            *(x.stride(0), matrix.by_head.input_stride),
            *(out.stride(0), matrix.by_head.output_stride),
            TERMS_PER_ROW=queues.terms_per_row if queues else 1,
            ACTIVATION=matrix.activation,
            SLOPE=float(matrix.clamp[0]),
            LIMIT=float(matrix.clamp[1]),
            ADD=add,
            SPANS=self.kind is not None,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            DEPTH=GROUP if self.kind else tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **self._device.early,
        )


class _Stack:
    def __init__(self, experts: ChainedWeight) -> None:
        self._experts = experts

    def multiply(self, x: Tensor, out: Tensor, queues: Queues, tiles: Sequence[Tile]) -> None:
        self._experts.launch(x, out, len(queues.chosen), queues)
