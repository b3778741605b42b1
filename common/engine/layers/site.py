"""Where a part of a layer stands in its model, which decides the tensors that it reads."""

from dataclasses import dataclass, replace

from common.model.shards import Shard
from common.model.spec import LayerSpec, ModelSpec
from common.model.tensors import Matrix, Part, Vectors, linear_part
from common.model.weight_names import WeightNames

# What a part of a model reads, under keys of its own choosing.
Tensors = dict[str, Matrix | Vectors]


@dataclass(frozen=True)
class Site:
    model: ModelSpec
    index: int  # the layer's number in the whole model
    shard: Shard

    @property
    def layer(self) -> LayerSpec:
        return self.model.layers[self.index]

    @property
    def names(self) -> WeightNames:
        return self.model.names

    def name(self, template: str) -> str:
        return template.format(self.index)

    def part(self, template: str, outputs: int, inputs: int, *, bias: bool = False) -> Part:
        """A whole matrix of this layer, whichever way round the family stores it."""
        part = linear_part(self.name(template), outputs, inputs, bias=bias)
        if self.names.inputs_first:
            return replace(part, shape=(inputs, outputs), transposed=True)
        return part

    def split(self, matrix: Matrix) -> Matrix:
        """Keeps only the outputs that this rank computes under tensor parallelism."""

        def cut(part: Part) -> Part:
            share = self.shard.share(len(outputs := part.kept[0]))
            return replace(part, outputs=outputs[share.start : share.stop])

        if self.shard.columns == 1:
            return matrix
        whole_widths = tuple(len(part.kept[0]) for part in matrix.parts)
        return replace(matrix, parts=tuple(map(cut, matrix.parts)), whole_widths=whole_widths)

    def to_residual(self, template: str, inputs: int, *, bias: bool = False) -> Matrix:
        """A mixer's or an MLP's last matrix, whose product is added to the residual."""
        part = self.part(template, self.model.hidden_size, inputs, bias=bias)
        return self.split(Matrix((part,), scale=self.layer.residual_scale))
