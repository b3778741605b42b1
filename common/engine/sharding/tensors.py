"""Converts a back end's rows to and from the tensors that links carry. GPU rows stay there."""

import torch
from torch import Tensor

from common.engine.ops.interface import Ops, Rows


def device_of(ops: Ops) -> torch.device:
    rows = ops.rows(1, 1)
    return rows.device if isinstance(rows, Tensor) else torch.device("cpu")


def take(ops: Ops, x: Rows, rows: int) -> Tensor:
    """Copies the first `rows` of `x` into a new tensor."""
    return x[:rows].clone() if isinstance(x, Tensor) else torch.from_numpy(ops.to_numpy(x, rows))


def put(ops: Ops, values: Tensor, out: Rows) -> None:
    """Copies `values` into the first rows of `out`."""
    if isinstance(out, Tensor):
        out[: len(values)] = values
    else:
        ops.from_numpy(values.numpy(), out)
