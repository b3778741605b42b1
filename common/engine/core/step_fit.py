"""Learns a StepTime from the steps that a worker has run."""

from dataclasses import dataclass
from operator import mul

from common.machine.step_time import StepTime, Work

# A shape's average is of about this many of its latest steps.
_STEPS_AVERAGED = 8
# A step counts as at most this many times its shape's average, since its process may have stalled.
_MOST_SURPRISE = 3
_SWEEPS = 100


@dataclass(slots=True)
class _Average:
    work: list[float]
    seconds: float
    steps: int = 1


class StepFit:
    """Averages steps by their shape, so that frequent short steps do not drown out the others."""

    def __init__(self) -> None:
        self._averages: dict[tuple[int, int, int], _Average] = {}
        self._costs = [0.0] * len(StepTime._fields)

    def add(self, work: Work, seconds: float) -> None:
        shape = (_scale(work.tokens), _scale(work.samples), _scale(work.reads / 256))
        if (average := self._averages.get(shape)) is None:
            self._averages[shape] = _Average(list(work), seconds)
            return
        average.steps = steps = min(average.steps + 1, _STEPS_AVERAGED)
        average.work = [
            old + (new - old) / steps for old, new in zip(average.work, work, strict=True)
        ]
        seconds = min(seconds, _MOST_SURPRISE * average.seconds)
        average.seconds += (seconds - average.seconds) / steps

    def solve(self) -> StepTime:
        """The costs, none negative, with the least squared relative error.

        This is coordinate descent from the last answer, so each call also refines that one.
        """
        averages, costs = self._averages.values(), self._costs
        weights = [average.steps**0.5 for average in averages]
        columns = [
            [w * own.work[at] / own.seconds for w, own in zip(weights, averages, strict=True)]
            for at in range(len(costs))
        ]
        products = [[sum(map(mul, one, other)) for other in columns] for one in columns]
        wanted = [sum(map(mul, column, weights)) for column in columns]
        for _ in range(_SWEEPS):
            for at, row in enumerate(products):
                if row[at]:
                    error = wanted[at] - sum(map(mul, row, costs))
                    costs[at] = max(0.0, costs[at] + error / row[at])
        return StepTime(*costs)


def _scale(amount: float) -> int:
    return int(amount).bit_length()
