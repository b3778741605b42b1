"""Fills a job's grafted blocks from its passages' KV: the store's, or else computed again."""

import asyncio
import secrets
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

import numpy as np

from common.engine.job import Job
from common.engine.passage_kv import PassageKv, Pieces
from common.kv.blocks import BLOCK_TOKENS, blocks_covering, extend_chain
from common.kv.client import StoreClient, StoreError, hold_stored
from common.kv.grafts import alone, root_of
from common.worker.encoder import computed, push_whole, read_pieces
from common.worker.transfers import Stores
from kvrelay.v1.store_pb2 import Graft, Handoff

if TYPE_CHECKING:
    from common.worker.worker import Worker

# A passage's KV is outside the page pool while it is moved, so a worker moves only so many at once.
_PASSAGES_AT_ONCE = 4
_PULL_SECONDS = 10.0


class Grafter:
    """What a worker's graftings share."""

    def __init__(self, worker: "Worker", stores: Stores) -> None:
        self.worker, self.stores = worker, stores
        self.moving = asyncio.Semaphore(_PASSAGES_AT_ONCE)
        self.recomputing = asyncio.Lock()  # one job at a time may keep passages outside the pool


class Grafting(AsyncExitStack):
    """Lasts until its job has started."""

    def __init__(self, grafter: Grafter, job: Job, handoff: Handoff) -> None:
        super().__init__()
        self._grafter, self._worker, self._job = grafter, grafter.worker, job
        self._head, self._grafts = handoff.reuse.head, handoff.reuse.grafts
        self._home = Handoff(
            system_fingerprint=handoff.system_fingerprint,
            salt=handoff.reuse.salt,
            store_address=handoff.reuse.store_address,
        )
        self._recomputed: dict[int, Pieces] = {}  # by the passage's start

    async def fill(self, lease: int, first_block: int) -> bool:
        """False if passages had to be computed. The job is then waiting for pages again."""
        wanted = [graft for graft in self._grafts if graft.end_block > first_block]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._graft(each, lease, first_block)) for each in wanted]
        missing = [graft for graft, task in zip(wanted, tasks, strict=True) if not task.result()]
        if not missing:
            return True
        # Were it to keep its pages meanwhile, it might wait for ever for the passages' own.
        with self._worker.engine.set_aside(self._job):
            if not self._recomputed:
                await self.enter_async_context(self._grafter.recomputing)
            for graft in missing:
                self._recomputed[graft.start] = await self._recompute(graft)
        return False

    def _tokens(self, graft: Graft) -> list[int]:
        return alone(self._head, self._job.tokens[graft.start : graft.end])

    async def _graft(self, graft: Graft, lease: int, first_block: int) -> bool:
        blocks = range(max(graft.first_block, first_block), graft.end_block)
        distance = graft.start - len(self._head)
        first, skipped = divmod(blocks.start * BLOCK_TOKENS - distance, BLOCK_TOKENS)
        needed = slice(first, blocks_covering(blocks.stop * BLOCK_TOKENS - distance))
        async with self._grafter.moving:
            if graft.start in self._recomputed:
                source = self._recomputed[graft.start][:, needed]
            elif (pulled := await self._pull(graft, needed)) is not None:
                source = pulled
            else:
                return False
            await asyncio.to_thread(self._write, source, skipped, blocks, distance, lease)
        return True

    def _write(
        self, source: Pieces, skipped: int, blocks: range, distance: int, lease: int
    ) -> None:
        engine = self._worker.engine
        arithmetic = PassageKv(engine.decoder.spec, engine.decoder.layout)
        moved = arithmetic.move(source, skipped, len(blocks), distance)
        for layer, pieces in enumerate(moved):  # the engine may be waiting for the job's lock
            engine.write(self._job, lease, [layer] * len(blocks), list(blocks), pieces.tobytes())

    async def _pull(self, graft: Graft, needed: slice) -> Pieces | None:
        if not self._home.store_address:
            return None
        layout = self._worker.engine.decoder.layout
        hashes = extend_chain([], root_of(self._home), self._tokens(graft))[needed]
        pieces = np.empty((layout.pieces, len(hashes), layout.piece_bytes), np.uint8)

        def keep(layers: list[int], blocks: list[int], data: bytes) -> None:
            pieces[layers, blocks] = np.frombuffer(data, np.uint8).reshape(-1, layout.piece_bytes)

        store = self._grafter.stores(self._home.store_address)
        client = StoreClient(store, secrets.token_hex(12), hashes, layout)
        holding = hold_stored(store, client.request_key, hashes)
        try:
            async with asyncio.timeout(_PULL_SECONDS), holding as stored:
                if stored < len(hashes):
                    return None
                shortfall = (await client.pull(range(len(hashes)), keep)).shortfall
        except (StoreError, TimeoutError):
            shortfall = "store_lost"
        if shortfall == "store_lost":
            self._home.store_address = ""
        elif shortfall == "checksum":
            self._worker.service.counters["checksum_failures"] += 1
        return None if shortfall else pieces

    async def _recompute(self, graft: Graft) -> Pieces:
        worker = self._worker
        async with computed(worker, self._tokens(graft), self._home) as own:
            if self._home.store_address:
                await push_whole(worker, own, self._home)
            self._job.computed_here += own.computed_here
            self._job.recomputed_passages += 1
            return read_pieces(worker, range(worker.engine.decoder.layout.pieces), own.pages)
