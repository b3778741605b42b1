"""What the engine does when a step runs out of device memory.

The pages were allocated at start, so preempting a request frees nothing by itself. What a step
needs besides grows with its tokens, so the next ones are also made smaller.
"""

from dataclasses import replace

from common.engine.core.scheduler import Scheduler
from common.engine.core.sequence import Step

_STEPS_TO_DOUBLE = 200


class MemoryPressure:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._usual = scheduler, scheduler.limits
        self._good_steps = 0

    def relieve(self, step: Step) -> bool:
        """Halves the token budget and preempts a sequence. False if the budget was already 1."""
        scheduler = self._scheduler
        tokens = min(sum(own.count for own in step), scheduler.limits.step_tokens)
        if tokens == scheduler.limits.step_tokens == 1:
            return False
        scheduler.limits = replace(self._usual, step_tokens=max(1, tokens // 2))
        self._good_steps = 0
        if victims := [own.sequence for own in step if own.sequence.preemptible]:
            scheduler.preempt(max(victims, key=lambda victim: victim.arrival))
        return True

    def note_good_step(self) -> None:
        if (limits := self._scheduler.limits) != self._usual:
            self._good_steps += 1
            if self._good_steps % _STEPS_TO_DOUBLE == 0:
                tokens = min(2 * limits.step_tokens, self._usual.step_tokens)
                self._scheduler.limits = replace(limits, step_tokens=tokens)
