"""What every back end provides."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import Sample, SamplingParams
from common.kv.layout import KvLayout, StateLayout
from common.model.spec import Routing
from common.model.tensors import Matrix
from common.model.weights import Weights

# Each back end has its own types for these buffers, and no other code looks inside them.
Rows = Any  # float32 activations
Operand = Any  # activations as a matmul reads them
Weight = Any
AdapterWeights = Any
Batch = Any

Floats = NDArray[np.float32]

# How a value x is made from itself and another, y. "soft_cap" is y * tanh(x / y).
Combination = Literal[
    "copy", "add", "times", "times_sigmoid", "times_silu", "times_gelu", "soft_cap"
]


class Columns(NamedTuple):
    rows: Rows
    first: int
    width: int


# For each sequence, the runs of its rows that take its recurrent state from one page to another:
# the first row, how many, and the two pages. A state that comes from page -1 starts as zeros.
# Each of a sequence's later legs goes on from the one before it.
Legs = list[list[tuple[int, int, int, int]]]


class RecurrenceShape(NamedTuple):
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    # The first column of each of the recurrence's inputs. Steps and strengths have one a head.
    queries: int
    keys: int
    values: int
    steps: int
    strengths: int  # of the delta rule; -1 for Mamba-2, in which a step is also the strength
    state_first: int  # where the matrices begin in a state
    shortest_step: float = 0.0
    longest_step: float = math.inf


MAX_TERM_RANK = 1024


class Term(NamedTuple):
    """What an adapter adds to a product: `up @ (down @ x)`. Both matrices are bfloat16."""

    down: NDArray[Any]  # [rank][input], where the rank is a multiple of 16
    up: NDArray[Any]  # [output][rank]
    is_gated: bool  # the first half of the outputs are gates


class AdapterRun(NamedTuple):
    weights: AdapterWeights
    rows: range


def rows_by_adapter(runs: Sequence[AdapterRun]) -> dict[AdapterWeights, list[int]]:
    groups: dict[AdapterWeights, list[int]] = {}
    for weights, rows in runs:
        groups.setdefault(weights, []).extend(rows)
    return groups


class Pages(Protocol):
    """Paged KV. Pieces may be read and written from any thread, in the layout's wire format."""

    def read(self, layers: list[int], pages: list[int]) -> bytes: ...
    def write(self, layers: list[int], pages: list[int], data: bytes) -> None: ...


@runtime_checkable
class ChecksummingPages(Protocol):
    """Pages that copy and checksum in one call. csrc/copies.h describes the arguments."""

    def can_copy(self) -> bool: ...

    def copy_out(
        self,
        first_layer: int,
        layers: int,
        pages: Sequence[int],
        seeds: Sequence[int],
        offsets: Sequence[int],
        memory: memoryview,
        /,
    ) -> bytes: ...

    def copy_in(
        self,
        first_layer: int,
        layers: int,
        pages: Sequence[int],
        seeds: Sequence[int],
        offsets: Sequence[int],
        memory: memoryview,
        checksums: bytes,
        /,
    ) -> list[int]: ...


class Experts(Protocol):
    def routed_tokens(self) -> list[int]:
        """How many tokens have been routed to each expert. Safe to call from any thread."""


