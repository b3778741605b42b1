"""How long steps take, and when a decode worker should leave its cores to a prefill worker."""

import math
import time

from common.engine.core.scheduler import Scheduler
from common.engine.core.sequence import Step

# A step this long is run a layer at a time, so that it shows progress and can be abandoned.
_LONG_STEP_TOKENS = 64
_LONG_STEP_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 0.1


class Pacing:
    def __init__(self, scheduler: Scheduler, *, shares_cores: bool) -> None:
        self._scheduler, self._shares_cores = scheduler, shares_cores
        self.step_seconds = math.inf  # of the last step
        self.prompt_tokens_per_second = 0.0  # a moving average, which routers place prompts by
        self._paused_until = 0.0

    def is_long(self, step: Step) -> bool:
        tokens = sum(scheduled.count for scheduled in step)
        return tokens >= _LONG_STEP_TOKENS or self.step_seconds > _LONG_STEP_SECONDS

    def note_step(self, step: Step, began: float) -> None:
        ended = time.perf_counter()
        self.step_seconds = ended - began
        self._paused_until = ended + min(2 * self.step_seconds, _LONGEST_PAUSE_SECONDS)
        tokens = sum(own.count for own in step if not own.sequence.preloaded)
        if tokens >= _LONG_STEP_TOKENS and not all(own.sequence.abandoned for own in step):
            rate = tokens / self.step_seconds
            self.prompt_tokens_per_second = 0.8 * (self.prompt_tokens_per_second or rate) + rate / 5

    def pause_seconds(self) -> float:
        """How long to wait before the next step."""
        seconds = self._paused_until - time.perf_counter()
        return seconds if seconds > 0 and self.should_give_way() else 0.0

    def should_give_way(self) -> bool:
        """Whether prompts are queueing for a prefill worker that could use these cores.

        A step costs nearly as much for one stream as for ten, so fewer steps now, and fuller
        ones later, finish everyone sooner. A first token never waits.
        """
        scheduler = self._scheduler
        return (
            self._shares_cores
            and len(scheduler.loading) > 1
            and all(own.goal.generates and own.computed_here for own in scheduler.running)
        )
