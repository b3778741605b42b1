"""Pieces go between the device's pages and a transport's memory, with their checksums."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from common.engine.ops._native import Copiers, StagedPieces
from common.engine.ops.cuda.pages import DevicePages, DeviceStates
from common.kv.layout import KvLayout, StateLayout
from common.kv.pieces import MAX_SOURCE_BYTES, PieceSet, source_of
from common.worker.page_copies import PageCopies
from tests.gpu.devices import ON_CARD, ChosenDevice

TABLE = [19, 3, 30, 7]
KINDS = [
    (DevicePages, KvLayout(3, 2, 64, "bfloat16")),
    (DevicePages, KvLayout(3, 2, 64, "int8")),
    (DeviceStates, StateLayout(3, 101)),  # not a whole number of words
    (DeviceStates, StateLayout(3, 70_000)),  # large enough for several threads
]

on_a_card = pytest.mark.skipif(not ON_CARD, reason="only a card queues its work")


def filled(kind, layout, seed):
    pages = kind(layout, 32, ChosenDevice())
    data = random.Random(seed).randbytes(32 * layout.block_bytes)
    pages.write([0, 1, 2] * 32, sorted([*range(32)] * 3), data)
    return pages


def block(pages, page, layers=(1, 2)):
    return pages.read(list(layers), [page] * len(layers))


@pytest.mark.parametrize("damaged", [[], [0], [2], [0, 2, 3]])
@pytest.mark.parametrize(("kind", "layout"), KINDS)
def test_sound_blocks_arrive_and_a_damaged_one_leaves_its_page_as_it_was(
    kind, layout, damaged, monkeypatch
):
    monkeypatch.setattr("common.engine.ops.cuda.transfers._copiers", lambda: Copiers(3))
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


def test_more_than_the_buffers_hold_comes_back_as_it_went():
    layout = KvLayout(1, 8, 128, "bfloat16")
    count = MAX_SOURCE_BYTES // layout.piece_bytes + 3
    pages, places = DevicePages(layout, count, ChosenDevice()), ([0] * count, [*range(count)][::-1])
    pages.write(*places, data := random.Random(0).randbytes(count * layout.piece_bytes))
    assert pages.read(*places) == data


@pytest.mark.parametrize(("place", "offset"), [(2, 0), (-1, 0), (0, 1025)])
def test_piece_outside_either_memory_is_refused(place, offset):
    staged = StagedPieces(torch.zeros(2048, dtype=torch.uint8).numpy(), 1024, Copiers(2))
    memory = memoryview(bytearray(2048))
    checksums = staged.copy_out(0, 1, [1], [0], [1024], memory)
    with pytest.raises(ValueError, match=r"no such piece|outside the memory"):
        staged.copy_out(0, 1, [place], [0], [offset], memory)
    with pytest.raises(ValueError, match=r"no such piece|outside the memory"):
        staged.copy_in(0, 1, [place], [0], [offset], memory, checksums)


@on_a_card
@pytest.mark.parametrize("writes", [1, 11])
def test_step_sees_every_write_although_the_side_stream_is_behind(writes):
    pages = DeviceStates(StateLayout(1, 100), 16, device := ChosenDevice())
    values = torch.rand(writes, 100)
    pages.write([0], [0], bytes(400))  # loading a kernel would wait for the card
    pages.layers[0, :writes].clone()
    with device.on_side_stream():
        torch.cuda._sleep(200_000_000)
    for page, own in enumerate(values):
        pages.write([0], [page], own.numpy().tobytes())
    assert pages.layers[0, :writes].clone().cpu().equal(values)


@on_a_card
def test_another_thread_may_write_while_a_graph_is_captured():
    pages = DeviceStates(StateLayout(1, 100), 2, device := ChosenDevice())
    data, count = torch.rand(100).numpy().tobytes(), torch.zeros(1, device=device.where)
    with ThreadPoolExecutor(1) as other:

        def queue():
            count.add_(1)
            other.submit(pages.write, [0], [1], data).result()

        device.capture(queue)()
    assert (count.item(), pages.read([0], [1])) == (2, data)
