"""The kernels that read quantised weights: products, experts and look-ups."""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.arithmetic import widen
from common.engine.ops.cuda.kernels.epilogue import finish
from common.engine.ops.cuda.kernels.experts import own_queue
from common.engine.ops.cuda.kernels.fp8 import multiply_fp8
from common.engine.ops.cuda.kernels.integers import multiply_row, multiply_rows
from common.engine.ops.cuda.kernels.overlap import (
    admit_next,
)
from common.engine.ops.cuda.kernels.rounding import OCTET, STRIP, first_spans_of
from common.engine.ops.cuda.kernels.unpacking import (
    GROUP,
    PANEL,
    fp8_half,
    levels,
    offsets,
    read_step,
    scales,
)


@triton.jit
def _outputs_of(
    tile: tl.tensor, entry: tl.tensor, outputs: tl.tensor, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The panels and lanes of a tile of one head or expert. Its last panel repeats to fill it."""
    columns, panels = tile * COLUMNS + tl.arange(0, COLUMNS), tl.cdiv(outputs, PANEL)
    return entry * panels + tl.minimum(columns // PANEL, panels - 1), columns % PANEL


@triton.jit
def _with_bias(
    total: tl.tensor, bias: tl.tensor, tile: tl.tensor, entry: tl.tensor, outputs: tl.tensor
) -> tl.tensor:
    if bias is not None:
        columns = tile * total.shape[1] + tl.arange(0, total.shape[1])
        total += tl.load(bias + entry * outputs + columns, columns < outputs, 0.0)[None, :]
    return total


@triton.jit(do_not_specialize=["rows"])
def quantized_linear(
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    x_stride: tl.tensor,
    x_head_stride: tl.tensor,
    out_stride: tl.tensor,
    out_head_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> None:
    """The grid is [tile of rows][tile of outputs][head]. `outputs` is for one head."""
    tile, head = tl.program_id(1), tl.program_id(2)
    tile_rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    own, is_row = _outputs_of(tile, head, outputs, COLUMNS), tile_rows < rows
    if LAYOUT.is_fp8:
        x_rows = x[0] + tile_rows.to(tl.int64) * x_stride + head * x_head_stride
        total = multiply_fp8(x_rows, is_row, weight, own, inputs, LAYOUT, DEPTH, EVEN, STAGES)
    else:
        count = tl.cdiv(rows, OCTET)
        octets = head * count + tl.minimum(tile_rows // OCTET, count - 1)
        MULTIPLY: tl.constexpr = multiply_row if ROWS == 1 else multiply_rows
        spans = first_spans_of(octets, tile_rows % OCTET, inputs, LAYOUT.span)
        total = MULTIPLY(x, spans, None, weight, own, inputs, LAYOUT, DEPTH, EVEN, STAGES)
    admit_next(EARLY)
    total = _with_bias(total, bias, tile, head, outputs) * scale
    out_rows = out + tile_rows.to(tl.int64) * out_stride + head * out_head_stride
    finish(total, out_rows, is_row, tile, outputs, ACTIVATION, ADD, SLOPE, LIMIT)


@triton.jit(do_not_specialize=["rows", "first_expert", "held"])
def quantized_experts(
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tensor,
    gains: tl.tensor,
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
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """As `expert_linear` in experts.py."""
    tile = tl.program_id(0)
    entry, queue, count = own_queue(routed, rows, first_expert, held)
    own = _outputs_of(tile, entry, outputs, COLUMNS)
    MULTIPLY: tl.constexpr = multiply_row if ROWS == 1 else multiply_rows
    for first in range(0, count, ROWS):
        places = first + tl.arange(0, ROWS)
        is_term = places < count
        terms = tl.load(queue + places, is_term, 0).to(tl.int64)
        row = terms // TERMS_PER_ROW
        if LAYOUT.is_fp8:
            x_rows = x[0] + row * inputs
            total = multiply_fp8(x_rows, is_term, weight, own, inputs, LAYOUT, DEPTH, EVEN, STAGES)
        else:
            spans = first_spans_of(row // OCTET, row % OCTET, inputs, LAYOUT.span)
            total = MULTIPLY(x, spans, is_term, weight, own, inputs, LAYOUT, DEPTH, EVEN, STAGES)
        total = _with_bias(total, bias, tile, entry, outputs) * tl.load(gains + entry)
        if weights is not None:
            total *= tl.load(weights + terms)[:, None]
        out_rows = out + terms * out_stride
        finish(total, out_rows, is_term, tile, outputs, ACTIVATION, False, SLOPE, LIMIT)


@triton.jit(do_not_specialize=["rows"])
def look_up(
    weight: tl.tuple,
    order: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Expands the tokens' rows of a table to float32. The grid is [tile of rows][strip]."""
    tile_rows, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * STRIP
    token = tl.load(tokens + tile_rows, tile_rows < rows, 0)
    step = read_step(weight, (token // PANEL, token % PANEL), inputs, first, LAYOUT, STRIP, False)
    STEP: tl.constexpr = LAYOUT.span // 2 if LAYOUT.is_fp8 else LAYOUT.span
    for at in tl.static_range(0, STRIP, STEP):
        scale = scales(step, at, LAYOUT)
        if LAYOUT.is_fp8:
            values = widen(fp8_half(step, at, LAYOUT)) * scale
            columns = first + at + tl.arange(0, STEP)[None, :]
        else:
            found = levels(step, at, LAYOUT).to(tl.int32)
            values = (found >> LAYOUT.shift).to(tl.float32) * scale
            columns = first + at // GROUP * GROUP + tl.arange(0, GROUP)[None, :]
        if weight[3] is not None:
            values += offsets(step, at, LAYOUT)
        is_input = (columns < inputs) & (columns // LAYOUT.span == (first + at) // LAYOUT.span)
        if order is not None:
            columns = tl.load(order + columns, is_input, 0)
        places = out + tile_rows.to(tl.int64)[:, None] * inputs + columns
        tl.store(places, values, (tile_rows < rows)[:, None] & is_input)
