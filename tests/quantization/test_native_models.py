"""Quantised models on the native ops: close to their values, small, and always the same bits."""

from functools import cache

import numpy as np
import pytest

from common.engine.core.chunk import ScheduledChunk
from common.engine.ops.reference import TorchOps
from common.engine.runner.decoder import Capacity, Decoder
from common.engine.runner.stored_model import open_model
from common.engine.selftest.formats import format_digest
from common.engine.selftest.numerics import model_numerics
from common.model.families import FAMILIES
from common.model.lookup import find_model
from common.model.opening import check_model, describe_weights
from common.model.quantization.ggml import FORMATS as GGML_FORMATS
from common.model.shards import Shard
from common.model.weights import Checkpoint
from kvrelay_cli.plan import PlanSettings, make_plan
from tests.engine.decoders import (
    KERNELS,
    load_decoder,
    logits_after,
    native_ops,
    random_tokens,
    rms,
    same_bits,
    step,
)
from tests.quantization.gguf_metadata import GGUF_FAMILIES
from tests.quantization.gguf_models import EVERY_TYPE, write_tiny_gguf
from tests.quantization.safetensors_models import FORMATS, save_float, save_quantized

TOKENS = random_tokens(40)
EACH = range(1, len(TOKENS) + 1)
_NARROW_TYPES = ("Q8_0", "Q4_0", "F16", "Q5_1", "BF16", "IQ4_NL", "MXFP4", "Q4_1", "Q5_0")
# Its sigmoid scores are so close together that rounding would change many tokens' experts.
_EVERY_EXPERT = {
    "deepseek_v3": {"num_experts_per_tok": 8, "topk_group": 4},
    "gemma4_text": {"top_k_experts": 6},
}
# Each of these lays out or multiplies something of its own. `make test-slow` has the rest.
_QUICK = {
    *(("llama", kind) for kind in ("gguf", "gptq-act-order", "w8a8", "mixed", "q4_0")),
    *(("deepseek_v3", kind) for kind in ("gguf", "fp8-block")),
    ("granitemoe", "q8_0"),
    ("gpt2", "q4_0"),
    ("qwen3_next", "q8_0"),
    ("gpt_neox", "gguf"),
    ("mixtral", "awq"),
}
MODELS = [
    pytest.param(*own, marks=() if own in _QUICK else pytest.mark.slow)
    for own in dict.fromkeys(
        [
            *((family, "gguf") for family in GGUF_FAMILIES),
            *((family, kind) for family in FAMILIES for kind in ("q8_0", "q4_0")),
            *((family, kind) for family in FAMILIES for kind in ("awq", "fp8-block")),
            *(("llama", kind) for kind in FORMATS),
        ]
    )
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Returns a model's path, and what to quantise it to at load."""

    @cache
    def make(family, kind):
        folder = tmp_path_factory.mktemp(family)
        if kind == "gguf":
            types, width = (EVERY_TYPE, 256) if family == "llama" else (_NARROW_TYPES, 128)
            options = _EVERY_EXPERT.get(family, {})
            return write_tiny_gguf(
                folder / "model.gguf", family, types, width=width, **options
            ), None
        if kind in FORMATS:
            return save_quantized(family, kind, folder), None
        return save_float(family, folder) and folder, kind

    return make


def opened(path, quantization=None):
    return open_model(
        find_model(str(path), None, weights=True), path.parent / "c", None, quantization
    )


@pytest.mark.parametrize(("family", "kind"), MODELS)
def test_logits_are_close_to_those_of_the_expanded_weights(model, family, kind):
    path, choice = model(family, kind)
    ours, exact = (
        logits_after(load_decoder(path, ops, quantization=choice), TOKENS, EACH)
        for ops in (None, TorchOps("float32", 1))
    )
    # The median, since a rounding may give a token another expert.
    assert np.median(rms(ours - exact) / rms(exact)) < 0.06
    assert np.median(rms(ours[1:] - exact[:-1]) / rms(exact[:-1])) > 0.3


@pytest.mark.parametrize(("family", "kind"), MODELS)
def test_chunks_batches_threads_and_kernels_change_no_bit(model, family, kind):
    path, choice = model(family, kind)
    alone = load_decoder(path, quantization=choice)
    expected = logits_after(alone, TOKENS, EACH)
    for kernels in KERNELS:
        ops = native_ops(kernels, 3, float32_inputs=alone.spec.float32_inputs)
        decoder, ends = load_decoder(path, ops, quantization=choice), np.array([1, 3, 8, 17, 40])
        assert same_bits(logits_after(decoder, TOKENS, ends), expected[ends - 1])
        batch = [ScheduledChunk(TOKENS[:end], 0, [end, end + 1], True) for end in (1, 17, 4)]
        assert same_bits(step(decoder, batch), expected[[0, 16, 3]])


@pytest.mark.parametrize(("family", "kind"), MODELS)
def test_plan_knows_the_size_from_headers_alone(model, family, kind):
    path, choice = model(family, kind)
    stored, (files, _) = opened(path, choice), check_model(str(path), None, None, choice)
    spec, tensors = describe_weights(str(path), files, choice)
    (shard,) = make_plan(spec, 64, PlanSettings(), tensors)["shards"]
    assert shard["weight_bytes"] == stored.weight_bytes(Shard.whole(spec), "native")
    assert shard["weight_bytes"] != make_plan(spec, 64, PlanSettings())["shards"][0]["weight_bytes"]


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q6_K", "Q4_0", "IQ4_XS", "MXFP4"])
def test_model_stays_within_its_files_size_and_is_never_expanded(tmp_path, monkeypatch, kind):
    path = write_tiny_gguf(
        tmp_path / "model.gguf", "mixtral", (kind,), width=256, num_hidden_layers=1
    )
    stored, shapes, read = opened(path), [], Checkpoint.tensor
    monkeypatch.setattr(
        Checkpoint, "tensor", lambda *own, **index: shapes.append(own[2:]) or read(*own, **index)
    )
    Decoder(stored.spec, stored.checkpoint, native_ops(), Capacity(16, 1, 64, 4))
    assert {len(shape) for shape in shapes} == {1}
    (packed,) = tmp_path.glob("c/weights/*.packed")
    size, planned = packed.stat().st_size, stored.weight_bytes(Shard.whole(stored.spec), "native")
    assert size <= 1.15 * path.stat().st_size
    assert planned == pytest.approx(size, rel=0.01)


def test_second_load_quantises_nothing(model, monkeypatch):
    path, choice = model("llama", "q4_0")
    first = logits_after(load_decoder(path, quantization=choice), TOKENS, [40])
    monkeypatch.delattr(Checkpoint, "quantized")
    assert same_bits(logits_after(load_decoder(path, quantization=choice), TOKENS, [40]), first)
    assert not same_bits(logits_after(load_decoder(path), TOKENS, [40]), first)


def test_a_formats_arithmetic_enters_the_numerics_of_only_the_models_that_use_it(model):
    spec, used = opened(model("llama", "w8a8")[0]).spec, [GGML_FORMATS["Q4_K"]]
    assert model_numerics("shared", native_ops(), spec) == "shared"
    found = {model_numerics("shared", native_ops(kernels), spec, used) for kernels in KERNELS}
    assert len(found) == 1
    assert "shared" not in found


def test_each_format_gives_the_same_bits_on_every_machine():
    """A change here changes the replies and the fingerprint of every model of that format."""
    found = {name: format_digest(native_ops(), own) for name, own in GGML_FORMATS.items()}
    assert found == {
        "Q8_0": "6fe9a39b",
        "Q4_0": "80e004bc",
        "Q4_1": "4f0f98e4",
        "Q5_0": "3cd0f742",
        "Q5_1": "85c7aaad",
        "Q2_K": "4cb1fbd1",
        "Q3_K": "8cd17654",
        "Q4_K": "007e46d2",
        "Q5_K": "f8268f0f",
        "Q6_K": "db29c7a6",
        "IQ4_NL": "32a60051",
        "IQ4_XS": "4388e398",
        "MXFP4": "5d4dd0db",
        "F16": "17ab59d8",
        "F32": "17ab59d8",
    }
