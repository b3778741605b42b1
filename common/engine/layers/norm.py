"""RMS norm and layer norm."""

from common.engine.layers.parameters import Parameters
from common.engine.ops.interface import Operand, Rows
from common.model.spec import NormSpec
from common.model.tensors import Vectors


class Norm:
    @staticmethod
    def tensors(spec: NormSpec, name: str, width: int) -> Vectors:
        kinds = ("weight", "bias") if spec.centred else ("weight",)
        return Vectors(tuple(f"{name}.{kind}" for kind in kinds), width, float(spec.plus_one))

    def __init__(self, spec: NormSpec, parameters: Parameters, key: str) -> None:
        self._ops, self._eps, self._gain = parameters.ops, spec.eps, parameters.constant(key)
        self._norm = self._ops.layer_norm if spec.centred else self._ops.rms_norm

    def write(self, x: Rows, out: Operand, rows: int) -> None:
        self._norm(x, self._gain, self._eps, out, rows)

    def apply(self, x: Rows, rows: int) -> None:
        """A layer norm in place, which is not rounded."""
        self._ops.layer_norm_in_place(x, self._gain, self._eps, rows)

    def apply_to_heads(self, x: Rows, first_column: int, heads: int, rows: int) -> None:
        """An RMS norm in place, over each of `heads` runs of columns as wide as the gain."""
        self._ops.norm_heads(x, self._gain, self._eps, first_column, heads, rows)
