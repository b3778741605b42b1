"""Holds, pushes and pulls, from the caller's side."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import grpc

from common.kv import frames
from common.kv.layout import BlockLayout, FeatureLayout, TailLayout
from common.kv.pieces import Grid, PieceSet, Sink, Source, seed_of
from common.kv.transports.interface import Transport, TransportError
from common.kv.transports.links import StoreLink
from kvrelay.v1 import store_pb2 as pb

if TYPE_CHECKING:
    from kvrelay.v1.store_pb2_grpc import StoreAsyncStub

SendPieces = Callable[[Iterable[Grid]], Awaitable[None]]

_DISCARD_SECONDS = 2.0


class StoreError(Exception):
    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause  # "store_full" or "store_lost"


def is_own_cancellation() -> bool:
    """Whether the current task was itself cancelled.

    A CancelledError does not prove that: gRPC also raises one when only the call was cancelled.
    """
    task = asyncio.current_task()
    return bool(task and task.cancelling())


@contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        full = error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        raise StoreError("store_full" if full else "store_lost") from error
    except asyncio.InvalidStateError as error:  # a write to a call that has ended
        raise StoreError("store_lost") from error
    except asyncio.CancelledError as error:
        if is_own_cancellation():
            raise
        raise StoreError("store_lost") from error


class Hold:
    """A request's claim on a store, from `open` until `release`."""

    def __init__(self, store: "StoreAsyncStub") -> None:
        self._call = store.Hold()
        self.shared_blocks = 0  # as in HoldResponse, once it is open

    async def open(
        self,
        request_key: str,
        hashes: Sequence[bytes],
        reaches: Sequence[int] = (),
        *,
        sealed: bool = False,
    ) -> int:
        """Opens the hold, and returns how many leading blocks of `hashes` the store has."""
        with _store_errors():
            opening = pb.HoldRequest(
                request_key=request_key, block_hashes=hashes, seal=sealed, reaches=reaches
            )
            await self._call.write(opening)
            reply = await self._call.read()
        if not isinstance(reply, pb.HoldResponse):
            raise StoreError("store_lost")
        self.shared_blocks = reply.shared_blocks
        return reply.stored_blocks

    async def seal(self) -> None:
        """Tells the store that no more blocks are coming, so that pulls stop waiting."""
        # If the store is gone, so are the pulls that were waiting.
        with suppress(StoreError), _store_errors():
            await self._call.write(pb.HoldRequest(seal=True))

    def release(self) -> None:
        self._call.cancel()


@asynccontextmanager
async def hold_stored(
    store: "StoreAsyncStub", request_key: str, hashes: Sequence[bytes], reaches: Sequence[int] = ()
) -> AsyncIterator[int]:
    """Holds the blocks that the store already has, and yields the length of that prefix."""
    hold = Hold(store)
    try:
        yield await hold.open(request_key, hashes, reaches, sealed=True)
    finally:
        hold.release()


@dataclass(frozen=True)
class Pulled:
    end: int  # every wanted block before this one arrived whole
    shortfall: str = ""  # why block `end` did not: "missing", "store_lost" or "checksum"


