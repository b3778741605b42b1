"""Runs work that would hold up the event loop on threads, which tenants share fairly."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from router_svc.preprocess.tenant_limits import TenantSemaphore

T = TypeVar("T")

# A request of up to this size is read in less time than handing it to a thread would take.
_INLINE_BYTES = 50_000


class FairThreadPool:
    """No tenant has more work queued here than there are threads, so tenants take turns."""

    def __init__(self, threads: int) -> None:
        self._slots, self._pool = TenantSemaphore(threads), ThreadPoolExecutor(threads)

    async def run(self, work: Callable[[], T]) -> T:
        async with self._slots.of_current_tenant():
            return await asyncio.get_running_loop().run_in_executor(self._pool, work)


# Reading a request holds the GIL, so more threads would only take more of it from the event loop.
_request_reader = FairThreadPool(1)


async def offload_if_large(size: int, work: Callable[[], T]) -> T:
    """`size` is the bytes of the request that `work` reads."""
    return work() if size <= _INLINE_BYTES else await _request_reader.run(work)
