"""Runs copies off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

# A copy of this size takes about as long as the trip to a thread and back.
_SMALL_BYTES = 2 << 20

_copiers = ThreadPoolExecutor(2, "kv-copy")


async def copy_aside(size: int, copy: Callable[[], T]) -> T:
    """Runs `copy`, which moves `size` bytes, to its end even if the caller is cancelled.

    A caller that left sooner would give up pages and slots that the copy is still using.
    """
    if size <= _SMALL_BYTES:
        return copy()
    copying = asyncio.get_running_loop().run_in_executor(_copiers, copy)
    try:
        return await asyncio.shield(copying)
    finally:
        while not copying.done():
            with suppress(asyncio.CancelledError):  # the first cancellation is on its way up
                await asyncio.wait([copying])
        copying.exception()  # marks it as seen