@dataclass(frozen=True)
class StoreClient:
    """Moves one request's blocks, which are named by their index in `hashes`."""

    link: StoreLink
    request_key: str
    hashes: Sequence[bytes]
    layout: BlockLayout | TailLayout | FeatureLayout

    def push(
        self, blocks: range, source: Source, shared_key: str = ""
    ) -> AbstractAsyncContextManager[SendPieces | None]:
        """Yields a function that sends pieces, or None if the store has all the blocks already.

        Once the `async with` block has ended, the store has every piece that was sent.
        """
        header = pb.PushHeader(
            request_key=self.request_key,
            first_block=blocks.start,
            block_hashes=self.hashes[blocks.start : blocks.stop],
            layers=self.layout.pieces,
            shared_key=shared_key,
            parts=[pb.Part(name=name, size=size) for name, size in self.layout.parts.items()],
        )
        return self._push(header, source)

    async def add_to_push(self, grids: Iterable[Grid], source: Source) -> None:
        """Sends pieces into a push that another process has open.

        This client's `request_key` must be that push's `shared_key`.
        """
        async with self._push(pb.PushHeader(shared_key=self.request_key), source) as send:
            if send:
                await send(grids)

    async def _transport(self) -> Transport:
        if (transport := await self.link.transport()) is None:
            raise StoreError("store_lost")
        return transport if self.layout.piece_bytes <= transport.message_bytes else self.link.grpc

    @contextmanager
    def _transport_errors(self) -> Iterator[None]:
        try:
            with _store_errors():
                yield
        except TransportError as error:
            self.link.fall_back(str(error))
            raise StoreError("store_lost") from error
        except frames.MalformedError as error:
            raise StoreError("store_lost") from error

    def _piece_set(self, grid: Grid) -> PieceSet:
        seeds = [seed_of(self.hashes[block]) for block in grid.blocks]
        return PieceSet(grid.blocks, grid.layers, seeds, self.layout.piece_bytes)

    @asynccontextmanager
    async def _push(
        self, header: pb.PushHeader, source: Source
    ) -> AsyncIterator[SendPieces | None]:
        transport, slots = await self._transport(), dict[int, int]()
        if transport.access:
            header.access.CopyFrom(transport.access)
        call = self.link.push()

        async def send(grids: Iterable[Grid]) -> None:
            for grid in grids:
                lacking = [block for block in grid.blocks if slots.get(block) != frames.NO_SLOT]
                most = transport.message_bytes // self.layout.piece_bytes
                for part in Grid(lacking, grid.layers).split(most):
                    if call.done():  # its slots may be another block's by now
                        raise StoreError("store_lost")
                    own = [slots.get(block, frames.NO_SLOT) for block in part.blocks]
                    await call.write(await transport.send(self._piece_set(part), own, source))

        try:
            with self._transport_errors():
                await call.write(pb.PushRequest(header=header).SerializeToString())
                if not isinstance(accepted := await call.read(), pb.PushResponse):
                    raise StoreError("store_lost")
                slots.update(enumerate(accepted.slots, accepted.first_block))
                transport = transport if slots else self.link.grpc
                yield None if accepted.complete else send
                await call.done_writing()
                await call.read()
        finally:
            call.cancel()
            # An error's traceback keeps this frame, which must not keep a dead store's memory.
            transport = self.link.grpc

    async def pull(self, blocks: range, sink: Sink, layers: range | None = None) -> Pulled:
        """Pulls blocks into `sink`. A lost, late or corrupt block is a miss, never an error."""
        layers = layers or range(self.layout.pieces)
        expected = frames.Expected(blocks, layers, self.layout.piece_bytes)
        arrived: Counter[int] = Counter()
        corrupt: set[int] = set()
        shortfall = "missing"
        try:
            with self._transport_errors():
                await self._receive(expected, sink, arrived, corrupt)
        except StoreError as error:
            shortfall = error.cause
        if corrupt:
            await self._discard(corrupt)
        for block in blocks:
            if block in corrupt or arrived[block] < len(layers):
                return Pulled(block, "checksum" if block in corrupt else shortfall)
        return Pulled(blocks.stop)

    async def _receive(
        self, expected: frames.Expected, sink: Sink, arrived: Counter[int], corrupt: set[int]
    ) -> None:
        transport, (blocks, layers, _) = await self._transport(), expected
        request = pb.PullRequest(
            request_key=self.request_key,
            first_block=blocks.start,
            end_block=blocks.stop,
            first_layer=layers.start,
            end_layer=layers.stop,
            access=transport.access,
        )
        call, awaited = self.link.pull(request), len(blocks) * len(layers)
        try:
            while awaited > 0 and (raw := await call.read()) is not grpc.aio.EOF:
                response, data = frames.decode(pb.PullResponse, raw)
                carrier = transport if response.placed else self.link.grpc
                placed = [frames.in_arena(own, expected) for own in response.placed]
                for arrival in placed or frames.in_frame(response.frame, data, expected):
                    grid = arrival.grid
                    corrupt.update(await carrier.receive(self._piece_set(grid), arrival, sink))
                    arrived.update(dict.fromkeys(grid.blocks, len(grid.layers)))
                    awaited -= len(grid)
                if response.missing_blocks:
                    return
        finally:
            call.cancel()
            transport = carrier = self.link.grpc  # as in `_push`

    async def _discard(self, blocks: set[int]) -> None:
        request = pb.DiscardRequest(block_hashes=[self.hashes[block] for block in blocks])
        with suppress(grpc.aio.AioRpcError):
            await self.link.stub.Discard(request, timeout=_DISCARD_SECONDS)
