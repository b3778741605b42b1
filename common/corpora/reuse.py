"""Loads a job's reused passages: from the store's KV, or else by computing them again."""

import asyncio
import secrets
from contextlib import AsyncExitStack

import numpy as np

import kvrelay
from common.corpora.encoder import computed, push_whole, read_pieces
from common.corpora.passages import passage_sequence, reused_positions
from common.engine.client import Job
from common.engine.runner.kv_shift import KvShift, Pieces
from common.kv.blocks import BLOCK_TOKENS, blocks_covering, extend_chain
from common.kv.client import StoreClient, StoreError, hold_stored
from common.kv.handoff import root_of
from common.kv.pieces import sink_of
from common.worker.loaders import Load
from common.worker.worker import Worker
from kvrelay.v1.store_pb2 import Graft as ReusedPassage
from kvrelay.v1.store_pb2 import Handoff

# A passage's KV is outside the page pool while it is moved, so a worker moves only so many at once.
_PASSAGES_AT_ONCE = 4
_PULL_SECONDS = 10.0


class PassageLoader:
    """The worker's InputLoader for reused passages."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.moving = asyncio.Semaphore(_PASSAGES_AT_ONCE)
        self.recomputing = asyncio.Lock()  # one job at a time may keep passages outside the pool

    def preloaded(self, handoff: Handoff, tokens: int) -> tuple[range, ...]:
        if not (passages := handoff.reuse.grafts):
            return ()
        model = self.worker.model
        try:
            if reason := model.identity.cannot_encode:
                raise ValueError(reason)
            if handoff.HasField("adapter"):
                raise ValueError("passages have the base model's KV, and not an adapter's")
            if model.decoder.spec.learned_positions:
                raise ValueError("this model has no rotary positions")
            return reused_positions(passages, tokens)
        except ValueError as error:
            raise kvrelay.InvalidRequestError(f"corpus.mode reuse: {error}", "corpus") from None

    def begin(self, job: Job, handoff: Handoff, claims: AsyncExitStack) -> Load | None:
        return _JobPassages(self, job, handoff, claims).load if handoff.reuse.grafts else None


class _JobPassages:
    def __init__(
        self, loader: PassageLoader, job: Job, handoff: Handoff, claims: AsyncExitStack
    ) -> None:
        self._loader, self._worker, self._job, self._claims = loader, loader.worker, job, claims
        self._head, self._passages = handoff.reuse.head, handoff.reuse.grafts
        self._home = Handoff(
            system_fingerprint=handoff.system_fingerprint,
            salt=handoff.reuse.salt,
            store_address=handoff.reuse.store_address,
        )
        self._recomputed: dict[int, Pieces] = {}  # by the passage's start

    async def load(self, page_generation: int, first_block: int) -> bool:
        """Returns False if passages had to be computed. The job is then waiting for pages again."""
        wanted = [passage for passage in self._passages if passage.end_block > first_block]
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self._place(own, page_generation, first_block)) for own in wanted
            ]
        missing = [
            passage for passage, task in zip(wanted, tasks, strict=True) if not task.result()
        ]
        if not missing:
            return True
        # The job gives up its pages, or there might never be any free to compute the passages in.
        with self._worker.engine.set_aside(self._job):
            if not self._recomputed:
                await self._claims.enter_async_context(self._loader.recomputing)
            for passage in missing:
                self._recomputed[passage.start] = await self._recompute(passage)
        return False

    def _tokens(self, passage: ReusedPassage) -> list[int]:
        return passage_sequence(self._head, self._job.tokens[passage.start : passage.end])

    async def _place(self, passage: ReusedPassage, page_generation: int, first_block: int) -> bool:
        blocks = range(max(passage.first_block, first_block), passage.end_block)
        distance = passage.start - len(self._head)
        first, skipped = divmod(blocks.start * BLOCK_TOKENS - distance, BLOCK_TOKENS)
        needed = slice(first, blocks_covering(blocks.stop * BLOCK_TOKENS - distance))
        async with self._loader.moving:
            if passage.start in self._recomputed:
                source = self._recomputed[passage.start][:, needed]
            elif (pulled := await self._pull(passage, needed)) is not None:
                source = pulled
            else:
                return False
            await asyncio.to_thread(self._write, source, skipped, blocks, distance, page_generation)
        return True

    def _write(
        self, source: Pieces, skipped: int, blocks: range, distance: int, page_generation: int
    ) -> None:
        engine = self._worker.engine
        arithmetic = KvShift(engine.decoder.spec, engine.decoder.layout)
        moved = arithmetic.move(source, skipped, len(blocks), distance)
        for layer, pieces in enumerate(moved):  # by layer, so the job's lock is held briefly
            engine.write(
                self._job, page_generation, [layer] * len(blocks), list(blocks), pieces.tobytes()
            )

    async def _pull(self, passage: ReusedPassage, needed: slice) -> Pieces | None:
        if not self._home.store_address:
            return None
        layout = self._worker.engine.decoder.layout
        hashes = extend_chain([], root_of(self._home), self._tokens(passage))[needed]
        pieces = np.empty((layout.pieces, len(hashes), layout.piece_bytes), np.uint8)

        def keep(layers: list[int], blocks: list[int], data: bytes) -> None:
            pieces[layers, blocks] = np.frombuffer(data, np.uint8).reshape(-1, layout.piece_bytes)

        store = self._worker.stores(self._home.store_address)
        client = StoreClient(store, secrets.token_hex(12), hashes, layout)
        holding = hold_stored(store.stub, client.request_key, hashes)
        try:
            async with asyncio.timeout(_PULL_SECONDS), holding as stored:
                if stored < len(hashes):
                    return None
                shortfall = (await client.pull(range(len(hashes)), sink_of(keep))).shortfall
        except (StoreError, TimeoutError):
            shortfall = "store_lost"
        if shortfall == "store_lost":
            self._home.store_address = ""
        elif shortfall == "checksum":
            self._worker.service.counters["checksum_failures"] += 1
        return None if shortfall else pieces

    async def _recompute(self, passage: ReusedPassage) -> Pieces:
        worker = self._worker
        async with computed(worker, self._tokens(passage), self._home) as own:
            if self._home.store_address:
                await push_whole(worker, own, self._home)
            self._job.computed_here += own.computed_here
            self._job.recomputed_passages += 1
            return read_pieces(worker, range(worker.engine.decoder.layout.pieces), own.pages)
