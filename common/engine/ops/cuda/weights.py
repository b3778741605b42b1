"""A matrix on the device, in bfloat16, and its product with a step's rows."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.kernels import matmul
from common.engine.ops.cuda.tiles import Tile, choose_tile
from common.model.tensors import Matrix
from common.model.weights import Weights


class DeviceWeight:
    def __init__(self, matrix: Matrix, weights: Weights, device: Device) -> None:
        self.matrix, self._device = matrix, device
        bits = np.require(matrix.read(weights), ml_dtypes.bfloat16, ["C", "W"]).view(np.int16)
        self.values = self._arranged(torch.from_numpy(bits).view(torch.bfloat16))
        bias = matrix.read_bias(weights)
        self._bias = self._arranged(torch.tensor(bias)) if bias else None

    def _arranged(self, by_output: Tensor) -> Tensor:
        """Moves a tensor to the device.

        For swiglu, gate and up outputs are interleaved, so that one thread computes both of a pair.
        """
        moved = by_output.to(self._device.where)
        if self.matrix.activation != "swiglu":
            return moved
        return torch.stack(moved.chunk(2), 1).flatten(0, 1)

    def multiply(
        self, x: Tensor, out: Tensor, rows: int, tiles: Sequence[Tile], *, add: bool = False
    ) -> None:
        by_head, (all_outputs, inputs) = self.matrix.by_head, self.values.shape
        heads = by_head.heads or 1
        outputs = all_outputs // heads
        tile = choose_tile(tiles, rows, all_outputs, self._device)
        self._device.launch(
            matmul.linear,
            (tile.programs(rows, outputs), heads),
            x[:, by_head.input_first :] if by_head.input_first else x,
            self.values,
            self._bias,
            out[:, by_head.output_first :] if by_head.output_first else out,
            *(float(self.matrix.scale), rows, outputs, inputs),
            *(x.stride(0), by_head.input_stride, out.stride(0), by_head.output_stride),
            ACTIVATION=self.matrix.activation,
            ADD=add,
            **tile.constants(inputs, self._device),
        )