class Ops(Protocol):
    """The fused ops that layers are written in. Each works on the first `rows` of its buffers.

    A back end may only queue an op. Its result is certain after `run` or `sample`, and whatever
    it was given must stay alive until then.
    """

    backend: str
    isa: str
    kv_dtype: str
    reproducible: bool  # bits do not depend on the batch, the chunk or the threads
    out_of_memory: tuple[type[Exception], ...]  # errors after which later ops still work

    def matrices(self, weights: Weights, wanted: Sequence[Matrix]) -> list[Weight]: ...
    def constant(self, values: NDArray[np.float32]) -> Rows: ...
    def rows(self, capacity: int, width: int) -> Rows: ...
    def operand(self, capacity: int, width: int) -> Operand: ...
    def pages(self, layout: KvLayout | StateLayout, count: int) -> Pages: ...

    def batch(self, chunks: Sequence[ScheduledChunk], *, causal: bool = True) -> Batch:
        """Describes a step to the ops. Without `causal`, a token attends to its whole chunk.

        A token of a bidirectional tile also attends to the rest of that tile.
        """

    def window_batch(self, chunks: Sequence[ScheduledChunk], window: int) -> Batch:
        """As `batch`, for chunks whose pages are the window group's."""

    def state_batch(self, legs: Legs) -> Batch:
        """Describes a step to `convolve` and `recur`."""

    def experts(
        self,
        ups: list[Weight],
        downs: list[Weight],
        routing: Routing,
        bias: list[float],
        first: int,
    ) -> Experts:
        """`ups` and `downs` are for the experts from `first` on. `bias` covers every expert."""

    def embed(self, table: Weight, tokens: list[int], scale: float, out: Rows) -> None: ...
    def embed_add(self, table: Weight, tokens: list[int], out: Rows) -> None: ...
    def rms_norm(self, x: Rows, gain: Rows, eps: float, out: Operand, rows: int) -> None: ...

    def layer_norm(self, x: Rows, gain: Rows, eps: float, out: Operand, rows: int) -> None:
        """The second row of `gain` is the bias."""

    def layer_norm_in_place(self, x: Rows, gain: Rows, eps: float, rows: int) -> None: ...

    def norm_heads(
        self, x: Rows, gain: Rows, eps: float, first_column: int, heads: int, rows: int
    ) -> None:
        """RMS norm in place on each of `heads` heads, as wide as `gain`, from `first_column`."""

    def linear(self, x: Operand, weight: Weight, out: Rows, rows: int) -> None: ...
    def linear_add(self, x: Operand, weight: Weight, out: Rows, rows: int) -> None: ...

    def activate(self, x: Operand, weight: Weight, out: Operand, rows: int) -> None:
        """A product with the weight's activation, written as the input of another product."""

    def preactivate(self, x: Operand, weight: Weight, out: Rows, rows: int) -> None:
        """The first half of `activate`. The order of gated outputs is the back end's own."""

    def apply_activation(self, x: Rows, weight: Weight, out: Operand, rows: int) -> None:
        """The second half of `activate`. The two give the same bits as it does."""

    def adapter(self, terms: Sequence[Term | None]) -> AdapterWeights:
        """`terms` has an entry for each site. Safe to call from any thread."""

    def adapter_batch(self, runs: Sequence[AdapterRun]) -> Batch: ...

    def add_terms(self, x: Operand, batch: Batch, site: int, out: Rows) -> None:
        """Adds to each row that has an adapter that adapter's term for this site.

        `down @ x` is rounded as an operand is.
        """

    def add_experts(self, x: Operand, scores: Rows, experts: Any, out: Rows, rows: int) -> None: ...

    def expert_terms(
        self, x: Operand, scores: Rows, experts: Any, chosen: Rows, terms: Rows, rows: int
    ) -> None:
        """Writes each row's experts to `chosen`, for a layer whose experts are sharded.

        The weighted results of the experts that this process holds go to consecutive rows of
        `terms`, in the same order.
        """

    def to_operand(self, x: Rows, out: Operand, rows: int) -> None: ...
    def to_rows(self, x: Operand, out: Rows, rows: int) -> None: ...

    def rope_and_store(self, qkv: Rows, rope: Rows, pages: Any, layer: int, batch: Batch) -> None:
        """Applies rope to each query and key head, and stores the keys and values in the pages.

        Only a head's first dimensions are rotated, as many as `rope` is wide.
        """

    def rope_rows_and_store(
        self, qkv: Rows, rope: Rows, pages: Any, layer: int, batch: Batch
    ) -> None:
        """As `rope_and_store`, but each row of `qkv` is rotated by the same row of `rope`."""

    def attend(
        self,
        qkv: Rows,
        pages: Any,
        layer: int,
        batch: Batch,
        scale: float,
        window: int,
        out: Operand,
        sinks: Rows | None = None,
    ) -> None:
        """Attends to the stored KV: the last `window` tokens, or all if `window` is 0.

        It reads no block before the window. `sinks` has a score for each head, of a key that has
        no value.
        """

    def rotate(self, x: Rows, rope: Rows, head_dim: int, batch: Batch) -> None:
        """Applies rope to every head of `x`."""

    def scale_by_position(self, x: Rows, width: int, factors: Rows, batch: Batch) -> None:
        """Multiplies x's first columns. `factors` has one row, with a column for each position."""

    def combine(self, how: Combination, x: Columns, y: Columns, rows: int) -> None:
        """Changes `x` in place. If `y` has only one column, or one row, that serves them all."""

    def convolve(
        self,
        x: Rows,
        first_column: int,
        weights: Rows,
        silu: bool,
        states: Any,
        layer: int,
        legs: Batch,
    ) -> None:
        """A causal convolution of each channel in place, with a SiLU after it or not.

        `weights` has a row for each tap, from the earliest, and then the bias.
        """

    def recur(
        self,
        x: Rows,
        shape: RecurrenceShape,
        constants: Rows,
        states: Any,
        layer: int,
        legs: Batch,
        out: Rows,
    ) -> None:
        """Takes each head's state through the rows, one at a time.

        The rows of `constants` are the logarithms of the decay rates, the steps' bias, and how
        much of each value goes straight to `out`.
        """

    def keep_rows(self, x: Rows, rows: list[int]) -> None:
        """Moves these rows, whose indices must rise, to the start of `x`."""

    def run(self) -> None: ...
    def sample(self, logits: Rows, params: Sequence[SamplingParams]) -> list[Sample]: ...
    def to_numpy(self, x: Rows, rows: int) -> Floats: ...
    def from_numpy(self, values: Floats, out: Rows, first_row: int = 0) -> None: ...

    def rest(self) -> None:
        """Says that the engine is idle, so that other workers may borrow this worker's cores."""
