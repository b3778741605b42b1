"""A request's view of the cache: its hold, and the pushes and pulls that go through it."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import and_
from typing import NamedTuple

from common.kv.blocks import prefix_length
from common.kv.frames import NO_SLOT, Arrival
from store_svc.blocks import Block, BlockCache, StoreFullError, layer_bits, runs_of


class Hold:
    """Pins a request's blocks, those still arriving included, until `release`."""

    def __init__(self, cache: BlockCache, hashes: list[bytes]) -> None:
        self._cache, self.hashes = cache, hashes
        self.stored_blocks = prefix_length(hashes, cache.visible.__contains__)
        self.blocks = [cache.find(block_hash) for block_hash in hashes]
        self.restored_blocks = 0  # how many of the stored blocks came from disk
        self.sealed = self.released = False
        self.listeners: list[Callable[[Iterable[int]], None]] = []
        # Each block's `layers_in`, and how many blocks have each value. With these, updating
        # `layers_committed` after a frame looks only at that frame's blocks.
        self._layer_masks = [block.layers_in if block else 0 for block in self.blocks]
        self._mask_counts = Counter(self._layer_masks)

    def layers_committed(self) -> int:
        """How many layers have arrived in every one of the request's blocks."""
        return reduce(and_, self._mask_counts).bit_count() if self._mask_counts else 0

    def _recount(self, index: int) -> None:
        block, before = self.blocks[index], self._layer_masks[index]
        now = self._layer_masks[index] = block.layers_in if block else 0
        self._mask_counts[now] += 1
        self._mask_counts[before] -= 1
        if not self._mask_counts[before]:
            del self._mask_counts[before]

    def attach(self, index: int, block: Block) -> None:
        self._cache.pin(block)
        self._cache.unpin([self.blocks[index]])
        self.blocks[index] = block
        self._recount(index)

    def extend_prefix(self) -> None:
        """Grows `stored_blocks` over any following blocks that have become visible."""
        while self.stored_blocks < len(self.hashes):
            if (block := self._cache.visible.get(self.hashes[self.stored_blocks])) is None:
                return
            self.attach(self.stored_blocks, block)
            self.stored_blocks += 1

    def notify(self, indices: Sequence[int]) -> None:
        """Tells the hold's pulls that these blocks have new pieces."""
        for index in set(indices):
            self._recount(index)
        for listener in self.listeners:
            listener(indices)

    def seal(self) -> None:
        """Nothing more will be pushed, so pulls stop waiting."""
        self.sealed = True
        self.notify(())

    def release(self) -> None:
        blocks, self.blocks = self.blocks, [None] * len(self.blocks)
        self._cache.unpin(blocks)
        self.released = True
        self.seal()


class Loan:
    """Blocks whose slots a worker was told of. They are neither freed nor moved until `close`."""

    def __init__(self, cache: BlockCache) -> None:
        self._cache, self._blocks = cache, dict[Block, int]()

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def slot_of(self, index: int, block: Block) -> int:
        assert block.offset is not None
        if block not in self._blocks:
            self._blocks[block] = index
            self._cache.pin(block)
            block.lent += 1
        return block.offset

    def close(self) -> None:
        for block in self._blocks:
            block.lent -= 1
        self._cache.unpin(sorted(self._blocks, key=self._blocks.__getitem__))


class Push:
    """Writes pieces into blocks. It pins them itself, so it may outlive its request's hold."""

    def __init__(
        self,
        cache: BlockCache,
        hold: Hold | None,
        first: int,
        hashes: list[bytes],
        shape: tuple[int, int],  # layers, and the bytes of a piece
    ) -> None:
        self._cache, self.shape = cache, shape
        self.request_key, self.closed = "", False
        self.indices = range(first, first + len(hashes))
        matches = hold and not hold.released and hold.hashes[first : self.indices.stop] == hashes
        self.hold = hold if matches else None
        found = [self._existing(*entry) for entry in zip(self.indices, hashes, strict=True)]
        try:
            new = [name for name, block in zip(hashes, found, strict=True) if block is None]
            created = iter(cache.create(new, *shape))
        except StoreFullError:
            cache.unpin(found)
            raise
        self._blocks = [block or next(created) for block in found]
        # A second writer could overwrite pieces whose checksums are the first one's.
        self._has_rival = any(
            block and not block.complete and (block.layers_in or block.lent) for block in found
        )
        if self.hold:
            for index, block in zip(self.indices, self._blocks, strict=True):
                self.hold.attach(index, block)
            self.hold.notify(self.indices)

    @property
    def complete(self) -> bool:
        return all(block.complete for block in self._blocks)

    def _existing(self, index: int, block_hash: bytes) -> Block | None:
        """Pins a complete copy of the block, or one that this request's earlier push began."""
        if block := self._cache.find(block_hash):
            return block
        if self.hold and (block := self.hold.blocks[index]) and not block.complete:
            self._cache.pin(block)
            return block
        return None

    def lend_slots(self, loan: Loan) -> list[int]:
        """Where a worker may write each block. Empty if it must send frames instead."""
        lacking = [block for block in self._blocks if not block.complete]
        if self._has_rival or any(
            block.offset is None or not self._fits(block) for block in lacking
        ):
            return []
        pairs = zip(self.indices, self._blocks, strict=True)
        return [NO_SLOT if block.complete else loan.slot_of(at, block) for at, block in pairs]

    def _fits(self, block: Block) -> bool:
        return (block.layers, block.piece_bytes) == self.shape

    def put(self, arrival: Arrival) -> None:
        layers, checksums, data = arrival.grid.layers, array("Q", arrival.checksums), arrival.data
        count, size = len(layers), len(layers) * self.shape[1]
        for nth, index in enumerate(arrival.grid.blocks):
            if self._fits(block := self._blocks[index - self.indices.start]):
                own = None if data is None else data[nth * size : (nth + 1) * size]
                self._cache.put(block, layers, checksums[nth * count : (nth + 1) * count], own)

    def close(self) -> None:
        self.closed = True
        self._cache.unpin(self._blocks)


class Run(NamedTuple):
    """Consecutive layers of one of a request's blocks."""

    position: int
    layers: range
    block: Block

    @property
    def checksums(self) -> bytes:
        return self.block.checksums[self.layers.start : self.layers.stop].tobytes()


class Pull:
    """Hands out each wanted piece of a hold once, as it arrives."""

    def __init__(self, hold: Hold, blocks: range, layers: range, wake: Callable[[], None]) -> None:
        self._hold, self._layers, self._wake = hold, layers, wake
        self.unsent = dict.fromkeys(blocks, layer_bits(layers))  # by block, a bit for each layer
        self._changed = set(blocks)
        hold.listeners.append(self._on_change)

    def _on_change(self, indices: Iterable[int]) -> None:
        self._changed.update(indices)
        self._wake()

    def take(self, max_bytes: int) -> list[Run]:
        """Unsent pieces that have arrived: at most `max_bytes` of them, or else one."""
        runs: list[Run] = []
        while self._changed:
            index = self._changed.pop()
            if index not in self.unsent or (block := self._hold.blocks[index]) is None:
                continue
            for ready in runs_of(block.layers_in & self.unsent[index]):
                if layers := ready[: max(max_bytes // block.piece_bytes, not runs)]:
                    runs.append(Run(index, layers, block))
                    self.unsent[index] ^= layer_bits(layers)
                    max_bytes -= len(layers) * block.piece_bytes
                if layers != ready:
                    self._changed.add(index)
                    return runs
            if not self.unsent[index]:
                del self.unsent[index]
        return runs

    def close(self) -> None:
        self._hold.listeners.remove(self._on_change)
