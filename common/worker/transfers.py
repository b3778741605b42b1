"""Moves a worker's blocks between its pages and a store."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from typing import NamedTuple

from common.cluster.service import Service
from common.engine.client import EngineClient, Job
from common.kv.client import Pulled, SendPieces, StoreClient, StoreError, hold_stored
from common.kv.pieces import Grid, PieceSet
from common.kv.tails import needed, tail_key, tail_names
from common.kv.transports.links import StoreLinks
from common.worker.page_copies import PageCopies
from kvrelay.v1.store_pb2 import Handoff

# No router watches over the pull that follows a preemption, so it has a limit of its own.
_PULL_STORED_SECONDS = 30.0

# Gives a job's pages, indexed by block, and keeps other requests from getting them meanwhile.
HeldPages = Callable[[], AbstractContextManager[Sequence[int]]]


class Route(NamedTuple):
    """A store, and some blocks of one cache group, which are named by their index in `hashes`."""

    store_address: str
    request_key: str
    hashes: Sequence[bytes]
    group: int = 0


def links_to_stores(service: Service) -> StoreLinks:
    wanted = service.settings.kv_transport
    return StoreLinks(service.credentials.dial, wanted, service.advertised_host)


def tail_route(job: Job, handoff: Handoff, group: int, blocks: range) -> Route:
    """To the part of the request's hold that has `blocks`, which a group needs at their end."""
    key = tail_key(handoff.request_key, group, blocks.stop)
    return Route(handoff.store_address, key, tail_names(job.hashes, group, blocks), group)


class Transfers:
    """A sharded worker has its own `pull_group` and `push_group`, on which the rest is built."""

    def __init__(self, engine: EngineClient, stores: StoreLinks) -> None:
        self._engine, self._stores, self._groups = engine, stores, engine.decoder.groups
        self._copies = [PageCopies(group.pages) for group in self._groups]
        self._reaches = engine.scheduler.tails.reaches

    def _client(self, route: Route) -> StoreClient:
        store, layout = self._stores(route.store_address), self._groups[route.group].layout
        return StoreClient(store, route.request_key, route.hashes, layout)

    async def batch_bytes(self, handoff: Handoff) -> int:
        """How much of a fill's last step is worth gathering before it is sent to this store."""
        if (transport := await self._stores(handoff.store_address).transport()) is None:
            raise StoreError("store_lost")
        return transport.batch_bytes

    async def pull(self, job: Job, page_generation: int, handoff: Handoff, blocks: range) -> Pulled:
        """The result's `end` is a block from which every cache group can go on."""
        route = Route(handoff.store_address, handoff.request_key, job.hashes)
        pulling = self.pull_group(job, page_generation, route, blocks, job.pages)
        if not self._reaches:
            return await pulling
        full, shortfall = await asyncio.gather(
            pulling, self._pull_tails(job, page_generation, handoff, blocks)
        )
        if not (shortfall := full.shortfall or shortfall):
            return full

        async def pull_earlier(own: Handoff, stored: range) -> Pulled:
            has_failed = await self._pull_tails(job, page_generation, own, stored)
            return Pulled(stored.start if has_failed else stored.stop)

        whole = range(blocks.start, blocks.start if shortfall == "store_lost" else full.end)
        return Pulled(
            (await self._under_own_hold(job, handoff, whole, pull_earlier)).end, shortfall
        )

    async def _pull_tails(
        self, job: Job, page_generation: int, handoff: Handoff, blocks: range
    ) -> str:
        """Pulls what the tail groups lack to go on from the last of `blocks`. Returns why not."""
        pulls = []
        for group, (reach, tail) in enumerate(zip(self._reaches, job.tails, strict=False), 1):
            held, lacking = (
                needed(blocks.stop, reach),
                tail.pulled_blocks(blocks.start, blocks.stop),
            )
            wanted, route = (
                range(lacking.start - held.start, len(held)),
                tail_route(job, handoff, group, held),
            )
            pages = [0] * wanted.start + tail.spare
            pulls.append(self.pull_group(job, page_generation, route, wanted, pages))
        return max((own.shortfall for own in await asyncio.gather(*pulls)), default="")

    async def pull_stored(
        self, job: Job, page_generation: int, handoff: Handoff, blocks: range
    ) -> Pulled:
        """Pulls as many of the blocks as the store has now."""
        return await self._under_own_hold(
            job, handoff, blocks, partial(self.pull, job, page_generation)
        )

    async def _under_own_hold(
        self,
        job: Job,
        handoff: Handoff,
        blocks: range,
        pull: Callable[[Handoff, range], Awaitable[Pulled]],
    ) -> Pulled:
        """Holds as many of the blocks as the store has now, and calls `pull` if there are any."""
        if not blocks:
            return Pulled(blocks.start)
        own = Handoff(store_address=handoff.store_address, request_key=secrets.token_hex(12))
        store, hashes = self._stores(own.store_address).stub, job.hashes[: blocks.stop]
        try:
            async with (
                asyncio.timeout(_PULL_STORED_SECONDS),
                hold_stored(store, own.request_key, hashes, self._reaches) as stored,
            ):
                if stored <= blocks.start:
                    return Pulled(blocks.start)
                return await pull(own, range(blocks.start, stored))
        except (StoreError, TimeoutError):
            return Pulled(blocks.start, "store_lost")

    async def pull_group(
        self, job: Job, page_generation: int, route: Route, blocks: range, pages: Sequence[int]
    ) -> Pulled:
        """`pages` has each block's page, and is used only while the job has that generation's."""

        def sink(
            pieces: PieceSet, memory: memoryview, offsets: Sequence[int], checksums: bytes
        ) -> list[int]:
            with job.loading_pages(page_generation) as current:
                if current is None:  # it will not start, and gets another Reservation
                    return []
                return self._copies[route.group].copy_in(pages, pieces, memory, offsets, checksums)

        return await self._client(route).pull(blocks, sink)

    def push_group(
        self, route: Route, blocks: range, held: HeldPages
    ) -> AbstractAsyncContextManager[SendPieces | None]:
        """As StoreClient.push. A piece is read from its page when it is sent."""

        def source(pieces: PieceSet, memory: memoryview, offsets: Sequence[int]) -> bytes:
            with held() as pages:
                return self._copies[route.group].copy_out(pages, pieces, memory, offsets)

        return self._client(route).push(blocks, source)

    async def push_whole(self, route: Route, blocks: range, held: HeldPages) -> None:
        async with self.push_group(route, blocks, held) as send:
            if send:
                await send([Grid(blocks, range(self._groups[route.group].layout.pieces))])
