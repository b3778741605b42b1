"""What plugs into the step loop: one runner, and any number of plugins."""

from collections import Counter
from collections.abc import Iterator
from typing import Protocol

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import Sample, SamplingParams
from common.engine.core.scheduler import Plan, Scheduler
from common.engine.core.sequence import Step


class Runner(Protocol):
    pieces: int  # in a block
    piece_bytes: int
    is_eager: bool  # `forward` computes as it goes, rather than only queues
    can_abandon: bool  # a step that has begun may be left unfinished
    out_of_memory: tuple[type[Exception], ...]  # errors after which later steps still work

    def schedule(self) -> Plan:
        """The scheduler's plan, unless the runner has already begun the next step."""

    def forward(self, chunks: list[ScheduledChunk]) -> Iterator[int]:
        """Queues a step. As it goes, it yields the last piece of a block that is queued so far."""

    def run_queued(self) -> None: ...

    def sample(self, step: Step, params: list[SamplingParams]) -> list[Sample]:
        """Runs the rest of the step, and samples each row that wanted logits."""

    def rest(self) -> None:
        """There is no work for now, so other workers may have this one's cores."""


class Owner(Protocol):
    """Whom work between steps is for, such as a sequence."""

    @property
    def abandoned(self) -> bool: ...


class StepPlugin:
    """Both hooks are called on the engine's thread."""

    def before_step(self, step: Step, scheduler: Scheduler) -> None:
        """May add drafts or features to the step."""

    def after_step(self, counters: Counter[str]) -> None:
        """Called once the step's results are in the sequences; not for a step that was given up."""
