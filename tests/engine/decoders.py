"""Decoders built from a model's folder, and ways to drive them without an engine."""

import random

import numpy as np

from common.engine.core.chunk import ScheduledChunk
from common.engine.ops._native import runnable_kernels
from common.engine.ops.native import NativeOps
from common.engine.runner.decoder import Capacity, Decoder
from common.engine.runner.stored_model import open_model
from common.kv.blocks import blocks_covering
from common.kv.layout import StateLayout
from common.model.lookup import find_model

KERNELS = runnable_kernels()
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def native_ops(kernels=KERNELS[0], threads=1, **options):
    return NativeOps(kernels, threads, **options)


def load_decoder(
    folder, ops=None, *, pages=128, context=1024, int8=False, kind=Decoder, quantization=None
):
    """Without `ops`, on those that a worker would choose."""
    cache = (folder.parent if folder.is_file() else folder) / "cache"
    stored = open_model(find_model(str(folder), None, weights=True), cache, None, quantization)
    spec, weights = stored.spec, stored.checkpoint
    ops = ops or native_ops(int8=int8, float32_inputs=spec.float32_inputs)
    capacity = Capacity(step_tokens=context, sequences=32, context=context, pages=pages)
    return kind(spec, weights, ops, capacity)


def random_tokens(count, seed=0, vocabulary=256):
    return random.Random(seed).choices(range(vocabulary), k=count)


def step(decoder, chunks):
    decoder.queue(chunks)
    return decoder.ops.to_numpy(decoder.logits, sum(chunk.logits for chunk in chunks))


def logits_after(decoder, tokens, ends, *, start=0, pages=None):
    """Feeds `tokens[start:]` in chunks that stop at each of `ends`: a row for each chunk."""
    pages = pages or list(range(blocks_covering(len(tokens))))
    rows = []
    for end in ends:
        rows.append(step(decoder, [ScheduledChunk(tokens[start:end], start, pages, True)])[0])
        start = end
    return np.array(rows)


def last_logits(decoder, tokens, *, start=0, pages=None):
    return logits_after(decoder, tokens, [len(tokens)], start=start, pages=pages)[0]


def every_layer(decoder, pages):
    """The arguments with which to read or write all of these pages."""
    layers = range(decoder.layout.kv.layers)
    return [layer for _ in pages for layer in layers], [page for page in pages for _ in layers]


def read_kv(decoder, pages):
    return decoder.pages.read(*every_layer(decoder, pages))


def write_kv(decoder, pages, data):
    decoder.pages.write(*every_layer(decoder, pages), data)


def _needed_pieces(layout, pages):
    """Of a tail group, to go on after these pages. By default a state stays in the first."""
    own = pages[:1] if isinstance(layout, StateLayout) else pages[-layout.reach :]
    return [piece for _ in own for piece in range(layout.pieces)], [
        page for page in own for _ in range(layout.pieces)
    ]


def read_needed(decoder, pages):
    """What each cache group needs to go on after these pages, and no more."""
    tails = (memory.read(*_needed_pieces(layout, pages)) for layout, memory in decoder.tails)
    return [read_kv(decoder, pages), *tails]


def write_needed(decoder, pages, by_group):
    write_kv(decoder, pages, by_group[0])
    for (layout, memory), data in zip(decoder.tails, by_group[1:], strict=True):
        memory.write(*_needed_pieces(layout, pages), data)


def fill_with_nan(decoder):
    pages = list(range(decoder.capacity.pages))
    for layout, memory in decoder.groups:
        for piece in range(layout.pieces):
            memory.write([piece] * len(pages), pages, b"\xff" * (len(pages) * layout.piece_bytes))


def same_bits(ours, theirs):
    assert np.isfinite(ours).all()
    return ours.shape == theirs.shape and ours.tobytes() == theirs.tobytes()


def rms(values):
    return np.sqrt(np.mean(np.square(values), axis=-1))
