"""Holds, pushes and pulls, from the caller's side."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import grpc

from common.kv.frames import checksum, fill_frame, in_frames, is_well_formed, split_pieces
from common.kv.layout import BlockLayout, FeatureLayout
from kvrelay.v1 import store_pb2 as pb

if TYPE_CHECKING:
    from kvrelay.v1.store_pb2_grpc import StoreAsyncStub

Piece = tuple[int, int]  # layer, block
ReadPieces = Callable[[list[int], list[int]], bytes]
WritePieces = Callable[[list[int], list[int], bytes], None]
SendPieces = Callable[[Sequence[Piece]], Awaitable[None]]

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

    async def open(self, request_key: str, hashes: Sequence[bytes], *, sealed: bool = False) -> int:
        """Opens the hold, and returns how many leading blocks of `hashes` the store has."""
        with _store_errors():
            opening = pb.HoldRequest(request_key=request_key, block_hashes=hashes, seal=sealed)
            await self._call.write(opening)
            reply = await self._call.read()
        if not isinstance(reply, pb.HoldResponse):
            raise StoreError("store_lost")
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
    store: "StoreAsyncStub", request_key: str, hashes: Sequence[bytes]
) -> AsyncIterator[int]:
    """Holds the blocks that the store already has, and yields the length of that prefix."""
    hold = Hold(store)
    try:
        yield await hold.open(request_key, hashes, sealed=True)
    finally:
        hold.release()


@dataclass(frozen=True)
class Pulled:
    end: int  # every wanted block before this one arrived whole
    shortfall: str = ""  # why block `end` did not: "missing", "store_lost" or "checksum"


@dataclass(frozen=True)
class StoreClient:
    """Moves one request's blocks, which are named by their index in `hashes`."""

    store: "StoreAsyncStub"
    request_key: str
    hashes: Sequence[bytes]
    layout: BlockLayout | FeatureLayout

    def push(
        self, blocks: range, read: ReadPieces, shared_key: str = ""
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
        return self._push(header, read)

    async def add_to_push(self, layers: list[int], blocks: list[int], data: bytes) -> None:
        """Sends pieces into a push that another process has open.

        This client's `request_key` must be that push's `shared_key`.
        """
        wanted = list(zip(layers, blocks, strict=True))
        pieces = dict(zip(wanted, split_pieces(data, len(wanted)), strict=True))

        def read(layers: list[int], blocks: list[int]) -> bytes:
            return b"".join([pieces[piece] for piece in zip(layers, blocks, strict=True)])

        async with self._push(pb.PushHeader(shared_key=self.request_key), read) as send:
            if send:
                await send(wanted)

    @asynccontextmanager
    async def _push(
        self, header: pb.PushHeader, read: ReadPieces
    ) -> AsyncIterator[SendPieces | None]:
        call = self.store.Push()

        async def send(pieces: Sequence[Piece]) -> None:
            for group in in_frames(pieces, self.layout.piece_bytes):
                layers, indices = [piece[0] for piece in group], [piece[1] for piece in group]
                # The frame is filled in place, since passing it to a constructor would copy its
                # data.
                request = pb.PushRequest()
                fill_frame(request.frame, layers, indices, read(layers, indices), self.hashes)
                await call.write(request)

        try:
            with _store_errors():
                await call.write(pb.PushRequest(header=header))
                accepted = await call.read()
                yield None if isinstance(accepted, pb.PushResponse) and accepted.complete else send
                await call.done_writing()
                await call.read()
        finally:
            call.cancel()

    async def pull(self, blocks: range, write: WritePieces, layers: range | None = None) -> Pulled:
        """Pulls blocks into `write`. A lost, late or corrupt block is a miss, never an error."""
        layers = layers or range(self.layout.pieces)
        arrived: Counter[int] = Counter()
        corrupt: set[int] = set()
        shortfall = "missing"
        call = self.store.Pull(
            pb.PullRequest(
                request_key=self.request_key,
                first_block=blocks.start,
                end_block=blocks.stop,
                first_layer=layers.start,
                end_layer=layers.stop,
            )
        )
        try:
            async for response in call:
                if not self._receive(response.frame, blocks, write, arrived, corrupt):
                    break
        except grpc.aio.AioRpcError:
            shortfall = "store_lost"
        finally:
            call.cancel()
        if corrupt:
            await self._discard(corrupt)
        for block in blocks:
            if arrived[block] < len(layers):
                return Pulled(block, "checksum" if block in corrupt else shortfall)
        return Pulled(blocks.stop)

    def _receive(
        self,
        frame: pb.Frame,
        wanted: range,
        write: WritePieces,
        arrived: Counter[int],
        corrupt: set[int],
    ) -> bool:
        data = frame.data
        if not is_well_formed(frame, data, wanted, self.layout.pieces, self.layout.piece_bytes):
            return False
        layers, blocks = list(frame.layers), list(frame.blocks)
        pieces = split_pieces(data, len(layers))
        for piece, layer, block, expected in zip(
            pieces, layers, blocks, frame.checksums, strict=True
        ):
            if checksum(piece, self.hashes[block], layer) == expected:
                arrived[block] += 1
            else:
                corrupt.add(block)
        # A corrupt piece is written too: its block counts as missing and will be computed over.
        write(layers, blocks, data)
        return True

    async def _discard(self, blocks: set[int]) -> None:
        request = pb.DiscardRequest(block_hashes=[self.hashes[block] for block in blocks])
        with suppress(grpc.aio.AioRpcError):
            await self.store.Discard(request, timeout=_DISCARD_SECONDS)
