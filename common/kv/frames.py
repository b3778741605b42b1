"""The messages that carry or name pieces.

Protobuf would copy a frame's data three times on its way out and twice on its way in. So this puts
the data into a message's bytes, and finds it there, by hand. The bytes are the same either way.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from common.kv.pieces import CHECKSUM_BYTES, MAX_COPY_BYTES, Grid
from kvrelay.v1 import store_pb2 as pb

# A message costs Python's gRPC about as much as a MiB of data does. From 4 MiB on, though, malloc
# maps new pages for each copy: see keep_freed_memory.
MAX_FRAME_BYTES = 3 << 20
MAX_PLACED_BYTES = MAX_COPY_BYTES  # the most that one message of a pull names in an arena
NO_SLOT = -1

Carrier = TypeVar("Carrier", pb.PushRequest, pb.PullResponse)

_LENGTH_DELIMITED = 2  # protobuf's wire type for bytes, messages and packed lists
_DATA_TAG = pb.Frame.DATA_FIELD_NUMBER << 3 | _LENGTH_DELIMITED


class MalformedError(Exception):
    """A message's lists and data disagree in length, or it names pieces that were not expected."""


class Arrival(NamedTuple):
    grid: Grid
    checksums: bytes
    data: memoryview | None = None  # the pieces, end to end; None if they are in the arena
    slots: Sequence[int] = ()


class Expected(NamedTuple):
    blocks: range
    layers: range
    piece_bytes: int

    def check(self, grid: Grid) -> None:
        blocks, layers = self.blocks, self.layers
        if not (
            grid
            and blocks.start <= min(grid.blocks) <= max(grid.blocks) < blocks.stop
            and layers.start <= grid.layers.start < grid.layers.stop <= layers.stop
        ):
            raise MalformedError


def _varint(number: int) -> bytes:
    low, high = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + _varint(high) if high else bytes([low])


def _field_at(raw: bytes, tag_at: int) -> tuple[int, int]:
    """Where the contents of a length-delimited field begin and end."""
    length = 0
    for nth, byte in enumerate(raw[tag_at + 1 : tag_at + 6]):
        length |= (byte & 0x7F) << 7 * nth
        if byte < 0x80:
            return tag_at + nth + 2, tag_at + nth + 2 + length
    return len(raw) + 1, len(raw) + 1


def _frame_tag(carrier: type[Carrier]) -> int:
    return carrier.FRAME_FIELD_NUMBER << 3 | _LENGTH_DELIMITED


def encode_frame(
    carrier: type[Carrier], grids: Iterable[Grid], checksums: bytes, data: Sequence[memoryview]
) -> bytes:
    """A serialised message with a frame of these grids' pieces. `data` is copied once."""
    frame = pb.Frame(checksums=array("Q", checksums))
    for grid in grids:
        layers, blocks = grid.each_piece()
        frame.layers.extend(layers)
        frame.blocks.extend(blocks)
    size = sum(map(len, data))
    head = frame.SerializeToString() + bytes([_DATA_TAG]) + _varint(size)
    return b"".join([bytes([_frame_tag(carrier)]), _varint(len(head) + size), head, *data])


def decode(carrier: type[Carrier], raw: bytes) -> tuple[Carrier, memoryview]:
    """A message, and its frame's data. That is a view of `raw` if it comes last, as is usual."""
    try:
        return _decode(carrier, raw)
    except DecodeError as error:
        raise MalformedError from error


def _decode(carrier: type[Carrier], raw: bytes) -> tuple[Carrier, memoryview]:
    if raw and raw[0] == _frame_tag(carrier):
        first, end = _field_at(raw, 0)
        at = first
        while at < end == len(raw) and raw[at] & 0x87 == _LENGTH_DELIMITED:
            contents, following = _field_at(raw, at)
            if raw[at] == _DATA_TAG and following == end:
                return carrier(frame=pb.Frame.FromString(raw[first:at])), memoryview(raw)[contents:]
            at = following
    message = carrier.FromString(raw)
    return message, memoryview(message.frame.data)


def grids_of(runs: Iterable[tuple[int, range]]) -> Iterator[Grid]:
    """Joins neighbours that have the same layers. A run is a block and some layers of it."""
    for layers, alike in groupby(runs, lambda run: run[1]):
        yield Grid([block for block, _ in alike], layers)


def grids_in(layers: list[int], blocks: list[int]) -> Iterator[Grid]:
    """The grids that a list of pieces is made of, in its order."""
    places = np.array(blocks) * (1 << 32) + layers  # these go up by one within a run
    edges = [0, *(np.flatnonzero(places[1:] - places[:-1] != 1) + 1).tolist(), len(layers)]
    bounds = pairwise(edges if layers else ())
    return grids_of((blocks[at], range(layers[at], layers[at] + end - at)) for at, end in bounds)


def in_frame(frame: pb.Frame, data: memoryview, expected: Expected) -> list[Arrival]:
    layers, blocks = frame.layers[:], frame.blocks[:]
    count, size = len(layers), expected.piece_bytes
    if not (count == len(blocks) == len(frame.checksums) and len(data) == count * size):
        raise MalformedError
    arrivals, first, checksums = [], 0, array("Q", frame.checksums[:])
    for grid in grids_in(layers, blocks):
        expected.check(grid)
        end = first + len(grid)
        own = checksums[first:end].tobytes()
        arrivals.append(Arrival(grid, own, data[first * size : end * size]))
        first = end
    return arrivals


def describe_placed(grid: Grid, checksums: bytes, slots: Sequence[int] = ()) -> pb.PlacedPieces:
    return pb.PlacedPieces(
        blocks=grid.blocks,
        first_layer=grid.layers.start,
        end_layer=grid.layers.stop,
        checksums=checksums,
        slots=slots,
    )


def in_arena(placed: pb.PlacedPieces, expected: Expected) -> Arrival:
    grid = Grid(placed.blocks[:], range(placed.first_layer, placed.end_layer))
    expected.check(grid)
    if len(checksums := placed.checksums) != CHECKSUM_BYTES * len(grid):
        raise MalformedError
    return Arrival(grid, checksums, slots=placed.slots[:])
