"""The step loop's way to a decoder."""

from collections.abc import Iterator

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import Sample, SamplingParams
from common.engine.core.scheduler import Plan, Scheduler
from common.engine.core.sequence import Step
from common.engine.runner.decoder import Decoder


class ModelRunner:
    """Runs one step at a time. The Runner protocol in core/seams.py describes its methods."""

    def __init__(self, decoder: Decoder, scheduler: Scheduler) -> None:
        self.decoder, self.scheduler = decoder, scheduler
        self.is_eager, self.can_abandon = decoder.is_eager, decoder.can_abandon
        self.out_of_memory, self.pieces = decoder.ops.out_of_memory, decoder.layout.pieces
        self.piece_bytes = decoder.layout.piece_bytes

    def schedule(self) -> Plan:
        if (plan := self.scheduler.plan()) and (version := plan[0][0].version):
            self.decoder = version.decoder
        return plan

    def forward(self, chunks: list[ScheduledChunk]) -> Iterator[int]:
        return self.decoder.forward(chunks)

    def run_queued(self) -> None:
        self.decoder.ops.run()

    def sample(self, step: Step, params: list[SamplingParams]) -> list[Sample]:
        return self.decoder.sample(params)

    def rest(self) -> None:
        self.decoder.ops.rest()
