"""Sends a fill's KV while the engine computes more."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import groupby

from common.engine.client import Job
from common.engine.core.events import Progress
from common.kv.frames import MAX_PLACED_BYTES
from common.kv.pieces import Grid
from common.worker.transfers import Route
from common.worker.worker import Worker
from kvrelay.v1.store_pb2 import Handoff
from prefill_svc.tails import TailPusher

# In a fill's last step, the longest that a piece waits for others to be sent with.
_FLUSH_SECONDS = 0.25


class _Backlog:
    """Pieces that are computed and not yet sent."""

    def __init__(self, blocks: range, layers: int) -> None:
        self._end = blocks.stop
        # For each layer, the end of the blocks that are sent, and of those that are computed.
        self._sent = self._ready = [blocks.start] * layers

    @property
    def complete(self) -> bool:
        return self._sent[-1] >= self._end

    @property
    def pieces(self) -> int:
        return sum(self._ready) - sum(self._sent)

    @property
    def is_in_last_step(self) -> bool:
        return self._ready[0] >= self._end

    @property
    def finishes_blocks(self) -> bool:
        return self._ready[-1] > self._sent[-1]

    def add(self, progress: Progress) -> None:
        self._ready = [
            max(ready, progress.end if layer < progress.layers else progress.whole)
            for layer, ready in enumerate(self._ready)
        ]

    def take(self) -> list[Grid]:
        grids, first = [], 0
        for blocks, alike in groupby(map(range, self._sent, self._ready)):
            layers = range(first, first := first + len(list(alike)))
            grids.append(Grid(blocks, layers))
        self._sent = self._ready
        return [grid for grid in grids if grid]


async def push_as_computed(
    job: Job, page_generation: int, worker: Worker, handoff: Handoff, blocks: range
) -> None:
    """Each send wakes three processes, so pieces wait until there are enough to repay that.

    Whole blocks never wait, since they are of use even if the fill is cancelled. The last step's
    pieces wait only briefly, since whatever is left at its end delays the first token.
    """
    layout, held = worker.engine.decoder.layout, partial(job.locked_pages, page_generation)
    backlog, tails = _Backlog(blocks, layout.pieces), TailPusher(worker, job, handoff, blocks.start)
    last_batch = await worker.transfers.batch_bytes(handoff)

    def is_due() -> bool:
        enough = last_batch if backlog.is_in_last_step else MAX_PLACED_BYTES
        return backlog.finishes_blocks or backlog.pieces * layout.piece_bytes >= enough

    async def gather(until: Callable[[], bool]) -> None:
        while not (until() and job.events.empty()):
            backlog.add(await tails.next_progress())

    route = Route(handoff.store_address, handoff.request_key, job.hashes)
    async with worker.transfers.push_group(route, blocks, held) as send:
        while send and not backlog.complete:
            await gather(lambda: is_due() or (backlog.is_in_last_step and backlog.pieces > 0))
            with suppress(TimeoutError):
                async with asyncio.timeout(_FLUSH_SECONDS):
                    await gather(is_due)
            await send(backlog.take())
    await tails.finish(page_generation)
