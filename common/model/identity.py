"""The part of a model's fingerprint that comes from its spec.

Stored blocks are named by the fingerprint, and workers share blocks only if theirs are equal. So a
model's identity must stay the same from release to release, however ModelSpec changes.

Version 1 describes a model as one flat record, which can say only that all layers are alike. A
model that fits that record is still described by it. Any other is described by its whole spec.
"""

from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from typing import Any

from common.model.spec import (
    AnyAttentionSpec,
    AttentionSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LayerSpec,
    MixerSpec,
    MlpSpec,
    ModelSpec,
    NormSpec,
    Rope,
)
from common.model.weight_names import LLAMA_NAMES, WeightNames

_Fields = list[tuple[str, object]]

_VERSION_1_KINDS = {AttentionSpec, LatentAttentionSpec, MlpSpec, ExpertsSpec}
_LATENT_FIELDS = ("rank", "rope_dim", "key_dim", "value_dim", "query_rank", "interleaved")


def spec_identity(spec: ModelSpec) -> object:
    """Plain data whose repr differs between any two specs that compute differently."""
    kinds = {type(part) for layer in spec.layers for part in (layer.mixer, layer.feed_forward)}
    if kinds <= _VERSION_1_KINDS and _unflatten(flat := _flatten(spec), spec) == spec:
        return set_fields(flat)
    return set_fields(spec, typed=True)


def set_fields(value: Any, *, typed: bool = False) -> Any:
    """Leaves out fields that are at their defaults, so that adding a field changes no identity."""
    if typed and isinstance(value, tuple):
        return tuple(set_fields(item, typed=True) for item in value)
    if not is_dataclass(value):
        return value
    found = [
        (field.name, set_fields(getattr(value, field.name), typed=typed))
        for field in fields(value)
        if field.default is MISSING or getattr(value, field.name) != field.default
    ]
    return (type(value).__name__, found) if typed else found


@dataclass(frozen=True)
class _Version1:
    """Never change this record. The names, order and defaults of its fields are all hashed."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_eps: float
    rope: Rope | None
    tied_embeddings: bool
    names: WeightNames = LLAMA_NAMES
    layer_norm: bool = False
    gelu: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    windows: tuple[int, ...] = ()
    attention_scale: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    float32_inputs: bool = False
    experts: _Fields | None = None
    latent: _Fields | None = None
    vision: _Fields | None = None


def _flatten(spec: ModelSpec) -> _Version1:
    """The record that would describe the model if all its layers were like the first."""
    layer, declared = spec.layers[0], spec.declared
    mixer, mlp = layer.mixer, layer.feed_forward
    assert isinstance(mixer, AnyAttentionSpec)
    assert isinstance(mlp, MlpSpec | ExpertsSpec)
    flat = _Version1(
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        mlp_size=declared.mlp_size or mlp.size,
        layers=len(spec.layers),
        heads=mixer.heads,
        kv_heads=mixer.kv_heads,
        head_dim=mixer.head_dim,
        context=spec.context,
        norm_eps=layer.norm.eps,
        rope=mixer.rope,
        tied_embeddings=spec.tied_embeddings,
        names=spec.names,
        layer_norm=layer.norm.centred,
        gelu=isinstance(mlp, MlpSpec) and mlp.activation == "gelu",
        attention_scale=mixer.scale,
        embedding_scale=spec.embedding_scale,
        residual_scale=layer.residual_scale,
        logit_scale=spec.logit_scale,
        float32_inputs=spec.float32_inputs,
    )
    if isinstance(mixer, LatentAttentionSpec):
        flat = replace(flat, latent=[(name, getattr(mixer, name)) for name in _LATENT_FIELDS])
    else:
        flat = replace(
            flat, qkv_bias=mixer.qkv_bias, out_bias=mixer.out_bias, qk_norm=mixer.qk_norm
        )
    if declared.windows:
        flat = replace(flat, windows=tuple(getattr(own.mixer, "window", 0) for own in spec.layers))
    if declared.experts:
        dense = [("dense_layers", declared.dense_layers)] if declared.dense_layers else []
        flat = replace(flat, experts=set_fields(declared.experts) + dense)
    if vision := spec.vision:
        _, *sizes = set_fields(vision)
        flat = replace(flat, vision=[("tower", spec_identity(vision.encoder)), *sizes])
    return flat


def _unflatten(flat: _Version1, spec: ModelSpec) -> ModelSpec:
    """The model that the record describes. `spec` supplies the parts that it holds whole."""
    norm, declared = NormSpec(flat.norm_eps, flat.layer_norm), spec.declared
    mlp = MlpSpec(flat.mlp_size, "gelu" if flat.gelu else "swiglu")

    def mixer(layer: int) -> MixerSpec:
        if flat.latent:
            sizes: dict[str, Any] = dict(flat.latent)
            scale = flat.attention_scale
            return LatentAttentionSpec(flat.heads, **sizes, rope=flat.rope, scale=scale)
        return AttentionSpec(
            *(flat.heads, flat.kv_heads, flat.head_dim, flat.rope),
            window=flat.windows[layer] if flat.windows else 0,
            scale=flat.attention_scale,
            qkv_bias=flat.qkv_bias,
            out_bias=flat.out_bias,
            qk_norm=flat.qk_norm,
        )

    def feed_forward(layer: int) -> MlpSpec | ExpertsSpec:
        return declared.experts if declared.experts and layer not in declared.dense_layers else mlp

    layers = (
        LayerSpec(mixer(layer), feed_forward(layer), norm, flat.residual_scale)
        for layer in range(flat.layers)
    )
    return ModelSpec(
        *(flat.vocab_size, flat.hidden_size, flat.context, tuple(layers), norm),
        *(flat.tied_embeddings, flat.names),
        learned_positions=flat.rope is None,
        embedding_scale=flat.embedding_scale,
        logit_scale=flat.logit_scale,
        float32_inputs=flat.float32_inputs,
        vision=spec.vision,
        declared=declared,
    )
