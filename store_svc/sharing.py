"""Keeps the arena where workers can read and write it themselves, and tells them how."""

import asyncio
import logging
import mmap
import secrets
import weakref
from bisect import insort
from collections import deque
from os import getpid

import numpy as np

from common.kv.transports.interface import TransportError
from common.kv.transports.mooncake import Engine
from common.kv.transports.shm import arena_name
from common.machine.shared_memory import SharedMemory, SharingError
from kvrelay.v1 import store_pb2 as pb
from kvrelay.v1.cluster_pb2 import WorkerStatus
from store_svc.arena import Extent, PrivateMemory

log = logging.getLogger(__name__)

# Beyond its budget, an arena holds evicted blocks that wait for the disk, and partly empty chunks.
_MIN_HEADROOM_BYTES = 128 << 20


class SharedChunks(PrivateMemory):
    """Cuts an arena's chunks from shared memory. If that runs out, the rest are private."""

    def __init__(self, shared: SharedMemory) -> None:
        self._shared = shared
        self.is_registered = False  # a network card has the pages' addresses, so they must stay
        self._free = [(0, len(shared.view))]  # each range's start and end, in order
        self._returned = deque[tuple[int, int]]()  # any thread may drop a chunk's last view

    def map(self, size: int) -> Extent:
        self._take_back()
        whole_pages = size + -size % mmap.PAGESIZE
        for nth, (start, end) in enumerate(self._free):
            if end - start >= whole_pages:
                self._free[nth] = start + whole_pages, end
                # Now, or each worker that wrote there first would be charged for small pages.
                self._shared.commit(start, size)
                chunk = np.frombuffer(self._shared.view, np.uint8, size, start)
                weakref.finalize(chunk, self._give_back, start, whole_pages).atexit = False
                return Extent(chunk.data, start)
        return super().map(size)

    def touch(self, extent: Extent) -> None:
        if extent.offset is None:
            super().touch(extent)

    def trim(self, extent: Extent, end: int) -> None:
        if extent.offset is None:
            super().trim(extent, end)
        else:
            self._release(extent.offset + end, len(extent.view) - end)

    def _release(self, start: int, size: int) -> None:
        if not self.is_registered:
            self._shared.release(start, size)

    def _give_back(self, start: int, size: int) -> None:
        self._release(start, size)
        self._returned.append((start, start + size))

    def _take_back(self) -> None:
        while self._returned:
            insort(self._free, self._returned.popleft())
        joined: list[tuple[int, int]] = []
        for start, end in self._free:
            if joined and joined[-1][1] == start:
                start = joined.pop()[0]
            joined.append((start, end))
        self._free = joined


class ArenaSharing:
    """Sets up the transports that --kv-transport asks a store for. `grpc` always works too."""

    def __init__(self, wanted: str, host: str, budget: int) -> None:
        self.offer = pb.AttachResponse(arena_id=secrets.token_hex(16))
        self.memory: SharedChunks | None = None
        self.withdrawn = asyncio.Event()
        self._transports, self._problem = list[str](), ""
        try:
            if wanted != "grpc":
                self._share(budget + max(budget // 4, _MIN_HEADROOM_BYTES))
            if wanted == "mooncake":
                self._register(host)
        except (SharingError, TransportError) as error:
            self._problem = str(error)
            level = logging.INFO if wanted == "auto" else logging.WARNING
            log.log(level, "no %s for KV: %s", wanted.replace("auto", "shm"), error)
        for name in {"shm", "mooncake"}.difference(self._transports):
            self.offer.problems[name] = self._problem or f"it runs with --kv-transport {wanted}"

    def _share(self, size: int) -> None:
        self._shared = SharedMemory.create(arena_name(self.offer.arena_id), size)
        self.memory, self.offer.arena_bytes = SharedChunks(self._shared), len(self._shared.view)
        self.offer.shm.pid, self.offer.shm.descriptor = getpid(), self._shared.descriptor
        self._transports.append("shm")

    def _register(self, host: str) -> None:
        assert self.memory
        self._engine = Engine(host)
        self.offer.mooncake.address = self._engine.register(self._shared.view)
        self.offer.mooncake.segment, self.memory.is_registered = self._engine.segment, True
        self._transports.append("mooncake")

    def admits(self, access: pb.Access) -> bool:
        """Whether a worker may be given slots. One that attached to an earlier store may not."""
        return access.arena_id == self.offer.arena_id and access.transport in self._transports

    def describe(self, status: WorkerStatus) -> None:
        status.kv_transport = ", ".join(sorted(self._transports)) or "grpc"
        status.kv_transport_problem = self._problem
