"""Recipes for the matrices and vectors that layers use, in terms of a checkpoint's tensors.

Packed weights are cached under a hash of their matrices' reprs. Any change to the repr of Part,
ByHead or Matrix therefore makes every user pack their weights again.
"""

import math
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.model.spec import GATED, Activation
from common.model.weights import Weights


@dataclass(frozen=True)
class Part:
    """A tensor, or some rows of one, as [outputs][inputs]."""

    name: str
    shape: tuple[int, ...]  # as it is stored
    rows: tuple[range, ...] = ()  # all of them if empty
    transposed: bool = False  # applied after `rows` are taken
    index: int | None = None  # which matrix to take, if the tensor is a stack of them
    bias: str = ""
    # After all the above, only these outputs and inputs are kept.
    outputs: range | None = None
    inputs: range | None = None
    # Outputs whose bias is taken as zero. Biases are not packed, so this stays out of the repr.
    unbiased: tuple[range, ...] = field(default=(), repr=False)

    @property
    def whole_size(self) -> tuple[int, int]:
        rows, *rest = self.shape if self.index is None else self.shape[1:]
        rows, columns = sum(map(len, self.rows)) or rows, math.prod(rest)
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def kept(self) -> tuple[range, range]:
        outputs, inputs = self.whole_size
        return self.outputs or range(outputs), self.inputs or range(inputs)

    def read_bias(self, weights: Weights) -> NDArray[Any]:
        if self.index is None:
            bias = weights.tensor(self.bias, self.shape[0] if self.rows else self.whole_size[0])
        else:
            bias = weights.tensor(self.bias, *self.shape[:2], index=self.index)
        bias = bias[list(chain(*self.rows))] if self.rows else bias.copy()
        bias[list(chain(*self.unbiased))] = 0
        return bias[self.kept[0]]


class ByHead(NamedTuple):
    """Each head has an equal part of the outputs, and reads and writes columns of its own."""

    heads: int = 0  # 0 for a matrix that spans all columns
    input_first: int = 0
    input_stride: int = 0
    output_first: int = 0
    output_stride: int = 0


@dataclass(frozen=True)
class Matrix:
    """Parts that are multiplied as one: activation((x @ parts + bias) * scale)."""

    parts: tuple[Part, ...]
    activation: Activation | Literal[""] = ""  # if it is gated, the gate's outputs come first
    scale: float = 1.0
    by_head: ByHead = ByHead()  # noqa: RUF009 (a tuple)
    multiplied: bool = True  # False for a table whose rows are only looked up
    # These do not change what is packed, so they stay out of the repr.
    whole_widths: tuple[int, ...] = field(
        default=(), repr=False
    )  # of a rank's parts, before the cut
    clamp: tuple[float, float] = field(default=(1.0, 0.0), repr=False)  # as in ExpertsSpec
    learned_scale: "Vectors | None" = field(default=None, repr=False)  # one value, times `scale`

    @property
    def is_gated(self) -> bool:
        return self.activation in GATED

    @property
    def outputs(self) -> int:
        return sum(len(part.kept[0]) for part in self.parts)

    @property
    def inputs(self) -> int:
        return len(self.parts[0].kept[1])

    def read(self, weights: Weights) -> NDArray[Any]:
        tensor, found = cache(weights.tensor), []  # many parts may come from one
        for part in self.parts:
            values = tensor(part.name, *part.shape, index=part.index)
            if part.rows:
                values = values[list(chain(*part.rows))]
            values = values.T if part.transposed else values.reshape(len(values), -1)
            found.append(values[tuple(slice(own.start, own.stop) for own in part.kept)])
        return found[0] if len(found) == 1 else np.concatenate(found)

    def read_bias(self, weights: Weights) -> list[float]:
        biases = (part.read_bias(weights) for part in self.parts if part.bias)
        return [value for bias in biases for value in bias.astype(np.float32).tolist()]

    def read_scale(self, weights: Weights) -> float:
        return self.scale * (self.learned_scale.read(weights).item() if self.learned_scale else 1)


@dataclass(frozen=True)
class Vectors:
    """Tensors of one axis and one width, such as a norm's gain and bias."""

    names: tuple[str, ...]  # an empty name stands for zeros
    width: int
    plus: float = 0.0  # added to every value
    kept: range | None = None  # the columns that are wanted, if not all
    taps: int = 0  # if set, the first tensor is a convolution's, and gives a row for each tap

    @property
    def values(self) -> int:
        """How many of the checkpoint's values it has."""
        rows = sum(map(bool, self.names)) + max(self.taps - 1, 0)
        return rows * len(self.kept or range(self.width))

    def read(self, weights: Weights) -> NDArray[np.float32]:
        """A row for each name."""
        zeros, names = np.zeros(self.width), self.names[bool(self.taps) :]
        rows = [weights.tensor(name, self.width) if name else zeros for name in names]
        if self.taps:
            rows[:0] = weights.tensor(self.names[0], self.width, 1, self.taps)[:, 0].T
        values = np.stack([row.astype(np.float32) for row in rows])
        return values[:, self.kept or slice(None)] + np.float32(self.plus)


def linear_part(name: str, outputs: int, inputs: int, *rows: range, bias: bool = False) -> Part:
    """The weight of the torch.nn.Linear called `name`: only `rows` of it, if any are given."""
    return Part(f"{name}.weight", (outputs, inputs), rows, bias=f"{name}.bias" if bias else "")
