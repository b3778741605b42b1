"""One tile of a product with FP8 weights, on bfloat16 tensor cores."""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.arithmetic import dot, new_total
from common.engine.ops.cuda.kernels.elementary import (
    fma,
)
from common.engine.ops.cuda.kernels.unpacking import (
    fp8_half,
    read_step,
    scales,
)

# The weights are the left operand, which may stay in registers. With so few rows they go on the
# right, where a warp takes 8 outputs and not 16, so that there are twice as many warps.
_FEW_ROWS = tl.constexpr(16)


@triton.jit
def _turned(matrix: tl.tensor, TURN: tl.constexpr) -> tl.tensor:
    return matrix.T if TURN else matrix


@triton.jit
def multiply_fp8(
    x_rows: tl.tensor,
    is_row: tl.tensor,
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
            mask = is_row[None, :] if EVEN else is_row[None, :] & (depths < inputs - first - at)
            x = tl.load(places + first + at, _turned(mask, FEW), 0.0)
            sums = dot(x, own.T, sums) if FEW else dot(own, x, sums)
            if at % LAYOUT.span != 0 and not LAYOUT.is_by_row:
                total = fma(sums.to(tl.float32), _turned(scales(step, at, LAYOUT), FEW), total)
                sums = tl.zeros_like(sums)
    if LAYOUT.is_by_row:
        step = read_step(weight, outputs, inputs, 0, LAYOUT, 2 * HALF, True)
        total = sums.to(tl.float32) * _turned(scales(step, 0, LAYOUT), FEW)
    return _turned(total, not FEW)
