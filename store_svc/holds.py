"""A request's view of the cache: its hold, and the pushes and pulls that go through it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import and_

from common.kv.blocks import prefix_length
from store_svc.blocks import Block, BlockCache, StoreFullError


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

    def put(self, layer: int, index: int, piece: bytes | memoryview, checksum: int) -> None:
        block = self._blocks[index - self.indices.start]
        if layer < block.layers and len(piece) == block.piece_bytes:
            self._cache.put(block, layer, piece, checksum)

    def close(self) -> None:
        self.closed = True
        self._cache.unpin(self._blocks)


class Pull:
    """Hands out each wanted piece of a hold once, as it arrives."""

    def __init__(self, hold: Hold, blocks: range, layers: range, wake: Callable[[], None]) -> None:
        self._hold, self._layers, self._wake = hold, layers, wake
        wanted_layers = (1 << layers.stop) - (1 << layers.start)
        self.unsent = dict.fromkeys(blocks, wanted_layers)  # by block, a bit for each layer
        self._changed = set(blocks)
        hold.listeners.append(self._on_change)

    def _on_change(self, indices: Iterable[int]) -> None:
        self._changed.update(indices)
        self._wake()

    def take(self, max_bytes: int) -> list[tuple[int, int, Block]]:
        """About `max_bytes` of unsent pieces that have arrived, as (layer, index, block)."""
        pieces = []
        while self._changed and max_bytes > 0:
            index = self._changed.pop()
            if index not in self.unsent or (block := self._hold.blocks[index]) is None:
                continue
            ready = block.layers_in & self.unsent[index]
            while ready and max_bytes > 0:
                bit = ready & -ready
                pieces.append((bit.bit_length() - 1, index, block))
                ready ^= bit
                self.unsent[index] ^= bit
                max_bytes -= block.piece_bytes
            if ready:
                self._changed.add(index)
            elif not self.unsent[index]:
                del self.unsent[index]
        return pieces

    def close(self) -> None:
        self._hold.listeners.remove(self._on_change)
