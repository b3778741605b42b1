"""Simulated time, and the cores on which steps take it."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from common.machine.step_time import Speed, Work

Action = Callable[[], object]


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Action]] = []
        self._order = itertools.count()

    def after(self, seconds: float, action: Action) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def run(self, until: Callable[[], bool]) -> None:
        while self._events and not until():
            self.now, _, action = heapq.heappop(self._events)
            action()


@dataclass(eq=False, slots=True)
class _Step:
    speed: Speed
    work: Work
    on_end: Action
    seconds: float = 0.0  # that all of it takes, with its present share of the cores
    ends: float = 0.0


class Machine:
    """Its workers split its cores, so a step slows when another begins, and speeds up after."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._steps: list[_Step] = []

    def busy_workers(self) -> int:
        """How many are computing, if the one that is planning its step is."""
        return len(self._steps) + 1

    def run(self, speed: Speed, work: Work, on_end: Action) -> None:
        self._steps.append(_Step(speed, work, on_end))
        self._retime()

    def _retime(self) -> None:
        now = self._clock.now
        for step in self._steps:
            seconds = step.speed.among(len(self._steps)).seconds(step.work)
            if seconds != step.seconds:
                left = seconds * (step.ends - now) / step.seconds if step.seconds else seconds
                step.seconds, step.ends = seconds, now + left
                self._end_after(left, step)

    def _end_after(self, seconds: float, step: _Step) -> None:
        ends = step.ends

        def end() -> None:
            if step.ends == ends:  # otherwise it has been timed anew
                step.ends = -1.0
                self._steps.remove(step)
                step.on_end()
                self._retime()

        self._clock.after(seconds, end)
