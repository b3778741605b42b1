"""Gemma 3's and Qwen3.5's images against transformers, and bit for bit against themselves."""

import asyncio
import shutil
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from common.engine.client import Job
from common.engine.core.chunk import ScheduledChunk
from common.engine.core.seams import StepPlugin
from common.engine.images import ImageFeatures
from common.engine.ops.reference import TorchOps
from common.engine.runner.decoder import Capacity, Decoder
from common.engine.runner.memory import CacheSizes
from common.engine.runner.stored_model import open_model
from common.engine.runner.vision_encoder import VisionEncoder
from common.engine.sharding.microbatches import split_step
from common.engine.speculation.costs import Costs
from common.engine.speculation.ngram import NgramDrafter
from common.engine.speculation.speculator import Speculator
from common.kv.tiles import tile_cut_at
from common.model.families import WITH_IMAGES
from common.model.files import ModelFiles
from common.worker.group.wire import read_step, write_step
from tests.engine.decoders import KERNELS, native_ops, rms, same_bits, step
from tests.engine.test_engine import generate, generate_together, new_job, running
from tests.pictures import chat, noise
from tests.specs import changed
from tests.tiny_vision import GEMMA_TOKENS, read_chat, save_seeing, transformers_view

# The second picture lies across two attention segments.
CHAT = chat("Compare ", noise(70, 41, seed=1), " with" * 33, noise(30, 90, seed=2), " and say why.")
PAGES = list(range(32))
every_family = pytest.mark.parametrize("family", WITH_IMAGES)
both_encoders = pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])


class Case(NamedTuple):
    folder: object
    tokens: list[int]
    tiles: tuple
    expected: np.ndarray


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @cache
    def make(family):
        folder = save_seeing(family, tmp_path_factory.mktemp(family))
        tokens, tiles = read_chat(folder, CHAT)
        their_tokens, logits = transformers_view(folder, CHAT)
        assert tokens == their_tokens
        assert tiles[1].start < 256 < tiles[1].span.end
        return Case(folder, tokens, tiles, logits)

    return make


def opened(folder, quantization=None):
    return open_model(ModelFiles(folder, ""), folder / "cache", None, quantization)


def features_of(stored, ops, tiles):
    spec, found = stored.spec, {}
    encoder = VisionEncoder(
        spec.vision, spec.hidden_size, stored.checkpoint, ops, stored.pixel_levels
    )

    def encode():
        for tile in tiles:
            found[tile.digest] = yield from encoder.encode(tile)

    list(encode())
    return found


def all_logits(case, ops, ends=(), *, stored=None, through=lambda chunk: [chunk]):
    """The logits after every token, computed in chunks that stop at each of `ends`."""
    stored, count, rows = stored or opened(case.folder), len(case.tokens), []
    decoder = Decoder(stored.spec, stored.checkpoint, ops, Capacity(count, count, 512, 32))
    features = features_of(stored, ops, case.tiles)
    bidirectional = stored.spec.vision.bidirectional
    spans = tuple(tile.span._replace(bidirectional=bidirectional) for tile in case.tiles)
    for start, end in pairwise([0, *ends, count]):
        within = tuple(
            (first, features[tile.digest][first - tile.start : end - tile.start])
            for tile in case.tiles
            if (first := max(start, tile.start)) < min(end, tile.span.end)
        )
        tokens = case.tokens[start:end]
        chunk = ScheduledChunk(tokens, start, PAGES, len(tokens), within, tiles=spans)
        rows += (step(decoder, [own]) for own in through(chunk))
    return np.concatenate(rows)


def error(logits, case):
    return np.median(rms(logits - case.expected) / rms(case.expected))


@every_family
def test_torch_ops_match_transformers_in_float32(case, family):
    assert (
        np.abs(all_logits(case(family), TorchOps("float32", 1)) - case(family).expected).max()
        < 1e-4
    )


@every_family
def test_native_ops_match_transformers(case, family):
    own = case(family)
    logits = all_logits(own, native_ops(threads=2))
    assert error(logits, own) < 0.02
    assert all(error_within(logits, own, tile) < 0.02 for tile in own.tiles)


def error_within(logits, case, tile):
    rows = slice(tile.start, tile.span.end)
    return error(logits[rows], case._replace(expected=case.expected[rows]))


@pytest.mark.parametrize(
    ("family", "mistake"),
    [
        ("gemma3", {"bidirectional": False}),
        ("gemma3", {"window": 0}),
        ("qwen3_5", {"rope_sections": ()}),
        ("qwen3_5", {"bidirectional": True}),
    ],
    ids=str,
)
def test_that_bar_is_tight_enough_to_notice(case, family, mistake):
    stored = opened((own := case(family)).folder)
    wrong = replace(stored, spec=changed(stored.spec, **mistake))
    logits = all_logits(own, native_ops(), stored=wrong)
    assert max(error_within(logits, own, tile) for tile in own.tiles) > 0.04


def test_float32_bar_notices_one_frequency_that_follows_the_wrong_coordinate(case):
    stored = opened((own := case("qwen3_5")).folder)
    wrong = replace(stored, spec=changed(stored.spec, rope_sections=(7, 3, 2)))
    assert np.abs(all_logits(own, TorchOps("float32", 1), stored=wrong) - own.expected).max() > 1e-3


@both_encoders
@pytest.mark.parametrize("int8", [False, True])
def test_chunks_kernels_and_threads_change_no_bit(case, family, int8):
    own = case(family)
    expected, spans = all_logits(own, native_ops(int8=int8)), [tile.span for tile in own.tiles]
    allowed = [end for end in range(1, len(own.tokens)) if not tile_cut_at(spans, end)]
    for threads, kernels in enumerate(KERNELS, 2):
        # In one chunk, a tile's first token and the token before it are stored side by side.
        for ends in ((), allowed[:: (threads - 2) * 9 + 1]):
            ops = native_ops(kernels, threads, int8=int8)
            assert same_bits(all_logits(own, ops, ends), expected)


