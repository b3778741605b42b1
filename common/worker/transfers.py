"""Moves a worker's blocks between its pages and a store."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager

from common.cluster.service import Service
from common.engine.client import EngineClient, Job
from common.kv.client import Pulled, SendPieces, StoreClient, StoreError, hold_stored
from common.kv.pieces import PieceSet, Sink
from common.kv.transports.links import StoreLinks
from common.worker.page_copies import PageCopies
from kvrelay.v1.store_pb2 import Handoff

# No router watches over the pull that follows a preemption, so it has a limit of its own.
_PULL_STORED_SECONDS = 30.0

# Gives a job's pages, indexed by block, and keeps other requests from getting them meanwhile.
HeldPages = Callable[[], AbstractContextManager[Sequence[int]]]


def links_to_stores(service: Service) -> StoreLinks:
    wanted = service.settings.kv_transport
    return StoreLinks(service.credentials.dial, wanted, service.advertised_host)


class Transfers:
    def __init__(self, engine: EngineClient, stores: StoreLinks) -> None:
        self._engine, self._stores, self._layout = engine, stores, engine.decoder.layout
        self._copies = PageCopies(engine.decoder.pages)

    def _client(self, job: Job, handoff: Handoff) -> StoreClient:
        store = self._stores(handoff.store_address)
        return StoreClient(store, handoff.request_key, job.hashes, self._layout)

    def _into_pages(self, job: Job, page_generation: int) -> Sink:
        def sink(
            pieces: PieceSet, memory: memoryview, offsets: Sequence[int], checksums: bytes
        ) -> list[int]:
            with job.loading_pages(page_generation) as pages:
                if pages is None:  # it will not start, and gets another Reservation
                    return []
                return self._copies.copy_in(pages, pieces, memory, offsets, checksums)

        return sink

    async def batch_bytes(self, handoff: Handoff) -> int:
        """How much of a fill's last step is worth gathering before it is sent to this store."""
        if (transport := await self._stores(handoff.store_address).transport()) is None:
            raise StoreError("store_lost")
        return transport.batch_bytes

    async def pull(self, job: Job, page_generation: int, handoff: Handoff, blocks: range) -> Pulled:
        return await self._client(job, handoff).pull(blocks, self._into_pages(job, page_generation))

    async def pull_stored(
        self, job: Job, page_generation: int, handoff: Handoff, blocks: range
    ) -> Pulled:
        """Pulls as many of the blocks as the store has now, under a hold of its own."""
        own = Handoff(store_address=handoff.store_address, request_key=secrets.token_hex(12))
        store, hashes = self._stores(own.store_address).stub, job.hashes[: blocks.stop]
        try:
            async with (
                asyncio.timeout(_PULL_STORED_SECONDS),
                hold_stored(store, own.request_key, hashes) as stored,
            ):
                if stored <= blocks.start:
                    return Pulled(blocks.start)
                return await self.pull(job, page_generation, own, range(blocks.start, stored))
        except (StoreError, TimeoutError):
            return Pulled(blocks.start, "store_lost")

    def push(
        self, job: Job, handoff: Handoff, blocks: range, held: HeldPages
    ) -> AbstractAsyncContextManager[SendPieces | None]:
        """As StoreClient.push. A piece is read from its page when it is sent."""

        def source(pieces: PieceSet, memory: memoryview, offsets: Sequence[int]) -> bytes:
            with held() as pages:
                return self._copies.copy_out(pages, pieces, memory, offsets)

        return self._client(job, handoff).push(blocks, source)
