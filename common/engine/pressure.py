"""What the engine does when a step runs out of device memory.

The pages were allocated at start, so preempting a request frees nothing by itself. What a step
needs besides grows with its tokens, so the next ones are also made smaller.
"""

from collections.abc import Sequence
from dataclasses import replace

from common.engine.job import Job
from common.engine.scheduler import Scheduler

_STEPS_TO_DOUBLE = 200


class MemoryPressure:
    def __init__(self, scheduler: Scheduler[Job]) -> None:
        self._scheduler, self._usual = scheduler, scheduler.limits
        self._good_steps = 0

    def relieve(self, step: Sequence[tuple[Job, int]]) -> bool:
        """False if the step was of one token, so that nothing can be done."""
        scheduler = self._scheduler
        tokens = min(sum(count for _, count in step), scheduler.limits.step_tokens)
        if tokens == scheduler.limits.step_tokens == 1:
            return False
        scheduler.limits = replace(self._usual, step_tokens=max(1, tokens // 2))
        self._good_steps = 0
        if victims := [job for job, _ in step if job.preemptible]:
            scheduler.preempt(max(victims, key=lambda job: job.arrival))
        return True

    def note_good_step(self) -> None:
        if (limits := self._scheduler.limits) != self._usual:
            self._good_steps += 1
            if self._good_steps % _STEPS_TO_DOUBLE == 0:
                tokens = min(2 * limits.step_tokens, self._usual.step_tokens)
                self._scheduler.limits = replace(limits, step_tokens=tokens)
