"""A sharded worker's transfers, in which each rank moves its own layers."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from contextlib import asynccontextmanager

from common.engine.client import EngineClient, Job
from common.engine.core.cache_groups import group_layers, held_pieces
from common.engine.sharding.decoder import ShardDecoder
from common.kv.client import Pulled, SendPieces, StoreError
from common.kv.pieces import Grid, source_of
from common.kv.transports.links import StoreLinks
from common.model.shards import Shard
from common.worker.group.leader import Leader
from common.worker.group.shard_kv import ShardKv
from common.worker.transfers import HeldPages, Route, Transfers
from kvrelay.v1.group_pb2 import Transfer, Transferred

# A rank copies all of a push command's pieces out of its pages at once, so one command covers at
# most this many bytes.
_COMMAND_BYTES = 8 << 20


class GroupTransfers(Transfers):
    def __init__(self, engine: EngineClient, stores: StoreLinks, leader: Leader) -> None:
        super().__init__(engine, stores)
        assert isinstance(engine.decoder, ShardDecoder)
        self._leader, self._grid = leader, engine.decoder.links.grid
        self._layers = list(group_layers(engine.decoder.spec).values())
        self._local_kv = ShardKv(engine.decoder, stores)

    async def pull_group(
        self, job: Job, page_generation: int, route: Route, blocks: range, pages: Sequence[int]
    ) -> Pulled:
        def write(layers: list[int], indices: list[int], data: bytes) -> None:
            with job.loading_pages(page_generation) as current:
                if current is not None:
                    self._groups[route.group].pages.write(
                        layers, [pages[at] for at in indices], data
                    )

        # The pull is sent under the job's lock, so that the ranks receive it before any later
        # command that uses these pages.
        with job.lock:
            if job.page_generation != page_generation:
                return Pulled(blocks.start)
            transfer = _transfer(route, route.request_key, blocks, pages)
            others = [
                self._leader.ask(rank, "pull", transfer) for rank in range(1, self._grid.size)
            ]
        local = self._local_kv.pull(transfer, write)
        least = min(await asyncio.gather(local, *others), key=lambda outcome: outcome.end_block)
        return Pulled(least.end_block, least.problem)

    @asynccontextmanager
    async def push_group(
        self, route: Route, blocks: range, held: HeldPages
    ) -> AsyncIterator[SendPieces | None]:
        """Rank 0 keeps one push open, and each stage adds its layers to it under a shared key."""
        key, layout = secrets.token_hex(12), self._groups[route.group].layout
        most = max(1, _COMMAND_BYTES // layout.piece_bytes)

        async def send_stage(stage: int, grids: list[Grid]) -> None:
            own = held_pieces(self._layers[route.group], Shard(self._grid.stages[stage]))
            within = (Grid(grid.blocks, _overlap(grid.layers, own)) for grid in grids)
            for part in (part for grid in within for part in grid.split(most)):
                layers, indices = part.each_piece()
                covering = range(min(indices), max(indices) + 1)
                # The pages need be held only while the command is sent, because a rank copies the
                # pieces out before it runs any later command.
                with held() as pages:
                    transfer = _transfer(route, key, covering, pages)
                    transfer.layers[:], transfer.blocks[:] = layers, indices
                    asked = [self._push_on(rank, transfer) for rank in self._grid.ranks(stage)]
                for outcome in await asyncio.gather(*asked):
                    if outcome.problem:
                        raise StoreError(outcome.problem)

        async def send(grids: Iterable[Grid]) -> None:
            listed = list(grids)
            # All stages end before an error is raised, since the caller may then free the pages.
            sending = (send_stage(stage, listed) for stage in range(len(self._grid.stages)))
            for error in await asyncio.gather(*sending, return_exceptions=True):
                if error:
                    raise error

        no_pieces = source_of(lambda *_: b"")
        async with self._client(route).push(blocks, no_pieces, key) as is_needed:
            yield send if is_needed else None

    def _push_on(self, rank: int, transfer: Transfer) -> Awaitable[Transferred]:
        return self._leader.ask(rank, "push", transfer) if rank else self._local_kv.push(transfer)


def _overlap(some: range, others: range) -> range:
    return range(max(some.start, others.start), min(some.stop, others.stop))


def _transfer(route: Route, key: str, blocks: range, pages: Sequence[int]) -> Transfer:
    return Transfer(
        store_address=route.store_address,
        group=route.group,
        key=key,
        first_block=blocks.start,
        block_hashes=route.hashes[blocks.start : blocks.stop],
        pages=pages[blocks.start : blocks.stop],
    )
