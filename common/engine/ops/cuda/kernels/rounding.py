"""Rounds the inputs of a quantised product to int8, as csrc/quantized_inputs.h does.

Rounded inputs are in *octets* of 8 rows, as [octet][span][row]. A span has 32 codes, a scale, and
the sum of its values. A span of 16 inputs has zeros for the other half of its group.
"""

import triton
import triton.language as tl

from common.engine.ops.cuda import layout
from common.engine.ops.cuda.kernels.arithmetic import widen
from common.engine.ops.cuda.kernels.elementary import (
    LEAST_BFLOAT16,
    ROUNDER,
    as_bits,
    at_least,
    fma,
    from_bits,
)
from common.engine.ops.cuda.kernels.overlap import (
    begin_short_kernel,
)
from common.engine.ops.cuda.kernels.unpacking import (
    GROUP,
)

OCTET, STRIP = tl.constexpr(8), tl.constexpr(layout.STRIP)
ROUNDER_BITS = tl.constexpr(0x4B400000)


@triton.jit
def first_spans_of(
    octets: tl.tensor, lanes: tl.tensor, inputs: tl.tensor, SPAN: tl.constexpr
) -> tl.tensor:
    return octets.to(tl.int64) * tl.cdiv(inputs, STRIP) * (STRIP // SPAN * OCTET) + lanes


@triton.jit(do_not_specialize=["rows", "first_expert", "experts"])
def round_inputs(
    x: tl.tensor,
    rounded: tl.tuple,
    orders: tl.tensor,
    chosen: tl.tensor,
    rows: tl.tensor,
    first_expert: tl.tensor,
    experts: tl.tensor,
    inputs: tl.tensor,
    x_stride: tl.tensor,
    x_head_stride: tl.tensor,
    COPIES: tl.constexpr,
    SPAN: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> None:
    """Rounds inputs to int8, in the weights' order of columns. The grid is [octet][strip][head].

    If each expert has an order of its own, a row has a copy for each expert that it has `chosen`.
    """
    begin_short_kernel(EARLY)
    lanes, head = tl.arange(0, OCTET)[None, :, None], tl.program_id(2)
    groups = tl.program_id(1) * (STRIP // GROUP) + tl.arange(0, STRIP // GROUP)[:, None, None]
    row, within = tl.program_id(0) * OCTET + lanes, tl.arange(0, GROUP)[None, None, :]
    columns = groups * GROUP + within
    is_input = (row < rows) & (columns < inputs)
    if orders is not None:
        if chosen is not None:
            expert = tl.load(chosen + row, row < rows, 0) - first_expert
            orders += tl.where((expert >= 0) & (expert < experts), expert, 0) * inputs
        columns = tl.load(orders + columns, is_input if chosen is not None else columns < inputs, 0)
    x += (row // COPIES).to(tl.int64) * x_stride + head * x_head_stride
    values = widen(tl.load(x + columns, is_input, 0.0))
    # The largest is found among the bits, so that a NaN wins and reaches the product.
    size = from_bits(tl.max(as_bits(values) & 0x7FFFFFFF, 2, keep_dims=True))
    size = at_least(LEAST_BFLOAT16, size)
    scale = tl.div_rn(size, 127.0)
    codes = as_bits(fma(values, tl.div_rn(127.0, size), ROUNDER)) - ROUNDER_BITS
    octet = head * tl.num_programs(0) + tl.program_id(0)
    for part in tl.static_range(GROUP // SPAN):
        own = tl.where(within // SPAN == part, codes, 0)
        spans = (
            first_spans_of(octet, lanes, inputs, SPAN) + (groups * (GROUP // SPAN) + part) * OCTET
        )
        tl.store(rounded[0] + spans * GROUP + within, own.to(tl.int8))
        tl.store(rounded[1] + spans, scale)
        if rounded[2] is not None:
            tl.store(rounded[2] + spans, tl.sum(own, 2, keep_dims=True).to(tl.float32) * scale)
