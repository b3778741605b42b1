"""The linear layer, which is where tensor parallelism lives.

Each rank computes whole sums for some of the outputs, and the ranks then gather their outputs.
Adding up partial sums, as an all-reduce does, would move less but would change the bits.
"""

from typing import Protocol

from common.engine.ops.interface import Experts, Operand, Ops, Rows, Weight
from common.model.spec import ExpertsSpec
from common.model.tensors import Matrix


class TensorGroup(Protocol):
    """The ranks that share a layer. All of them make each of these calls at the same time."""

    def gather(self, part: Operand, width: int, rows: int) -> Operand:
        """All `width` columns of an activation, of which each rank has a part."""

    def write_product(
        self, x: Operand, weight: Weight, widths: tuple[int, ...], out: Rows, rows: int
    ) -> None:
        """Writes a whole product, of parts this wide. Each rank's `weight` has a share of each."""

    def add_product(self, x: Operand, weight: Weight, residual: Rows, rows: int) -> None:
        """Adds to `residual` a product of which each rank's `weight` makes some outputs."""

    def add_experts(
        self, x: Operand, scores: Rows, spec: ExpertsSpec, held: Experts, residual: Rows, rows: int
    ) -> None:
        """Adds to `residual` the results of each row's experts, whichever rank holds them."""


class Linear:
    def __init__(self, ops: Ops, weight: Weight) -> None:
        self._ops, self._weight = ops, weight

    def write(self, x: Operand, out: Rows, rows: int) -> None:
        self._ops.linear(x, self._weight, out, rows)

    def activate(self, x: Operand, out: Operand, rows: int) -> None:
        """Applies the matrix's activation, and leaves the result as another linear's input."""
        self._ops.activate(x, self._weight, out, rows)

    def add(self, x: Operand, residual: Rows, rows: int) -> None:
        self._ops.linear_add(x, self._weight, residual, rows)

    write_whole, add_whole = write, add  # these differ under tensor parallelism


class ParallelLinear(Linear):
    """Holds some of a matrix's outputs.

    `write` and `activate` take a whole input and give this rank's outputs, so they need nothing
    from the others. `add` takes this rank's part of the input, and adds every rank's outputs.
    `write_whole` and `add_whole` take a whole input, and give every rank's outputs.
    """

    def __init__(self, ops: Ops, weight: Weight, matrix: Matrix, group: TensorGroup) -> None:
        super().__init__(ops, weight)
        self._inputs, self._widths, self._group = matrix.inputs, matrix.whole_widths, group

    def add(self, x: Operand, residual: Rows, rows: int) -> None:
        self.add_whole(self._group.gather(x, self._inputs, rows), residual, rows)

    def write_whole(self, x: Operand, out: Rows, rows: int) -> None:
        self._group.write_product(x, self._weight, self._widths, out, rows)

    def add_whole(self, x: Operand, residual: Rows, rows: int) -> None:
        self._group.add_product(x, self._weight, residual, rows)
