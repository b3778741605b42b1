"""Which pages are in use, and which blocks the others still hold."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol


class Pool(Protocol):
    size: int
    run: int  # cached blocks can be reused only in whole runs of this many
    peak: int  # of `pinned`
    changes: dict[bytes, bool]  # blocks cached (True) or evicted since the loop last took these

    @property
    def cached(self) -> Mapping[bytes, object]: ...
    @property
    def pinned(self) -> int: ...
    @property
    def used(self) -> int: ...

    def acquire_prefix(self, hashes: Iterable[bytes]) -> list[int]: ...

    def reserve(
        self, hashes: Sequence[bytes], blocks: int, spare: int
    ) -> tuple[list[int], int] | None:
        """Pages for `blocks` blocks, and how many of `hashes`, from the first, they already hold.

        Returns None if that would not leave `spare` pages free.
        """

    def grow(self, pages: list[int], blocks: int, spare: int = 0) -> bool:
        """Adds to `pages` until there are at least `blocks`, if that leaves `spare` free."""

    def adopt(self, pages: list[int], first: int, hashes: Sequence[bytes]) -> int:
        """Puts cached blocks in `pages` from `first` on, and returns how many."""

    def publish(self, page: int, block_hash: bytes) -> None: ...
    def release(self, pages: list[int]) -> None: ...


class PagePool:
    run = 1

    def __init__(self, size: int) -> None:
        self.size = size
        self.cached: dict[bytes, int] = {}  # block hash to page; only computed blocks
        self.changes: dict[bytes, bool] = {}
        self._hashes: list[bytes | None] = [None] * size
        self._users = [0] * size
        # Pages with no user, in the order in which they will be reused: empty ones first.
        self._free = OrderedDict.fromkeys(range(size))
        self._empty = size
        self.peak = 0

    @property
    def pinned(self) -> int:
        return self.size - len(self._free)

    @property
    def available(self) -> int:
        return len(self._free)

    @property
    def used(self) -> int:
        """Pages that are pinned or hold a cached block."""
        return self.size - self._empty

    def acquire_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of as many of these blocks, from the first, as are cached."""
        pages = []
        for block_hash in hashes:
            page = self.cached.get(block_hash)
            if page is None:
                break
            self._free.pop(page, None)
            self._users[page] += 1
            pages.append(page)
        return pages

    def reserve(
        self, hashes: Sequence[bytes], blocks: int, spare: int
    ) -> tuple[list[int], int] | None:
        cached = len(pages := self.acquire_prefix(hashes))
        if self.grow(pages, blocks, spare):
            return pages, cached
        self.release(pages)
        return None

    def grow(self, pages: list[int], blocks: int, spare: int = 0) -> bool:
        if (lacking := blocks - len(pages)) + spare > len(self._free):
            return False
        pages += self.allocate(lacking) or []
        return True

    def adopt(self, pages: list[int], first: int, hashes: Sequence[bytes]) -> int:
        cached = self.acquire_prefix(hashes)
        self.release(pages[first : first + len(cached)])
        pages[first : first + len(cached)] = cached
        return len(cached)

    def allocate(self, count: int) -> list[int] | None:
        """Returns None, and takes nothing, unless there are `count` free pages."""
        if count > len(self._free):
            return None
        pages = [self._free.popitem(last=False)[0] for _ in range(count)]
        self.peak = max(self.peak, self.pinned)
        for page in pages:
            self._users[page] = 1
            if (evicted := self._hashes[page]) is None:
                self._empty -= 1
            else:
                self._hashes[page] = None
                del self.cached[evicted]
                self.changes[evicted] = False
        return pages

    def publish(self, page: int, block_hash: bytes) -> None:
        """Offers a computed block to other requests. The first copy wins."""
        if block_hash not in self.cached:
            self.cached[block_hash] = page
            self._hashes[page] = block_hash
            self.changes[block_hash] = True

    def release(self, pages: list[int]) -> None:
        # Last block first, so that a prefix outlives what follows it.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page] == 0:
                self._free[page] = None
                if self._hashes[page] is None:
                    self._free.move_to_end(page, last=False)
                    self._empty += 1
