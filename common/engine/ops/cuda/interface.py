"""What the ops ask of a weight on the device, whatever its format."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol, Self

from torch import Tensor

from common.engine.ops.cuda.tiles import Tile
from common.model.tensors import Matrix


class Queues(NamedTuple):
    """The terms that each of a layer's experts must compute. See kernels/experts.py."""

    chosen: Tensor  # [row][choice]
    counts: Tensor  # [expert]
    terms: Tensor  # [expert][place in its queue]
    first: int  # the expert whose weight is the first of the stack
    terms_per_row: int  # how many terms read each row of the input
    weights: Tensor | None = None  # if given, each term's product is multiplied by its weight

    def load(self, held: int) -> tuple[int, int]:
        """The usual length of a queue, and the most of `held` experts that can have work."""
        terms = self.chosen.numel()
        return -(-terms // len(self.counts)), min(held, terms)

    def arguments(self, held: int) -> tuple[object, ...]:
        """For a grouped product whose grid has a program for each expert that can have work."""
        choices = self.chosen if self.chosen.numel() < held else None
        return self.weights, (choices, self.counts, self.terms), len(self.chosen), self.first, held


class Stack(Protocol):
    """The weights of consecutive experts."""

    def multiply(self, x: Tensor, out: Tensor, queues: Queues, tiles: Sequence[Tile]) -> None:
        """Writes each queued term's product to that term's row of `out`."""


class Weight(Protocol):
    """Gate and up outputs alternate. The activation is read from `matrix` at each product."""

    matrix: Matrix

    @property
    def kind(self) -> Hashable:
        """Weights of one shape and one kind can be stacked."""

    def multiply(
        self, x: Tensor, out: Tensor, rows: int, tiles: Sequence[Tile], *, add: bool = False
    ) -> None: ...

    def look_up(self, tokens: Tensor) -> Tensor:
        """These rows of the matrix, in a type of float that holds them exactly."""

    def stack(self, weights: Sequence[Self]) -> Stack:
        """Each weight becomes a view of the stack, which frees its separate copy."""
