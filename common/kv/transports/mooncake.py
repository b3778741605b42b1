"""The `mooncake` transport: a worker reads and writes an arena by Mooncake's transfer engine.

Pieces are converted and checksummed in a registered buffer of the worker's, and the engine moves
them between that and the arena: by RDMA if the machine has a device for it, and otherwise by TCP.
"""

import asyncio
import ctypes
import logging
import mmap
import os
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from importlib import import_module
from typing import Any

from common.kv.frames import MAX_PLACED_BYTES, Arrival, MalformedError, describe_placed
from common.kv.pieces import PieceSet, Sink, Source
from common.kv.transports.interface import Transport, TransportError, offsets_within
from common.kv.transports.threads import copy_aside
from kvrelay.v1 import store_pb2 as pb

log = logging.getLogger(__name__)

# The engine refuses a batch of thousands of ranges.
_RANGES_AT_ONCE = 128
_BUFFERS = 4
# How long a cancelled transfer keeps its slots for the engine to finish with them.
_GRACE_SECONDS = 1.0
_DEFAULTS = {
    "MC_TRANSFER_TIMEOUT": "5",  # seconds; a frozen store must not hold a buffer for long
    "MC_LOG_LEVEL": "ERROR",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",  # or each range would open a connection
}


class Engine:
    """This process's transfer engine. It listens on ports of its own, and checks no credentials."""

    def __init__(self, host: str) -> None:
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        try:
            self._engine: Any = import_module("mooncake.engine").TransferEngine()
        except ImportError as error:
            raise TransportError(
                f"cannot load Mooncake ({error}); it needs kvrelay[mooncake] and libibverbs"
            ) from None
        host = f"[{host}]" if ":" in host else host
        # Asked for RDMA, the engine looks for devices, and uses TCP if it finds none.
        if code := self._engine.initialize(host, "P2PHANDSHAKE", "rdma", ""):
            raise TransportError(f"Mooncake's engine did not start on {host} (error {code})")
        self.segment = f"{host}:{self._engine.get_rpc_port()}"
        log.warning("Mooncake listens on every address, and lets anyone read and change KV")

    def register(self, memory: memoryview) -> int:
        """Opens memory to the engine and its peers for good, and returns its address."""
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        if code := self._engine.register_memory(address, len(memory)):
            raise TransportError(
                f"Mooncake cannot register {len(memory):,} bytes (error {code}); see `ulimit -l`"
            )
        return address

    def move(
        self, segment: str, own: Sequence[int], remote: Sequence[int], size: int, *, write: bool
    ) -> None:
        """Moves `size` bytes between each pair of addresses, and waits for that."""
        engine = self._engine
        transfer = engine.batch_transfer_sync_write if write else engine.batch_transfer_sync_read
        for first in range(0, len(own), _RANGES_AT_ONCE):
            part = slice(first, first + _RANGES_AT_ONCE)
            if code := transfer(segment, list(own[part]), remote[part], [size] * len(own[part])):
                raise TransportError(f"Mooncake cannot reach {segment} (error {code})")


class _Buffer:
    def __init__(self, engine: Engine) -> None:
        self.memory = memoryview(mmap.mmap(-1, MAX_PLACED_BYTES, mmap.MAP_PRIVATE))
        self.address = engine.register(self.memory)
        self.moving: asyncio.Future[None] | None = None


class MooncakeConnector:
    name = "mooncake"

    def __init__(self, host: str) -> None:
        self.engine = Engine(host)
        self._threads = ThreadPoolExecutor(_BUFFERS, "mooncake")
        # All are registered now, since a peer may keep the list of them that it first saw.
        self._buffers: asyncio.Queue[_Buffer] = asyncio.Queue()
        for _ in range(_BUFFERS):
            self._buffers.put_nowait(_Buffer(self.engine))

    async def connect(self, offer: pb.AttachResponse) -> Transport:
        transport = MooncakeTransport(self, offer)
        async with self.buffer() as buffer:
            await transport.move(buffer, [0], [0], 1, write=False)  # finds a firewall now
        return transport

    @asynccontextmanager
    async def buffer(self) -> AsyncIterator[_Buffer]:
        """Lends a buffer. It is lent again only when the engine has finished with it."""
        buffer = await self._buffers.get()
        try:
            yield buffer
        finally:
            if buffer.moving and not buffer.moving.done():
                buffer.moving.add_done_callback(lambda _: self._buffers.put_nowait(buffer))
            else:
                self._buffers.put_nowait(buffer)

    async def run(self, buffer: _Buffer, move: Callable[[], None]) -> None:
        moving = buffer.moving = asyncio.get_running_loop().run_in_executor(self._threads, move)
        moving.add_done_callback(lambda done: done.exception())  # marks it as seen
        try:
            await asyncio.shield(moving)
        except asyncio.CancelledError:
            await asyncio.wait([moving], timeout=_GRACE_SECONDS)
            raise


class MooncakeTransport:
    name = "mooncake"
    message_bytes = MAX_PLACED_BYTES
    batch_bytes = MAX_PLACED_BYTES // 2

    def __init__(self, connector: MooncakeConnector, offer: pb.AttachResponse) -> None:
        self.access: pb.Access | None = pb.Access(arena_id=offer.arena_id, transport=self.name)
        self._connector, self._arena, self._size = connector, offer.mooncake, offer.arena_bytes

    async def send(self, pieces: PieceSet, slots: Sequence[int], source: Source) -> bytes:
        offsets, own = offsets_within(self._size, pieces, slots), pieces.end_to_end
        async with self._connector.buffer() as buffer:
            checksums = await copy_aside(pieces.size, partial(source, pieces, buffer.memory, own))
            await self.move(buffer, own, offsets, pieces.run_bytes, write=True)
        return pb.PushRequest(placed=describe_placed(pieces, checksums)).SerializeToString()

    async def receive(self, pieces: PieceSet, arrival: Arrival, sink: Sink) -> list[int]:
        offsets, own = offsets_within(self._size, pieces, arrival.slots), pieces.end_to_end
        if pieces.size > self.message_bytes:
            raise MalformedError
        async with self._connector.buffer() as buffer:
            await self.move(buffer, own, offsets, pieces.run_bytes, write=False)
            copy = partial(sink, pieces, buffer.memory, own, arrival.checksums)
            return await copy_aside(pieces.size, copy)

    async def move(
        self, buffer: _Buffer, own: Sequence[int], offsets: Sequence[int], size: int, *, write: bool
    ) -> None:
        """Moves `size` bytes between each offset in the buffer and its offset in the arena."""
        here = [buffer.address + offset for offset in own]
        there = [self._arena.address + offset for offset in offsets]
        engine, segment = self._connector.engine, self._arena.segment
        await self._connector.run(
            buffer, partial(engine.move, segment, here, there, size, write=write)
        )
