"""Memory for blocks, in huge pages and reused: page faults would cost half of a store's time."""

import mmap
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

_CHUNK_BYTES = 32 << 20


class Occupant(Protocol):
    """The arena may move its bytes, and then gives it another `memory`."""

    memory: memoryview


def _map(size: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # only some systems have it
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


@dataclass(eq=False)
class _Chunk:
    spare: list[memoryview]
    occupants: dict[int, Occupant] = field(default_factory=dict)  # by the id of their slot


class Arena:
    """Cuts chunks into slots of each block size that is asked for.

    Before it maps a chunk, it packs the blocks of other sizes and unmaps the chunks that this
    empties. So it never grows past what is lent plus `slack_bytes`.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._chunk_bytes = max(1, min(_CHUNK_BYTES, budget // 16))
        self._uncut: list[mmap.mmap] = []
        self._chunks: dict[object, _Chunk] = {}  # by their mapping
        self._with_room: dict[int, dict[_Chunk, None]] = {}  # by the size of their slots
        self._spare_slots, self._lent_slots = Counter[int](), Counter[int]()

    def touch_chunks(self) -> Iterator[None]:
        for _ in range(self._budget // self._chunk_bytes):
            mapping = _map(self._chunk_bytes)
            starts = memoryview(mapping)[:: mmap.PAGESIZE]
            starts[:] = bytes(len(starts))
            self._uncut.append(mapping)
            yield

    def slack_bytes(self, size: int) -> int:
        """With `size` lent too. Of several sizes, each may have a chunk that is partly empty."""
        sizes = {size, *+self._lent_slots}
        return len(sizes) * self._chunk_bytes if len(sizes) > 1 else 0

    def lend(self, occupant: Occupant, size: int) -> None:
        """Sets its `memory`."""
        if not self._spare_slots[size]:
            self._grow(size)
        self._seat(occupant, size)
        self._lent_slots[size] += 1

    def give_back(self, slot: memoryview) -> None:
        chunk, size = self._chunks[slot.obj], len(slot)
        del chunk.occupants[id(slot)]
        chunk.spare.append(slot)
        self._with_room[size][chunk] = None
        self._spare_slots[size] += 1
        self._lent_slots[size] -= 1

    def _seat(self, occupant: Occupant, size: int) -> None:
        chunk = next(reversed(self._with_room[size]))
        occupant.memory = slot = chunk.spare.pop()
        chunk.occupants[id(slot)] = occupant
        self._spare_slots[size] -= 1
        if not chunk.spare:
            del self._with_room[size][chunk]

    def _grow(self, size: int) -> None:
        # A large block is mapped alone, since cutting would waste too much of each chunk.
        slots = 1 if size > self._chunk_bytes // 8 else self._chunk_bytes // size
        if slots > 1 and self._uncut:
            mapping = self._uncut.pop()
            # What is left over after the last slot would otherwise be taken from no budget.
            if (end := -(-slots * size // mmap.PAGESIZE) * mmap.PAGESIZE) < len(mapping):
                mapping.madvise(mmap.MADV_DONTNEED, end)
        else:
            self._unmap(slots * size)
            cut = sum(own * n for own, n in (self._spare_slots + self._lent_slots).items())
            if (fit := (self._budget - cut) // size) > 0:  # the last chunk ends with the budget
                slots = min(slots, fit)
            mapping = _map(slots * size)
        whole = memoryview(mapping)
        chunk = _Chunk([whole[at * size : (at + 1) * size] for at in reversed(range(slots))])
        self._chunks[mapping] = chunk
        self._with_room.setdefault(size, {})[chunk] = None
        self._spare_slots[size] += slots

    def _unmap(self, wanted: int) -> None:
        """As many bytes, if so many are spare."""
        while wanted > 0 and self._uncut:
            wanted -= len(self._uncut.pop())
        for size, chunks in self._with_room.items():
            while wanted > 0 and chunks:
                emptiest = min(chunks, key=lambda chunk: len(chunk.occupants))
                slots = len(emptiest.spare) + len(emptiest.occupants)
                if slots > self._spare_slots[size]:
                    break
                self._vacate(emptiest, size)
                wanted -= slots * size

    def _vacate(self, chunk: _Chunk, size: int) -> None:
        """It is unmapped with its last view, so a thread that is writing one to disk may go on."""
        del self._with_room[size][chunk], self._chunks[chunk.spare[0].obj]
        self._spare_slots[size] -= len(chunk.spare)
        for occupant in chunk.occupants.values():
            contents = occupant.memory
            self._seat(occupant, size)
            occupant.memory[:] = contents
