"""What happens to a tile of a product before it is stored."""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.elementary import activated, gated, store_operand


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
def gate_sides(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    out_stride: tl.tensor,
    slope: tl.tensor,
    limit: tl.tensor,
    ACTIVATION: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """A gated activation of two separate products. The grid is [row][part of it]."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    places, mask = row * size + columns, columns < size
    gate, up = tl.load(gates + places, mask), tl.load(ups + places, mask)
    store_operand(out + row * out_stride + columns, gated(gate, up, slope, limit, ACTIVATION), mask)
