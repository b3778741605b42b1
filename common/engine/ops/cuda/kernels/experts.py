"""The products of bfloat16 experts, and the sum of any experts' results.

A *term* is one choice of one row, numbered `row * PER_TOKEN + choice`.
"""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.epilogue import finish
from common.engine.ops.cuda.kernels.matmul import multiply


@triton.jit
def own_queue(
    routed: tl.tuple, rows: tl.tensor, first_expert: tl.tensor, held: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's place among the `held` experts, and the start and the length of its queue.

    If `routed` has the choices, the grid's second axis is the terms. The program of a queue's first
    term then takes that queue. Otherwise that axis is the held experts.
    """
    entry, counts, queues = (
        tl.program_id(1),
        routed[1] + first_expert,
        routed[2] + first_expert * rows,
    )
    if routed[0] is None:
        count = tl.load(counts + entry)
    else:
        entry = tl.load(routed[0] + entry) - first_expert
        entry = tl.where((entry >= 0) & (entry < held), entry, 0)
        count, leader = tl.load(counts + entry), tl.load(queues + entry * rows)
        count = tl.where(leader == tl.program_id(1), count, 0)
    return entry, queues + entry * rows, count


@triton.jit(do_not_specialize=["rows", "first_expert", "held"])
def expert_linear(
    x: tl.tensor,
    stack: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    routed: tl.tuple,
    rows: tl.tensor,
    first_expert: tl.tensor,
    held: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    out_stride: tl.tensor,
    TERMS_PER_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    """Multiplies the terms in each expert's queue by that expert's weight.

    The grid is [tile of outputs][see `own_queue`]. `out` has a row for each term.
    """
    tile = tl.program_id(0)
    entry, queue, count = own_queue(routed, rows, first_expert, held)
    columns = tl.minimum(tile * COLUMNS + tl.arange(0, COLUMNS), outputs - 1)
    columns += entry * outputs
    weight_rows = stack + columns.to(tl.int64) * inputs
    for first in range(0, count, ROWS):
        places = first + tl.arange(0, ROWS)
        is_term = places < count
        terms = tl.load(queue + places, is_term, 0).to(tl.int64)
        x_rows = x + terms // TERMS_PER_ROW * inputs
        total = multiply(x_rows, is_term, weight_rows, inputs, DEPTH, EVEN)
        if bias is not None:
            total += tl.load(bias + columns)[None, :]
        total *= tl.load(scales + entry)
        if weights is not None:
            total *= tl.load(weights + terms)[:, None]
        out_rows = out + terms * out_stride
        finish(total, out_rows, is_term, tile, outputs, ACTIVATION, False, SLOPE, LIMIT)


@triton.jit(do_not_specialize=["rows"])
def add_terms(
    terms: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Adds each row's terms to `out` in the order of choice, as sharded layers do."""
    places = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    row, column = places // WIDTH, places % WIDTH
    total = tl.load(out + places, row < rows)
    for choice in tl.static_range(PER_TOKEN):
        total += tl.load(terms + (row * PER_TOKEN + choice) * WIDTH + column, row < rows)
    tl.store(out + places, total, row < rows)
