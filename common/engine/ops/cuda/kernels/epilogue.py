"""What happens to a tile of a product before it is stored."""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.elementary import activated, gated, store_operand
from common.engine.ops.cuda.kernels.overlap import begin_short_kernel


@triton.jit
def finish(
    total: tl.tensor,
    out_rows: tl.tensor,
    is_row: tl.tensor,
    tile: tl.tensor,
    outputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    SLOPE: tl.constexpr = 1.0,
    LIMIT: tl.constexpr = 0.0,
) -> None:
    """Applies the activation to a tile, and stores it or, with `ADD`, adds it to the output.

    For a gated activation, the tile's columns alternate between a gate and its up projection.
    `SLOPE` and `LIMIT` are those of clamped_swiglu.
    """
    if (ACTIVATION == "swiglu" or ACTIVATION == "geglu") or ACTIVATION == "clamped_swiglu":
        gate, up = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
        total, outputs = gated(gate, up, SLOPE, LIMIT, ACTIVATION), outputs // 2
    else:
        total = activated(total, ACTIVATION)
    columns = tile * total.shape[1] + tl.arange(0, total.shape[1])
    places = out_rows[:, None] + columns[None, :]
    mask = is_row[:, None] & (columns < outputs)[None, :]
    if ADD:
        total += tl.load(places, mask)
    if ACTIVATION == "" and places.dtype.element_ty == tl.float32:
        tl.store(places, total, mask)
    else:
        store_operand(places, total, mask)


@triton.jit
def activate_rows(
    x: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    VALUES: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> None:
    """Finishes a product that was stored as float32. The grid is [row][part of it]."""
    begin_short_kernel(EARLY)
    row, part = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.program_id(1)
    columns = part * VALUES + tl.arange(0, VALUES)[None, :]
    total = tl.load(x + row[:, None] * x_stride + columns, columns < outputs, 0.0)
    finish(total, out + row * out_stride, row >= 0, part, outputs, ACTIVATION, False, SLOPE, LIMIT)
