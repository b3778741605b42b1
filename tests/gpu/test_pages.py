"""Wide pages, their tables, the attention that reads them, and their way to the wire."""

import random
from contextlib import contextmanager

import pytest
import torch

from common.engine.core.chunk import ScheduledChunk
from common.engine.ops.cuda.batch import upload_batch
from common.engine.ops.cuda.pages import DevicePages
from common.kv.layout import KvLayout
from tests.engine.decoders import load_decoder, random_tokens
from tests.gpu.devices import ChosenDevice, cuda_ops, pages_of

LAYOUT = KvLayout(3, 2, 64, "bfloat16")


def test_tables_and_lengths_are_as_flash_attn_asks():
    chunks = [
        ScheduledChunk([7], 256, pages_of(4, 2), 1),
        ScheduledChunk([7], 3, pages_of(9, 8, 6), 1),  # with room to grow
        ScheduledChunk([7] * 19, 494, pages_of(4, 1, 3), 1),
        ScheduledChunk([7], 0, pages_of(5), 1),
    ]
    batch = upload_batch(chunks, True, ChosenDevice())
    streams, prompts = batch.calls
    assert batch.positions.tolist() == [256, 3, *range(494, 513), 0]
    assert batch.slots.tolist() == [2 * 256, 9 * 256 + 3, *range(494, 512), 3 * 256, 5 * 256]
    assert (streams.rows, prompts.rows) == (slice(0, 2), slice(2, 22))
    assert (streams.table.tolist(), streams.lengths.tolist()) == ([[4, 2, 0], [9, 0, 0]], [257, 4])
    assert prompts.table.tolist() == [[4, 1, 3], [5, 0, 0]]
    assert (prompts.query_starts.tolist(), prompts.key_starts.tolist()) == (
        [0, 19, 20],
        [0, 513, 514],
    )
    for call in batch.calls:
        for tensor in (call.table, call.lengths, call.query_starts, call.key_starts):
            assert tensor.dtype == torch.int32 and tensor.is_contiguous()


@pytest.mark.parametrize("pages", [[1, 2], [0, 2]])
def test_pages_that_are_not_a_wide_page_are_refused(pages):
    with pytest.raises(ValueError, match="whole wide pages"):
        upload_batch([ScheduledChunk([7], 16, pages, 1)], True, ChosenDevice())


def test_a_piece_lands_where_flash_attn_looks_for_it():
    pages = DevicePages(LAYOUT, 40, ChosenDevice())
    piece = torch.randn(2, 2, 16, 64).bfloat16()  # [k or v][kv head][token][dimension]
    pages.write([1], [16 + 3], piece.view(torch.uint8).numpy().tobytes())
    for stored, sent in zip(pages.layers[1].heads.chunk(2, dim=2), piece, strict=True):
        assert stored.shape == (3, 256, 2, 64) and stored.stride(3) == 1
        assert all(stride % 8 == 0 for stride in stored.stride()[:3])  # for 16-byte loads
        assert stored[1, 48:64].cpu().equal(sent.transpose(0, 1))
        assert stored.count_nonzero() == sent.count_nonzero()


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_more_than_a_frame_comes_back_as_it_went_and_copies_take_every_layer(dtype):
    layout = KvLayout(3, 2, 64, dtype)
    pages = DevicePages(layout, 128, ChosenDevice())
    places = [(layer, page) for layer in range(3) for page in range(128)]
    random.Random(0).shuffle(places)
    layers, numbers = map(list, zip(*places, strict=True))
    pages.write(layers, numbers, data := random.Random(1).randbytes(128 * layout.block_bytes))
    assert len(data) > 1 << 20
    assert pages.read(layers, numbers) == data
    assert pages.read([], []) == b""

    def blocks(*numbers):
        return [pages.read([0, 1, 2], [number] * 3) for number in numbers]

    expected = blocks(33, 2, 3, 36)
    pages.copy(2, 34, 2)
    assert blocks(33, 34, 35, 36) == expected
    with pytest.raises(ValueError):
        pages.read([0], [128])


class Watched(ChosenDevice):
    def __init__(self):
        self.waits, self.arrived = [], None
        super().__init__()

    def record_event(self):
        event = super().record_event()
        wait = event.synchronize
        event.synchronize = lambda: (self.waits.append(event), wait())
        return event

    def upload_aside(self, staged, target):
        self.arrived = super().upload_aside(staged, target)
        return self.arrived

    @contextmanager
    def on_side_stream(self, after=()):
        self.after = [event for event in after if event is not self.arrived]
        with super().on_side_stream(after):
            yield


def test_transfer_waits_for_its_own_layer_and_the_engine_stays_a_layer_ahead(llama):
    decoder, marks = load_decoder(llama, cuda_ops(device := Watched())), []
    waits = device.waits
    for layer in decoder.forward([ScheduledChunk(random_tokens(30), 0, pages_of(1, 0), 0)]):
        waits.clear()
        decoder.ops.run()
        marks.append(decoder.pages.stored[layer].ended)
        assert len(waits) == 1 and (layer == 0 or waits[0] is marks[-2])
        first = decoder.pages.read([0], [16])
        assert device.after == marks[:1] and any(first)
        decoder.pages.write([layer], [17], first)
        assert device.after == marks[-1:]
    assert len(set(marks)) == 3


def test_transfer_of_an_earlier_steps_pages_does_not_wait_for_this_step(llama):
    decoder = load_decoder(llama, cuda_ops(device := Watched()))
    for start in (0, 32):
        for _ in decoder.forward([ScheduledChunk(random_tokens(32), start, pages_of(1), 0)]):
            decoder.ops.run()
    for pages, waits in (([16, 17], 0), ([17, 18], 1), ([19, 20], 1), ([20, 21], 0)):
        decoder.pages.write([2, 2], pages, decoder.pages.read([2, 2], pages))
        assert len(device.after) == waits
        decoder.pages.read([2, 2], pages)
        assert len(device.after) == waits


def test_write_waits_for_a_step_queued_ahead_only_in_the_wide_pages_that_it_stores_in():
    pages, piece = DevicePages(LAYOUT, 32, device := Watched()), bytes(LAYOUT.piece_bytes)
    pages.note_step_ahead([17])
    pages.write([0], [31], piece)
    assert len(device.after) == 1
    pages.write([0], [15], piece)
    assert device.after == []
