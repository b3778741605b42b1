"""A trial runs one kernel on noise, through any back end's ops."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from common.engine.ops.interface import Floats, Operand, Ops, Rows
from common.engine.selftest.tiny_model import NoiseWeights

ROWS = 140
# Steps of streams and of prompts. In attention, the third straddles the end of a segment.
STEPS = (range(1), range(1, 19), range(19, 21), range(21, 139), range(139, ROWS))

NOISE = NoiseWeights()


class Trial(NamedTuple):
    kernel: str
    run: Callable[[Ops, Sequence[range]], Floats]  # a row of results for each row of each step
    steps: Sequence[range] = STEPS
    tolerance: float = 0.02  # of a row's error against the reference ops, as a share of the row


def noise_rows(ops: Ops, name: str, step: range, width: int) -> Rows:
    return ops.constant(NOISE.tensor(name, step.stop, width)[step.start :])


def read_operand(ops: Ops, x: Operand, rows: int, width: int) -> Floats:
    ops.to_rows(x, widened := ops.rows(rows, width), rows)
    return ops.to_numpy(widened, rows)


def by_step(run: Callable[[Ops, range], Floats]) -> Callable[[Ops, Sequence[range]], Floats]:
    return lambda ops, steps: np.concatenate([run(ops, step) for step in steps])
