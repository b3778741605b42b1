"""Pieces go between the device's pages and a transport's memory, with their checksums."""

import random

import pytest

from common.engine.ops.cuda.pages import DevicePages, DeviceStates
from common.kv.layout import KvLayout, StateLayout
from common.kv.pieces import MAX_COPY_BYTES, PieceSet, source_of
from common.worker.page_copies import PageCopies
from tests.gpu.devices import ChosenDevice

TABLE = [19, 3, 30, 7]
KINDS = [
    (DevicePages, KvLayout(3, 2, 64, "bfloat16")),
    (DevicePages, KvLayout(3, 2, 64, "int8")),
    (DeviceStates, StateLayout(3, 100)),
]


def filled(kind, layout, seed):
    pages = kind(layout, 32, ChosenDevice())
    data = random.Random(seed).randbytes(32 * layout.block_bytes)
    pages.write([0, 1, 2] * 32, sorted([*range(32)] * 3), data)
    return pages


def block(pages, page, layers=(1, 2)):
    return pages.read(list(layers), [page] * len(layers))


@pytest.mark.parametrize("damaged", [[], [0], [2], [0, 2, 3]])
@pytest.mark.parametrize(("kind", "layout"), KINDS)
@pytest.mark.parametrize("thread_bytes", [1, 1 << 20])
def test_sound_blocks_arrive_and_a_damaged_one_leaves_its_page_as_it_was(
    kind, layout, damaged, thread_bytes, monkeypatch
):
    monkeypatch.setattr("common.engine.ops.cuda.transfers._THREAD_BYTES", thread_bytes)
    giver, taker, before = (filled(kind, layout, seed) for seed in (0, 1, 1))
    pieces = PieceSet([0, 2, 3], range(1, 3), [11, 12, 13], layout.piece_bytes)
    offsets = [at * (pieces.run_bytes + 8) for at in (2, 0, 1)]
    memory, expected = (memoryview(bytearray(pieces.size + 24)) for _ in range(2))
    assert giver.can_copy()
    checksums = PageCopies(giver).copy_out(TABLE, pieces, memory, offsets)
    in_python = source_of(lambda layers, blocks: giver.read(layers, [TABLE[at] for at in blocks]))
    assert (checksums, memory) == (in_python(pieces, expected, offsets), expected)

    for number in damaged:
        memory[offsets[pieces.blocks.index(number)] + layout.piece_bytes + 5] ^= 1
    assert PageCopies(taker).copy_in(TABLE, pieces, memory, offsets, checksums) == damaged
    for number, page in enumerate(TABLE):
        has_arrived = number in pieces.blocks and number not in damaged
        assert block(taker, page) == block(giver if has_arrived else before, page)
        assert block(taker, page, [0]) == block(before, page, [0])


def test_more_than_the_pinned_buffer_holds_comes_back_as_it_went():
    layout = KvLayout(1, 8, 128, "bfloat16")
    count = MAX_COPY_BYTES // layout.piece_bytes + 3
    pages, places = DevicePages(layout, count, ChosenDevice()), ([0] * count, [*range(count)][::-1])
    pages.write(*places, data := random.Random(0).randbytes(count * layout.piece_bytes))
    assert pages.read(*places) == data
