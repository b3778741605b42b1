"""Products with quantised weights. Integer formats give the very bits of csrc/spans.h.

A tile is computed as [output][row], because a tensor core takes 16 of the first and only 8 of the
second.

Rounded inputs are in *octets* of 8 rows, as [octet][span][row]. A span has 32 codes, a scale, and
the sum of its values. A span of 16 inputs has zeros for the other half of its group.
"""

import triton
import triton.language as tl

from common.engine.ops.cuda import layout
from common.engine.ops.cuda.kernels.arithmetic import dot, new_total, widen
from common.engine.ops.cuda.kernels.elementary import (
    LEAST_BFLOAT16,
    ROUNDER,
    as_bits,
    at_least,
    fma,
    fma_chain,
    from_bits,
)
from common.engine.ops.cuda.kernels.epilogue import finish
from common.engine.ops.cuda.kernels.experts import own_queue
from common.engine.ops.cuda.kernels.overlap import (
    admit_next,
    await_inputs,
    begin_short_kernel,
)
from common.engine.ops.cuda.kernels.unpacking import (
    GROUP,
    PANEL,
    fp8_half,
    levels,
    offsets,
    read_step,
    scales,
    unstack,
)

OCTET, STRIP = tl.constexpr(8), tl.constexpr(layout.STRIP)
# With so few rows, FP8 weights go on the right after all, so that more warps share the outputs.
_FEW_ROWS = tl.constexpr(16)
_ROUNDER_BITS = tl.constexpr(0x4B400000)


