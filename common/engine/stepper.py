"""How the engine gets from a plan to its samples."""

from collections.abc import Iterator, Sequence

from common.engine.decoder import Decoder
from common.engine.job import Job
from common.engine.ops.interface import Draw, Sample, Span
from common.engine.scheduler import Scheduler

Step = list[tuple[Job, int]]


class Stepper:
    """Runs one step at a time. It belongs to the engine's thread."""

    def __init__(self, decoder: Decoder, scheduler: Scheduler[Job]) -> None:
        self._decoder, self._scheduler = decoder, scheduler

    def plan(self) -> Step:
        return self._scheduler.plan()

    def forward(self, spans: Sequence[Span]) -> Iterator[int]:
        return self._decoder.forward(spans)

    def sample(self, step: Step, draws: Sequence[Draw]) -> list[Sample]:
        return self._decoder.sample(draws)
