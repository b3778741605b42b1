"""The decoder on the cuda ops, against transformers and the native ops."""

import random
from dataclasses import replace
from functools import cache
from inspect import getsource

import numpy as np
import pytest
import torch
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.granitemoehybrid.modeling_granitemoehybrid import (
    GraniteMoeHybridRMSNormGated,
)

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import SamplingParams
from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.sampling import Sampler
from common.engine.runner.decoder import Capacity, Decoder
from common.engine.runner.vision_encoder import VisionEncoder
from common.engine.selftest.tiny_model import NoiseWeights
from common.kv.tiles import Tile
from common.model.families import FAMILIES, read_spec
from common.model.files import ModelFiles
from common.model.spec import ExpertsSpec, Routing
from common.model.weights import Checkpoint
from tests.engine.decoders import (
    fill_with_nan,
    last_logits,
    load_decoder,
    logits_after,
    native_ops,
    random_tokens,
    read_needed,
    rms,
    step,
    write_needed,
)
from tests.engine.test_accuracy import transformers_logits
from tests.engine.test_families import ENDS, TOKENS
from tests.engine.test_sampler import DRAWS
from tests.gpu.devices import SMALL_SPEC, cuda_ops, pages_of, slow
from tests.specs import changed
from tests.tiny_families import save_tiny, tiny_config

PAGES = pages_of(5, 0, 3)


