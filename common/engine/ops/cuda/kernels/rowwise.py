"""Norms, and rope with the writing of KV."""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.arithmetic import store
from common.engine.ops.cuda.kernels.elementary import LEAST_BFLOAT16, ROUNDER, store_operand
from common.engine.ops.cuda.kernels.overlap import begin_short_kernel


@triton.jit(do_not_specialize=["count"])
def norm(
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
    """Normalises `count` vectors, of which each row has `HEADS`.

    With `CENTRED` this is a layer norm, whose bias follows `gain` in memory. Otherwise it is an RMS
    norm.
    """
    vectors = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)).to(tl.int64)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    places = vectors // HEADS * stride + vectors % HEADS * WIDTH + columns
    mask = (vectors < count) & (columns < WIDTH)
    gains = tl.load(gain + columns, columns < WIDTH)
    begin_short_kernel(EARLY)
    values = tl.load(x + places, mask, 0.0)
    if CENTRED:
        values = tl.where(mask, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps) * gains
    if CENTRED:
        values += tl.load(gain + WIDTH + columns, columns < WIDTH)
    store(out + places, values, mask)


@triton.jit(do_not_specialize=["rows"])
def rope_and_store(
    qkv: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    ROTATED_HEADS: tl.constexpr,
    STORED_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    VECTORS: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> None:
    """Rotates each row's first `ROTATED_HEADS`, and writes its last `STORED_HEADS` to the pages.

    A row whose slot is negative only pads the step, and is not written to the pages.
    """
    vectors = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)).to(tl.int64)[:, None]
    row, head, dims = vectors // HEADS, vectors % HEADS, tl.arange(0, PADDED)[None, :]
    is_row, head_starts = row < rows, qkv + vectors * DIM
    begin_short_kernel(EARLY)
    slot = tl.load(slots + row, is_row, -1).to(tl.int64)
    values = tl.load(head_starts + dims, is_row & (dims < DIM), 0.0)
    if HALF:
        turns = is_row & (head < ROTATED_HEADS) & (dims < 2 * HALF)
        angles = rope + tl.load(positions + row, is_row, 0) * (2 * HALF) + dims % HALF
        cosines, sines = tl.load(angles, turns), tl.load(angles + HALF, turns)
        partners = tl.load(head_starts + (dims + HALF) % (2 * HALF), turns)
        turned = values * cosines + partners * tl.where(dims < HALF, -sines, sines)
        values = tl.where(turns, turned, values)
        tl.debug_barrier()  # all threads must read their partners before any is overwritten
        tl.store(head_starts + dims, values, turns & (head < HEADS - STORED_HEADS))
    is_stored = (slot >= 0) & (head >= HEADS - STORED_HEADS)
    place = slot * STORED_HEADS + head - (HEADS - STORED_HEADS)
    if scales is not None:
        exact = tl.maximum(
            tl.div_rn(tl.max(tl.abs(values), 1, keep_dims=True), 127.0), LEAST_BFLOAT16
        )
        # The scale is rounded up to bfloat16, so that no code passes 127.
        scale = ((exact.to(tl.int32, bitcast=True) + 0xFFFF) & -0x10000).to(
            tl.float32, bitcast=True
        )
        store(scales + place, scale, is_stored)
        codes = tl.div_rn(values, scale) + ROUNDER - ROUNDER
        store(pages + place * DIM + dims, codes, is_stored & (dims < DIM))
    else:
        store_operand(pages + place * DIM + dims, values, is_stored & (dims < DIM))
