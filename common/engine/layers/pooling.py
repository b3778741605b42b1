"""Makes one vector of a text's rows. Sums are `cumsum`s, since `sum` promises no order."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from common.engine.ops.interface import Floats
from common.model.encoders.spec import Pooling

Doubles = NDArray[np.float64]


def _sum(rows: Floats | Doubles) -> Doubles:
    total: Doubles = rows.cumsum(0, np.float64)[-1]
    return total


def _weighted_mean(rows: Floats, first: int) -> Doubles:
    weights = np.arange(first + 1.0, first + 1 + len(rows))[:, None]
    return _sum(rows * weights) / _sum(weights)


# Each takes the rows that are pooled, and the position of the first of them.
POOLINGS: dict[Pooling, Callable[[Floats, int], Floats | Doubles]] = {
    "cls": lambda rows, _: rows[0],
    "max": lambda rows, _: rows.max(0),
    "mean": lambda rows, _: _sum(rows) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, _: _sum(rows) / np.sqrt(len(rows)),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows, _: rows[-1],
}
