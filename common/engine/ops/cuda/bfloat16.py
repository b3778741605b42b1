"""A bfloat16 matrix as a table, and as one of a layer's experts."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv

from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.interface import Queues
from common.engine.ops.cuda.kernels.experts import expert_linear
from common.engine.ops.cuda.tiles import Tile, choose_tile
from common.engine.ops.cuda.weights import DeviceWeight


class Bfloat16Weight(DeviceWeight):
    kind = "bfloat16"

    def look_up(self, tokens: Tensor) -> Tensor:
        return self.values.index_select(0, tokens)

    def stack(self, weights: Sequence["Bfloat16Weight"]) -> "_Stack":
        return _Stack(weights, self._device)


class _Stack:
    def __init__(self, weights: Sequence[Bfloat16Weight], device: Device) -> None:
        self._matrix, self._device = weights[0].matrix, device
        self._values = torch.stack([own.values for own in weights])
        for weight, view in zip(weights, self._values, strict=True):
            weight.values = view
        biases = [own._bias for own in weights if own._bias is not None]
        self._bias = torch.stack(biases) if biases else None
        self._scales = torch.tensor([float(own.matrix.scale) for own in weights]).to(device.where)

    def multiply(self, x: Tensor, out: Tensor, queues: Queues, tiles: Sequence[Tile]) -> None:
        (held, outputs, inputs), (slope, limit) = self._values.shape, self._matrix.clamp
        rows, busy = queues.load(held)
        tile = choose_tile(tiles, rows, busy * outputs, self._device)
        self._device.launch(
            expert_linear,
            (cdiv(outputs, tile.columns), busy),
            *(x, self._values, self._bias, self._scales, out),
            *queues.arguments(held),
            *(outputs, inputs, out.stride(0)),
            TERMS_PER_ROW=queues.terms_per_row,
            ACTIVATION=self._matrix.activation,
            SLOPE=float(slope),
            LIMIT=float(limit),
            **tile.constants(inputs, self._device),
        )
