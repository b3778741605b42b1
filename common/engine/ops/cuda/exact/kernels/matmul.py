"""The native ops' products of float weights.

That of csrc/matmul.h is one chain of FMAs, which takes each pair's second input first. Floats that
a quantised checkpoint stores take that of csrc/spans.h: a chain for each span, then its scale.
"""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.arithmetic import widen
from common.engine.ops.cuda.kernels.elementary import fma, fma_chain
from common.engine.ops.cuda.kernels.epilogue import finish
from common.engine.ops.cuda.kernels.overlap import admit_next, await_inputs


@triton.jit
def swap_pairs(x: tl.tensor) -> tl.tensor:
    """Puts each row's values in the chain's order. Loading them so would take one load each."""
    first, second = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(second, first), x.shape)


@triton.jit
def add_in_a_chain(x: tl.tensor, weight: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`x` is [row][input], and `weight` is [output][input]."""
    left, right = swap_pairs(widen(x)), swap_pairs(widen(weight)).T
    return fma_chain(left, right, total.to(tl.float32)).to(total.dtype)


@triton.jit
def _levels(codes: tl.tensor) -> tl.tensor:
    """Bytes are FP8 codes. Their bits in a float16 are a 256th of their values."""
    if codes.dtype == tl.int8:
        return ((codes.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        return widen(codes)


@triton.jit(do_not_specialize=["first_expert", "rows"])
def chained_linear(
    x: tl.tensor,
    weights: tl.tensor,
    span_scales: tl.tensor,
    biases: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    counts: tl.tensor,
    queues: tl.tensor,
    first_expert: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    padded_outputs: tl.tensor,
    x_stride: tl.tensor,
    x_group_stride: tl.tensor,
    out_stride: tl.tensor,
    out_group_stride: tl.tensor,
    TERMS_PER_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    ADD: tl.constexpr,
    SPANS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> None:
    """The grid is [tile of rows][tile of outputs][group]. A group is a head or an expert.

    `weights` is [group][input][padded output]. With `SPANS`, a span is `DEPTH` inputs, and any
    `span_scales` are [group][span][padded output]. An expert's rows are the terms in its queue, and
    their results are multiplied by `factors`.
    """
    await_inputs(EARLY)
    tile, group = tl.program_id(1), tl.program_id(2).to(tl.int64)
    columns, depths = tile * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    is_column, order = (columns < padded_outputs)[None, :], depths if SPANS else depths ^ 1
    weights += group * inputs * padded_outputs
    count = rows if counts is None else tl.load(counts + first_expert + group)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        terms = (first + tl.arange(0, ROWS)).to(tl.int64)
        is_term = terms < count
        if queues is not None:
            terms = tl.load(queues + (first_expert + group) * rows + terms, is_term, 0).to(tl.int64)
        left = (x + terms // TERMS_PER_ROW * x_stride + group * x_group_stride)[:, None] + depths
        right = weights + order[:, None] * padded_outputs + columns[None, :]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for done in range(0, inputs, DEPTH):
            values = widen(tl.load(left, is_term[:, None] & (depths < inputs - done)[None, :], 0.0))
            weight = _levels(tl.load(right, (order < inputs - done)[:, None] & is_column, 0.0))
            if SPANS:
                scale = 1.0
                if span_scales is not None:
                    span = group * tl.cdiv(inputs, DEPTH) + done // DEPTH
                    scale = tl.load(
                        span_scales + span * padded_outputs + columns[None, :], is_column
                    )
                total = fma(fma_chain(values, weight, tl.zeros_like(total)), scale, total)
            else:
                total = fma_chain(swap_pairs(values), weight, total)
            left, right = left + DEPTH, right + DEPTH * padded_outputs
        admit_next(EARLY)
        if biases is not None:
            total += tl.load(biases + group * padded_outputs + columns[None, :], is_column)
        total *= tl.load(scales + group)
        if factors is not None:
            total *= tl.load(factors + terms, is_term)[:, None]
        out_rows = out + terms * out_stride + group * out_group_stride
        finish(total, out_rows, is_term, tile, outputs, ACTIVATION, ADD, SLOPE, LIMIT)
