"""Tiny quantised models on the cuda ops: near the native ops' logits, and always the same bits."""

import numpy as np
import pytest

from common.engine.core.chunk import ScheduledChunk
from common.engine.gpu.graphs import GraphDecoder
from common.engine.ops.cuda.products import ProductOps
from common.engine.ops.cuda.quantized import QuantizedWeight
from common.engine.runner.footprint import weight_values
from common.model.shards import Shard
from tests.engine.decoders import load_decoder, logits_after, random_tokens, rms, same_bits, step
from tests.gpu.devices import ON_CARD, cuda_ops, pages_of, slow
from tests.quantization.test_native_models import model, opened  # noqa: F401 (a fixture)

TOKENS = random_tokens(40 if ON_CARD else 6)
EACH = range(1, len(TOKENS) + 1)
MODELS = [
    *(("llama", kind) for kind in ("gguf", "gptq-act-order", "mixed", "q4_0")),
    ("deepseek_v3", "fp8-block"),
    ("granitemoe", "q8_0"),
    ("gpt2", "q4_0"),
    ("mixtral", "awq"),
]


@slow
@pytest.mark.parametrize(("family", "kind"), MODELS)
def test_logits_are_near_the_native_ones_and_the_same_in_any_step(model, family, kind):  # noqa: F811
    if kind == "mixed":
        pytest.importorskip("compressed_tensors", reason="it writes this checkpoint")
    path, choice = model(family, kind)
    decoder = load_decoder(path, cuda_ops(), kind=GraphDecoder, quantization=choice)
    alone = logits_after(decoder, TOKENS, EACH, pages=pages_of(0))
    native = logits_after(load_decoder(path, quantization=choice), TOKENS, EACH)
    # The median, since a rounding may give a token another expert.
    assert np.median(rms(alone - native) / rms(native)) < 0.03
    assert np.median(rms(alone[1:] - native[:-1]) / rms(native[:-1])) > 0.3

    ends = np.array([1, len(TOKENS) - 1, 3])
    prompts = [ScheduledChunk(TOKENS[:end], 0, pages_of(at), 1) for at, end in enumerate(ends)]
    assert same_bits(step(decoder, prompts), alone[ends - 1])
    decoder.capture_graphs()
    streams = [ScheduledChunk([TOKENS[end]], end, pages_of(at), 1) for at, end in enumerate(ends)]
    assert decoder.graphs and same_bits(step(decoder, streams), alone[ends])


@slow
@pytest.mark.parametrize("kind", ["gguf", "gptq-act-order", "fp8-block", "q4_0"])
def test_weights_stay_quantised_and_take_the_memory_that_was_planned(model, kind, monkeypatch):  # noqa: F811
    (path, choice), links, make = model("llama", kind), [], ProductOps._link
    monkeypatch.setattr(ProductOps, "_link", lambda *own: links.append(new := make(*own)) or new)
    load_decoder(path, cuda_ops(), quantization=choice)
    arrays = (own.arrays if isinstance(own, QuantizedWeight) else [own.values] for own in links)
    size = sum(array.nbytes for own in arrays for array in own if array is not None)
    saved = 2 * sum(own.matrix.outputs * own.matrix.inputs for own in links) - size
    whole = Shard.whole((stored := opened(path, choice)).spec)
    assert saved > 0
    assert stored.weight_bytes(whole, "cuda") == 2 * weight_values(stored.spec, whole) - saved
    if kind == "gguf":  # the others are too narrow to fill their chunks
        assert size < 1.05 * path.stat().st_size
