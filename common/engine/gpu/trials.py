"""Each kernel that a model uses, run on noise through any back end's ops."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from common.engine.core.cache_groups import kv_layout
from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import SamplingParams
from common.engine.core.wide_pool import WIDE_PAGES, WIDE_TOKENS
from common.engine.gpu.product_trials import product_trials
from common.engine.gpu.trial import NOISE, ROWS, Trial, by_step, noise_rows, read_operand
from common.engine.layers.rope import rope_table
from common.engine.ops.cuda.batch import SEGMENT_TOKENS
from common.engine.ops.interface import Floats, Ops
from common.model.spec import (
    AnyAttentionSpec,
    AttentionSpec,
    LatentAttentionSpec,
    ModelSpec,
    NormSpec,
)

_HISTORY = SEGMENT_TOKENS - 20
_WINDOW = 37


def _norm(spec: NormSpec, width: int, ops: Ops, step: range) -> Floats:
    x, gain = (
        noise_rows(ops, "x", step, width),
        noise_rows(ops, "gain", range(1 + spec.centred), width),
    )
    out = ops.operand(len(step), width)
    (ops.layer_norm if spec.centred else ops.rms_norm)(x, gain, spec.eps, out, len(step))
    return read_operand(ops, out, len(step), width)


def _head_norm(width: int, ops: Ops, step: range) -> Floats:
    x = noise_rows(ops, "x", step, 3 * width)
    ops.norm_heads(x, noise_rows(ops, "gain", range(1), width), 1e-6, width, 2, len(step))
    return ops.to_numpy(x, len(step))


def _attention(
    spec: AnyAttentionSpec, window: int, ops: Ops, steps: Sequence[range], *, causal: bool = True
) -> Floats:
    """In scattered pages whose unused slots hold NaN, and beside another sequence's stream."""
    dtype = ops.kv_dtype if causal else "bfloat16"
    layout = kv_layout(spec, dtype)
    wide_pages = range(-(-(_HISTORY + ROWS) // WIDE_TOKENS), -1, -1)
    everywhere = [wide * WIDE_PAGES + at for wide in wide_pages for at in range(WIDE_PAGES)]
    pages, own_pages = ops.pages(layout, len(everywhere)), everywhere[WIDE_PAGES:]
    pages.write([0] * len(everywhere), everywhere, b"\xff" * (len(everywhere) * layout.piece_bytes))
    rope = ops.constant(rope_table(spec.rope, spec.rope_dim, _HISTORY + ROWS))
    queries, stored = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    stored *= 1 if layout.latent else 2
    history = ops.batch([ScheduledChunk([0] * _HISTORY, 0, own_pages, 0)])
    ops.rope_and_store(noise_rows(ops, "history", range(_HISTORY), stored), rope, pages, 0, history)

    noise, results = NOISE.tensor("qkv", ROWS, queries + stored), []
    for step in steps:
        company = [ScheduledChunk([0], 0, everywhere[:WIDE_PAGES], 0)] * (len(steps) > 1)
        chunks = [*company, ScheduledChunk([0] * len(step), _HISTORY + step.start, own_pages, 0)]
        rows = [0] * len(company) + list(step)
        qkv, out = ops.constant(noise[rows]), ops.operand(len(rows), queries)
        ops.rope_and_store(qkv, rope, pages, 0, batch := ops.batch(chunks, causal=causal))
        ops.attend(qkv, pages, 0, batch, 6 * spec.head_dim**-0.5, window, out)
        results.append(read_operand(ops, out, len(rows), queries)[len(company) :])
    return np.concatenate(results)


def _sampling(spec: ModelSpec, ops: Ops, step: range) -> Floats:
    """The logits lie far apart at the top, so that the two back ends choose alike."""
    order = NOISE.tensor("logits", step.stop, spec.vocab_size)[step.start :].argsort(kind="stable")
    logits = ops.constant(-np.log1p(order, dtype=np.float32))
    params = [SamplingParams(row % 3, min(9, spec.vocab_size), 0.9, row / 7.3, 2) for row in step]
    samples = ops.sample(logits, params)
    return np.array([[own.logprob, *dict(own.top).values()] for own in samples], np.float32)


def attention_trials(spec: ModelSpec) -> list[Trial]:
    """One without a window for each shape of attention, and one with if any layer has a window."""
    shapes = dict.fromkeys(_without_window(mixer) for mixer in spec.attentions)
    windowed = dict.fromkeys(_without_window(own) for own in spec.attentions if own not in shapes)
    return [
        *(Trial("attention", partial(_attention, mixer, 0)) for mixer in shapes),
        *(Trial("attention in a window", partial(_attention, own, _WINDOW)) for own in windowed),
    ]


def _without_window(mixer: AnyAttentionSpec) -> AnyAttentionSpec:
    return replace(mixer, window=0) if isinstance(mixer, AttentionSpec) else mixer


def other_trials(spec: ModelSpec) -> Iterator[Trial]:
    yield from _layer_trials(spec)
    if spec.vision:  # a tile is always encoded alone and whole
        encoder, whole = spec.vision.encoder, (range(ROWS),)
        attention = partial(_attention, encoder.attentions[0], 0, causal=False)
        for trial in (Trial("attention", attention), *_layer_trials(encoder)):
            yield trial._replace(kernel=f"vision {trial.kernel}", steps=whole)
    steps = (range(1), range(1, 3), range(3, 7))
    yield Trial("sampling", by_step(partial(_sampling, spec)), steps, 1e-4)


def _layer_trials(spec: ModelSpec) -> Iterator[Trial]:
    """Of every kernel that the model's layers use, but attention's and the plain product."""
    for norm in dict.fromkeys([*(layer.norm for layer in spec.layers), spec.final_norm]):
        yield Trial("norm", by_step(partial(_norm, norm, spec.hidden_size)))
    for mixer in dict.fromkeys(map(_without_window, spec.attentions)):
        if isinstance(mixer, LatentAttentionSpec):
            yield Trial("head norm", by_step(partial(_head_norm, mixer.rank)))
        elif mixer.qk_norm:
            yield Trial("head norm", by_step(partial(_head_norm, mixer.head_dim)))
    yield from product_trials(spec)
