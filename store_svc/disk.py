"""Which blocks are on disk, and which wait to be written. A lane does the I/O."""

import logging
import time
from collections import Counter, OrderedDict
from functools import partial
from typing import Any

from store_svc.block_files import BlockFiles, Contents, DiskError, file_size
from store_svc.blocks import Block, BlockCache
from store_svc.lane import BATCH_BYTES, BATCH_JOBS, Job, Lane

log = logging.getLogger(__name__)

_SECTOR_BYTES = 4096
_WARNING_SECONDS = 60.0


def footprint(size: int) -> int:
    return max(1, -(-size // _SECTOR_BYTES)) * _SECTOR_BYTES


class DiskTier:
    """Takes the blocks that `cache` evicts, and evicts them in the same order.

    A block is listed in `sizes`, and counts against the budget, from when it is queued. Files are
    removed before any more are written, so the folder never outgrows the budget either.
    """

    def __init__(
        self, cache: BlockCache, files: BlockFiles, writer: Lane, budget: int, queue_budget: int
    ) -> None:
        self._cache, self._files, self._writer = cache, files, writer
        self.budget, self.queue_budget = budget, queue_budget
        self._limit = budget  # lower while the file system has less room than that
        self.sizes: OrderedDict[bytes, int] = OrderedDict()  # of files, oldest first
        self.used_bytes = self.queued_bytes = 0
        self.counters: Counter[str] = Counter()
        self.reading: set[bytes] = set()  # a name leaves this if its file goes in mid-read
        self._queued: OrderedDict[bytes, tuple[Block, int]] = OrderedDict()  # with its stamp
        self._writing: dict[bytes, Block] = {}
        self._chores: dict[bytes, int | None] = {}  # a file's new stamp, or None to remove it
        self._stamp = 0
        self._warned: dict[str, float] = {}
        self.scanned = False
        self.problem = ""  # why the last write failed
        cache.lower = self
        writer.start([files.scan], self._on_scanned)

    @property
    def idle(self) -> bool:
        return self._writer.busy_since is None

    def keep(self, block: Block) -> None:
        """Takes over an evicted block's memory. It never waits: with no room, a block is lost."""
        name, size = block.hash, file_size(block)
        self._stamp = max(self._stamp + 1, time.time_ns())
        if block.from_disk and name in self.sizes:
            self._cache.arena.give_back(block.memory)
            self._renew(name)
        elif footprint(size) > self.budget:
            self._cache.arena.give_back(block.memory)
        else:
            self._unlist(name)  # it was computed again, maybe because its old file is bad
            self.sizes[name], self._queued[name] = size, (block, self._stamp)
            self.used_bytes += footprint(size)
            self.queued_bytes += block.size
            self._trim()
        self._write_next()

    def _renew(self, name: bytes) -> None:
        self.sizes.move_to_end(name)
        if name in self._queued:
            self._queued[name] = self._queued.pop(name)[0], self._stamp
        else:
            self._chores[name] = self._stamp

    def forget(self, name: bytes) -> None:
        if not self.scanned:
            self._chores[name] = None
        self._drop(name)
        self._write_next()

    def give_way(self, size: int) -> bool:
        """Drops so much of what is oldest, and is slow to grow back. False if it has nothing."""
        had, self._limit = bool(self.sizes), max(0, self.used_bytes - size)
        while self.used_bytes > self._limit:
            self._drop(next(iter(self.sizes)))
            self.counters["disk_evictions"] += 1
        self._write_next()
        return had

    def _drop(self, name: bytes) -> None:
        if self._unlist(name) and name not in self._cache.visible:
            self._cache.announce({name: False})

    def _unlist(self, name: bytes) -> bool:
        if (size := self.sizes.pop(name, None)) is None:
            return False
        self.used_bytes -= footprint(size)
        self.reading.discard(name)
        self._writing.pop(name, None)
        if queued := self._queued.pop(name, None):
            self._release(queued[0])
        else:
            self._chores[name] = None
        return True

    def _release(self, block: Block) -> None:
        self.queued_bytes -= block.size
        self._cache.arena.give_back(block.memory)

    def _trim(self) -> None:
        """The newest block always stays, so a disk that was full is tried again."""
        while self.used_bytes > self._limit and len(self.sizes) > 1:
            self._drop(next(iter(self.sizes)))
            self.counters["disk_evictions"] += 1
        while self.queued_bytes > self.queue_budget and len(self._queued) > 1:
            self._drop(next(iter(self._queued)))
            self.counters["disk_skipped_blocks"] += 1

    def read_job(self, name: bytes) -> Job:
        """Its result is good only if `name` is still in `reading` by then."""
        self.reading.add(name)
        block = self._queued[name][0] if name in self._queued else self._writing.get(name)
        if block is None:
            return partial(self._files.read, name, self.sizes[name])
        return partial(Contents, block.checksums, bytes(block.memory))

    def count(self, error: DiskError) -> None:
        self.counters[f"disk_errors.{error.cause}"] += 1
        if (now := time.monotonic()) >= self._warned.get(error.cause, now):
            self._warned[error.cause] = now + _WARNING_SECONDS
            log.warning("%s: %s; such blocks will be recomputed", self._files.folder, error)

    def _cannot_write(self, error: DiskError) -> str:
        return f"cannot write to {self._files.folder}: {error}; KV that leaves memory is lost"

    def _on_scanned(self, results: list[Any]) -> None:
        (found,) = results
        if isinstance(found, DiskError):
            self.count(found)
            self.problem = self._cannot_write(found)
            found = OrderedDict()
        for name in [*self.sizes, *self._chores]:
            if found.pop(name, None) is not None:
                self._chores[name] = None
        self.used_bytes += sum(map(footprint, found.values()))
        self._cache.announce({name: True for name in found if name not in self._cache.visible})
        found.update(self.sizes)
        self.sizes, self.scanned = found, True
        self._trim()
        if self.used_bytes > self.budget:  # one file, from a start with a larger budget
            self._drop(next(iter(self.sizes)))
        self._write_next()

    def _write_next(self) -> None:
        if not self.idle:
            return
        jobs: list[Job] = []
        touched: list[bytes | None] = []
        while self._chores and len(jobs) < BATCH_JOBS:
            name, stamp = self._chores.popitem()
            files = self._files
            jobs.append(partial(files.touch, name, stamp) if stamp else partial(files.remove, name))
            touched.append(name if stamp else None)
        blocks, size = [], 0
        # Newest first: a chain is evicted from its end, and its start is worth the most.
        while self._queued and len(jobs) < BATCH_JOBS and size < BATCH_BYTES:
            name, (block, stamp) = self._queued.popitem()
            jobs.append(partial(self._files.write, block, stamp))
            self._writing[name] = block
            blocks.append(block)
            size += block.size
        if jobs:
            self._writer.start(jobs, partial(self._on_written, touched, blocks))

    def _on_written(
        self, touched: list[bytes | None], blocks: list[Block], results: list[Any]
    ) -> None:
        for name, error in zip(touched, results, strict=False):
            if error:
                self.count(error)
                if name and name not in self._queued:
                    self._drop(name)
        full = False
        for block, error in zip(blocks, results[len(touched) :], strict=True):
            self._release(block)
            listed = self._writing.pop(block.hash, None)
            self.problem = self._cannot_write(error) if error else ""
            if error:
                self.count(error)
                full |= error.cause == "full"
                if listed:
                    self._drop(block.hash)
            else:
                self.counters["disk_written_blocks"] += 1
                self._limit = min(self.budget, self._limit + footprint(block.size) // 8)
        if full:  # make room, or old blocks would keep new ones out for ever
            queued = sum(footprint(self.sizes[name]) for name in self._queued)
            self._limit = (self.used_bytes - queued) * 7 // 8
            self._trim()
        self._write_next()
