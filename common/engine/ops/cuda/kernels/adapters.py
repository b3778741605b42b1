"""LoRA's two products, for rows of any mixture of adapters.

A *tile* is the address of an adapter's table, followed by 16 of its rows, where -1 stands for none.
For each site, a table has the addresses of the adapter's two matrices, and their rank.
"""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.arithmetic import dot, narrow, new_total
from common.engine.ops.cuda.kernels.elementary import rounded_for
from common.engine.ops.cuda.kernels.overlap import begin_short_kernel
from common.engine.ops.interface import MAX_TERM_RANK

SIDE = tl.constexpr(16)  # the rows in a tile, and the ranks that are taken at a time
_MOST_RANKS = tl.constexpr(MAX_TERM_RANK)


@triton.jit
def add_on_tensor_cores(x: tl.tensor, weight: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`x` is [row][input], and `weight` is [output][input]."""
    return dot(x, weight.T, total)


@triton.jit
def _open_tile(
    tiles: tl.tensor, site: tl.tensor, SIDE_OF_TERM: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A tile that only pads a step has no table, and gets a rank of zero."""
    tile = tiles + (1 + SIDE) * tl.program_id(0)
    table, rows = tl.load(tile), tl.load(tile + 1 + tl.arange(0, SIDE))
    entry, is_row = table.to(tl.pointer_type(tl.int64)) + 3 * site, rows >= 0
    matrix = tl.load(entry + SIDE_OF_TERM, table != 0, 0).to(tl.pointer_type(tl.bfloat16))
    rank = tl.load(entry + 2, table != 0, 0).to(tl.int32)
    return rows[:, None], is_row[:, None], tl.multiple_of(matrix, 16), tl.multiple_of(rank, 16)


@triton.jit
def _partials_of_rows(partials: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    places = tl.program_id(0).to(tl.int64) * SIDE + tl.arange(0, SIDE)[:, None]
    return partials + places * (SPLITS * _MOST_RANKS)


@triton.jit(do_not_specialize=["site"])
def shrink(
    x: tl.tensor,
    partials: tl.tensor,
    tiles: tl.tensor,
    site: tl.tensor,
    inputs: tl.tensor,
    ADD_PRODUCT: tl.constexpr,
    SPLITS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> None:
    """Computes `down @ x` into `partials`, which is [tile][row][split][rank].

    The grid is [tile][share of the splits and ranks]. The inputs are cut into `SPLITS` by their
    number alone, so that a few rows keep many programs busy and no batch changes a sum.
    """
    begin_short_kernel(EARLY)
    rows, is_row, down, rank = _open_tile(tiles, site, 0)
    length = tl.cdiv(inputs, SPLITS * DEPTH) * DEPTH
    for part in range(tl.program_id(1), rank // SIDE * SPLITS, tl.num_programs(1)):
        split = part % SPLITS
        ranks, total = tl.arange(0, SIDE) + part // SPLITS * SIDE, new_total(SIDE, SIDE)
        for done in range(split * length, tl.minimum((split + 1) * length, inputs), DEPTH):
            depths = done + tl.arange(0, DEPTH)[None, :]
            values = tl.load(x + rows * inputs + depths, is_row & (depths < inputs), 0.0)
            weight = tl.load(down + ranks[:, None] * inputs + depths, depths < inputs, 0.0)
            total = ADD_PRODUCT(values, weight, total)
        places = _partials_of_rows(partials, SPLITS) + split * _MOST_RANKS + ranks[None, :]
        tl.store(places, total.to(tl.float32), is_row)


@triton.jit(do_not_specialize=["site"])
def expand(
    x: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    site: tl.tensor,
    outputs: tl.tensor,
    ADD_PRODUCT: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> None:
    """Sums the splits in order, rounds them as `x` is, and adds their product with `up` to `out`.

    The grid is [tile][tile of outputs].
    """
    begin_short_kernel(EARLY)
    rows, is_row, up, rank = _open_tile(tiles, site, 1)
    if rank == 0:
        return
    columns, total = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), new_total(SIDE, COLUMNS)
    dtype: tl.constexpr = x.dtype.element_ty
    for first in range(0, rank, SIDE):
        ranks = first + tl.arange(0, SIDE)[None, :]
        starts = _partials_of_rows(partials, SPLITS) + ranks
        inner = tl.load(starts, is_row, 0.0)
        for split in tl.static_range(1, SPLITS):
            inner += tl.load(starts + split * _MOST_RANKS, is_row, 0.0)
        weight = tl.load(up + columns[:, None] * rank + ranks, columns[:, None] < outputs, 0.0)
        total = ADD_PRODUCT(narrow(rounded_for(inner, dtype), dtype), weight, total)
    places, mask = out + rows * outputs + columns[None, :], is_row & (columns < outputs)[None, :]
    tl.store(places, tl.load(places, mask) + total.to(tl.float32), mask)
