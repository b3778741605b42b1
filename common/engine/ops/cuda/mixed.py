"""Matrices whose parts are quantised differently, and so need a product each."""

from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from common.engine.ops.cuda.activation import apply_activation
from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.interface import Queues, Stack, Weight
from common.engine.ops.cuda.tiles import Tile
from common.model.tensors import Matrix


class LinkedWeight:
    """Each link writes its own columns of the output, as queries, keys and values may."""

    def __init__(self, matrix: Matrix, links: Sequence[Weight], device: Device) -> None:
        self.matrix, self.links, self._device = matrix, links, device

    @property
    def kind(self) -> Hashable:
        return tuple(link.kind for link in self.links)

    def multiply(
        self, x: Tensor, out: Tensor, rows: int, tiles: Sequence[Tile], *, add: bool = False
    ) -> None:
        for link in self.links:
            link.multiply(x, out, rows, tiles, add=add)

    def look_up(self, tokens: Tensor) -> Tensor:
        raise ValueError("a table must have one format")

    def stack(self, weights: Sequence["LinkedWeight"]) -> Stack:
        raise ValueError("an expert's matrix must have one format, or one for each side of a gate")


class TwoSidedWeight(LinkedWeight):
    """Its links are a gate and an up matrix, without their activation."""

    def multiply(
        self, x: Tensor, out: Tensor, rows: int, tiles: Sequence[Tile], *, add: bool = False
    ) -> None:
        sides = x.new_empty(2, rows, self.matrix.outputs // 2, dtype=torch.float32)
        for link, side in zip(self.links, sides, strict=True):
            link.multiply(x, side, rows, tiles)
        self.finish(sides, out)

    def finish(self, sides: Tensor, out: Tensor) -> None:
        interleaved = sides.permute(1, 2, 0).contiguous().flatten(1)
        apply_activation(self._device, interleaved, self.matrix, out, len(interleaved))

    def stack(self, weights: Sequence[LinkedWeight]) -> Stack:
        sides = zip(*(own.links for own in weights), strict=True)
        return _TwoSidedStack(self, [side[0].stack(side) for side in sides], len(weights))


class _TwoSidedStack:
    def __init__(self, first: TwoSidedWeight, sides: Sequence[Stack], held: int) -> None:
        self._first, self._sides, self._held = first, sides, held

    def multiply(self, x: Tensor, out: Tensor, queues: Queues, tiles: Sequence[Tile]) -> None:
        sides = x.new_empty(2, *out.shape, dtype=torch.float32)
        for stack, side in zip(self._sides, sides, strict=True):
            stack.multiply(x, side, queues, tiles)
        self._first.finish(sides, activated := torch.empty_like(out))
        chosen = queues.chosen.view(-1, 1) - queues.first
        out.copy_(torch.where((chosen >= 0) & (chosen < self._held), activated, out))


def without_activation(weight: Weight) -> Weight:
    """The same memory, as a weight whose product is what its activation would be given."""
    plain = copy(weight)
    plain.matrix = replace(weight.matrix, activation="")
    if isinstance(plain, LinkedWeight):
        plain.links = [without_activation(link) for link in plain.links]
    return plain
