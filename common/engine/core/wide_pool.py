"""A page pool for flash-attn, which finds KV in runs of 256 tokens.

A wide page is 16 adjacent pages. A sequence is given whole ones, so block `b` is always at place
`b % 16` of one, after the blocks that come before it. Sequences share a wide page only when all
of it is theirs. Other cached blocks are copied into a sequence's own.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

from common.kv.blocks import BLOCK_TOKENS

WIDE_PAGES = 16
WIDE_TOKENS = WIDE_PAGES * BLOCK_TOKENS

CopyPages = Callable[[int, int, int], None]  # the first source, the first target, and how many


class WidePool:
    def __init__(self, size: int, copy: CopyPages | None) -> None:
        """Without `copy`, only whole wide pages are reused."""
        count, self._copy = size // WIDE_PAGES, copy
        self.size, self.run = count * WIDE_PAGES, 1 if copy else WIDE_PAGES
        self.cached: dict[bytes, dict[int, None]] = {}  # block hash to every page that has it
        self.changes: dict[bytes, bool] = {}
        # The rest are by wide page. Each use of any of its pages counts.
        self._hashes: list[list[bytes]] = [[] for _ in range(count)]
        self._uses = [0] * count
        self._free = OrderedDict.fromkeys(range(count))  # in the order of reuse: empty ones first
        self._empty, self.peak = count, 0

    @property
    def pinned(self) -> int:
        return self.size - len(self._free) * WIDE_PAGES

    @property
    def used(self) -> int:
        return self.size - self._empty * WIDE_PAGES

    def acquire_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        return self._pin(self._find(hashes))

    def reserve(
        self, hashes: Sequence[bytes], blocks: int, spare: int
    ) -> tuple[list[int], int] | None:
        found = self._find(hashes)
        shared = len(found) - len(found) % WIDE_PAGES
        pages = self._pin(found[:shared])
        # Move the blocks to be copied to the end of the eviction order. They are not pinned,
        # because this sequence may need the whole pool.
        self.release(self._pin(found[shared:]))
        if not self.grow(pages, blocks, spare):
            self.release(pages)
            return None
        return pages, shared + self.adopt(pages, shared, hashes[shared:])

    def grow(self, pages: list[int], blocks: int, spare: int = 0) -> bool:
        lacking = -((len(pages) - blocks) // WIDE_PAGES)
        if lacking * WIDE_PAGES + spare > len(self._free) * WIDE_PAGES:
            return False
        for _ in range(lacking):
            wide = next(iter(self._free))
            self._evict(wide)
            del self._free[wide]
            self._uses[wide], self._empty = WIDE_PAGES, self._empty - 1
            pages += range(wide * WIDE_PAGES, (wide + 1) * WIDE_PAGES)
        self.peak = max(self.peak, self.pinned)
        return True

    def adopt(self, pages: list[int], first: int, hashes: Sequence[bytes]) -> int:
        found, done = self._find(hashes), 0
        while done < len(found):
            block = first + done
            run = found[done : done + WIDE_PAGES - block % WIDE_PAGES]
            if len(run) == WIDE_PAGES:
                self.release(pages[block : block + WIDE_PAGES])
                pages[block : block + WIDE_PAGES] = self._pin(run)
            elif self._copy:
                self._copy(run[0], pages[block], len(run))
                for at in range(len(run)):
                    self.publish(pages[block + at], hashes[done + at])
                # Drop an unused source that was copied whole, as each turn of a chat leaves one.
                source, place = divmod(run[-1], WIDE_PAGES)
                if source in self._free and len(self._hashes[source]) == place + 1:
                    self._evict(source)
            else:
                break
            done += len(run)
        return done

    def publish(self, page: int, block_hash: bytes) -> None:
        """Every copy counts, since each is evicted with the rest of its wide page."""
        hashes = self._hashes[page // WIDE_PAGES]
        assert len(hashes) == page % WIDE_PAGES, "blocks are published in order"
        hashes.append(block_hash)
        if block_hash not in self.cached:
            self.cached[block_hash], self.changes[block_hash] = {}, True
        self.cached[block_hash][page] = None

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._uses[wide := page // WIDE_PAGES] -= 1
            if self._uses[wide] == 0:
                self._free[wide] = None
                if not self._hashes[wide]:
                    self._free.move_to_end(wide, last=False)
                    self._empty += 1

    def _find(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached prefix's pages. Each 16 come from the wide page that has the last of them."""
        pages = [next(iter(self.cached[own])) for own in takewhile(self.cached.get, hashes)]
        for at in range(len(pages) - 1, 0, -1):
            if pages[at] % WIDE_PAGES:
                pages[at - 1] = pages[at] - 1
        return pages

    def _pin(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._free.pop(page // WIDE_PAGES, None)
            self._uses[page // WIDE_PAGES] += 1
        return pages

    def _evict(self, wide: int) -> None:
        """Forgets the blocks in a free wide page."""
        hashes, self._hashes[wide] = self._hashes[wide], []
        for page, block_hash in enumerate(hashes, wide * WIDE_PAGES):
            del self.cached[block_hash][page]
            if not self.cached[block_hash]:
                del self.cached[block_hash]
                self.changes[block_hash] = False
        self._free.move_to_end(wide, last=False)
        self._empty += bool(hashes)