def _options_that_transformers_follows(family):
    """Version 5.17, which a GPU machine may have, ignores some of the tiny models' options."""
    if family == "gpt_oss" and "config.swiglu_limit" not in getsource(modeling_gpt_oss):
        return {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
    if family == "granitemoehybrid" and "group_size" not in getsource(GraniteMoeHybridRMSNormGated):
        return {"mamba_n_groups": 1}
    return {}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def make(family):
        config = tiny_config(family, **_options_that_transformers_follows(family))
        folder = save_tiny(family, tmp_path_factory.mktemp(family), config=config)
        return folder, transformers_logits(folder, TOKENS, ENDS)

    return make


def errors(ours, expected):
    return rms(ours - expected) / rms(expected)


@slow
@pytest.mark.parametrize(
    ("family", "int8"), [*((own, False) for own in FAMILIES), ("qwen2", True), ("gpt_oss", True)]
)
def test_every_family_matches_transformers(model, family, int8):
    """The bar is the native ops', which test_families shows to be tight."""
    folder, expected = model(family)
    decoder = load_decoder(folder, cuda_ops(int8=int8))
    fill_with_nan(decoder)
    found = errors(logits_after(decoder, TOKENS, ENDS, pages=PAGES), expected)
    assert np.isfinite(found).all()
    assert np.median(found) < 0.02
    assert decoder.routed_tokens() or found.max() < 0.05  # a near tie may go to another expert


@slow
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_streams_drafts_and_prompts_share_a_step(model, family):
    folder, expected = model(family)
    decoder = load_decoder(folder, cuda_ops(), pages=20 * 16)
    # How much of the text each has had, and will have after the step.
    ranges = [(0, 1), (256, 257), (599, 600), (16, 17), (97, 100), (267, 270), (20, 21), (200, 400)]
    free, chunks = iter(range(19, -1, -1)), []
    for start, end in ranges:
        pages = pages_of(*(next(free) for _ in range(0, end, 256)))
        if start:
            last_logits(decoder, TOKENS[:start], pages=pages)
        chunks.append(ScheduledChunk(TOKENS[start:end], start, pages, 1))
    wanted = expected[[ENDS.index(end) for _, end in ranges]]
    assert errors(step(decoder, chunks), wanted).max() < 0.04
    chunks[2] = replace(chunks[2], pages=chunks[7].pages[16:] + chunks[2].pages[16:])
    assert (errors(step(decoder, chunks), wanted)[2] > 0.1) == (family == "llama")  # or its window


@slow
@pytest.mark.parametrize(
    ("family", "int8"),
    [
        *(("llama", False), ("mistral", True), ("deepseek_v3", False)),
        *(("gemma3_text", False), ("gpt_oss", True), ("qwen3_5_text", False)),
    ],
)
def test_kv_goes_to_and_from_the_native_ops(model, family, int8):
    folder, expected = model(family)
    for order in (1, -1):
        both = (native_ops(int8=int8), cuda_ops(int8=int8))[::order]
        giver, taker = (load_decoder(folder, ops) for ops in both)
        last_logits(giver, TOKENS[:592])
        write_needed(taker, PAGES[:37], needed := read_needed(giver, list(range(37))))
        assert read_needed(taker, PAGES[:37]) == needed
        assert errors(last_logits(taker, TOKENS, start=592, pages=PAGES), expected[-1]) < 0.04
        write_needed(taker, PAGES[:37], [needed[0][: taker.layout.block_bytes] * 37, *needed[1:]])
        assert errors(last_logits(taker, TOKENS, start=592, pages=PAGES), expected[-1]) > 0.04


@slow
def test_vision_encoder_gives_the_native_ops_features(model):
    files = ModelFiles(model("idefics3")[0], "")
    spec = read_spec(files.json("config.json"))
    weights, levels = Checkpoint(files.weight_files(), files.folder), np.linspace(-1, 1, 256)

    def features(ops, seed):
        encoder = VisionEncoder(
            spec.vision, spec.hidden_size, weights, ops, np.float32([levels] * 3)
        )
        pixels = random.Random(seed).randbytes(3 * spec.vision.tile_size**2)
        with pytest.raises(StopIteration) as end:
            encoding = encoder.encode(Tile.of(spec.vision, 0, pixels))
            while True:
                next(encoding)
        return end.value.value

    ours = features(cuda_ops(), 1)
    assert errors(ours, features(native_ops(), 1)).max() < 0.02
    assert errors(ours, features(native_ops(), 2)).min() > 0.1


@slow
def test_routed_tokens_are_counted_as_on_the_native_ops(model):
    counts = []
    for ops in (native_ops(), cuda_ops()):
        last_logits(decoder := load_decoder(model("qwen3_moe")[0], ops), TOKENS)
        counts.append(decoder.routed_tokens()[0])
    assert sum(counts[1]) == 3 * 600
    assert np.abs(np.subtract(*counts)).max() < 10 < np.ptp(counts[0])


def test_model_of_odd_sizes_gives_the_native_ops_logits():
    spec = changed(
        SMALL_SPEC, hidden_size=42, head_dim=20, feed_forward=ExpertsSpec(3, 21, Routing(2), 13)
    )
    ours, native = (
        last_logits(Decoder(spec, NoiseWeights(), ops, Capacity(32, 1, 32, 16)), list(range(19)))
        for ops in (cuda_ops(), native_ops())
    )
    assert errors(ours, native) < 0.02


class NoValues(Device):
    """Its tensors have only shapes, so a step fails if it looks at one or mixes in the host's."""

    def __init__(self):
        super().__init__("meta")

    def launch(self, kernel, grid, *arguments, **constants):
        assert all(own.is_meta for own in arguments if isinstance(own, torch.Tensor))


@pytest.mark.parametrize(
    ("family", "int8"),
    [("qwen2", True), ("deepseek_v3", False), ("gemma4_text", False), ("nemotron_h", False)],
)
def test_step_and_its_sampling_never_look_at_a_value_on_the_host(model, family, int8):
    files, device = ModelFiles(model(family)[0], ""), NoValues()
    spec, weights = (
        read_spec(files.json("config.json")),
        Checkpoint(files.weight_files(), files.folder),
    )
    decoder = Decoder(spec, weights, cuda_ops(device, int8=int8), Capacity(99, 32, 512, 48))
    draws = [SamplingParams(top_logprobs=3), SamplingParams(forced_token=4), *DRAWS]
    decoder.queue(
        [
            ScheduledChunk([1], 9, pages_of(0), 1),
            ScheduledChunk(random_tokens(40), 250, pages_of(2, 1), 20),
        ]
    )
    results = Sampler(device).queue(decoder.logits, draws)
    assert (results.shape, results.dtype) == ((21, 9), torch.float64)
    with pytest.raises(NotImplementedError):
        device.download(results)
