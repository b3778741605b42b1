"""Work that would hold up the event loop or fill memory, shared fairly between tenants."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

from common.telemetry import scope

T = TypeVar("T")

# Up to this size, a request is read sooner than a thread could be given it.
_INLINE_BYTES = 50_000


class Places:
    """So many for each tenant, so that one's requests wait only for its own."""

    def __init__(self, count: int) -> None:
        self._new = partial(asyncio.Semaphore, count)
        self._by_loop: WeakKeyDictionary[object, dict[str, asyncio.Semaphore]] = WeakKeyDictionary()

    def own(self) -> asyncio.Semaphore:
        loop = asyncio.get_running_loop()  # a semaphore belongs to one
        return self._by_loop.setdefault(loop, defaultdict(self._new))[scope.current().tenant]


class Turns:
    """No tenant has more work queued here than there are threads, so tenants take turns."""

    def __init__(self, threads: int) -> None:
        self._places, self._pool = Places(threads), ThreadPoolExecutor(threads)

    async def run(self, work: Callable[[], T]) -> T:
        async with self._places.own():
            return await asyncio.get_running_loop().run_in_executor(self._pool, work)


# This work holds the GIL, so more threads would only take more of it from the event loop.
_reading = Turns(1)


async def aside_if_large(size: int, work: Callable[[], T]) -> T:
    """`size` is the bytes of the request that `work` reads."""
    return work() if size <= _INLINE_BYTES else await _reading.run(work)
