"""The norms of csrc/rowwise.h, and its rounding of a product's inputs."""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.elementary import LANES, fma, store_operand, sum_lanes
from common.engine.ops.cuda.kernels.overlap import begin_short_kernel


@triton.jit
def _mean(
    starts: tl.tensor,
    centre: tl.tensor,
    WIDTH: tl.constexpr,
    SQUARES: tl.constexpr,
) -> tl.tensor:
    """Of each vector's distances from `centre`, or of their squares. Each lane has its own sum."""
    sums = tl.zeros((starts.shape[0], LANES), tl.float32)
    for first in tl.range(0, WIDTH, LANES, loop_unroll_factor=128):
        columns = first + tl.arange(0, LANES)[None, :]
        if WIDTH % LANES.value:
            is_value = columns < WIDTH
            values = tl.where(is_value, tl.load(starts + columns, is_value) - centre, 0.0)
        else:
            values = tl.load(starts + columns) - centre
        sums = fma(values, values, sums) if SQUARES else sums + values
    return tl.div_rn(sum_lanes(sums), 1.0 * WIDTH)


@triton.jit(do_not_specialize=["count"])
def lane_norm(
    x: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    VECTORS: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> None:
    """Takes the arguments of `kernels.rowwise.norm`. Without `out`, it works in place."""
    begin_short_kernel(EARLY)
    vectors = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)).to(tl.int64)[:, None]
    is_vector, vectors = vectors < count, tl.minimum(vectors, count - 1)
    starts = vectors // HEADS * stride + vectors % HEADS * WIDTH
    columns = tl.arange(0, PADDED)[None, :]
    mask = is_vector & (columns < WIDTH)
    values, gains = tl.load(x + starts + columns, mask), tl.load(gain + columns, columns < WIDTH)
    mean = tl.zeros((VECTORS, 1), tl.float32)
    if CENTRED:
        mean = _mean(x + starts, mean, WIDTH, False)
    root = tl.sqrt_rn(_mean(x + starts, mean, WIDTH, True) + eps)
    values = (values - mean) * tl.div_rn(1.0, root) * gains
    if CENTRED:
        values += tl.load(gain + WIDTH + columns, columns < WIDTH)
    if out is None:
        tl.debug_barrier()  # all threads must have their sums before a value is overwritten
        tl.store(x + starts + columns, values, mask)
    else:
        store_operand(out + starts + columns, values, mask)


@triton.jit(do_not_specialize=["count"])
def round_rows(x: tl.tensor, out: tl.tensor, count: tl.tensor, VALUES: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    store_operand(out + places, tl.load(x + places, places < count), places < count)
