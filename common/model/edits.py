"""Ways to make one family's spec from another's, by changing every layer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from common.model.spec import (
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    LongScaling,
    MlpSpec,
    ModelSpec,
    NormSpec,
    Rope,
)


def with_layers(spec: ModelSpec, **changes: Any) -> ModelSpec:
    return replace(spec, layers=tuple(replace(layer, **changes) for layer in spec.layers))


def with_mixers(spec: ModelSpec, **changes: Any) -> ModelSpec:
    return with_each_mixer(spec, [changes] * len(spec.layers))


def with_each_mixer(spec: ModelSpec, changes: Iterable[Mapping[str, Any]]) -> ModelSpec:
    """`changes` has an entry for each layer."""
    pairs = zip(spec.layers, changes, strict=True)
    layers = (replace(own, mixer=own.mixer and replace(own.mixer, **new)) for own, new in pairs)
    return replace(spec, layers=tuple(layers))


def with_windows(spec: ModelSpec, windows: Sequence[int]) -> ModelSpec:
    """`windows` has one for each layer, which is 0 for full attention."""
    spec = with_each_mixer(spec, ({"window": window} for window in windows))
    return replace(spec, declared=replace(spec.declared, windows=True))


def with_norms(spec: ModelSpec, norm: NormSpec) -> ModelSpec:
    return replace(with_layers(spec, norm=norm), final_norm=norm)


def with_context(spec: ModelSpec, context: int) -> ModelSpec:
    """Fixes a rope that would change with a text's length, for texts of up to `context` tokens."""

    def changes(layer: LayerSpec) -> dict[str, Rope]:
        rope = layer.mixer.rope if isinstance(layer.mixer, AttentionSpec) else None
        if not (rope and isinstance(scaling := rope.scaling, LongScaling)):
            return {}
        if context > scaling.original_max_position_embeddings:
            return {}
        return {"rope": replace(rope, scaling=replace(scaling, divisors=scaling.short_divisors))}

    return with_each_mixer(spec, map(changes, spec.layers))


def with_experts(spec: ModelSpec, experts: ExpertsSpec, dense: Sequence[int] = ()) -> ModelSpec:
    """Every layer but those in `dense` gets the experts in place of its MLP."""
    layers = (
        layer if index in dense else replace(layer, feed_forward=experts)
        for index, layer in enumerate(spec.layers)
    )
    mlp = spec.layers[0].feed_forward
    assert isinstance(mlp, MlpSpec)
    declared = replace(spec.declared, mlp_size=mlp.size, experts=experts, dense_layers=tuple(dense))
    return replace(spec, layers=tuple(layers), declared=declared)
