"""The adapters that a worker has in memory, within a budget. It belongs to the event loop."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

# After a request has waited this long for room, some adapters take no new requests until it has.
_PATIENCE_SECONDS = 2.0


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


AdapterT = TypeVar("AdapterT", bound=Sized)


@dataclass
class _Resident(Generic[AdapterT]):
    adapter: AdapterT
    users: int = 0
    is_retired: bool = False


class AdapterCache(Generic[AdapterT]):
    """It evicts the least recently used, and never one that is in use. Keys are digests."""

    def __init__(self, budget: int, counters: Counter[str]) -> None:
        self.budget, self._counters = budget, counters
        self.residents: dict[str, _Resident[AdapterT]] = {}  # the least recently used first
        self.waiting = 0
        self._retired: set[str] = set()
        self._closed: set[str] = set()  # to new requests
        self._reads: dict[str, asyncio.Task[AdapterT]] = {}
        self._turn = asyncio.Lock()  # so that only one adapter at a time is outside the budget
        self._released = asyncio.Event()

    @property
    def used(self) -> int:
        return sum(own.adapter.nbytes for own in self.residents.values())

    @asynccontextmanager
    async def use(
        self, digest: str, read: Callable[[], Awaitable[AdapterT]]
    ) -> AsyncIterator[AdapterT]:
        """Keeps the adapter until the block ends. It may first wait for `read`, and for room."""
        if digest not in self.residents or digest in self._closed:
            self.waiting += 1
            try:
                async with self._turn:
                    if digest not in self.residents:
                        await self._wait_for_room(digest, await self._read(digest, read))
            finally:
                self.waiting -= 1
        resident = self.residents[digest]
        resident.users += 1
        try:
            yield resident.adapter
        finally:
            resident.users -= 1
            self.residents[digest] = self.residents.pop(digest)
            self._drop_retired()
            self._released.set()

    def offer(self, digest: str, adapter: AdapterT) -> bool:
        """Keeps it if idle ones can make room. Returns whether it is now in memory."""
        if digest in self.residents:
            return True
        if self._lacking(adapter) > 0:
            return False
        idle = iter([key for key, own in self.residents.items() if not own.users])
        while self.used + adapter.nbytes > self.budget:
            del self.residents[next(idle)]
            self._counters["adapter_evictions"] += 1
        self.residents[digest] = _Resident(adapter)
        return True

    def retire(self, digests: set[str]) -> None:
        """Those that were not retired before are dropped as soon as they are idle.

        One that is read again after that stays, since some router still has a name for it.
        """
        for digest, own in self.residents.items():
            own.is_retired = digest in digests and (own.is_retired or digest not in self._retired)
        self._retired = digests
        self._drop_retired()

    def _drop_retired(self) -> None:
        for digest in self._retired.intersection(self.residents):
            if self.residents[digest].is_retired and not self.residents[digest].users:
                del self.residents[digest]

    def _lacking(self, adapter: AdapterT) -> int:
        """The bytes that it lacks beside those that are in use."""
        in_use = sum(own.adapter.nbytes for own in self.residents.values() if own.users)
        return in_use + adapter.nbytes - self.budget

    async def _read(self, digest: str, read: Callable[[], Awaitable[AdapterT]]) -> AdapterT:
        """A read outlives its request, so that a slow one is of use to the next."""

        async def read_and_offer() -> AdapterT:
            try:
                self.offer(digest, adapter := await read())
                return adapter
            finally:
                del self._reads[digest]

        if digest not in self._reads:
            self._reads[digest] = task = asyncio.create_task(read_and_offer())
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return await asyncio.shield(self._reads[digest])

    async def _wait_for_room(self, digest: str, adapter: AdapterT) -> None:
        patient_until = time.monotonic() + _PATIENCE_SECONDS
        try:
            while not self.offer(digest, adapter):
                if time.monotonic() >= patient_until:
                    self._close(self._lacking(adapter))
                self._released.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PATIENCE_SECONDS):
                        await self._released.wait()
        finally:
            self._closed.clear()

    def _close(self, lacking: int) -> None:
        """Closes enough of the least busy. Overlapping requests could otherwise keep all in use."""
        busy = [(key, own) for key, own in self.residents.items() if own.users]
        for key, own in sorted(busy, key=lambda item: (item[0] not in self._closed, item[1].users)):
            if lacking > 0:
                self._closed.add(key)
                lacking -= own.adapter.nbytes
