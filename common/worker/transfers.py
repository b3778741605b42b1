"""Moves a worker's blocks between its pages and a store."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from common.cluster.credentials import ClusterCredentials
from common.engine.client import EngineClient, Job
from common.kv.client import Pulled, SendPieces, StoreClient, StoreError, hold_stored
from kvrelay.v1.store_pb2 import Handoff
from kvrelay.v1.store_pb2_grpc import StoreStub

if TYPE_CHECKING:
    from kvrelay.v1.store_pb2_grpc import StoreAsyncStub

# No router watches over the pull that follows a preemption, so it has a limit of its own.
_PULL_STORED_SECONDS = 30.0

Stores = Callable[[str], "StoreAsyncStub"]
# Gives a job's pages, indexed by block, and keeps other requests from getting them meanwhile.
HeldPages = Callable[[], AbstractContextManager[Sequence[int]]]


def stores_by_address(credentials: ClusterCredentials) -> Stores:
    @lru_cache(maxsize=256)
    def connect(address: str) -> "StoreAsyncStub":
        return StoreStub(credentials.dial(address))

    return connect


class Transfers:
    def __init__(self, engine: EngineClient, stores: Stores) -> None:
        self._engine, self._stores, self._layout = engine, stores, engine.decoder.layout

    def _client(self, job: Job, handoff: Handoff) -> StoreClient:
        store = self._stores(handoff.store_address)
        return StoreClient(store, handoff.request_key, job.hashes, self._layout)

    async def pull(self, job: Job, page_generation: int, handoff: Handoff, blocks: range) -> Pulled:
        write = partial(self._engine.write, job, page_generation)
        return await self._client(job, handoff).pull(blocks, write)

    async def pull_stored(
        self, job: Job, page_generation: int, handoff: Handoff, blocks: range
    ) -> Pulled:
        """Pulls as many of the blocks as the store has now, under a hold of its own."""
        own = Handoff(store_address=handoff.store_address, request_key=secrets.token_hex(12))
        store, hashes = self._stores(own.store_address), job.hashes[: blocks.stop]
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

        def read(layers: list[int], indices: list[int]) -> bytes:
            with held() as pages:
                return self._engine.decoder.pages.read(layers, [pages[block] for block in indices])

        return self._client(job, handoff).push(blocks, read)
