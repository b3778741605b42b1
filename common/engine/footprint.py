"""Which tensors a model has, and how many weights a shard, worked out from the spec alone."""

from collections.abc import Iterator

from common.engine.matrices import count_values, named_matrices
from common.engine.tower import tower_matrices
from common.model.shards import Shard
from common.model.spec import ModelSpec


def weight_values(spec: ModelSpec, shard: Shard) -> int:
    """Of its matrices, its norms and its biases. The vision tower is where the head is."""
    groups = named_matrices(spec, shard)
    norms = (2 * len(shard.layers) + shard.has_head(spec)) * spec.hidden_size
    if spec.vision and shard.has_head(spec):
        groups += tower_matrices(spec.vision, spec.hidden_size)
    parts = (part for group in groups for matrix in group.values() for part in matrix.parts)
    biases = sum(len(part.kept[0]) for part in parts if part.bias)
    return count_values(groups) + norms * (1 + spec.layer_norm) + biases


def _norm_names(spec: ModelSpec) -> Iterator[str]:
    names, inner = spec.names, ["q_norm", "k_norm"] if spec.qk_norm else []
    if spec.latent:
        inner = ["kv_a_layernorm", *(["q_a_layernorm"] if spec.latent.query_rank else [])]
    kinds = ("weight", "bias") if spec.layer_norm else ("weight",)
    for layer in range(spec.layers):
        for norm in (names.attention_norm, names.mlp_norm, names.final_norm):
            yield from (f"{norm.format(layer)}.{kind}" for kind in kinds)
        yield from (f"{names.attention.format(layer)}.{norm}.weight" for norm in inner)


def tensor_names(spec: ModelSpec) -> set[str]:
    """All that the shards of a model read between them, and a tied head's copy."""
    groups, names = named_matrices(spec), {*_norm_names(spec), f"{spec.names.head}.weight"}
    if spec.vision:
        groups += tower_matrices(spec.vision, spec.hidden_size)
        names.update(_norm_names(spec.vision.tower))
    for layer in range(spec.layers):
        if (experts := spec.experts_in(layer)) and experts.routing.sigmoid:
            names.add(f"{spec.names.router.format(layer)}.e_score_correction_bias")
    parts = (part for group in groups for matrix in group.values() for part in matrix.parts)
    return names | {name for part in parts for name in (part.name, part.bias) if name}
