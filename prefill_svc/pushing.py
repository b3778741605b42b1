"""Sends each layer's KV while the engine computes the next."""

import asyncio
from contextlib import suppress
from functools import partial

from common.engine.client import Job
from common.engine.core.events import Progress
from common.kv.client import Piece
from common.kv.frames import MIN_FRAME_BYTES
from common.worker.worker import Worker
from kvrelay.v1.store_pb2 import Handoff

# The longest that a piece waits for others to share its frame.
_FLUSH_SECONDS = 0.06


class _Backlog:
    """Pieces that are computed and not yet sent."""

    def __init__(self, blocks: range, layers: int) -> None:
        self.pieces: list[Piece] = []
        self._end = blocks.stop
        self._taken = [blocks.start] * layers

    @property
    def complete(self) -> bool:
        return self._taken[-1] >= self._end

    def add(self, progress: Progress) -> None:
        for layer, taken in enumerate(self._taken):
            ready = progress.end if layer < progress.layers else progress.whole
            if ready > taken:
                self.pieces += [(layer, block) for block in range(taken, ready)]
                self._taken[layer] = ready


async def push_as_computed(
    job: Job, page_generation: int, worker: Worker, handoff: Handoff, blocks: range
) -> None:
    layout, held = worker.engine.decoder.layout, partial(job.locked_pages, page_generation)
    backlog = _Backlog(blocks, layout.pieces)

    async def gather(count: int) -> None:
        while not backlog.complete and (len(backlog.pieces) < count or not job.events.empty()):
            progress = await job.next_event()
            assert isinstance(progress, Progress)
            backlog.add(progress)

    async with worker.transfers.push(job, handoff, blocks, held) as send:
        while send and not backlog.complete:
            await gather(1)
            with suppress(TimeoutError):
                async with asyncio.timeout(_FLUSH_SECONDS):
                    await gather(MIN_FRAME_BYTES // layout.piece_bytes)
            pieces, backlog.pieces = backlog.pieces, []
            await send(pieces)
