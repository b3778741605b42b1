"""Pieces, gathered into frames for the wire."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from xxhash import xxh3_64_intdigest

from kvrelay.v1.store_pb2 import Frame

# Python's gRPC moves about 1 GB/s in messages of this size, and an eighth of that at 12 KiB.
MIN_FRAME_BYTES = 512 << 10
MAX_FRAME_BYTES = 1 << 20

T = TypeVar("T")


def checksum(piece: bytes | memoryview, block_hash: bytes, layer: int) -> int:
    """A piece's checksum. It covers the block and layer too, so a misplaced piece also fails."""
    return xxh3_64_intdigest(piece, int.from_bytes(block_hash[:8], "little") ^ layer)


def in_frames(pieces: Sequence[T], piece_bytes: int) -> Iterator[Sequence[T]]:
    step = max(1, MAX_FRAME_BYTES // piece_bytes)
    return (pieces[first : first + step] for first in range(0, len(pieces), step))


def split_pieces(data: bytes | memoryview, count: int) -> list[memoryview]:
    view, size = memoryview(data), len(data) // max(count, 1)
    return [view[index * size : (index + 1) * size] for index in range(count)]


def fill_frame(
    frame: Frame, layers: list[int], blocks: list[int], data: bytes, hashes: Sequence[bytes]
) -> Frame:
    pieces = zip(split_pieces(data, len(layers)), blocks, layers, strict=True)
    frame.checksums.extend(
        [checksum(piece, hashes[block], layer) for piece, block, layer in pieces]
    )
    frame.layers.extend(layers)
    frame.blocks.extend(blocks)
    frame.data = data
    return frame


def is_well_formed(frame: Frame, data: bytes, blocks: range, layers: int, piece_bytes: int) -> bool:
    """Whether a frame's lists and data agree in length, and its indices are in range.

    The caller passes `frame.data` as `data`, because protobuf copies that field on every read.
    """
    count = len(frame.layers)
    return (
        count == len(frame.blocks) == len(frame.checksums)
        and len(data) == count * piece_bytes
        and all(block in blocks for block in frame.blocks)
        and all(0 <= layer < layers for layer in frame.layers)
    )