def test_chunk_that_ends_inside_a_bidirectional_tile_is_an_error(case):
    own = case("gemma3")
    with pytest.raises(ValueError, match="ends inside a bidirectional tile"):
        all_logits(own, native_ops(), [own.tiles[0].start + 1])


@both_encoders
def test_microbatches_and_a_trip_to_another_rank_change_no_bit(case, family):
    def through(chunk):
        halves = read_step(write_step(split_step([chunk], 2)).step, 64)
        assert len(halves) == 2
        return [own for (own,) in halves]

    own = case(family)
    expected, ends = all_logits(own, native_ops()), [own.tiles[0].span.end + 9]
    assert same_bits(all_logits(own, native_ops(), ends, through=through), expected)


@pytest.mark.parametrize(
    ("family", "published", "saved"),
    [
        ("gemma3", "vision_tower.vision_model.", "model.vision_tower."),
        ("qwen3_5", "model.visual.", "model.language_model.visual."),
    ],
)
def test_either_layout_of_names_loads(case, tmp_path, family, published, saved):
    own = case(family)
    tensors = load_file(own.folder / "model.safetensors")
    expected, tower = all_logits(own, native_ops()), saved.split(".")[-2] + "."
    for prefix in (published, saved):
        folder = shutil.copytree(own.folder, tmp_path / prefix)
        renamed = {
            prefix + name.split(tower)[1].removeprefix("vision_model.")
            if tower in name
            else name: v
            for name, v in tensors.items()
        }
        save_file(renamed, folder / "model.safetensors")
        assert same_bits(all_logits(own, native_ops(), stored=opened(folder)), expected)


@both_encoders
def test_quantised_text_model_takes_images(case, family):
    own = case(family)
    stored = opened(own.folder, "q8_0")
    logits = all_logits(own, native_ops(), stored=stored)
    assert stored.quantization == "Q8_0" and error(logits, own) < 0.05
    ends = [tile.span.end for tile in own.tiles]
    assert same_bits(all_logits(own, native_ops(threads=2), ends, stored=stored), logits)


class Meddler(StepPlugin):
    """Notes the largest step, and preempts the first sequence to pass each of some positions."""

    def __init__(self, *positions):
        self.largest, self._positions = 0, list(positions)

    def after_step(self, counters):
        for sequence in list(self._scheduler.running):
            if self._positions and sequence.computed >= self._positions[0]:
                self._positions.pop(0)
                self._scheduler.preempt(sequence)

    def before_step(self, step, scheduler):
        self._scheduler = scheduler
        self.largest = max(self.largest, sum(own.count + len(own.drafts) for own in step))


def engine_for(case, budget, pages, *plugins, **options):
    """Its buffers and tail groups are no larger than a worker's would be."""

    def load(folder, ops, pages):
        stored = opened(folder)
        rows = budget + stored.spec.step_overrun
        tails = CacheSizes(stored.spec, "bfloat16", 512, rows).tail_pages(pages)
        capacity = Capacity(rows, 32, 512, pages, tails)
        return Decoder(stored.spec, stored.checkpoint, native_ops(), capacity)

    plugins = [ImageFeatures(None), *plugins]
    return running(
        case.folder, load=load, step_tokens=budget, pages=pages, plugins=plugins, **options
    )


def job_for(case, features, root=b"root", length=None):
    goal = new_job(tokens := case.tokens[:length], logit_bias={5: 9.0}).goal
    return Job(tokens, root, goal, case.tiles, features=features)


@both_encoders
@pytest.mark.parametrize("budget", [1, 7, 60])
def test_small_steps_neighbours_preemption_and_drafts_change_no_bit(case, family, budget):
    own = case(family)
    meddler = Meddler(own.tiles[0].span.end, own.tiles[1].start + 20, len(own.tokens) + 20)
    features = features_of(opened(own.folder), native_ops(), own.tiles)

    async def run():
        async with engine_for(own, 400, 64) as engine:
            alone = [await generate(engine, job) for job in (job_for(own, features), new_job([1]))]
        speculator = Speculator(NgramDrafter(), Costs(0.01, 0.01))
        async with engine_for(own, budget, 48, speculator, meddler) as engine:
            jobs = [job_for(own, features, b"a"), job_for(own, features, b"b"), new_job([1])]
            assert await generate_together(engine, jobs) == [alone[0], *alone]
            assert engine.scheduler.preemptions >= 3
            assert budget == 1 or engine.counters["speculation_accepted_tokens"]

    asyncio.run(asyncio.wait_for(run(), 60))
    least, overrun = (GEMMA_TOKENS, GEMMA_TOKENS - 1) if family == "gemma3" else (1, 0)
    assert least <= meddler.largest <= budget + overrun


@both_encoders
def test_cached_prefix_that_ends_inside_a_picture_changes_no_bit(case, family):
    own = case(family)
    features = features_of(opened(own.folder), native_ops(), own.tiles)
    span = own.tiles[1].span
    assert span.end % 16

    async def run():
        async with engine_for(own, 30, 64) as engine:
            cold, warm = (job_for(own, features, length=span.end + 1) for _ in range(2))
            assert await generate(engine, cold) == await generate(engine, warm)
            assert cold.computed_here - warm.computed_here == span.end // 16 * 16 > span.start

    asyncio.run(asyncio.wait_for(run(), 60))
