"""Each kernel that a model uses, run on noise through any back end's ops."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from common.engine.numerics import NoiseWeights
from common.engine.ops.cuda.batch import SEGMENT_TOKENS
from common.engine.ops.interface import Draw, Floats, Operand, Ops, Rows, Span
from common.engine.rope import rope_table
from common.engine.weights import Matrix, Part
from common.engine.wide_pool import WIDE_PAGES, WIDE_TOKENS
from common.kv.layout import KvLayout
from common.model.spec import Experts, ModelSpec

ROWS = 140
# Steps of streams and of prompts. In attention, the third has a token on each side of a segment.
CHUNKS = (range(1), range(1, 19), range(19, 21), range(21, 139), range(139, ROWS))
_HISTORY = SEGMENT_TOKENS - 20
_WINDOW = 37
_WIDTH, _OUTPUTS = 512, 80

_NOISE = NoiseWeights()


class Trial(NamedTuple):
    kernel: str
    run: Callable[[Ops, Sequence[range]], Floats]  # a row of results for each row of each step
    chunks: Sequence[range] = CHUNKS
    tolerance: float = 0.02  # of a row's error against the reference ops, as a share of the row


def _rows(ops: Ops, name: str, step: range, width: int) -> Rows:
    return ops.constant(_NOISE.tensor(name, step.stop, width)[step.start :])


def _operand(ops: Ops, step: range) -> Operand:
    ops.to_operand(_rows(ops, "x", step, _WIDTH), x := ops.operand(len(step), _WIDTH), len(step))
    return x


def _read(ops: Ops, x: Operand, rows: int, width: int) -> Floats:
    ops.to_rows(x, widened := ops.rows(rows, width), rows)
    return ops.to_numpy(widened, rows)


def _by_step(run: Callable[[Ops, range], Floats]) -> Callable[[Ops, Sequence[range]], Floats]:
    return lambda ops, steps: np.concatenate([run(ops, step) for step in steps])


def _matmul(ops: Ops, step: range) -> Floats:
    (weight,) = ops.matrices(_NOISE, [Matrix((Part("weight", (_OUTPUTS, _WIDTH)),))])
    ops.linear(_operand(ops, step), weight, out := ops.rows(len(step), _OUTPUTS), len(step))
    return ops.to_numpy(out, len(step))


def _mlp_matrices(name: str, *, gelu: bool = False) -> list[Matrix]:
    up = Part(f"{name} up", (_OUTPUTS * (1 if gelu else 2), _WIDTH), bias="bias" * gelu)
    down = Part(f"{name} down", (_WIDTH, _OUTPUTS))
    return [Matrix((up,), "gelu" if gelu else "swiglu"), Matrix((down,))]


def _mlp(spec: ModelSpec, ops: Ops, step: range) -> Floats:
    up, down = ops.matrices(_NOISE, _mlp_matrices("mlp", gelu=spec.gelu))
    activated, out = ops.operand(len(step), _OUTPUTS), _rows(ops, "residual", step, _WIDTH)
    ops.activate(_operand(ops, step), up, activated, len(step))
    ops.linear_add(activated, down, out, len(step))
    return ops.to_numpy(out, len(step))


def _norm(spec: ModelSpec, ops: Ops, step: range) -> Floats:
    width, out = spec.hidden_size, ops.operand(len(step), spec.hidden_size)
    x, gain = _rows(ops, "x", step, width), _rows(ops, "gain", range(1 + spec.layer_norm), width)
    (ops.layer_norm if spec.layer_norm else ops.rms_norm)(x, gain, spec.norm_eps, out, len(step))
    return _read(ops, out, len(step), width)


def _head_norm(width: int, ops: Ops, step: range) -> Floats:
    x = _rows(ops, "x", step, 3 * width)
    ops.norm_heads(x, _rows(ops, "gain", range(1), width), 1e-6, width, 2, len(step))
    return ops.to_numpy(x, len(step))


def _experts(experts: Experts, ops: Ops, steps: Sequence[range]) -> Floats:
    """The experts' weights repeat, since a model may have hundreds."""
    ups, downs = (
        ops.matrices(_NOISE, [_mlp_matrices(str(own % 3))[side] for own in range(experts.count)])
        for side in (0, 1)
    )
    bias = _NOISE.tensor("bias", experts.count) / 8 * experts.routing.sigmoid
    layer = ops.experts(ups, downs, experts.routing, bias.tolist(), 0)
    # Far enough apart that the two back ends choose alike.
    order = _NOISE.tensor("scores", ROWS, experts.count).argsort(kind="stable")
    scores, results = (4 * order / experts.count - 2).astype(np.float32), []
    for step in steps:
        own, out = ops.constant(scores[step]), _rows(ops, "residual", step, _WIDTH)
        ops.add_experts(_operand(ops, step), own, layer, out, len(step))
        results.append(ops.to_numpy(out, len(step)))
    return np.concatenate(results)


