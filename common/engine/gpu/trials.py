"""Each kernel that a model uses, run on noise through any back end's ops."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np

from common.engine.core.cache_groups import group_layers, kv_layout
from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import SamplingParams
from common.engine.core.wide_pool import WIDE_PAGES, WIDE_TOKENS
from common.engine.gpu.adapter_trials import ADAPTERS
from common.engine.gpu.product_trials import product_trials
from common.engine.gpu.recurrent_trials import recurrent_trials
from common.engine.gpu.trial import NOISE, ROWS, Trial, by_step, noise_rows, read_operand
from common.engine.layers.rope import rope_table
from common.engine.ops.cuda.batch import SEGMENT_TOKENS
from common.engine.ops.interface import Columns, Combination, Floats, Ops
from common.kv.blocks import BLOCK_TOKENS
from common.kv.tiles import TileSpan
from common.model.spec import (
    AnyAttentionSpec,
    AttentionSpec,
    LatentAttentionSpec,
    ModelSpec,
    NormSpec,
)

_HISTORY = SEGMENT_TOKENS - 20
_WINDOW = 37
_TILE = TileSpan(_HISTORY + 30, 5, 9, bidirectional=True)  # inside one of the steps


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


def _combine(how: Combination, ops: Ops, step: range) -> Floats:
    x, y = (noise_rows(ops, name, step, 80) for name in "xy")
    other = Columns(y, 3, 70)
    if how == "soft_cap":
        other = Columns(ops.constant(np.full((1, 1), 0.1, np.float32)), 0, 1)
    ops.combine(how, Columns(x, 5, 70), other, len(step))
    return ops.to_numpy(x, len(step))


def _queries_alone(spec: AttentionSpec, ops: Ops, step: range) -> Floats:
    """Scales and rotates queries that have no keys beside them."""
    x, width = noise_rows(ops, "x", step, 2 * spec.head_dim), 2 * spec.head_dim
    batch = ops.batch([ScheduledChunk([0] * len(step), step.start, list(range(WIDE_PAGES)), 0)])
    rope = ops.constant(rope_table(spec.rope, spec.rope_dim, ROWS))
    factors = noise_rows(ops, "factors", range(1), ROWS)
    ops.scale_by_position(x, width, factors, batch)
    ops.rotate(x, rope, spec.head_dim, batch)
    return ops.to_numpy(x, len(step))


def _attention(
    spec: AnyAttentionSpec,
    window: int,
    ops: Ops,
    steps: Sequence[range],
    *,
    causal: bool = True,
    in_tail: bool = False,
    tiles: tuple[TileSpan, ...] = (),
) -> Floats:
    """In scattered pages whose unused slots hold NaN, and beside another sequence's stream.

    With `in_tail` they are the window group's, and the blocks before the window hold NaN too.
    """
    layout = kv_layout(spec, ops.kv_dtype if causal else "bfloat16")
    wide_pages = range(-(-(_HISTORY + ROWS) // WIDE_TOKENS), -1, -1)
    everywhere = [wide * WIDE_PAGES + at for wide in wide_pages for at in range(WIDE_PAGES)]
    pages, own_pages = ops.pages(layout, len(everywhere)), everywhere[WIDE_PAGES:]
    pages.write([0] * len(everywhere), everywhere, b"\xff" * (len(everywhere) * layout.piece_bytes))
    describe, first = partial(ops.batch, causal=causal), 0
    if in_tail:
        describe, own_pages = partial(ops.window_batch, window=window), own_pages[::-1]
        first = (_HISTORY + 1 - window) // BLOCK_TOKENS * BLOCK_TOKENS
    rope = ops.constant(rope_table(spec.rope, spec.rope_dim, _HISTORY + ROWS))
    queries, stored = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    stored *= 1 if layout.latent else 2
    earlier = noise_rows(ops, "history", range(first, _HISTORY), queries + stored)
    history = describe([ScheduledChunk([0] * (_HISTORY - first), first, own_pages, 0)])
    ops.rope_and_store(earlier, rope, pages, 0, history)

    noise, results = NOISE.tensor("qkv", ROWS, queries + stored), []
    sinks = ops.constant(3 + NOISE.tensor("sinks", 1, spec.heads)) if has_sinks(spec) else None
    for step in steps:
        company = [ScheduledChunk([0], 0, everywhere[:WIDE_PAGES], 0)] * (len(steps) > 1)
        own = ScheduledChunk([0] * len(step), _HISTORY + step.start, own_pages, 0, tiles=tiles)
        rows = [0] * len(company) + list(step)
        qkv, out = ops.constant(noise[rows]), ops.operand(len(rows), queries)
        ops.rope_and_store(qkv, rope, pages, 0, batch := describe([*company, own]))
        ops.attend(qkv, pages, 0, batch, 6 * spec.head_dim**-0.5, window, out, sinks)
        results.append(read_operand(ops, out, len(rows), queries)[len(company) :])
    return np.concatenate(results)


def has_sinks(spec: AnyAttentionSpec) -> bool:
    return isinstance(spec, AttentionSpec) and spec.sinks


def _sampling(spec: ModelSpec, ops: Ops, step: range) -> Floats:
    """The logits lie far apart at the top, so that the two back ends choose alike."""
    order = NOISE.tensor("logits", step.stop, spec.vocab_size)[step.start :].argsort(kind="stable")
    logits = ops.constant(-np.log1p(order, dtype=np.float32))
    params = [SamplingParams(row % 3, min(9, spec.vocab_size), 0.9, row / 7.3, 2) for row in step]
    samples = ops.sample(logits, params)
    return np.array([[own.logprob, *dict(own.top).values()] for own in samples], np.float32)


def attention_trials(spec: ModelSpec) -> list[Trial]:
    """For each shape of attention in the full group, one without a window, and one with if any of
    its layers has one. One for each shape in the window group. And these again with an image.
    """
    ways: dict[tuple[AnyAttentionSpec, int, bool], None] = {}  # a shape, its window, and `in_tail`
    for group, layers in group_layers(spec).items():
        for mixer in (spec.layers[index].mixer for index in layers):
            if isinstance(mixer, AnyAttentionSpec):
                shape = _without_window(mixer)
                if group == "full":
                    ways[shape, 0, False] = None
                if shape != mixer:
                    ways[shape, _WINDOW, group == "window"] = None
    trials = []
    for shape, window, in_tail in ways:
        name = "attention" + " in a window" * bool(window)
        run = partial(_attention, shape, window, in_tail=in_tail)
        trials.append(Trial(name, run))
        if spec.vision and spec.vision.bidirectional:
            trials.append(Trial(f"{name} with an image", partial(run, tiles=(_TILE,))))
    return trials


def _without_window(mixer: AnyAttentionSpec) -> AnyAttentionSpec:
    return replace(mixer, window=0) if isinstance(mixer, AttentionSpec) else mixer


def other_trials(spec: ModelSpec) -> Iterator[Trial]:
    yield from _layer_trials(spec)
    yield from recurrent_trials(spec)
    yield ADAPTERS
    for how in get_args(Combination):
        yield Trial(f"elementwise {how}", by_step(partial(_combine, how)), tolerance=1e-4)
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
            continue
        if mixer.qk_norm:
            yield Trial("head norm", by_step(partial(_head_norm, mixer.head_dim)))
        if mixer.query_scaling or mixer.kv_of is not None:
            yield Trial("rope of queries", by_step(partial(_queries_alone, mixer)), tolerance=1e-4)
    yield from product_trials(spec)
