"""Content-addressed blocks within a byte budget. No I/O."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from store_svc.arena import Arena, Memory


class StoreFullError(Exception):
    """The blocks do not fit beside those that are pinned."""


class Block:
    __slots__ = (
        "checksums",
        "from_disk",
        "hash",
        "layers",
        "layers_in",
        "lent",
        "memory",
        "offset",
        "piece_bytes",
        "pins",
    )

    memory: memoryview
    offset: int | None

    def __init__(self, block_hash: bytes, layers: int, piece_bytes: int, arena: Arena) -> None:
        self.hash, self.layers, self.piece_bytes = block_hash, layers, piece_bytes
        self.offset, self.lent = None, 0
        arena.allocate(self, layers * piece_bytes)
        self.checksums = array("Q", bytes(8 * layers))
        self.layers_in = 0  # a bit for each layer that has arrived
        self.pins = 1
        self.from_disk = False

    @property
    def size(self) -> int:
        return len(self.memory)

    @property
    def complete(self) -> bool:
        return self.layers_in == (1 << self.layers) - 1

    def pieces(self, layers: range) -> memoryview:
        """A view that lasts while the block is pinned, until a new block makes the arena move."""
        return self.memory[layers.start * self.piece_bytes : layers.stop * self.piece_bytes]


def layer_bits(layers: range) -> int:
    return (1 << layers.stop) - (1 << layers.start)


def runs_of(bits: int) -> Iterator[range]:
    """The runs of layers whose bits are set."""
    while bits:
        lowest = bits & -bits
        carried = bits + lowest  # clears the lowest run, and sets the bit after it
        yield range(lowest.bit_length() - 1, (carried & -carried).bit_length() - 1)
        bits &= carried


class LowerTier(Protocol):
    """Where evicted blocks go. When it drops a block's last copy, it calls `announce`."""

    @property
    def sizes(self) -> Mapping[bytes, int]: ...
    def keep(self, block: Block) -> None: ...
    def forget(self, name: bytes) -> None: ...


class BlockCache:
    """The blocks in memory.

    A block counts against the budget from when it is created. Only complete blocks are visible to
    other requests, and only unpinned blocks are evicted, least recently used first.
    """

    def __init__(
        self,
        budget: int,
        on_change: Callable[[dict[bytes, bool]], None],
        memory: Memory | None = None,
    ) -> None:
        self.budget = budget
        self.visible: dict[bytes, Block] = {}
        self.used_bytes = self.pinned_bytes = self.pinned_blocks = self.evictions = 0
        self._unpinned: OrderedDict[bytes, Block] = OrderedDict()
        self._on_change = on_change
        self.arena = Arena(budget, memory)
        self.lower: LowerTier | None = None
        self.known_blocks = 0  # in either tier

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self.visible or bool(self.lower and block_hash in self.lower.sizes)

    def announce(self, changes: dict[bytes, bool]) -> None:
        """Reports blocks that the store has gained (True), or has lost from both tiers (False)."""
        self.known_blocks += 2 * sum(changes.values()) - len(changes)
        self._on_change(changes)

    def find(self, block_hash: bytes) -> Block | None:
        """The visible block with this hash, pinned for the caller."""
        if block := self.visible.get(block_hash):
            self.pin(block)
        return block

    def create(self, hashes: list[bytes], layers: int, piece_bytes: int) -> list[Block]:
        """An empty, pinned block for each hash. Raises StoreFullError unless all of them fit."""
        size = len(hashes) * layers * piece_bytes
        if self.pinned_bytes + size > self.budget:
            raise StoreFullError
        slack = self.arena.slack_bytes(layers * piece_bytes) if hashes else 0
        self.make_room(min(size + slack, self.budget - self.pinned_bytes))
        self.used_bytes += size
        self.pinned_bytes += size
        self.pinned_blocks += len(hashes)
        return [Block(name, layers, piece_bytes, self.arena) for name in hashes]

    def make_room(self, size: int) -> None:
        """Evicts until `size` more bytes fit the budget."""
        while self.used_bytes + size > self.budget:
            name, block = self._unpinned.popitem(last=False)
            self.used_bytes -= block.size
            self.evictions += 1
            if self.lower:
                self.lower.keep(block)
            else:
                self.arena.free(block.memory)
            del self.visible[name]
            if name not in self:
                self.announce({name: False})

    def restore(self, name: bytes, checksums: Sequence[int], data: bytes | memoryview) -> Block:
        """A complete, pinned block, from the lower tier's copy."""
        (block,) = self.create([name], len(checksums), len(data) // len(checksums))
        block.memory[:], block.checksums = data, array("Q", checksums)
        block.layers_in, block.from_disk = (1 << block.layers) - 1, True
        self._make_visible(block)
        return block

    def _make_visible(self, block: Block) -> None:
        if block.hash not in self:
            self.announce({block.hash: True})
        self.visible.setdefault(block.hash, block)

    def put(
        self, block: Block, layers: range, checksums: "array[int]", data: memoryview | None
    ) -> None:
        """Adds pieces to a block. Without `data`, a worker has written them to its slot.

        The first copy of a piece wins, and so does the first complete copy of a block.
        """
        if not (new := layer_bits(layers) & ~block.layers_in):
            return
        for run in runs_of(new):
            first, end = run.start - layers.start, run.stop - layers.start
            block.checksums[run.start : run.stop] = checksums[first:end]
            if data is not None:
                block.pieces(run)[:] = data[first * block.piece_bytes : end * block.piece_bytes]
        block.layers_in |= new
        if block.complete:
            self._make_visible(block)

    def pin(self, block: Block) -> None:
        block.pins += 1
        if block.pins == 1:
            del self._unpinned[block.hash]
            self.pinned_bytes += block.size
            self.pinned_blocks += 1

    def unpin(self, blocks: Iterable[Block | None]) -> None:
        # Unpin the last block first, so that a prefix is evicted after what follows it.
        for block in reversed([block for block in blocks if block]):
            block.pins -= 1
            if block.pins:
                continue
            self.pinned_bytes -= block.size
            self.pinned_blocks -= 1
            if self.visible.get(block.hash) is block:
                self._unpinned[block.hash] = block
            else:
                self._free(block)

    def discard(self, block_hash: bytes) -> None:
        """A pinned block becomes invisible now, and is freed with its last pin."""
        if self.lower:
            self.lower.forget(block_hash)
        if block := self.visible.pop(block_hash, None):
            self.announce({block_hash: False})
            if self._unpinned.pop(block_hash, None):
                self._free(block)

    def _free(self, block: Block) -> None:
        self.used_bytes -= block.size
        self.arena.free(block.memory)
