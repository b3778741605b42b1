"""The native copies between pages and a transport's memory, against the plain ones."""

import random
from array import array
from types import SimpleNamespace

import pytest
from xxhash import xxh3_64_intdigest

from common.engine.ops import _native
from common.kv.pieces import PieceSet
from common.worker.page_copies import PageCopies

LAYERS, TABLE = 4, [5, 0, 3]
KINDS = list(_native.KvKind.__members__.values())


def new_pages(heads, dim, kind):
    if kind == _native.KvKind.STATE:  # which is one head, of whole vectors
        heads, dim = 1, 16 * heads * dim
    return _native.Pages(LAYERS, 6, heads, dim, kind)


def filled_pages(*shape):
    """Pages whose table has random pieces, and the last three layers of those."""
    pages, rng = new_pages(*shape), random.Random(1)
    seeds = [rng.getrandbits(64) for _ in TABLE]
    pieces = PieceSet(range(3), range(1, LAYERS), seeds, len(pages.read([0], [0])))
    pages.write(*places(pieces), data := rng.randbytes(pieces.size))
    return pages, pieces, data


def places(pieces):
    layers, blocks = pieces.each_piece()
    return layers, [TABLE[block] for block in blocks]


def copies_of(pages, *, native):
    return PageCopies(pages if native else SimpleNamespace(read=pages.read, write=pages.write))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize("dim", [2, 6, 8, 16, 18, 34, 64, 80, 128])
def test_native_copies_give_the_same_bytes_and_checksums_as_xxhash(heads, dim, kind):
    pages, pieces, data = filled_pages(heads, dim, kind)
    memory, size = memoryview(bytearray(pieces.size + 1))[1:], pieces.piece_bytes  # unaligned
    checksums = PageCopies(pages).copy_out(TABLE, pieces, memory, pieces.end_to_end)
    assert memory == data
    seeds = [seed ^ layer for seed in pieces.seeds for layer in pieces.layers]
    expected = [xxh3_64_intdigest(data[n * size :][:size], seed) for n, seed in enumerate(seeds)]
    assert array("Q", checksums).tolist() == expected
    other = new_pages(heads, dim, kind)
    assert not PageCopies(other).copy_in(
        TABLE, pieces, memoryview(data), pieces.end_to_end, checksums
    )
    assert other.read(*places(pieces)) == data


@pytest.mark.parametrize("native", [True, False])
def test_corrupt_piece_is_reported_and_never_reaches_a_page(native):
    pages, pieces, data = filled_pages(3, 64, KINDS[0])
    memory = memoryview(bytearray(pieces.size))
    checksums = copies_of(pages, native=native).copy_out(TABLE, pieces, memory, pieces.end_to_end)
    memory[2 * pieces.run_bytes - 1] ^= 1
    other = new_pages(3, 64, KINDS[0])
    copy_in = copies_of(other, native=native).copy_in
    assert copy_in(TABLE, pieces, memory, pieces.end_to_end, checksums) == [1]
    assert not any(other.read([LAYERS - 1], [TABLE[1]]))
    assert other.read(*places(pieces)).endswith(data[2 * pieces.run_bytes :])


@pytest.mark.parametrize(
    ("first_layer", "page", "offset"),
    [(-1, 0, 0), (LAYERS, 0, 0), (0, -1, 0), (0, 6, 0), (0, 0, 1), (0, 0, (1 << 64) - 1)],
)
def test_native_copies_refuse_to_leave_the_pages_or_the_memory(first_layer, page, offset):
    pages = new_pages(1, 16, KINDS[0])
    memory = memoryview(bytearray(len(pages.read([0], [0]))))
    checksums = pages.copy_out(0, 1, [0], [0], [0], memory)
    arguments = first_layer, 1, [page], [first_layer % (1 << 64)], [offset], memory
    with pytest.raises(ValueError, match=r"no such|outside"):
        pages.copy_out(*arguments)
    with pytest.raises(ValueError, match=r"no such|outside"):
        pages.copy_in(*arguments, checksums)