@triton.jit
def _first_spans(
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
    codes = as_bits(fma(values, tl.div_rn(127.0, size), ROUNDER)) - _ROUNDER_BITS
    octet = head * tl.num_programs(0) + tl.program_id(0)
    for part in tl.static_range(GROUP // SPAN):
        own = tl.where(within // SPAN == part, codes, 0)
        spans = _first_spans(octet, lanes, inputs, SPAN) + (groups * (GROUP // SPAN) + part) * OCTET
        tl.store(rounded[0] + spans * GROUP + within, own.to(tl.int8))
        tl.store(rounded[1] + spans, scale)
        if rounded[2] is not None:
            tl.store(rounded[2] + spans, tl.sum(own, 2, keep_dims=True).to(tl.float32) * scale)


@triton.jit
def _no_dots(shape: tl.tuple, LAYOUT: tl.constexpr) -> tl.tensor:
    """Integers that are added to these bits make the bits of a float, with no conversion.

    The float is a base plus the sum. Its exponent also undoes the levels' shift.
    """
    return tl.full(shape, _ROUNDER_BITS - (LAYOUT.shift << 23), tl.int32)


@triton.jit
def _scaled(dots: tl.tensor, scale: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    BASE: tl.constexpr = ROUNDER / (1 << LAYOUT.shift)
    if LAYOUT.scales.dtype == "float16":  # then scale * BASE is exact
        return fma(from_bits(dots), scale, scale * -BASE)
    else:
        return (from_bits(dots) - BASE) * scale


@triton.jit
def _in_series(terms: tl.tensor) -> tl.tensor:
    """[strip][output][term] as [term][output], with each panel's two halves interleaved.

    The terms pass through shared memory, where the axis that was last joined is contiguous. If that
    were not the outputs, all threads would read one bank.
    """
    STRIPS: tl.constexpr = terms.shape[0]
    COLUMNS: tl.constexpr = terms.shape[1]
    halves = tl.reshape(terms, (STRIPS, COLUMNS // PANEL, 2, PANEL // 2, terms.shape[2]))
    front, back = tl.split(tl.permute(halves, (0, 4, 1, 3, 2)))
    return tl.reshape(tl.join(front, back), (STRIPS * terms.shape[2], COLUMNS))


@triton.jit
def _repeated(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    return tl.ravel(tl.broadcast_to(values[None, :], (TIMES, values.shape[0])))


@triton.jit
def _multiply_row(
    rounded: tl.tuple,
    first_spans: tl.tensor,
    weight: tl.tuple,
    outputs: tl.tuple,
    inputs: tl.tensor,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """For one row, whose outputs alone would make too few warps to keep memory busy.

    Each warp takes a strip, whose spans are the tensor core's columns. Only the FMAs are in series.
    """
    SPANS: tl.constexpr = STRIP // LAYOUT.span
    SHAPE: tl.constexpr = (DEPTH // STRIP, outputs[0].shape[0], SPANS)
    own = _repeated(outputs[0], SHAPE[0]), _repeated(outputs[1], SHAPE[0])
    ahead = (tl.arange(0, SHAPE[0] * SHAPE[1]) // SHAPE[1] * STRIP)[None, :, None]
    in_strip = tl.arange(0, SPANS)[None, None, :]
    by_strip = tl.arange(0, SHAPE[0])[:, None, None] * SPANS + in_strip
    TERMS: tl.constexpr = 1 if rounded[2] is None else 2  # for each span
    numbers = tl.arange(0, SHAPE[0] * SPANS * TERMS)[None, :]
    factors = rounded[1]
    if TERMS == 2:
        factors = tl.where(numbers % 2 == 0, rounded[1], rounded[2])
    factors += first_spans + numbers // TERMS * OCTET
    places = rounded[0] + (first_spans + by_strip * OCTET) * GROUP + tl.arange(0, GROUP)[:, None]
    total = tl.zeros((1, SHAPE[1]), tl.float32)
    for first in tl.range(0, inputs, DEPTH, num_stages=STAGES):
        step = read_step(weight, own, inputs, first + ahead, LAYOUT, STRIP, EVEN)
        done, left = first // LAYOUT.span * OCTET, tl.cdiv(inputs - first, LAYOUT.span)
        codes = tl.load(places + done * GROUP, by_strip < left, 0)
        dots = _no_dots(SHAPE, LAYOUT)
        for group in tl.static_range(STRIP // GROUP):
            found = tl.reshape(levels(step, group * GROUP, LAYOUT), (SHAPE[0], SHAPE[1], GROUP))
            found = tl.dot(found, codes, _no_dots(SHAPE, LAYOUT), out_dtype=tl.int32)
            dots = tl.where(in_strip * LAYOUT.span // GROUP == group, found, dots)
        terms = _scaled(dots, _for_spans(scales(step, 0, LAYOUT, SPANS), SHAPE), LAYOUT)
        if TERMS == 2:
            terms = tl.interleave(terms, _for_spans(offsets(step, 0, LAYOUT, SPANS), SHAPE))
        x_factors = tl.load(factors + done, numbers < left * TERMS, 0.0)
        total = fma_chain(x_factors, _in_series(terms), total)
    halves = tl.reshape(total, (SHAPE[1] // PANEL, PANEL // 2, 2))
    return tl.reshape(tl.permute(halves, (0, 2, 1)), total.shape)


@triton.jit
def _for_spans(factors: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(factors, (factors.shape[0], SHAPE[2])), SHAPE)


@triton.jit
def _multiply_rows(
    rounded: tl.tuple,
    first_spans: tl.tensor,
    weight: tl.tuple,
    outputs: tl.tuple,
    inputs: tl.tensor,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    SPAN: tl.constexpr = LAYOUT.span
    total = tl.zeros((outputs[0].shape[0], first_spans.shape[0]), tl.float32)
    spans = first_spans[None, None, :] + tl.arange(0, DEPTH // SPAN)[:, None, None] * OCTET
    places = rounded[0] + first_spans[None, :] * GROUP + tl.arange(0, GROUP)[:, None]
    for first in tl.range(0, inputs, DEPTH, num_stages=STAGES):
        step = read_step(weight, outputs, inputs, first, LAYOUT, DEPTH, EVEN)
        done = first // SPAN * OCTET
        x_scales = unstack(tl.load(rounded[1] + spans + done))
        if rounded[2] is not None:
            x_sums = unstack(tl.load(rounded[2] + spans + done))
        for span in tl.static_range(DEPTH // SPAN):
            codes = tl.load(places + done * GROUP + span * OCTET * GROUP)
            own = levels(step, span * SPAN, LAYOUT)
            dots = tl.dot(own, codes, _no_dots(total.shape, LAYOUT), out_dtype=tl.int32)
            scaled = _scaled(dots, scales(step, span * SPAN, LAYOUT), LAYOUT)
            total = fma(scaled, x_scales[span], total)
            if rounded[2] is not None:
                total = fma(offsets(step, span * SPAN, LAYOUT), x_sums[span], total)
    return tl.trans(total)


@triton.jit
def _turned(matrix: tl.tensor, TURN: tl.constexpr) -> tl.tensor:
    return matrix.T if TURN else matrix


@triton.jit
def _multiply_fp8(
    x_rows: tl.tensor,
    weight: tl.tuple,
    outputs: tl.tuple,
    inputs: tl.tensor,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Each span's sum is added with its scale. If a row has one scale, its whole sum is scaled."""
    HALF: tl.constexpr = LAYOUT.span // 2
    depths = tl.arange(0, HALF)[:, None]
    FEW: tl.constexpr = x_rows.shape[0] <= _FEW_ROWS
    total = _turned(tl.zeros((outputs[0].shape[0], x_rows.shape[0]), tl.float32), FEW)
    sums = new_total(total.shape[0], total.shape[1])
    for first in tl.range(0, inputs, DEPTH, num_stages=STAGES):
        step = read_step(weight, outputs, inputs, first, LAYOUT, DEPTH, EVEN)
        for at in tl.static_range(0, DEPTH, HALF):
            places, own = _turned(x_rows[None, :] + depths, FEW), fp8_half(step, at, LAYOUT)
            if EVEN:
                x = tl.load(places + first + at)
            else:
                x = tl.load(places + first + at, _turned(depths, FEW) < inputs - first - at, 0.0)
            sums = dot(x, own.T, sums) if FEW else dot(own, x, sums)
            if at % LAYOUT.span != 0 and not LAYOUT.is_by_row:
                total = fma(sums.to(tl.float32), _turned(scales(step, at, LAYOUT), FEW), total)
                sums = tl.zeros_like(sums)
    if LAYOUT.is_by_row:
        step = read_step(weight, outputs, inputs, 0, LAYOUT, 2 * HALF, True)
        total = sums.to(tl.float32) * _turned(scales(step, 0, LAYOUT), FEW)
    return _turned(total, not FEW)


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
    own = _outputs_of(tile, head, outputs, COLUMNS)
    await_inputs(EARLY)
    if LAYOUT.is_fp8:
        x_rows = tl.minimum(tile_rows, rows - 1).to(tl.int64) * x_stride + head * x_head_stride
        total = _multiply_fp8(x[0] + x_rows, weight, own, inputs, LAYOUT, DEPTH, EVEN, STAGES)
    else:
        count = tl.cdiv(rows, OCTET)
        octets = head * count + tl.minimum(tile_rows // OCTET, count - 1)
        MULTIPLY: tl.constexpr = _multiply_row if ROWS == 1 else _multiply_rows
        spans = _first_spans(octets, tile_rows % OCTET, inputs, LAYOUT.span)
        total = MULTIPLY(x, spans, weight, own, inputs, LAYOUT, DEPTH, EVEN, STAGES)
    admit_next(EARLY)
    total = _with_bias(total, bias, tile, head, outputs) * scale
    out_rows = out + tile_rows.to(tl.int64) * out_stride + head * out_head_stride
    finish(total, out_rows, tile_rows < rows, tile, outputs, ACTIVATION, ADD, SLOPE, LIMIT)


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
    MULTIPLY: tl.constexpr = _multiply_row if ROWS == 1 else _multiply_rows
    for first in range(0, count, ROWS):
        places = first + tl.arange(0, ROWS)
        terms = tl.load(queue + places, places < count, 0).to(tl.int64)
        row = terms // TERMS_PER_ROW
        if LAYOUT.is_fp8:
            x_rows = x[0] + row * inputs
            total = _multiply_fp8(x_rows, weight, own, inputs, LAYOUT, DEPTH, EVEN, STAGES)
        else:
            spans = _first_spans(row // OCTET, row % OCTET, inputs, LAYOUT.span)
            total = MULTIPLY(x, spans, weight, own, inputs, LAYOUT, DEPTH, EVEN, STAGES)
        total = _with_bias(total, bias, tile, entry, outputs) * tl.load(gains + entry)
        if weights is not None:
            total *= tl.load(weights + terms)[:, None]
        out_rows = out + terms * out_stride
        finish(total, out_rows, places < count, tile, outputs, ACTIVATION, False, SLOPE, LIMIT)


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
