"""One tile of a product with integer weights. It has the very bits of csrc/spans.h.

The weights are the left operand, because a tensor core takes 16 rows of that and only 8 columns of
the right one. Tiles are returned as [row][output].
"""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.elementary import (
    ROUNDER,
    fma,
    fma_chain,
    from_bits,
)
from common.engine.ops.cuda.kernels.rounding import OCTET, ROUNDER_BITS, STRIP
from common.engine.ops.cuda.kernels.unpacking import (
    GROUP,
    PANEL,
    levels,
    offsets,
    read_step,
    scales,
    unstack,
)


@triton.jit
def _no_dots(shape: tl.tuple, LAYOUT: tl.constexpr) -> tl.tensor:
    """Integers that are added to these bits make the bits of a float, with no conversion.

    The float is a base plus the sum. Its exponent also undoes the levels' shift.
    """
    return tl.full(shape, ROUNDER_BITS - (LAYOUT.shift << 23), tl.int32)


@triton.jit
def _scaled(dots: tl.tensor, scale: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    BASE: tl.constexpr = ROUNDER / (1 << LAYOUT.shift)
    if LAYOUT.scales.dtype == "float16":  # then scale * BASE is exact
        return fma(from_bits(dots), scale, scale * -BASE)
    else:
        return (from_bits(dots) - BASE) * scale


@triton.jit
def multiply_rows(
    rounded: tl.tuple,
    first_spans: tl.tensor,
    is_row: tl.tensor,
    weight: tl.tuple,
    outputs: tl.tuple,
    inputs: tl.tensor,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """`first_spans` has the place of each row's first span in the `rounded` inputs.

    `is_row` may be None. It only saves loads, which are slow if many go to one address.
    """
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
            at = places + done * GROUP + span * OCTET * GROUP
            codes = tl.load(at) if is_row is None else tl.load(at, is_row[None, :], 0)
            own = levels(step, span * SPAN, LAYOUT)
            dots = tl.dot(own, codes, _no_dots(total.shape, LAYOUT), out_dtype=tl.int32)
            scaled = _scaled(dots, scales(step, span * SPAN, LAYOUT), LAYOUT)
            total = fma(scaled, x_scales[span], total)
            if rounded[2] is not None:
                total = fma(offsets(step, span * SPAN, LAYOUT), x_sums[span], total)
    return tl.trans(total)


@triton.jit
def _repeated(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    return tl.ravel(tl.broadcast_to(values[None, :], (TIMES, values.shape[0])))


@triton.jit
def _for_spans(factors: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(factors, (factors.shape[0], SHAPE[2])), SHAPE)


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
def multiply_row(
    rounded: tl.tuple,
    first_spans: tl.tensor,
    is_row: tl.tensor,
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
