"""Each kernel that a model uses, run on noise through any back end's ops."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from common.engine.core.cache_groups import kv_layout
from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import SamplingParams
from common.engine.core.wide_pool import WIDE_PAGES, WIDE_TOKENS
from common.engine.layers.rope import rope_table
from common.engine.ops.cuda.batch import SEGMENT_TOKENS
from common.engine.ops.interface import Floats, Operand, Ops, Rows
from common.engine.selftest.tiny_model import NoiseWeights
from common.model.spec import (
    Activation,
    AnyAttentionSpec,
    AttentionSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    MlpSpec,
    ModelSpec,
    NormSpec,
)
from common.model.tensors import ByHead, Matrix, Part

ROWS = 140
# Steps of streams and of prompts. In attention, the third straddles the end of a segment.
STEPS = (range(1), range(1, 19), range(19, 21), range(21, 139), range(139, ROWS))
_HISTORY = SEGMENT_TOKENS - 20
_WINDOW = 37
_WIDTH, _OUTPUTS = 512, 80

_NOISE = NoiseWeights()


class Trial(NamedTuple):
    kernel: str
    run: Callable[[Ops, Sequence[range]], Floats]  # a row of results for each row of each step
    steps: Sequence[range] = STEPS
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


def _mlp_matrices(name: str, activation: Activation = "swiglu") -> list[Matrix]:
    is_gated = activation == "swiglu"
    up = Part(f"{name} up", (_OUTPUTS * (1 + is_gated), _WIDTH), bias="" if is_gated else "bias")
    down = Part(f"{name} down", (_WIDTH, _OUTPUTS))
    return [Matrix((up,), activation), Matrix((down,))]


def _mlp(activation: Activation, ops: Ops, step: range) -> Floats:
    up, down = ops.matrices(_NOISE, _mlp_matrices("mlp", activation))
    activated, out = ops.operand(len(step), _OUTPUTS), _rows(ops, "residual", step, _WIDTH)
    ops.activate(_operand(ops, step), up, activated, len(step))
    ops.linear_add(activated, down, out, len(step))
    return ops.to_numpy(out, len(step))


def _norm(spec: NormSpec, width: int, ops: Ops, step: range) -> Floats:
    x, gain = _rows(ops, "x", step, width), _rows(ops, "gain", range(1 + spec.centred), width)
    out = ops.operand(len(step), width)
    (ops.layer_norm if spec.centred else ops.rms_norm)(x, gain, spec.eps, out, len(step))
    return _read(ops, out, len(step), width)


def _matmul_by_head(ops: Ops, step: range) -> Floats:
    """Each of two heads reads its own columns of the input, as in latent attention."""
    by_head = ByHead(2, input_first=32, input_stride=_WIDTH // 2, output_stride=32)
    (weight,) = ops.matrices(_NOISE, [Matrix((Part("weight", (64, 128)),), by_head=by_head)])
    ops.linear(_operand(ops, step), weight, out := ops.rows(len(step), 64), len(step))
    return ops.to_numpy(out, len(step))


def _learned_positions(ops: Ops, step: range) -> Floats:
    (table,) = ops.matrices(_NOISE, [Matrix((Part("table", (ROWS, _WIDTH)),), multiplied=False)])
    ops.embed_add(table, list(step), out := _rows(ops, "residual", step, _WIDTH))
    return ops.to_numpy(out, len(step))


def _head_norm(width: int, ops: Ops, step: range) -> Floats:
    x = _rows(ops, "x", step, 3 * width)
    ops.norm_heads(x, _rows(ops, "gain", range(1), width), 1e-6, width, 2, len(step))
    return ops.to_numpy(x, len(step))


def _experts(experts: ExpertsSpec, ops: Ops, steps: Sequence[range]) -> Floats:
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
    ops.rope_and_store(_rows(ops, "history", range(_HISTORY), stored), rope, pages, 0, history)

    noise, results = _NOISE.tensor("qkv", ROWS, queries + stored), []
    for step in steps:
        company = [ScheduledChunk([0], 0, everywhere[:WIDE_PAGES], 0)] * (len(steps) > 1)
        chunks = [*company, ScheduledChunk([0] * len(step), _HISTORY + step.start, own_pages, 0)]
        rows = [0] * len(company) + list(step)
        qkv, out = ops.constant(noise[rows]), ops.operand(len(rows), queries)
        ops.rope_and_store(qkv, rope, pages, 0, batch := ops.batch(chunks, causal=causal))
        ops.attend(qkv, pages, 0, batch, 6 * spec.head_dim**-0.5, window, out)
        results.append(_read(ops, out, len(rows), queries)[len(company) :])
    return np.concatenate(results)


def _sampling(spec: ModelSpec, ops: Ops, step: range) -> Floats:
    """The logits lie far apart at the top, so that the two back ends choose alike."""
    order = _NOISE.tensor("logits", step.stop, spec.vocab_size)[step.start :].argsort(kind="stable")
    logits = ops.constant(-np.log1p(order, dtype=np.float32))
    params = [SamplingParams(row % 3, min(9, spec.vocab_size), 0.9, row / 7.3, 2) for row in step]
    samples = ops.sample(logits, params)
    return np.array([[own.logprob, *dict(own.top).values()] for own in samples], np.float32)


MATMUL = Trial("matmul", _by_step(_matmul))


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
    yield Trial("sampling", _by_step(partial(_sampling, spec)), steps, 1e-4)


def _layer_trials(spec: ModelSpec) -> Iterator[Trial]:
    """Of every kernel that the model's layers use, but attention's and the plain product."""
    for norm in dict.fromkeys([*(layer.norm for layer in spec.layers), spec.final_norm]):
        yield Trial("norm", _by_step(partial(_norm, norm, spec.hidden_size)))
    kinds = (own.activation if isinstance(own, MlpSpec) else "swiglu" for own in spec.feed_forwards)
    for activation in dict.fromkeys(kinds):
        yield Trial("activation", _by_step(partial(_mlp, activation)))
    for mixer in dict.fromkeys(map(_without_window, spec.attentions)):
        if isinstance(mixer, LatentAttentionSpec):
            yield Trial("head norm", _by_step(partial(_head_norm, mixer.rank)))
            yield Trial("matmul by head", _by_step(_matmul_by_head))
        elif mixer.qk_norm:
            yield Trial("head norm", _by_step(partial(_head_norm, mixer.head_dim)))
    for experts in spec.feed_forwards:
        if isinstance(experts, ExpertsSpec):
            yield Trial("experts", partial(_experts, experts))
    if spec.learned_positions:
        yield Trial("learned positions", _by_step(_learned_positions))
