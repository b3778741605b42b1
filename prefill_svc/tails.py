"""Sends a fill's windows and snapshots, beside the blocks that pushing.py sends."""

import asyncio
from contextlib import suppress

from common.engine.client import Job
from common.engine.core.events import EngineError, Progress
from common.worker.tail_pushes import push_kept, push_last
from common.worker.worker import Worker
from kvrelay.v1.store_pb2 import Handoff

_PUSH_SECONDS = 30.0


class TailPusher:
    """Decode waits only for those at the prompt's end. The rest go in the background."""

    def __init__(self, worker: Worker, job: Job, handoff: Handoff, first: int) -> None:
        self._worker, self._job, self._handoff = worker, job, handoff
        self._first = self._offered = first
        self._is_needed, self._is_finished = bool(worker.engine.decoder.tails), False

    async def next_progress(self) -> Progress:
        progress = await self._job.next_event()
        assert isinstance(progress, Progress)
        self._is_finished = progress.whole == len(self._job.hashes)
        if not self._is_finished:
            self._offer(progress.whole)
        return progress

    async def finish(self, page_generation: int) -> None:
        """The store may have had the full group's blocks, so the job may still be computing."""
        if self._is_needed:
            while not self._is_finished:
                await self.next_progress()
            await push_last(self._worker, self._job, page_generation, self._handoff, self._first)
            self._offer(len(self._job.hashes))

    def _offer(self, end: int) -> None:
        if self._is_needed and end > self._offered:
            self._worker.service.spawn(self._push(range(self._offered, end)))
            self._offered = end

    async def _push(self, blocks: range) -> None:
        with suppress(EngineError, TimeoutError):
            async with asyncio.timeout(_PUSH_SECONDS):
                await push_kept(
                    self._worker, self._job, self._handoff.store_address, blocks, but_last=True
                )
