"""Trials of the kernels that read weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from common.engine.gpu.trial import NOISE, ROWS, Trial, by_step, noise_rows
from common.engine.ops.cuda.layout import STRIP, is_packed
from common.engine.ops.interface import Floats, Operand, Ops
from common.engine.selftest.formats import noise_matrix
from common.engine.selftest.tiny_model import NoiseWeights
from common.model.quantization.formats import Format, Quantized
from common.model.spec import (
    GATED,
    Activation,
    ExpertsSpec,
    LatentAttentionSpec,
    MlpAndExpertsSpec,
    MlpSpec,
    ModelSpec,
    Routing,
)
from common.model.tensors import ByHead, Matrix, Part
from common.model.weights import Weights

_WIDTH, _OUTPUTS = 512, 80


class _QuantizedNoise(NoiseWeights):
    """Its matrices all have one format."""

    def __init__(self, format: Format) -> None:
        self._format, self._matrix = format, cache(noise_matrix)

    def tensor(self, name: str, *shape: int, index: int | None = None) -> Floats:
        if len(shape) == 1:
            return super().tensor(name, *shape)
        return self.quantized(name, *shape, rows=slice(None)).values()

    def format(self, name: str) -> Format:
        return self._format

    def quantized(self, name: str, *shape: int, rows: slice) -> Quantized:
        return self._matrix(name, self._format, *shape)[rows]


def _operand(ops: Ops, step: range) -> Operand:
    ops.to_operand(
        noise_rows(ops, "x", step, _WIDTH), x := ops.operand(len(step), _WIDTH), len(step)
    )
    return x


def _matmul(ops: Ops, step: range) -> Floats:
    (weight,) = ops.matrices(NOISE, [Matrix((Part("weight", (_OUTPUTS, _WIDTH)),))])
    ops.linear(_operand(ops, step), weight, out := ops.rows(len(step), _OUTPUTS), len(step))
    return ops.to_numpy(out, len(step))


def _mlp_matrices(
    name: str, activation: Activation, *, bias: bool, size: int = _OUTPUTS
) -> list[Matrix]:
    up, down = (
        Part(f"{name} {side}", shape, bias=f"{name} {side} bias" * bias)
        for side, shape in (
            ("up", (size * (1 + (activation in GATED)), _WIDTH)),
            ("down", (_WIDTH, size)),
        )
    )
    return [Matrix((up,), activation), Matrix((down,))]


def _mlp(activation: Activation, ops: Ops, step: range) -> Floats:
    up, down = ops.matrices(NOISE, _mlp_matrices("mlp", activation, bias=activation not in GATED))
    activated, out = ops.operand(len(step), _OUTPUTS), noise_rows(ops, "residual", step, _WIDTH)
    ops.activate(_operand(ops, step), up, activated, len(step))
    ops.linear_add(activated, down, out, len(step))
    return ops.to_numpy(out, len(step))


def _matmul_by_head(ops: Ops, step: range) -> Floats:
    """Each of two heads reads its own columns of the input, as in latent attention."""
    by_head = ByHead(2, input_first=32, input_stride=_WIDTH // 2, output_stride=32)
    (weight,) = ops.matrices(NOISE, [Matrix((Part("weight", (64, 128)),), by_head=by_head)])
    ops.linear(_operand(ops, step), weight, out := ops.rows(len(step), 64), len(step))
    return ops.to_numpy(out, len(step))


def _learned_positions(ops: Ops, step: range) -> Floats:
    (table,) = ops.matrices(NOISE, [Matrix((Part("table", (ROWS, _WIDTH)),), multiplied=False)])
    ops.embed_add(table, list(step), out := noise_rows(ops, "residual", step, _WIDTH))
    return ops.to_numpy(out, len(step))


def _quantized(weights: Weights, ops: Ops, step: range) -> Floats:
    """A product, and beside it a look-up in the same matrix."""
    (weight,) = ops.matrices(weights, [Matrix((Part("weight", (ROWS, _WIDTH)),))])
    ops.linear(_operand(ops, step), weight, product := ops.rows(len(step), ROWS), len(step))
    ops.embed(weight, list(step), 1.0, embedded := ops.rows(len(step), _WIDTH))
    return np.hstack([ops.to_numpy(own, len(step)) for own in (product, embedded)])


def _experts(
    experts: ExpertsSpec,
    ops: Ops,
    steps: Sequence[range],
    weights: Weights = NOISE,
    size: int = _OUTPUTS,
) -> Floats:
    """The experts' weights repeat, since a model may have hundreds."""
    kinds = [
        _mlp_matrices(str(own), experts.activation, bias=experts.bias, size=size)
        for own in range(3)
    ]
    pairs = [kinds[own % 3] for own in range(experts.count)]
    ups = ops.matrices(weights, [replace(up, clamp=experts.clamp) for up, _ in pairs])
    downs = ops.matrices(
        weights, [replace(own[1], scale=1 + at % 2) for at, own in enumerate(pairs)]
    )
    bias = NOISE.tensor("bias", experts.count) / 8 * experts.routing.sigmoid
    layer = ops.experts(ups, downs, experts.routing, bias.tolist(), 0)
    # Far enough apart that the two back ends choose alike.
    order = NOISE.tensor("scores", ROWS, experts.count).argsort(kind="stable")
    scores, results = (4 * order / experts.count - 2).astype(np.float32), []
    for step in steps:
        own, out = ops.constant(scores[step]), noise_rows(ops, "residual", step, _WIDTH)
        ops.add_experts(_operand(ops, step), own, layer, out, len(step))
        results.append(ops.to_numpy(out, len(step)))
    return np.concatenate(results)


MATMUL = Trial("matmul", by_step(_matmul))


def product_trials(spec: ModelSpec) -> Iterator[Trial]:
    dense = (own.mlp if isinstance(own, MlpAndExpertsSpec) else own for own in spec.feed_forwards)
    kinds = (own.activation for own in dense if isinstance(own, MlpSpec) or own.shared_size)
    for activation in dict.fromkeys(kinds):
        yield Trial("activation", by_step(partial(_mlp, activation)))
    if any(isinstance(mixer, LatentAttentionSpec) for mixer in spec.mixers):
        yield Trial("matmul by head", by_step(_matmul_by_head))
    for experts in spec.experts:
        yield Trial("experts", partial(_experts, experts))
    if spec.learned_positions:
        yield Trial("learned positions", by_step(_learned_positions))


def format_trials(spec: ModelSpec, formats: Sequence[Format]) -> Iterator[Trial]:
    """The reference ops do not round inputs to int8, so each product differs a little."""
    for own in filter(is_packed, formats):
        weights = _QuantizedNoise(own)
        yield Trial(f"the product of {own.name} weights", by_step(partial(_quantized, weights)))
        if spec.experts:
            # Without a gate, whose steep slope would magnify that difference.
            few = ExpertsSpec(3, STRIP, Routing(2), 0, "relu2")
            run = partial(_experts, few, weights=weights, size=STRIP)
            yield Trial(f"experts of {own.name} weights", run, tolerance=0.05)
