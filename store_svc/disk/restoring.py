"""Brings a hold's blocks back from disk, before the hold says how many it has."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from common.kv.blocks import prefix_length
from store_svc.blocks import BlockCache, StoreFullError
from store_svc.disk.files import BlockContents, DiskError
from store_svc.disk.io_thread import BATCH_BYTES, BATCH_JOBS, BatchRunner
from store_svc.disk.tier import DiskTier
from store_svc.holds import Hold


class Restorer:
    """Reads a batch for each waiting hold in turn, so a prefix that they share is read once.

    A read claims nothing in the cache until it has ended, so a hold can stop waiting at any time.
    """

    def __init__(self, cache: BlockCache, disk: DiskTier, reader: BatchRunner) -> None:
        self._cache, self._disk, self.reader = cache, disk, reader
        self._waiting: OrderedDict[Hold, Callable[[], None]] = OrderedDict()

    def restore(self, hold: Hold, done: Callable[[], None]) -> None:
        """Calls `done` when `hold.stored_blocks` can grow no more."""
        if not self._next_names(hold):
            return done()
        # Restoring evicts other blocks to disk. Mark the hold's own as recently used first, so that
        # those do not displace them there.
        prefix = hold.hashes[: prefix_length(hold.hashes, self._cache.__contains__)]
        for name in reversed(prefix[hold.stored_blocks :]):
            if name in self._disk.sizes:
                self._disk.sizes.move_to_end(name)
        self._waiting[hold] = done
        self._read_next()

    def leave(self, hold: Hold) -> None:
        """Ends the hold's wait, with the blocks that it has by now."""
        if done := self._waiting.pop(hold, None):
            done()

    def _next_names(self, hold: Hold) -> list[bytes]:
        """The next batch of the hold's prefix that is on disk and not in memory."""
        hold.extend_prefix()
        names, size = dict[bytes, None](), 0
        for name in hold.hashes[hold.stored_blocks : hold.stored_blocks + BATCH_JOBS]:
            if name not in self._disk.sizes or name in self._cache.visible:
                break
            names[name] = None
            size += self._disk.sizes[name]
            if size >= BATCH_BYTES:
                break
        return list(names)

    def _read_next(self) -> None:
        while self._waiting and self.reader.busy_since is None:
            hold = next(iter(self._waiting))
            self._waiting.move_to_end(hold)
            if names := self._next_names(hold):
                jobs = [self._disk.read_job(name) for name in names]
                self.reader.start(jobs, partial(self._on_read, hold, names))
            else:
                self.leave(hold)

    def _on_read(self, hold: Hold, names: list[bytes], results: list[Any]) -> None:
        still_listed, self._disk.reading = self._disk.reading, set()
        contents = {}
        for name, result in zip(names, results, strict=True):
            if name in still_listed and isinstance(result, DiskError):
                self._disk.count_error(result)
                self._disk.forget(name)
            elif name in still_listed:
                contents[name] = result
        if hold in self._waiting:
            try:
                self._install(hold, contents)
            except StoreFullError:
                self.leave(hold)
        self._read_next()

    def _install(self, hold: Hold, read: dict[bytes, BlockContents]) -> None:
        hold.extend_prefix()
        while hold.stored_blocks < len(hold.hashes):
            name = hold.hashes[hold.stored_blocks]
            if (contents := read.pop(name, None)) is None:
                return
            block = self._cache.restore(name, contents.checksums, contents.data)
            hold.restored_blocks += 1
            hold.extend_prefix()
            self._cache.unpin([block])
