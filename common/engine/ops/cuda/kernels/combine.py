"""Makes each value of a buffer from itself and one other, with the bits of csrc/pointwise.h."""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.elementary import exp, gelu, sigmoid, silu
from common.engine.ops.cuda.kernels.overlap import begin_short_kernel


@triton.jit(do_not_specialize=["count"])
def combine(
    x: tl.tensor,
    y: tl.tensor,
    y_rows: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    HOW: tl.constexpr,
    ONE_COLUMN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> None:
    """Changes `count` rows of `x` in place. `y_rows`, if given, has each one's row of `y`."""
    begin_short_kernel(EARLY)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_row = rows < count
    places, mask = x + rows * x_stride + columns, is_row & (columns < width)
    y += (rows if y_rows is None else tl.load(y_rows + rows, is_row, 0)) * y_stride
    other = tl.load(y, is_row, 1.0) if ONE_COLUMN else tl.load(y + columns, mask, 1.0)
    if HOW == "copy":
        result = other
    elif HOW == "add":
        result = tl.load(places, mask) + other
    elif HOW == "soft_cap":
        growth = exp(tl.div_rn(2 * tl.load(places, mask), other))
        result = other - tl.div_rn(2 * other, growth + 1.0)
    else:
        result = tl.load(places, mask) * _factor(other, HOW)
    tl.store(places, result, mask)


@triton.jit
def _factor(y: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    if HOW == "times_sigmoid":
        return sigmoid(y)
    elif HOW == "times_silu":
        return silu(y)
    elif HOW == "times_gelu":
        return gelu(y)
    else:
        tl.static_assert(HOW == "times")
        return y
