"""Ways to make one family's spec from another's, by changing every layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from common.model.spec import AttentionSpec, ExpertsSpec, ModelSpec


def with_layers(spec: ModelSpec, **changes: Any) -> ModelSpec:
    return replace(spec, layers=tuple(replace(layer, **changes) for layer in spec.layers))


def with_mixers(spec: ModelSpec, **changes: Any) -> ModelSpec:
    layers = (replace(layer, mixer=replace(layer.mixer, **changes)) for layer in spec.layers)
    return replace(spec, layers=tuple(layers))


def with_windows(spec: ModelSpec, windows: Sequence[int]) -> ModelSpec:
    """`windows` has one for each layer, which is 0 for full attention."""
    layers = []
    for layer, window in zip(spec.layers, windows, strict=True):
        assert isinstance(layer.mixer, AttentionSpec)
        layers.append(replace(layer, mixer=replace(layer.mixer, window=window)))
    return replace(spec, layers=tuple(layers), declared=replace(spec.declared, windows=True))


def with_experts(spec: ModelSpec, experts: ExpertsSpec, dense: Sequence[int] = ()) -> ModelSpec:
    """Every layer but those in `dense` gets the experts in place of its MLP."""
    layers = (
        layer if index in dense else replace(layer, feed_forward=experts)
        for index, layer in enumerate(spec.layers)
    )
    mlp_size = spec.layers[0].feed_forward.size
    declared = replace(spec.declared, mlp_size=mlp_size, experts=experts, dense_layers=tuple(dense))
    return replace(spec, layers=tuple(layers), declared=declared)
