"""Queues the streams' next step before their tokens have reached the host, so the card never idles.

Only the forward pass runs ahead, on tokens that are still on the card. Its logits are sampled when
the host has seen those tokens, so penalties and grammars need nothing special. The row of a stream
that has ended meanwhile is dropped. A newcomer waits for the step that is already running.

The step leaves each recurrent state in a new page, so that a row that is dropped can be run again.
"""

from collections.abc import Iterator

from common.engine.core.cache_groups import Group
from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import Sample, SamplingParams
from common.engine.core.scheduler import Plan, Scheduler
from common.engine.core.sequence import Sequence, Step
from common.engine.gpu.graphs import GraphDecoder
from common.engine.ops.cuda.ops import JUST_SAMPLED
from common.engine.ops.cuda.transfers import Planes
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
        ahead, self._ahead = self._ahead, []
        for sequence, generation in ahead:
            sequence.is_queued_ahead = sequence.page_generation == generation
        plan = super().schedule()
        for sequence, _ in ahead:
            sequence.is_queued_ahead = False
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
        decoder, streams = self.decoder, [own.sequence for own in step]
        samples = decoder.ops.begin_sample(decoder.logits, params)
        decoder.queue(chunks := list(map(_next_chunk, streams)))
        for group, pages in decoder.own_pages.items():
            assert isinstance(pages, Planes)
            pages.note_step_ahead(_written_page(chunk, group) for chunk in chunks)
        self._ahead = [(stream, stream.page_generation) for stream in streams]
        return samples()

    def _can_go_on(self, step: Step) -> bool:
        """Whether the next step would be of these sequences alone, a token each, if none ends."""
        scheduler, decoder = self.scheduler, self.decoder
        return (
            len(step) == len(scheduler.running) <= max(decoder.graphs, default=0)
            and scheduler.tails.can_queue_ahead(len(step))
            and all(own.sequence.goal.generates and own.logits for own in step)
            and all(len(own.sequence.tokens) < decoder.capacity.context for own in step)
            and all(scheduler.make_room(own.sequence, 1) for own in step)
        )


def _next_chunk(stream: Sequence) -> ScheduledChunk:
    start = len(stream.tokens)
    chunk = ScheduledChunk(
        [JUST_SAMPLED], start, stream.pages, 1, tiles=stream.tile_spans, adapter=stream.adapter
    )
    for tail in stream.tails:
        chunk = tail.placed(chunk)
    return chunk


def _written_page(chunk: ScheduledChunk, group: Group) -> int:
    if group == "state":
        return chunk.state_pages[-1][1]
    pages = chunk.window_pages if group == "window" and chunk.window_pages else chunk.pages
    return pages[chunk.start // BLOCK_TOKENS]
