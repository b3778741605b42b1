"""Elementwise ops in torch, on any device. No batch can change their bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from common.engine.ops.interface import Columns, Combination

_COMBINATIONS: dict[Combination, Callable[[Tensor, Tensor], Tensor]] = {
    "copy": lambda x, y: y,
    "add": torch.add,
    "times": torch.mul,
    "times_sigmoid": lambda x, y: x * y.sigmoid(),
    "times_silu": lambda x, y: x * functional.silu(y),
    "times_gelu": lambda x, y: x * functional.gelu(y, approximate="tanh"),
    "soft_cap": lambda x, y: y * (x / y).tanh(),
}


def rotate_in_place(heads: Tensor, angles: Tensor) -> None:
    """`heads` is [row][head][dimension], and `angles` has each row's cosines and sines."""
    cos, sin = angles[:, None].chunk(2, dim=2)
    rotated = heads[:, :, : angles.shape[1]]
    low, high = rotated.chunk(2, dim=2)
    rotated.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2))


class ElementwiseOps:
    """A batch must have `positions`, a tensor with one for each row."""

    def combine(self, how: Combination, x: Columns, y: Columns, rows: int) -> None:
        own, other = (part.rows[:rows, part.first : part.first + part.width] for part in (x, y))
        own.copy_(_COMBINATIONS[how](own, other))

    def scale_by_position(self, x: Tensor, width: int, factors: Tensor, batch: Any) -> None:
        x[: len(batch.positions), :width] *= factors[0, batch.positions, None]

    def rotate(self, x: Tensor, rope: Tensor, head_dim: int, batch: Any) -> None:
        rows = len(batch.positions)
        rotate_in_place(x[:rows].view(rows, -1, head_dim), rope[batch.positions])
