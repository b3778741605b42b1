"""Queues the streams' next step before their tokens have reached the host, so the card never idles.

Only the forward pass runs ahead, on tokens that are still on the card. Its logits are sampled when
the host has seen those tokens, so penalties and grammars need nothing special. The row of a stream
that has ended meanwhile is dropped. A newcomer waits for the step that is already running.
"""

from collections.abc import Iterator

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import Sample, SamplingParams
from common.engine.core.scheduler import Plan, Scheduler
from common.engine.core.sequence import Sequence, Step
from common.engine.gpu.graphs import GraphDecoder
from common.engine.ops.cuda.ops import JUST_SAMPLED
from common.engine.ops.cuda.pages import DevicePages
from common.engine.runner.model_runner import ModelRunner
from common.kv.blocks import BLOCK_TOKENS


class AheadRunner(ModelRunner):
    decoder: GraphDecoder

    def __init__(self, decoder: GraphDecoder, scheduler: Scheduler) -> None:
        super().__init__(decoder, scheduler)
        # For each row of the step that is queued ahead: its sequence, and its page_generation then.
        self._ahead: list[tuple[Sequence, int]] = []
        self._ready_rows: list[int] = []  # of the logits, if the planned step is already queued

    def schedule(self) -> Plan:
        plan, ahead, self._ahead = super().schedule(), self._ahead, []
        planned = {(sequence, sequence.page_generation) for sequence, _ in plan}
        self._ready_rows = [row for row, queued in enumerate(ahead) if queued in planned]
        return [(ahead[row][0], 1) for row in self._ready_rows] or plan

    def forward(self, chunks: list[ScheduledChunk]) -> Iterator[int]:
        if not self._ready_rows:
            return super().forward(chunks)
        self.decoder.ops.keep_rows(self.decoder.logits, self._ready_rows)
        return iter(())

    def sample(self, step: Step, params: list[SamplingParams]) -> list[Sample]:
        if not self._can_go_on(step):
            return super().sample(step, params)
        decoder, pages, streams = (
            self.decoder,
            self.decoder.kv_pages,
            [own.sequence for own in step],
        )
        samples = decoder.ops.begin_sample(decoder.logits, params)
        chunks = [ScheduledChunk([JUST_SAMPLED], len(own.tokens), own.pages, 1) for own in streams]
        decoder.queue(chunks)
        assert isinstance(pages, DevicePages)
        pages.note_step_ahead(chunk.pages[chunk.start // BLOCK_TOKENS] for chunk in chunks)
        self._ahead = [(stream, stream.page_generation) for stream in streams]
        return samples()

    def _can_go_on(self, step: Step) -> bool:
        """Whether the next step would be of these sequences alone, a token each, if none ends."""
        scheduler, decoder = self.scheduler, self.decoder
        return (
            len(step) == len(scheduler.running) <= max(decoder.graphs, default=0)
            and all(own.sequence.goal.generates and own.logits for own in step)
            and all(len(own.sequence.tokens) < decoder.capacity.context for own in step)
            and all(scheduler.make_room(own.sequence, 1) for own in step)
        )
