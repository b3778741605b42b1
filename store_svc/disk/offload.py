"""The disk tier's asyncio face: it starts the I/O threads, and bounds every wait for them."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from common.machine.sizes import format_size
from store_svc.blocks import BlockCache
from store_svc.disk.files import BlockFiles, DiskError
from store_svc.disk.io_thread import IoThread
from store_svc.disk.restoring import Restorer
from store_svc.disk.tier import DiskTier
from store_svc.holds import Hold

log = logging.getLogger(__name__)

_MAX_AUTO_BYTES = 8 << 30
_MIN_USEFUL_BYTES = 4096
_MIN_QUEUE_BYTES = 64 << 20
_SCAN_SECONDS = 2.0
_RESTORE_SECONDS = 2.0
_FREE_SPACE_SECONDS = 2.0


async def _wait_until(condition: Callable[[], bool], deadline: float) -> bool:
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return condition()


class DiskOffload:
    def __init__(self, cache: BlockCache, folder: Path, budget: int | None) -> None:
        """A `budget` of None is a tenth of the disk's free space, up to 8 GiB."""
        is_auto = budget is None
        if budget is None:
            budget = min(shutil.disk_usage(folder).free // 10, _MAX_AUTO_BYTES)
        self._cache, self._files = cache, BlockFiles(folder)
        # A push evicts all that it needs at once, so the queue must have room for a long prompt.
        queue = max(cache.budget // 8, _MIN_QUEUE_BYTES)
        self.tier = DiskTier(cache, self._files, IoThread("disk writer"), budget, queue)
        if budget < _MIN_USEFUL_BYTES and is_auto:
            self.tier.problem = f"no space is left in {folder}; make room, and restart to use it"
            log.warning("%s", self.tier.problem)
        self._restorer = Restorer(cache, self.tier, IoThread("disk reader"))

    async def wait_for_scan(self) -> None:
        """Waits briefly. If listing the folder takes longer, its blocks appear when it is done."""
        tier = self.tier
        listed = await _wait_until(lambda: tier.scanned, time.monotonic() + _SCAN_SECONDS)
        found = f"which has {len(tier.sizes):,} blocks" if listed else "which is still being listed"
        log.info("%s of disk for KV in %s, %s", format_size(tier.budget), self._files.folder, found)

    async def restore(self, hold: Hold) -> None:
        """Gives the hold what the disk can deliver in time."""
        done = asyncio.Event()
        # The timeout runs from the start of the read under way, so no hold waits for a hung disk.
        since = self._restorer.reader.busy_since or time.monotonic()
        self._restorer.restore(hold, done.set)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(since + _RESTORE_SECONDS - time.monotonic()):
                    await done.wait()
            if not done.is_set():
                self.tier.count_error(
                    DiskError("slow", f"reading took over {_RESTORE_SECONDS:g} s")
                )
        finally:
            self._restorer.leave(hold)

    async def free_space(self, size: int) -> bool:
        """Drops cached blocks to make room on a full disk. False if there were none to drop."""
        had_blocks = self.tier.free_space(size)
        await _wait_until(lambda: self.tier.idle, time.monotonic() + _FREE_SPACE_SECONDS)
        return had_blocks

    async def save(self, seconds: float) -> None:
        """Writes memory's blocks, the most useful first, so that being cut short loses little."""
        cache, tier, began = self._cache, self.tier, time.monotonic()
        await _wait_until(lambda: not cache.pinned_blocks, began + 1)  # for cancelled calls
        tier.queue_budget += cache.budget
        cache.make_room(cache.budget - cache.pinned_bytes)
        if await _wait_until(lambda: tier.idle, began + seconds):
            took = time.monotonic() - began
            log.info("%s blocks are on disk; saving took %.1f s", f"{len(tier.sizes):,}", took)
        else:
            left = format_size(tier.queued_bytes)
            log.warning("%s of KV was not saved in %g s; raise --drain-timeout", left, seconds)
