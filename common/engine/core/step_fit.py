"""Learns a StepTime from the steps that a worker has run."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import mul
from statistics import median

from common.machine.step_time import StepTime, Work

# A shape's average is of about this many of its latest steps.
_STEPS_AVERAGED = 4
# A step counts as at most this many times its shape's average, since its process may have stalled.
_MOST_SURPRISE = 3
# A shape counts for less as steps of other shapes pass, since the worker's speed may have changed.
# It is never forgotten, because it may be the only one that shows some cost.
_FADING_STEPS, _MOST_FADING = 50, 16
_SWEEPS = 100

_Shape = tuple[int, int, int]


@dataclass(slots=True)
class _Average:
    work: list[float]
    seconds: float
    latest: int  # the number of its latest step among all
    steps: int = 1


class StepFit:
    """Averages steps by their shape, so that frequent short steps do not drown out the others."""

    def __init__(self, trials: Iterable[tuple[Work, float]] = ()) -> None:
        """Each of `trials` was timed at start, and stands for its shape until a step has that."""
        self._trials = {_shape(work): _Average(list(work), seconds, 0) for work, seconds in trials}
        self._averages: dict[_Shape, _Average] = {}
        self._costs = [0.0] * len(StepTime._fields)
        self.steps = 0
        self._trial_costs = self._fit(list(self._trials.values()))

    def add(self, work: Work, seconds: float) -> None:
        self.steps += 1
        shape = _shape(work)
        if (average := self._averages.get(shape)) is None:
            if trial := self._trials.pop(shape, None):
                seconds = min(seconds, _MOST_SURPRISE * trial.seconds)
            self._averages[shape] = _Average(list(work), seconds, self.steps)
            return
        average.latest = self.steps
        average.steps = steps = min(average.steps + 1, _STEPS_AVERAGED)
        average.work = [
            old + (new - old) / steps for old, new in zip(average.work, work, strict=True)
        ]
        seconds = min(seconds, _MOST_SURPRISE * average.seconds)
        average.seconds += (seconds - average.seconds) / steps

    def solve(self) -> StepTime:
        return self._fit([*self._averages.values(), *self._corrected_trials()])

    def _corrected_trials(self) -> list[_Average]:
        """If real steps are faster than the trials foretold, a busy start slowed all the trials.

        Left so, they would be blamed on the costs that real steps have not shown yet.
        """
        if not (self._trials and self._averages):
            return list(self._trials.values())
        foretold = self._trial_costs.seconds
        ratios = (foretold(Work(*own.work)) / own.seconds for own in self._averages.values())
        slowdown = max(median(ratios), 1.0)
        return [replace(own, seconds=own.seconds / slowdown) for own in self._trials.values()]

    def _fit(self, averages: list[_Average]) -> StepTime:
        """The costs, none negative, with the least squared relative error.

        This is coordinate descent from the last answer, so each call also refines that one.
        """
        costs = self._costs
        weights = [(own.steps / self._fading(own)) ** 0.5 for own in averages]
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

    def _fading(self, average: _Average) -> float:
        return min(1 + (self.steps - average.latest) / _FADING_STEPS, _MOST_FADING)


def _shape(work: Work) -> _Shape:
    return _scale(work.tokens), _scale(work.samples), _scale(work.reads / 256)


def _scale(amount: float) -> int:
    return int(amount).bit_length()