def _attention(
    spec: ModelSpec, window: int, ops: Ops, steps: Sequence[range], *, causal: bool = True
) -> Floats:
    """In scattered pages whose unused slots hold NaN, and beside another sequence's stream."""
    dtype = ops.kv_dtype if causal else "bfloat16"
    layout = KvLayout(1, spec.kv_heads, spec.head_dim, dtype, bool(spec.latent))
    wide_pages = range(-(-(_HISTORY + ROWS) // WIDE_TOKENS), -1, -1)
    everywhere = [wide * WIDE_PAGES + at for wide in wide_pages for at in range(WIDE_PAGES)]
    pages, own_pages = ops.pages(layout, len(everywhere)), everywhere[WIDE_PAGES:]
    pages.write([0] * len(everywhere), everywhere, b"\xff" * (len(everywhere) * layout.piece_bytes))
    rotated = spec.latent.rope_dim if spec.latent else spec.head_dim
    rope = ops.constant(rope_table(spec.rope, rotated, _HISTORY + ROWS))
    queries, stored = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    stored *= 1 if layout.latent else 2
    history = ops.batch([Span([0] * _HISTORY, 0, own_pages, 0)])
    ops.rope_and_store(_rows(ops, "history", range(_HISTORY), stored), rope, pages, 0, history)

    noise, results = _NOISE.tensor("qkv", ROWS, queries + stored), []
    for step in steps:
        company = [Span([0], 0, everywhere[:WIDE_PAGES], 0)] * (len(steps) > 1)
        spans = [*company, Span([0] * len(step), _HISTORY + step.start, own_pages, 0)]
        rows = [0] * len(company) + list(step)
        qkv, out = ops.constant(noise[rows]), ops.operand(len(rows), queries)
        ops.rope_and_store(qkv, rope, pages, 0, batch := ops.batch(spans, causal=causal))
        ops.attend(qkv, pages, 0, batch, 6 * spec.head_dim**-0.5, window, out)
        results.append(_read(ops, out, len(rows), queries)[len(company) :])
    return np.concatenate(results)


def _sampling(spec: ModelSpec, ops: Ops, step: range) -> Floats:
    """The logits lie far apart at the top, so that the two back ends choose alike."""
    order = _NOISE.tensor("logits", step.stop, spec.vocab_size)[step.start :].argsort(kind="stable")
    logits = ops.constant(-np.log1p(order, dtype=np.float32))
    draws = [Draw(row % 3, min(9, spec.vocab_size), 0.9, row / 7.3, 2) for row in step]
    samples = ops.sample(logits, draws)
    return np.array([[own.logprob, *dict(own.top).values()] for own in samples], np.float32)


MATMUL = Trial("matmul", _by_step(_matmul))


def attention_trials(spec: ModelSpec) -> list[Trial]:
    trials = [Trial("attention", partial(_attention, spec, 0))]
    windowed = Trial("attention in a window", partial(_attention, spec, _WINDOW))
    return trials + [windowed] * any(spec.windows)


def other_trials(spec: ModelSpec) -> Iterator[Trial]:
    yield Trial("norm", _by_step(partial(_norm, spec)))
    yield Trial("activation", _by_step(partial(_mlp, spec)))
    if width := spec.latent.rank if spec.latent else spec.head_dim * spec.qk_norm:
        yield Trial("head norm", _by_step(partial(_head_norm, width)))
    if spec.experts:
        yield Trial("experts", partial(_experts, spec.experts))
    if spec.vision:  # a tile is always encoded alone and whole
        tower, whole = spec.vision.tower, (range(ROWS),)
        yield Trial("vision attention", partial(_attention, tower, 0, causal=False), whole)
        yield Trial("vision norm", _by_step(partial(_norm, tower)), whole)
        yield Trial("vision activation", _by_step(partial(_mlp, tower)), whole)
    steps = (range(1), range(1, 3), range(3, 7))
    yield Trial("sampling", _by_step(partial(_sampling, spec)), steps, 1e-4)
