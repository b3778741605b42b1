"""Which tensors a model has, and how large a shard is, worked out without reading a weight."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby

from common.engine.layers.parameters import matrices_of
from common.engine.layers.site import Tensors
from common.engine.ops.cuda.layout import Layout, is_packed
from common.engine.ops.packing import layouts_of
from common.engine.ops.quantized_packing import QuantizedLayout
from common.engine.runner.decoder import Decoder
from common.engine.runner.vision_encoder import VisionEncoder
from common.model.quantization.formats import Format
from common.model.quantized_parts import FormatOf, part_format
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
    vectors = (own.values for own in _vectors_of(parts))
    return matrix_values(parts) + sum(biases) + sum(vectors)


def native_weight_bytes(spec: ModelSpec, shard: Shard, format_of: FormatOf) -> int:
    """The shard's size on the native ops, which keep what is not quantised as bfloat16."""
    matrices = matrices_of(_shard_tensors(spec, shard))
    layouts = (layout for matrix in matrices for layout in layouts_of(matrix, format_of))
    quantized = [layout for layout in layouts if isinstance(layout, QuantizedLayout)]
    replaced = sum(layout.matrix.outputs * layout.matrix.inputs for layout in quantized)
    return 2 * (weight_values(spec, shard) - replaced) + sum(layout.bytes for layout in quantized)


def cuda_weight_bytes(spec: ModelSpec, shard: Shard, format_of: FormatOf) -> int:
    """The shard's size on a GPU, where floats of every type become bfloat16."""
    size = 2 * weight_values(spec, shard)
    for matrix in matrices_of(_shard_tensors(spec, shard)):
        for own, parts in groupby(matrix.parts, lambda part: part_format(part, format_of)):
            if own and is_packed(own):
                outputs, heads = sum(len(part.kept[0]) for part in parts), matrix.by_head.heads or 1
                size += heads * Layout.of(own).bytes(outputs // heads, matrix.inputs)
                size -= 2 * outputs * matrix.inputs
    return size


def formats_used(spec: ModelSpec, format_of: FormatOf) -> list[Format]:
    """The formats of the whole model's matrices, from the one that has the most weights."""
    counts = Counter[Format]()
    for matrix in matrices_of(_shard_tensors(spec, Shard.whole(spec))):
        for part in matrix.parts:
            if own := part_format(part, format_of):
                counts[own] += len(part.kept[0]) * len(part.kept[1])
    return [own for own, _ in counts.most_common()]


def tensor_names(spec: ModelSpec) -> set[str]:
    """Every tensor that the model reads, and the head, which a tied model may store as well."""
    parts = _shard_tensors(spec, Shard.whole(spec))
    sources = (part for matrix in matrices_of(parts) for part in matrix.parts)
    scales = (matrix.learned_scale for matrix in matrices_of(parts) if matrix.learned_scale)
    return {
        *(name for part in sources for name in (part.name, part.bias) if name),
        *(name for vectors in (*_vectors_of(parts), *scales) for name in vectors.names if name),
        f"{spec.names.head}.weight",
    }
