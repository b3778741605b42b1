"""Products of bfloat16 rows and weights, with their bias, scale and activation."""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.arithmetic import dot, new_total
from common.engine.ops.cuda.kernels.epilogue import finish

# Consecutive programs cover this many tiles of rows with one tile of weights, so that all but the
# first read those weights from the cache.
_BAND = tl.constexpr(8)


@triton.jit
def multiply(
    x_rows: tl.tensor,
    is_row: tl.tensor,
    weight_rows: tl.tensor,
    inputs: tl.tensor,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """Computes one tile of the product. One program does the whole sum, which fixes its order.

    `x_rows` points to the start of each input row, and `weight_rows` to each output's weights.
    """
    depths = tl.arange(0, DEPTH)
    x, weight = x_rows[:, None] + depths[None, :], weight_rows[None, :] + depths[:, None]
    total = new_total(x_rows.shape[0], weight_rows.shape[0])
    for done in range(0, inputs, DEPTH):
        if EVEN:
            left, right = tl.load(x, is_row[:, None], 0.0), tl.load(weight)
        else:
            is_input = depths < inputs - done
            left = tl.load(x, is_row[:, None] & is_input[None, :], 0.0)
            right = tl.load(weight, is_input[:, None], 0.0)
        total = dot(left, right, total)
        x, weight = x + DEPTH, weight + DEPTH
    return total.to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def linear(
    x: tl.tensor,
    weight: tl.tensor,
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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    """The grid is [tile][head]; an ordinary weight has one head. `outputs` is for one head."""
    head, band_tiles = tl.program_id(1), _BAND * tl.cdiv(outputs, COLUMNS)
    band, place = tl.program_id(0) // band_tiles, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(rows, ROWS) - band * _BAND, _BAND)
    tile_rows = ((band * _BAND + place % height) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    tile, is_row = place // height, tile_rows < rows
    columns = head * outputs + tl.minimum(tile * COLUMNS + tl.arange(0, COLUMNS), outputs - 1)
    x_rows = x + tile_rows * x_stride + head * x_head_stride
    total = multiply(x_rows, is_row, weight + columns.to(tl.int64) * inputs, inputs, DEPTH, EVEN)
    if bias is not None:
        total += tl.load(bias + columns)[None, :]
    out_rows = out + tile_rows * out_stride + head * out_head_stride
    finish(total * scale, out_rows, is_row, tile, outputs, ACTIVATION, ADD)
