"""Sets of pieces, their checksums, and the two copies that every transfer is made of."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

from xxhash import xxh3_64_intdigest

CHECKSUM_BYTES = 8
# The most that a sink is given at once, unless one piece is larger. A job's pages are locked while
# that much is copied.
MAX_COPY_BYTES = 8 << 20
# The same for a source. Each copy from a GPU first waits for the card, so fewer are much faster.
MAX_SOURCE_BYTES = 32 << 20


def seed_of(block_hash: bytes) -> int:
    return int.from_bytes(block_hash[:8], "little")


def checksum(piece: bytes | memoryview, block_hash: bytes, layer: int) -> int:
    """A piece's checksum. It covers the block and layer too, so a misplaced piece also fails."""
    return xxh3_64_intdigest(piece, seed_of(block_hash) ^ layer)


def split_pieces(data: bytes | memoryview, count: int) -> list[memoryview]:
    view, size = memoryview(data), len(data) // max(count, 1)
    return [view[index * size : (index + 1) * size] for index in range(count)]


@dataclass(frozen=True, slots=True)
class Grid:
    """The same layers of several blocks. Its pieces are in order of block, then of layer."""

    blocks: Sequence[int]
    layers: range

    def __len__(self) -> int:
        return len(self.blocks) * len(self.layers)

    def each_piece(self) -> tuple[list[int], list[int]]:
        """Each piece's layer, and each piece's block."""
        blocks: list[int] = []
        for block in self.blocks:
            blocks += [block] * len(self.layers)
        return list(self.layers) * len(self.blocks), blocks

    def split(self, most_pieces: int) -> Iterator["Grid"]:
        """Grids of at most so many pieces, but of at least one."""
        most_pieces = max(1, most_pieces)
        for first_layer in range(0, len(self.layers), most_pieces):
            layers = self.layers[first_layer : first_layer + most_pieces]
            step = most_pieces // len(layers)
            for first in range(0, len(self.blocks), step):
                yield Grid(self.blocks[first : first + step], layers)


@dataclass(frozen=True, slots=True)
class PieceSet(Grid):
    """A grid, with what it takes to copy and checksum it."""

    seeds: Sequence[int]  # one for each block
    piece_bytes: int

    @property
    def run_bytes(self) -> int:
        """The size of one block's pieces."""
        return len(self.layers) * self.piece_bytes

    @property
    def size(self) -> int:
        return len(self.blocks) * self.run_bytes

    @property
    def end_to_end(self) -> range:
        """Each block's offset in a buffer that holds just these pieces."""
        return range(0, self.size, self.run_bytes)

    def in_slots(self, slots: Sequence[int]) -> list[int]:
        """Each block's offset in an arena, where its slot has all its layers."""
        skipped = self.layers.start * self.piece_bytes
        return [slot + skipped for slot in slots]


# Both take memory, and the offset in it at which each block's pieces begin. Other processes may be
# writing to that memory, so both checksum a copy of their own. Any thread may call them.
# A source copies pieces there, and returns their checksums.
Source = Callable[[PieceSet, memoryview, Sequence[int]], bytes]
# A sink copies pieces from there, and returns the blocks that did not match the checksums.
Sink = Callable[[PieceSet, memoryview, Sequence[int], bytes], list[int]]

# These take each piece's layer and each piece's block. The bytes are the pieces, end to end.
ReadPieces = Callable[[list[int], list[int]], bytes]
WritePieces = Callable[[list[int], list[int], bytes], None]


def _checksums(pieces: PieceSet, data: bytes) -> bytes:
    mixed = [seed ^ layer for seed in pieces.seeds for layer in pieces.layers]
    return array("Q", map(xxh3_64_intdigest, split_pieces(data, len(mixed)), mixed)).tobytes()


def source_of(read: ReadPieces) -> Source:
    def source(pieces: PieceSet, memory: memoryview, offsets: Sequence[int]) -> bytes:
        data = read(*pieces.each_piece())
        for offset, run in zip(offsets, split_pieces(data, len(offsets)), strict=True):
            memory[offset : offset + len(run)] = run
        return _checksums(pieces, data)

    return source


def sink_of(write: WritePieces) -> Sink:
    """`write` gets only pieces that match their checksums."""

    def sink(
        pieces: PieceSet, memory: memoryview, offsets: Sequence[int], checksums: bytes
    ) -> list[int]:
        count, size = len(offsets), pieces.run_bytes
        data = b"".join([memory[offset : offset + size] for offset in offsets])
        if (found := _checksums(pieces, data)) == checksums:
            write(*pieces.each_piece(), data)
            return []
        pairs = zip(split_pieces(found, count), split_pieces(checksums, count), strict=True)
        are_sound = [own == given for own, given in pairs]
        if sound := list(compress(pieces.blocks, are_sound)):
            data = b"".join(compress(split_pieces(data, count), are_sound))
            write(*Grid(sound, pieces.layers).each_piece(), data)
        return [block for block in pieces.blocks if block not in sound]

    return sink
