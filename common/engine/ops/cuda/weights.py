"""A matrix on the device, in bfloat16, and its product with a step's rows."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.kernels import matmul
from common.engine.ops.cuda.tiles import Tile, choose_tile
from common.model.tensors import Matrix
from common.model.weights import Weights

_TMA_ALIGNMENT = 16  # bytes
_FEW_ROWS = 64  # a tile of no more rows is limited by reading its weights


class DeviceWeight:
    def __init__(self, matrix: Matrix, weights: Weights, device: Device) -> None:
        self.matrix, self._device = matrix, device
        bits = np.require(matrix.read(weights), ml_dtypes.bfloat16, ["C", "W"]).view(np.int16)
        self.values = self._arranged(torch.from_numpy(bits).view(torch.bfloat16))
        bias = matrix.read_bias(weights)
        self._bias = self._arranged(torch.tensor(bias)) if bias else None

    def _arranged(self, by_output: Tensor) -> Tensor:
        """Moves a tensor to the device.

        Gate and up outputs are interleaved, so that one thread computes both of a pair.
        """
        moved = by_output.to(self._device.where)
        return torch.stack(moved.chunk(2), 1).flatten(0, 1) if self.matrix.is_gated else moved

    def multiply(
        self, x: Tensor, out: Tensor, rows: int, tiles: Sequence[Tile], *, add: bool = False
    ) -> None:
        device, by_head, (all_outputs, inputs) = (
            self._device,
            self.matrix.by_head,
            self.values.shape,
        )
        heads = by_head.heads or 1
        programs, constants = _plan(device, tuple(tiles), rows, heads, all_outputs, inputs)
        described = None, None
        if device.has_tma and not by_head.heads and _is_aligned(x) and _is_aligned(self.values):
            described = (
                _describe(x, inputs, constants["ROWS"], constants["DEPTH"]),
                _describe(self.values, inputs, constants["COLUMNS"], constants["DEPTH"]),
            )
        device.launch(
            matmul.linear,
            (programs, heads),
            x[:, by_head.input_first :] if by_head.input_first else x,
            *(self.values, *described, self._bias),
            out[:, by_head.output_first :] if by_head.output_first else out,
            *(float(self.matrix.scale), rows, all_outputs // heads, inputs),
            *(x.stride(0), by_head.input_stride, out.stride(0), by_head.output_stride),
            ACTIVATION=self.matrix.activation,
            ADD=add,
            **constants,
        )


@lru_cache(maxsize=256)
def _plan(
    device: Device, tiles: tuple[Tile, ...], rows: int, heads: int, outputs: int, inputs: int
) -> tuple[int, dict[str, Any]]:
    """The programs for each head, and the kernel's constants. All layers ask for the same few."""
    tile = choose_tile(tiles, rows, outputs, device)
    constants = {**tile.constants(inputs, device), **device.early}
    if device.early and tile.rows <= _FEW_ROWS and heads == 1:
        constants["PREFETCHING"] = device.processors
    return tile.programs(rows, outputs // heads), constants


def _is_aligned(matrix: Tensor) -> bool:
    return (matrix.data_ptr() | 2 * matrix.stride(0)) % _TMA_ALIGNMENT == 0


def _describe(matrix: Tensor, width: int, tile_rows: int, depth: int) -> TensorDescriptor:
    return TensorDescriptor(
        matrix, [matrix.shape[0], width], [matrix.stride(0), 1], [tile_rows, depth]
    )
