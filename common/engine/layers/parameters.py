"""Loads the tensors that a model's parts ask for, and hands them out in a back end's form."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from common.engine.layers.adapters import Adapters
from common.engine.layers.linear import Linear, ParallelLinear, TensorGroup
from common.engine.layers.site import Tensors
from common.engine.ops.interface import Floats, Ops, Rows, Weight
from common.model.tensors import Matrix, Vectors
from common.model.weights import Weights


@dataclass(frozen=True)
class Parameters:
    """One part's tensors, under the keys that it asked for them by."""

    ops: Ops
    matrices: dict[str, tuple[Matrix, Weight]]
    vectors: dict[str, Floats]
    group: TensorGroup | None
    adapters: Adapters | None = None

    def weight(self, key: str) -> Weight:
        return self.matrices[key][1]

    def linear(self, key: str) -> Linear:
        matrix, weight = self.matrices[key]
        if self.group:
            return ParallelLinear(self.ops, weight, matrix, self.group)
        return self.whole_linear(key)

    def whole_linear(self, key: str) -> Linear:
        """Of a matrix that every rank has whole."""
        if self.adapters:
            return self.adapters.linear(*self.matrices[key])
        return Linear(self.ops, self.weight(key))

    def constant(self, key: str) -> Rows:
        return self.ops.constant(self.vectors[key])


def matrices_of(parts: Iterable[Tensors]) -> list[Matrix]:
    return [tensor for part in parts for tensor in part.values() if isinstance(tensor, Matrix)]


def load_parameters(
    ops: Ops, weights: Weights, parts: Sequence[Tensors], group: TensorGroup | None = None
) -> list[Parameters]:
    """Loads all the parts' matrices in one call, so that a back end can cache them as one file."""
    loaded = iter(ops.matrices(weights, matrices_of(parts)))
    return [
        Parameters(
            ops,
            {key: (own, next(loaded)) for key, own in part.items() if isinstance(own, Matrix)},
            {key: own.read(weights) for key, own in part.items() if isinstance(own, Vectors)},
            group,
        )
        for part in parts
    ]
