"""Products of bfloat16 rows and weights, with their bias, scale and activation."""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.arithmetic import dot, new_total
from common.engine.ops.cuda.kernels.epilogue import finish
from common.engine.ops.cuda.kernels.overlap import admit_next, await_inputs, prefetch

# Consecutive programs cover this many tiles of rows with one tile of weights, so that all but the
# first read those weights from the cache.
_BAND = tl.constexpr(16)
# Hopper's fastest instruction needs a left operand of this many rows. With fewer, the weights go
# on the left, and the product is transposed at the end.
_LEFT_ROWS = tl.constexpr(64)
# How many of each output's weights are prefetched, and how many a cache line has. More would slow
# the kernel that is still running.
_PREFETCHED, _LINE = tl.constexpr(512), tl.constexpr(64)


@triton.jit
def _begin(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    if ROWS < _LEFT_ROWS:
        return new_total(COLUMNS, ROWS)
    else:
        return new_total(ROWS, COLUMNS)


@triton.jit
def _add(x: tl.tensor, weight: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`x` is [row][input], and `weight` is [output][input]."""
    if x.shape[0] < _LEFT_ROWS:
        return dot(weight, x.T, total)
    else:
        return dot(x, weight.T, total)


@triton.jit
def _end(total: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    if ROWS < _LEFT_ROWS:
        total = total.T
    return total.to(tl.float32)


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    paired = tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2))
    return tl.split(tl.permute(paired, (0, 2, 1)))  # type: ignore[no-any-return]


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
    x, weight = x_rows[:, None] + depths[None, :], weight_rows[:, None] + depths[None, :]
    total = _begin(x_rows.shape[0], weight_rows.shape[0])
    for done in range(0, inputs, DEPTH):
        if EVEN:
            left, right = tl.load(x, is_row[:, None], 0.0), tl.load(weight)
        else:
            is_input = depths < inputs - done
            left = tl.load(x, is_row[:, None] & is_input[None, :], 0.0)
            right = tl.load(weight, is_input[None, :], 0.0)
        total = _add(left, right, total)
        x, weight = x + DEPTH, weight + DEPTH
    return _end(total, x_rows.shape[0])


@triton.jit
def _multiply_by_tma(
    x: tl.tensor_descriptor,
    first_row: tl.tensor,
    weight: tl.tensor_descriptor,
    first_output: tl.tensor,
    inputs: tl.tensor,
) -> tl.tensor:
    """As `multiply`. The copy engine fills what lies outside either matrix with zeros."""
    total = _begin(x.block_shape[0], weight.block_shape[0])
    for done in range(0, inputs, x.block_shape[1]):
        total = _add(x.load([first_row, done]), weight.load([first_output, done]), total)
    return _end(total, x.block_shape[0])


@triton.jit(do_not_specialize=["rows"])
def linear(
    x: tl.tensor,
    weight: tl.tensor,
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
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
    EARLY: tl.constexpr = False,
    PREFETCHING: tl.constexpr = 0,
) -> None:
    """The grid is [tile][head]; an ordinary weight has one head. `outputs` is for one head.

    `x_tiles` and `weight_tiles`, if given, describe the same memory as `x` and `weight`. The first
    `PREFETCHING` programs begin to fetch their weights while the kernel before this one ends.
    """
    head, band_tiles = tl.program_id(1), _BAND * tl.cdiv(outputs, COLUMNS)
    band, place = tl.program_id(0) // band_tiles, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(rows, ROWS) - band * _BAND, _BAND)
    first_row, tile = (band * _BAND + place % height) * ROWS, place // height
    tile_rows = (first_row + tl.arange(0, ROWS)).to(tl.int64)
    is_row = tile_rows < rows
    columns = head * outputs + tl.minimum(tile * COLUMNS + tl.arange(0, COLUMNS), outputs - 1)
    if PREFETCHING and tl.program_id(0) < PREFETCHING:
        firsts = tl.minimum(tl.arange(0, _PREFETCHED // _LINE) * _LINE, inputs - 1)
        prefetch(weight + columns.to(tl.int64)[:, None] * inputs + firsts[None, :])
    await_inputs(EARLY)
    if x_tiles is None:
        x_rows = x + tile_rows * x_stride + head * x_head_stride
        weight_rows = weight + columns.to(tl.int64) * inputs
        total = multiply(x_rows, is_row, weight_rows, inputs, DEPTH, EVEN)
    else:
        total = _multiply_by_tma(x_tiles, first_row, weight_tiles, tile * COLUMNS, inputs)
    admit_next(EARLY)
    if bias is not None:
        total += tl.load(bias + columns)[None, :]
    out_rows = out + tile_rows * out_stride + head * out_head_stride
    total *= scale
    if ADD and COLUMNS > 128:  # the whole tile and what it is added to would not fit the registers
        left, right = _halves(total)
        quarters = _halves(left) + _halves(right)
        for at in tl.static_range(4):
            finish(quarters[at], out_rows, is_row, 4 * tile + at, outputs, ACTIVATION, ADD)
    else:
        finish(total, out_rows, is_row, tile, outputs, ACTIVATION, ADD)
