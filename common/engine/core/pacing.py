"""Times a worker's steps, and tells its scheduler how long one may take."""

import math
import time
from collections.abc import Collection
from typing import Protocol

from common.engine.core.scheduler import TimeLimit
from common.engine.core.sequence import Step
from common.engine.core.step_fit import StepFit
from common.machine.step_time import Speed, Work

# A step this long is run a layer at a time, so that it shows progress and can be abandoned.
_LONG_STEP_TOKENS = 64
_LONG_STEP_SECONDS = 0.2
_REFIT_SECONDS = 1.0
# Routers believe a worker's speed from its first prompt on. One that still looked slow then would
# get no other prompt to correct that, so each of its first steps of prompts is fitted at once.
_FIRST_PROMPT_STEPS = 8


class Cores(Protocol):
    def busy_workers(self) -> int: ...


class OwnCores:
    def busy_workers(self) -> int:
        return 1


def time_limit(speed: Speed, cores: Cores, gap_target: float) -> TimeLimit:
    # No other worker is expected to wake during the step, since routers give a decode worker's
    # neighbours nothing while it is helping with a prompt.
    return TimeLimit(speed.among(cores.busy_workers()), gap_target)


class Pacing:
    """It belongs to the engine's thread. Others may read its figures."""

    def __init__(
        self,
        trials: Collection[tuple[Work, float]] = (),
        gap_target: float | None = math.inf,
        cores: Cores | None = None,
    ) -> None:
        """`trials` are steps that were timed at start. A `gap_target` of None is the default."""
        self._gap_target, self._cores = gap_target, cores or OwnCores()
        self._alone, self._shared = StepFit(trials), StepFit(trials)
        self._refit()
        self.step_seconds = math.inf  # of the last step
        self.last_gap = 0.0  # the time of the last step that had a stream
        self.prompt_tokens_per_second = 0.0  # a moving average
        self._began, self._busy_at_start, self._prompt_steps = 0.0, 1, 0
        self._chunks: list[tuple[int, int]] = []

    @property
    def gap_target(self) -> float:
        return self._gap_target or self.speed.default_gap_target

    def time_limit(self) -> TimeLimit:
        return time_limit(self.speed, self._cores, self.gap_target)

    def is_long(self, step: Step) -> bool:
        tokens = sum(scheduled.count for scheduled in step)
        return tokens >= _LONG_STEP_TOKENS or self.step_seconds > _LONG_STEP_SECONDS

    def begin_step(self, step: Step) -> None:
        self._began, self._busy_at_start = time.perf_counter(), self._cores.busy_workers()
        self._chunks = [(own.sequence.computed, own.count) for own in step]

    def end_step(self, step: Step, *, is_whole: bool) -> None:
        """A step that was given up is not whole, and says nothing about the worker's speed."""
        ended = time.perf_counter()
        self.step_seconds = seconds = ended - self._began
        if not (is_whole and step) or any(own.sequence.preloaded for own in step):
            return
        work = Work.of(self._chunks, sum(own.logits for own in step))
        work = work._replace(tokens=work.tokens + sum(len(own.drafts) for own in step))
        if any(count == 1 for _, count in self._chunks):
            self.last_gap = seconds
        is_prompt = work.tokens >= _LONG_STEP_TOKENS
        self._prompt_steps += is_prompt
        busy = {self._busy_at_start, self._cores.busy_workers()}
        # A step whose company changed is a poor measure, but a better one than the trials.
        if len(busy) == 1 or (is_prompt and self._prompt_steps == 1):
            (self._shared if max(busy) > 1 else self._alone).add(work, seconds / max(busy))
        is_early = is_prompt and self._prompt_steps <= _FIRST_PROMPT_STEPS
        if is_early or ended - self._fitted > _REFIT_SECONDS:
            self._refit()
        if is_prompt:
            rate = work.tokens / seconds
            self.prompt_tokens_per_second = 0.8 * (self.prompt_tokens_per_second or rate) + rate / 5

    def _refit(self) -> None:
        alone = self._alone.solve()
        self.speed = Speed(alone, self._shared.solve() if self._shared.steps else alone)
        self._fitted = time.perf_counter()
