"""Queues the streams' next step before their tokens have reached the host, so the card never idles.

Only the forward pass runs ahead, on tokens that are still on the card. Its logits are sampled when
the host has seen those tokens, so penalties and grammars need nothing special. The row of a stream
that has ended meanwhile is dropped. A newcomer waits for the step that is already running.
"""

from collections.abc import Iterator, Sequence

from common.engine.gpu.graphs import GraphDecoder
from common.engine.job import Job
from common.engine.ops.cuda.ops import JUST_SAMPLED
from common.engine.ops.cuda.pages import DevicePages
from common.engine.ops.interface import Draw, Sample, Span
from common.engine.scheduler import Scheduler
from common.engine.stepper import Step, Stepper
from common.kv.blocks import BLOCK_TOKENS


class AheadStepper(Stepper):
    _decoder: GraphDecoder

    def __init__(self, decoder: GraphDecoder, scheduler: Scheduler[Job]) -> None:
        super().__init__(decoder, scheduler)
        self._ahead: list[tuple[Job, int]] = []  # each row's job, and its lease at the time
        self._ready_rows: list[int] = []  # of the logits, if the planned step has been queued

    def plan(self) -> Step:
        step, ahead, self._ahead = super().plan(), self._ahead, []
        planned = {(job, job.lease) for job, _ in step}
        self._ready_rows = [row for row, own in enumerate(ahead) if own in planned]
        return [(ahead[row][0], 1) for row in self._ready_rows] or step

    def forward(self, spans: Sequence[Span]) -> Iterator[int]:
        if not self._ready_rows:
            return super().forward(spans)
        self._decoder.ops.keep_rows(self._decoder.logits, self._ready_rows)
        return iter(())

    def sample(self, step: Step, draws: Sequence[Draw]) -> list[Sample]:
        if not self._can_go_on(step):
            return super().sample(step, draws)
        decoder, pages = self._decoder, self._decoder.own_pages
        samples = decoder.ops.begin_sample(decoder.logits, draws)
        spans = [Span([JUST_SAMPLED], len(job.tokens), job.pages, 1) for job, _ in step]
        decoder.queue(spans)
        assert isinstance(pages, DevicePages)
        pages.note_step_ahead(span.pages[span.start // BLOCK_TOKENS] for span in spans)
        self._ahead = [(job, job.lease) for job, _ in step]
        return samples()

    def _can_go_on(self, step: Step) -> bool:
        """Whether the next step would be of these jobs alone, one token each, if none ends."""
        scheduler, decoder = self._scheduler, self._decoder
        return (
            len(step) == len(scheduler.running) <= max(decoder.graphs, default=0)
            and all(job.policy and count == job.remaining for job, count in step)
            and all(len(job.tokens) < decoder.capacity.context for job, _ in step)
            and all(scheduler.make_room(job, 1) for job, _ in step)
        )
