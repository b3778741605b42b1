"""Which tensors a model has, and how many weights a shard, worked out from the spec alone."""

from collections.abc import Iterable

from common.engine.layers.parameters import matrices_of
from common.engine.layers.site import Tensors
from common.engine.runner.decoder import Decoder
from common.engine.runner.vision_encoder import VisionEncoder
from common.model.shards import Shard
from common.model.spec import ModelSpec
from common.model.tensors import Vectors


def _shard_tensors(spec: ModelSpec, shard: Shard) -> list[Tensors]:
    """The vision encoder runs on the rank that has the head."""
    parts = Decoder.tensors(spec, shard)
    if spec.vision and shard.has_head(spec):
        parts += VisionEncoder.tensors(spec.vision, spec.hidden_size)
    return parts


def _vectors_of(parts: Iterable[Tensors]) -> list[Vectors]:
    return [tensor for part in parts for tensor in part.values() if isinstance(tensor, Vectors)]


def matrix_values(parts: Iterable[Tensors]) -> int:
    return sum(matrix.outputs * matrix.inputs for matrix in matrices_of(parts))


def weight_values(spec: ModelSpec, shard: Shard) -> int:
    """How many values the shard's matrices, biases and norms have."""
    parts = _shard_tensors(spec, shard)
    biases = (len(own.kept[0]) for matrix in matrices_of(parts) for own in matrix.parts if own.bias)
    vectors = (len(vectors.names) * vectors.width for vectors in _vectors_of(parts))
    return matrix_values(parts) + sum(biases) + sum(vectors)


def tensor_names(spec: ModelSpec) -> set[str]:
    """Every tensor that the model reads, and the head, which a tied model may store as well."""
    parts = _shard_tensors(spec, Shard.whole(spec))
    sources = (part for matrix in matrices_of(parts) for part in matrix.parts)
    return {
        *(name for part in sources for name in (part.name, part.bias) if name),
        *(name for vectors in _vectors_of(parts) for name in vectors.names),
        f"{spec.names.head}.weight",
    }
