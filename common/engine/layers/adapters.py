"""LoRA: each adapter's term is a product of its own, added after the base's and never merged."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import ml_dtypes
import numpy as np

from common.engine.core.chunk import ScheduledChunk
from common.engine.layers.linear import Linear
from common.engine.layers.workspace import Buffers
from common.engine.ops.interface import (
    MAX_TERM_RANK,
    AdapterRun,
    AdapterWeights,
    Batch,
    Operand,
    Rows,
    Term,
    Weight,
)
from common.model.adapters import AdapterError, LowRank, StoredAdapter
from common.model.tensors import Matrix, Part
from common.model.weights import plain_name

_RANK_STEP = 16  # kernels take this many inputs at a time


@dataclass(frozen=True, eq=False)
class Adapter:
    weights: AdapterWeights
    sites: frozenset[int]  # those that it has a term for
    nbytes: int


class Adapters:
    """A decoder's *sites*, the products that an adapter can change, and the step's adapters.

    `load` may be called from any thread. The rest belongs to the engine's.
    """

    def __init__(self, buffers: Buffers, *, is_sharded: bool) -> None:
        self.buffers = buffers
        self.problem = "a sharded worker cannot run adapters" if is_sharded else ""
        self.matrices: list[Matrix] = []  # by site
        self._unadaptable: set[str] = set()
        # What the ops are told of the current rows, and the sites at which any of them has a term.
        self.batch: Batch = None
        self.sites: Collection[int] = ()

    def linear(self, matrix: Matrix, weight: Weight) -> Linear:
        if matrix.by_head.heads or not all(map(_is_plain, matrix.parts)):
            self._unadaptable.update(plain_name(part.name) for part in matrix.parts)
            return Linear(self.buffers.ops, weight)
        self.matrices.append(matrix)
        return _AdaptedLinear(self, len(self.matrices) - 1, weight)

    def load(self, stored: StoredAdapter) -> Adapter:
        if self.problem:
            raise AdapterError(self.problem)
        names = {plain_name(part.name) for matrix in self.matrices for part in matrix.parts}
        if others := sorted(stored.modules.keys() - (names - self._unadaptable)):
            raise AdapterError(
                f"it adapts {others[0].removesuffix('.weight')}, which is not one of this model's "
                "attention, recurrent or dense feed-forward projections that can be adapted"
            )
        terms = [_term(matrix, stored.modules) for matrix in self.matrices]
        weights = self.buffers.ops.adapter(terms)
        sites = frozenset(site for site, term in enumerate(terms) if term)
        return Adapter(weights, sites, sum(own.down.nbytes + own.up.nbytes for own in terms if own))

    def blank(self) -> Adapter:
        """One that adds nothing, but takes every product the way that an adapter's goes."""
        sites = range(len(self.matrices))
        return Adapter(self.buffers.ops.adapter([None for _ in sites]), frozenset(sites), 0)

    def begin(self, chunks: Sequence[ScheduledChunk]) -> Batch:
        """The products that follow are of these chunks' rows. The result must outlive their ops."""
        used = {chunk.adapter for chunk in chunks if chunk.adapter}
        self.sites = frozenset().union(*(adapter.sites for adapter in used))
        self.batch = self.buffers.ops.adapter_batch(adapter_runs(chunks)) if used else None
        return self.batch

    def begin_any(self, batch: Batch) -> None:
        """The products that follow serve whichever adapters `batch` later names, as in a graph."""
        self.batch, self.sites = batch, () if batch is None else range(len(self.matrices))


def adapter_runs(chunks: Iterable[ScheduledChunk]) -> list[AdapterRun]:
    runs, row = [], 0
    for chunk in chunks:
        if chunk.adapter:
            runs.append(AdapterRun(chunk.adapter.weights, range(row, row + len(chunk.tokens))))
        row += len(chunk.tokens)
    return runs


class _AdaptedLinear(Linear):
    def __init__(self, adapters: Adapters, site: int, weight: Weight) -> None:
        super().__init__(adapters.buffers.ops, weight)
        self._adapters, self._site = adapters, site

    def write(self, x: Operand, out: Rows, rows: int) -> None:
        self._ops.linear(x, self._weight, out, rows)
        if self._site in self._adapters.sites:
            self._ops.add_terms(x, self._adapters.batch, self._site, out)

    def add(self, x: Operand, residual: Rows, rows: int) -> None:
        self._ops.linear_add(x, self._weight, residual, rows)
        if self._site in self._adapters.sites:
            self._ops.add_terms(x, self._adapters.batch, self._site, residual)

    def activate(self, x: Operand, out: Operand, rows: int) -> None:
        ops, adapters = self._ops, self._adapters
        if self._site not in adapters.sites:
            ops.activate(x, self._weight, out, rows)
            return
        sums = adapters.buffers.rows("preactivated", adapters.matrices[self._site].outputs)
        ops.preactivate(x, self._weight, sums, rows)
        ops.add_terms(x, adapters.batch, self._site, sums)
        ops.apply_activation(sums, self._weight, out, rows)

    write_whole, add_whole = write, add


def _is_plain(part: Part) -> bool:
    """Whether the part is some of a module's outputs, each with all its inputs."""
    is_cut = part.inputs is not None or (part.transposed and bool(part.rows))
    return len(part.shape) == 2 and part.index is None and not is_cut


def _term(matrix: Matrix, modules: dict[str, LowRank]) -> Term | None:
    """Joins the modules of the matrix's parts. Each has its own ranks, and zeros in the others'."""
    names = [plain_name(part.name) for part in matrix.parts]
    if not (used := {name: modules[name] for name in names if name in modules}):
        return None
    ends = np.cumsum([len(own.down) for own in used.values()]).tolist()
    if (rank := -(-ends[-1] // _RANK_STEP) * _RANK_STEP) > MAX_TERM_RANK:
        raise AdapterError(f"the ranks of {', '.join(used)} add up to more than {MAX_TERM_RANK}")
    down = np.zeros((rank, matrix.inputs), ml_dtypes.bfloat16)
    up, first = np.zeros((matrix.outputs, rank), ml_dtypes.bfloat16), 0
    for name, part in zip(names, matrix.parts, strict=True):
        outputs = range(first, first := first + len(part.kept[0]))
        if own := used.get(name):
            _check_shape(name, own, part)
            end = ends[list(used).index(name)]
            ranks, picked = slice(end - len(own.down), end), own.up.astype(np.float32)
            picked = (picked[list(chain(*part.rows))] if part.rows else picked)[part.kept[0]]
            with np.errstate(all="ignore"):
                down[ranks], up[outputs, ranks] = own.down, picked * (own.scale * matrix.scale)
    if not (np.isfinite(down).all() and np.isfinite(up).all()):
        raise AdapterError(f"the weights of {', '.join(used)} overflow bfloat16 once scaled")
    return Term(down, up, matrix.is_gated)


def _check_shape(name: str, own: LowRank, part: Part) -> None:
    found = len(own.up), own.down.shape[1]
    if found != (expected := part.shape[::-1] if part.transposed else part.shape):
        raise AdapterError(
            f"it was made for another model: its {name} has the shape {found}, and this model's "
            f"has {expected}"
        )
