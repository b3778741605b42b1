"""The products of bfloat16 experts, and the sum of any experts' results.

A *term* is one choice of one row, numbered `row * PER_TOKEN + choice`.
"""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.epilogue import finish
from common.engine.ops.cuda.kernels.matmul import multiply


@triton.jit(do_not_specialize=["rows", "first_expert"])
def expert_linear(
    x: tl.tensor,
    stack: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    queues: tl.tensor,
    rows: tl.tensor,
    first_expert: tl.tensor,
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

    The grid is [tile of outputs][expert that this process holds]. `out` has a row for each term.
    """
    tile, expert = tl.program_id(0), first_expert + tl.program_id(1)
    columns = tl.minimum(tile * COLUMNS + tl.arange(0, COLUMNS), outputs - 1)
    columns += tl.program_id(1) * outputs
    weight_rows = stack + columns.to(tl.int64) * inputs
    count = tl.load(counts + expert)
    for first in range(0, count, ROWS):
        places = first + tl.arange(0, ROWS)
        is_term = places < count
        terms = tl.load(queues + expert * rows + places, is_term, 0).to(tl.int64)
        x_rows = x + terms // TERMS_PER_ROW * inputs
        total = multiply(x_rows, is_term, weight_rows, inputs, DEPTH, EVEN)
        if bias is not None:
            total += tl.load(bias + columns)[None, :]
        total *= tl.load(scales + tl.program_id(1))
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
