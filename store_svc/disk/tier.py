"""Which blocks are on disk, and which wait to be written. A `BatchRunner` does the I/O."""

import logging
import time
from collections import Counter, OrderedDict
from functools import partial
from typing import Any

from store_svc.blocks import Block, BlockCache
from store_svc.disk.files import BlockContents, BlockFiles, DiskError, file_size
from store_svc.disk.io_thread import BATCH_BYTES, BATCH_JOBS, BatchRunner, Job

log = logging.getLogger(__name__)

_SECTOR_BYTES = 4096
_WARNING_SECONDS = 60.0


def size_on_disk(size: int) -> int:
    return max(1, -(-size // _SECTOR_BYTES)) * _SECTOR_BYTES


class DiskTier:
    """Takes the blocks that `cache` evicts, and evicts them in the same order.

    A block is listed in `sizes`, and counts against the budget, from when it is queued. Files are
    removed before any more are written, so the folder never outgrows the budget either.
    """

    def __init__(
        self,
        cache: BlockCache,
        files: BlockFiles,
        writer: BatchRunner,
        budget: int,
        queue_budget: int,
    ) -> None:
        self._cache, self._files, self._writer = cache, files, writer
        self.budget, self.queue_budget = budget, queue_budget
        self._limit = budget  # below the budget while the file system is short of room
        self.sizes: OrderedDict[bytes, int] = OrderedDict()  # file sizes, oldest first
        self.used_bytes = self.queued_bytes = 0
        self.counters: Counter[str] = Counter()
        # Blocks that are being read. One whose file is dropped or replaced meanwhile is taken out.
        self.reading: set[bytes] = set()
        self._queued: OrderedDict[bytes, tuple[Block, int]] = OrderedDict()  # with their mtimes
        self._in_flight: dict[bytes, Block] = {}
        # Changes to files that wait for the writer: a new mtime, or None to remove the file.
        self._file_updates: dict[bytes, int | None] = {}
        self._last_mtime_ns = 0
        self._next_warning: dict[str, float] = {}
        self.scanned = False
        self.problem = ""  # why the last write failed
        cache.lower = self
        writer.start([files.scan], self._on_scanned)

    @property
    def idle(self) -> bool:
        return self._writer.busy_since is None

    def keep(self, block: Block) -> None:
        """Takes over an evicted block's memory. Rather than wait for room, it drops blocks."""
        name, size = block.hash, file_size(block)
        self._last_mtime_ns = max(self._last_mtime_ns + 1, time.time_ns())
        if block.from_disk and name in self.sizes:
            self._cache.arena.free(block.memory)
            self._mark_used(name)
        elif size_on_disk(size) > self.budget:
            self._cache.arena.free(block.memory)
        else:
            self._unlist(name)  # a recomputed block replaces its old file, which may be bad
            self.sizes[name], self._queued[name] = size, (block, self._last_mtime_ns)
            self.used_bytes += size_on_disk(size)
            self.queued_bytes += block.size
            self._trim()
        self._write_next()

    def _mark_used(self, name: bytes) -> None:
        self.sizes.move_to_end(name)
        if name in self._queued:
            self._queued[name] = self._queued.pop(name)[0], self._last_mtime_ns
        else:
            self._file_updates[name] = self._last_mtime_ns

    def forget(self, name: bytes) -> None:
        if not self.scanned:
            self._file_updates[name] = None
        self._drop(name)
        self._write_next()

    def free_space(self, size: int) -> bool:
        """Drops the oldest `size` bytes, and grows back only slowly. False if it was empty."""
        had_blocks, self._limit = bool(self.sizes), max(0, self.used_bytes - size)
        while self.used_bytes > self._limit:
            self._drop(next(iter(self.sizes)))
            self.counters["disk_evictions"] += 1
        self._write_next()
        return had_blocks

    def _drop(self, name: bytes) -> None:
        if self._unlist(name) and name not in self._cache.visible:
            self._cache.announce({name: False})

    def _unlist(self, name: bytes) -> bool:
        """Cancels the block's write, or has its file removed. False if it was not listed."""
        if (size := self.sizes.pop(name, None)) is None:
            return False
        self.used_bytes -= size_on_disk(size)
        self.reading.discard(name)
        self._in_flight.pop(name, None)
        if queued := self._queued.pop(name, None):
            self._release(queued[0])
        else:
            self._file_updates[name] = None
        return True

    def _release(self, block: Block) -> None:
        self.queued_bytes -= block.size
        self._cache.arena.free(block.memory)

    def _trim(self) -> None:
        """Keeps to both budgets. The newest block always stays, so a full disk is tried again."""
        while self.used_bytes > self._limit and len(self.sizes) > 1:
            self._drop(next(iter(self.sizes)))
            self.counters["disk_evictions"] += 1
        while self.queued_bytes > self.queue_budget and len(self._queued) > 1:
            self._drop(next(iter(self._queued)))
            self.counters["disk_skipped_blocks"] += 1

    def read_job(self, name: bytes) -> Job:
        """A job that reads the block. Its result counts only if `name` is still in `reading`."""
        self.reading.add(name)
        block = self._queued[name][0] if name in self._queued else self._in_flight.get(name)
        if block is None:
            return partial(self._files.read, name, self.sizes[name])
        return partial(BlockContents, block.checksums, bytes(block.memory))

    def count_error(self, error: DiskError) -> None:
        self.counters[f"disk_errors.{error.cause}"] += 1
        if (now := time.monotonic()) >= self._next_warning.get(error.cause, now):
            self._next_warning[error.cause] = now + _WARNING_SECONDS
            log.warning("%s: %s; such blocks will be recomputed", self._files.folder, error)

    def _cannot_write(self, error: DiskError) -> str:
        return f"cannot write to {self._files.folder}: {error}; KV that leaves memory is lost"

    def _on_scanned(self, results: list[Any]) -> None:
        (found,) = results
        if isinstance(found, DiskError):
            self.count_error(found)
            self.problem = self._cannot_write(found)
            found = OrderedDict()
        # A block that was evicted or discarded during the scan makes its old file stale.
        for name in [*self.sizes, *self._file_updates]:
            if found.pop(name, None) is not None:
                self._file_updates[name] = None
        self.used_bytes += sum(map(size_on_disk, found.values()))
        self._cache.announce({name: True for name in found if name not in self._cache.visible})
        found.update(self.sizes)
        self.sizes, self.scanned = found, True
        self._trim()
        if self.used_bytes > self.budget:  # the one file that is left is over the whole budget
            self._drop(next(iter(self.sizes)))
        self._write_next()

    def _write_next(self) -> None:
        if not self.idle:
            return
        jobs: list[Job] = []
        touched: list[bytes | None] = []  # for each update, the block, or None for a removal
        while self._file_updates and len(jobs) < BATCH_JOBS:
            name, mtime = self._file_updates.popitem()
            files = self._files
            jobs.append(partial(files.touch, name, mtime) if mtime else partial(files.remove, name))
            touched.append(name if mtime else None)
        blocks, size = [], 0
        # Newest first: a chain is evicted from its end, and its start is worth the most.
        while self._queued and len(jobs) < BATCH_JOBS and size < BATCH_BYTES:
            name, (block, mtime) = self._queued.popitem()
            jobs.append(partial(self._files.write, block, mtime))
            self._in_flight[name] = block
            blocks.append(block)
            size += block.size
        if jobs:
            self._writer.start(jobs, partial(self._on_written, touched, blocks))

    def _on_written(
        self, touched: list[bytes | None], blocks: list[Block], results: list[Any]
    ) -> None:
        for name, error in zip(touched, results, strict=False):
            if error:
                self.count_error(error)
                if name and name not in self._queued:
                    self._drop(name)
        full = False
        for block, error in zip(blocks, results[len(touched) :], strict=True):
            self._release(block)
            listed = self._in_flight.pop(block.hash, None)
            self.problem = self._cannot_write(error) if error else ""
            if error:
                self.count_error(error)
                full |= error.cause == "full"
                if listed:
                    self._drop(block.hash)
            else:
                self.counters["disk_written_blocks"] += 1
                self._limit = min(self.budget, self._limit + size_on_disk(block.size) // 8)
        if full:  # evict an eighth, or old blocks would keep new ones out for ever
            queued = sum(size_on_disk(self.sizes[name]) for name in self._queued)
            self._limit = (self.used_bytes - queued) * 7 // 8
            self._trim()
        self._write_next()
