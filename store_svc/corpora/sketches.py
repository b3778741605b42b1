"""The index that spares a search from reading every vector: one bit for each dimension.

A bit says on which side of the model's mean vector a window lies. Plain signs would say little of
a model such as E5, all of whose vectors point in much the same direction.

A graph or clustering index would depend on the order in which passages were added. This one is a
function of the vectors alone, and it is read a segment at a time, so it needs little memory.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

# A segment has the passages of this many consecutive numbers. It is made again when one changes.
SEGMENT_PASSAGES = 256

# A segment's passages' numbers; the index of each one's first window; and [word][window] of signs.
Segment = tuple[bytes, bytes, bytes]

_NUMBER, _FIRST, _WORD = np.dtype("<i8"), np.dtype("<i4"), np.dtype("<u8")
_CENTRE = np.dtype("<f4")


def unpack(passages: Sequence[bytes], dimensions: int) -> tuple[NDArray[np.int8], NDArray[np.intp]]:
    """These passages' vectors as one matrix, and the row at which each passage starts."""
    vectors = np.frombuffer(b"".join(passages), np.int8).reshape(-1, dimensions)
    return vectors, np.cumsum([0, *map(len, passages[:-1])]) // dimensions


def _signs(vectors: NDArray[np.int8], centre: bytes) -> NDArray[np.uint64]:
    squares = np.einsum("wd,wd->w", vectors, vectors, dtype=np.int32)
    lengths = np.sqrt(squares.astype(np.float32))[:, None]
    packed = np.packbits(vectors > lengths * np.frombuffer(centre, _CENTRE), axis=1)
    return np.pad(packed, ((0, 0), (0, -packed.shape[1] % _WORD.itemsize))).view(_WORD)


def make_segment(passages: Sequence[tuple[int, bytes]], centre: bytes) -> Segment:
    """`passages` are numbers, each with its vectors."""
    numbers, data = zip(*passages, strict=True)
    vectors, firsts = unpack(data, len(centre) // _CENTRE.itemsize)
    return (
        np.array(numbers, _NUMBER).tobytes(),
        firsts.astype(_FIRST).tobytes(),
        _signs(vectors, centre).T.tobytes(),
    )


def distances(
    segments: Iterable[Segment], query: NDArray[np.int8], centre: bytes
) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """Every passage's number, and the fewest signs in which one of its windows differs."""
    wanted = _signs(query[None], centre).T
    numbers, nearest = [np.empty(0, np.int64)], [np.empty(0, np.int32)]
    for own_numbers, firsts, signs in segments:
        words = np.frombuffer(signs, _WORD).reshape(len(wanted), -1)
        differing = np.bitwise_count(words ^ wanted).sum(0, np.uint16)
        numbers.append(np.frombuffer(own_numbers, _NUMBER))
        nearest.append(np.minimum.reduceat(differing, np.frombuffer(firsts, _FIRST)))
    return np.concatenate(numbers), np.concatenate(nearest, dtype=np.int32)
