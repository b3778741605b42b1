"""Memory for blocks, in huge pages and reused: page faults would cost half of a store's time."""

import mmap
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

_CHUNK_BYTES = 32 << 20


class SlotOwner(Protocol):
    """Whatever has a slot. If the arena moves the slot's bytes, it sets `memory` again."""

    memory: memoryview
    offset: int | None  # the slot's place in the memory that workers share, if it is there
    lent: int  # how many workers know that place, and so forbid a move


class Extent(NamedTuple):
    """A chunk's memory. It is given back when the last view of it goes."""

    view: memoryview
    offset: int | None = None


class Memory(Protocol):
    """Where an arena gets its chunks."""

    def map(self, size: int) -> Extent: ...
    def touch(self, extent: Extent) -> None: ...

    def trim(self, extent: Extent, end: int) -> None:
        """Gives back the pages from `end` on."""


def _map(size: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # only some systems have huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


class PrivateMemory:
    def map(self, size: int) -> Extent:
        return Extent(memoryview(_map(size)))

    def touch(self, extent: Extent) -> None:
        starts = extent.view[:: mmap.PAGESIZE]
        starts[:] = bytes(len(starts))

    def trim(self, extent: Extent, end: int) -> None:
        assert isinstance(extent.view.obj, mmap.mmap)
        extent.view.obj.madvise(mmap.MADV_DONTNEED, end)


@dataclass(eq=False)
class _Chunk:
    free_slots: list[memoryview]
    offsets: dict[int, int]  # in shared memory, by the id of the slot
    owners: dict[int, SlotOwner] = field(default_factory=dict)  # by the id of their slot

    @property
    def is_lent(self) -> bool:
        return any(owner.lent for owner in self.owners.values())


class Arena:
    """Cuts chunks into slots of each block size that is asked for.

    Before the arena maps a chunk, it compacts the blocks of other sizes and unmaps the chunks that
    this empties. So it never grows past what is allocated plus `slack_bytes`, except that a
    chunk stays where it is while a worker is copying to or from it.
    """

    def __init__(self, budget: int, memory: Memory | None = None) -> None:
        self._budget, self._memory = budget, memory or PrivateMemory()
        self._chunk_bytes = max(1, min(_CHUNK_BYTES, budget // 16))
        self._prefaulted: list[Extent] = []  # not yet cut into slots
        self._chunks: dict[int, _Chunk] = {}  # by the id of what their slots are views of
        self._with_room: dict[int, dict[_Chunk, None]] = {}  # by the size of their slots
        self._free_slots, self._used_slots = Counter[int](), Counter[int]()

    def prefault_chunks(self) -> Iterator[None]:
        """Maps the budget and touches its pages. Yields after each chunk, to allow a stop."""
        for _ in range(self._budget // self._chunk_bytes):
            extent = self._memory.map(self._chunk_bytes)
            self._memory.touch(extent)
            self._prefaulted.append(extent)
            yield

    def slack_bytes(self, size: int) -> int:
        """The most memory that can be mapped and unused once a slot of `size` is allocated.

        Where slots have several sizes, each size may have one chunk that is partly empty.
        """
        sizes = {size, *+self._used_slots}
        return len(sizes) * self._chunk_bytes if len(sizes) > 1 else 0

    def allocate(self, owner: SlotOwner, size: int) -> None:
        """Sets `owner.memory` to a slot of `size` bytes."""
        if not self._free_slots[size]:
            self._grow(size)
        self._assign_slot(owner, size)
        self._used_slots[size] += 1

    def free(self, slot: memoryview) -> None:
        chunk, size = self._chunks[id(slot.obj)], len(slot)
        del chunk.owners[id(slot)]
        chunk.free_slots.append(slot)
        self._with_room[size][chunk] = None
        self._free_slots[size] += 1
        self._used_slots[size] -= 1

    def _assign_slot(self, owner: SlotOwner, size: int) -> None:
        chunk = next(reversed(self._with_room[size]))
        owner.memory = slot = chunk.free_slots.pop()
        owner.offset, chunk.owners[id(slot)] = chunk.offsets.get(id(slot)), owner
        self._free_slots[size] -= 1
        if not chunk.free_slots:
            del self._with_room[size][chunk]

    def _grow(self, size: int) -> None:
        # A large block is mapped alone, since cutting would waste too much of each chunk.
        slots = 1 if size > self._chunk_bytes // 8 else self._chunk_bytes // size
        if slots > 1 and self._prefaulted:
            extent = self._prefaulted.pop()
            # Release the pages after the last slot, which no budget accounts for.
            if (end := -(-slots * size // mmap.PAGESIZE) * mmap.PAGESIZE) < len(extent.view):
                self._memory.trim(extent, end)
        else:
            self._unmap(slots * size)
            all_slots = self._free_slots + self._used_slots
            mapped = sum(slot_size * count for slot_size, count in all_slots.items())
            if (fit := (self._budget - mapped) // size) > 0:  # the last chunk ends with the budget
                slots = min(slots, fit)
            extent = self._memory.map(slots * size)
        whole, start = extent
        places = range(0, slots * size, size)[::-1]
        free = [whole[at : at + size] for at in places]
        pairs = zip(free, places, strict=True)
        offsets = {} if start is None else {id(slot): start + at for slot, at in pairs}
        chunk = self._chunks[id(whole.obj)] = _Chunk(free, offsets)
        self._with_room.setdefault(size, {})[chunk] = None
        self._free_slots[size] += slots

    def _unmap(self, wanted: int) -> None:
        """Unmaps `wanted` bytes, or as many as compacting the slots can set free."""
        while wanted > 0 and self._prefaulted:
            wanted -= len(self._prefaulted.pop().view)
        for size, chunks in self._with_room.items():
            while wanted > 0 and (movable := [chunk for chunk in chunks if not chunk.is_lent]):
                emptiest = min(movable, key=lambda chunk: len(chunk.owners))
                slots = len(emptiest.free_slots) + len(emptiest.owners)
                if slots > self._free_slots[size]:
                    break
                self._evacuate(emptiest, size)
                wanted -= slots * size

    def _evacuate(self, chunk: _Chunk, size: int) -> None:
        """Moves a chunk's blocks to other chunks.

        The chunk is unmapped when its last view goes, so a disk write from one may still finish.
        """
        del self._with_room[size][chunk], self._chunks[id(chunk.free_slots[0].obj)]
        self._free_slots[size] -= len(chunk.free_slots)
        for owner in chunk.owners.values():
            contents = owner.memory
            self._assign_slot(owner, size)
            owner.memory[:] = contents
