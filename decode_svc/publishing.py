"""Sends a reply's own blocks to the store, where the next turn or a failover finds them."""

import asyncio
from contextlib import nullcontext

from common.engine.client import Job
from common.engine.core.events import EngineError
from common.kv.client import StoreError
from common.worker.tail_pushes import push_kept
from common.worker.transfers import Route
from common.worker.worker import Worker
from kvrelay.v1.store_pb2 import Handoff

# Smaller pushes cost more calls. Larger ones leave more to recompute after a failover.
_BLOCKS_AT_A_TIME = 4
_PUSH_SECONDS = 30.0


class Publisher:
    """Works in the background, with pins of its own, so it may outlive the request."""

    def __init__(self, worker: Worker, job: Job, handoff: Handoff, stored_blocks: int) -> None:
        self._worker, self._job, self._handoff = worker, job, handoff
        self._stored = self._offered = self._computed = stored_blocks
        self._closed = self._busy = False

    def offer(self, computed_blocks: int) -> None:
        self._computed = computed_blocks
        if self._due() and not self._busy and self._handoff.store_address:
            self._busy = True
            self._worker.service.spawn(self._publish())

    def close(self) -> None:
        self._closed = True
        self.offer(self._computed)

    def _due(self) -> bool:
        return self._computed - self._offered >= (1 if self._closed else _BLOCKS_AT_A_TIME)

    async def _publish(self) -> None:
        while self._due():
            self._offered = self._computed
            try:
                async with asyncio.timeout(_PUSH_SECONDS):
                    self._stored = await self._push(self._stored, self._offered)
            except (StoreError, EngineError, TimeoutError) as error:
                # A store that comes back is empty, and a block is useless without those before it.
                if isinstance(error, StoreError) and error.cause == "store_lost":
                    self._stored = 0
            if self._stored < self._offered:  # the rest is sent with the next blocks
                self._worker.service.counters["publish_failures"] += 1
        self._busy = False

    async def _push(self, first: int, end: int) -> int:
        """Returns where it stopped, which is before `end` if a block has left the pages."""
        worker, address = self._worker, self._handoff.store_address
        # These go first, since a prefix that has been found must be one that can be gone on from.
        await push_kept(worker, self._job, address, range(first, end))
        async with worker.engine.pinned(self._job.hashes[first:end]) as pages:
            blocks, held = range(first, first + len(pages)), nullcontext([0] * first + pages)
            await worker.transfers.push_whole(
                Route(address, "", self._job.hashes), blocks, lambda: held
            )
        return blocks.stop
