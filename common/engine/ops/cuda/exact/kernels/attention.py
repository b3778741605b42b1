"""The attention of csrc/attention.h.

Each segment of 256 keys, which is one wide page, has a softmax of its own, whose maximum is known
before any weight is. The segments are merged in rising order: as it goes by a prompt's program, and
afterwards by `merge_chained` for a stream. A key that a query cannot see adds exactly nothing.
"""

import numpy as np
import triton
import triton.language as tl

from common.engine.core.wide_pool import WIDE_TOKENS
from common.engine.ops.cuda.batch import SEGMENT_TOKENS
from common.engine.ops.cuda.exact.kernels.matmul import swap_pairs
from common.engine.ops.cuda.kernels.arithmetic import widen
from common.engine.ops.cuda.kernels.elementary import (
    LANES,
    LOG2_E,
    ROUNDER,
    as_bits,
    at_least,
    exp,
    fma,
    fma_chain,
    from_bits,
    rounded_for,
    store_operand,
    sum_lanes,
)
from common.engine.ops.cuda.kernels.overlap import begin_short_kernel
from common.kv.blocks import BLOCK_TOKENS

SEGMENT, _BLOCK = tl.constexpr(WIDE_TOKENS), tl.constexpr(BLOCK_TOKENS)
# A batch counts partial results in the fast kernel's segments, each of which is this many of ours.
SEGMENTS_PER_PARTIAL = tl.constexpr(SEGMENT_TOKENS // WIDE_TOKENS)
# A partial result is a head's weighted values, its 16 lanes' masses, and its best score.
TRAILER = tl.constexpr(32)
_FLOOR = tl.constexpr(-3e38)  # the best score of no keys; it is finite, so that it makes no NaN
_LN_2 = tl.constexpr(float(1 / np.float32(LOG2_E.value)))


@triton.jit
def _exp2_bfloat16(x: tl.tensor) -> tl.tensor:
    x = at_least(-56.0, x)
    shifted = x + ROUNDER
    r = x - (shifted - ROUNDER)
    cubic = fma(fma(fma(r, 0.0550089, 0.2422110), r, 0.6932829), r, 1.0)
    return from_bits((as_bits(cubic) + (as_bits(shifted) << 23) + 0x8000) & -0x10000)


@triton.jit
def _empty_softmax(
    ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each query's best score, masses and weighted values, before any key."""
    best = tl.full((ROWS, 1), _FLOOR, tl.float32)
    return best, tl.zeros((ROWS, LANES), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def _merge(
    best: tl.tensor,
    masses: tl.tensor,
    total: tl.tensor,
    next_best: tl.tensor,
    next_masses: tl.tensor,
    next_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Only the side with the lower maximum is scaled down."""
    rises, factor = next_best > best, exp(-tl.abs(next_best - best) * _LN_2)
    masses = tl.where(rises, fma(masses, factor, next_masses), fma(next_masses, factor, masses))
    total = tl.where(rises, fma(total, factor, next_total), fma(next_total, factor, total))
    return tl.where(rises, next_best, best), masses, total


@triton.jit
def _store_outputs(
    starts: tl.tensor,
    sinks: tl.tensor,
    heads: tl.tensor,
    mask: tl.tensor,
    best: tl.tensor,
    masses: tl.tensor,
    total: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    mass, dims = sum_lanes(masses), tl.arange(0, total.shape[1])[None, :]
    if sinks is not None:
        mass += exp(tl.load(sinks + heads, mask) - tl.div_rn(best, LOG2_E))
    store_operand(starts + dims, total * tl.div_rn(1.0, mass), mask & (dims < DIM))


@triton.jit
def _slots(
    table: tl.tensor, first_blocks: tl.tensor, segment: tl.tensor, keys: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Where a segment's keys are. The window group has single pages, and others have wide ones."""
    if first_blocks is None:
        return tl.load(table + segment).to(tl.int64) * SEGMENT + keys % SEGMENT
    else:
        entries = keys // _BLOCK - tl.load(first_blocks + tl.program_id(1))
        return tl.load(table + entries, mask, 0).to(tl.int64) * _BLOCK + keys % _BLOCK


@triton.jit
def _keys(
    places: tl.tensor, keys: tl.tensor, begin: tl.tensor, end: tl.tensor, is_dim: tl.tensor
) -> tl.tensor:
    """Loads some dimensions of these keys, as [dimension in the chain's order][key]."""
    mask = ((begin <= keys) & (keys < end))[:, None] & is_dim
    return tl.trans(swap_pairs(widen(tl.load(places, mask, 0.0))))


@triton.jit(do_not_specialize=["table_stride", "window", "splits"])
def attend_chained(
    queries: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    scratch: tl.tensor,
    sinks: tl.tensor,
    pages: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    partial_starts: tl.tensor,
    first_blocks: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    splits: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    LATENT: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> None:
    """Attends one tile of queries to its sequence's keys. `scale` is for scores in base 2.

    The grid is [query tile, split and KV head][sequence]. A segment's weights pass through
    `scratch`, [row][head][split][key], since a loop cannot take slices of a tile in registers.
    """
    begin_short_kernel(EARLY)
    kv_head = tl.program_id(0) % KV_HEADS
    turn = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS  # the longest tiles go first
    sequence, first, split = tl.program_id(1), turn // splits * ROWS, turn % splits
    first_row, length = tl.load(query_starts + sequence), tl.load(lengths + sequence)
    count = tl.load(query_starts + sequence + 1) - first_row
    begin = tl.maximum(length - count + first // GROUP + 1 - window, 0)
    end = tl.minimum(length - count + (first + ROWS - 1) // GROUP + 1, length) if CAUSAL else length
    if first >= count * GROUP:
        return

    pairs = first + tl.arange(0, ROWS)[:, None]
    is_query, heads = pairs < count * GROUP, kv_head * GROUP + pairs % GROUP
    rows, positions = (first_row + pairs // GROUP).to(tl.int64), length - count + pairs // GROUP
    queries += rows * query_stride + heads * DIM
    scratch += ((rows * KV_HEADS * GROUP + heads) * splits + split) * SEGMENT
    table += sequence * table_stride
    TO_VALUES: tl.constexpr = 0 if LATENT else KV_HEADS
    STORED_HEADS: tl.constexpr = KV_HEADS + TO_VALUES
    lanes, dims = tl.arange(0, LANES), tl.arange(0, WIDTH)[None, :]

    all_best, all_masses, all_total = _empty_softmax(ROWS, WIDTH)
    for segment in range(begin // SEGMENT + split, tl.cdiv(end, SEGMENT), splits):
        start = segment * SEGMENT
        keys = start + (tl.arange(0, SEGMENT) ^ 1)  # in the order of the values' chain
        is_key = (begin <= keys) & (keys < end)  # another slot may hold NaN, so it is not read
        evens = start + 2 * tl.arange(0, SEGMENT // 2)
        is_pair = (begin <= evens + 1) & (evens < end)
        even_heads = _slots(table, first_blocks, segment, evens, is_pair) * STORED_HEADS + kv_head
        scores = tl.zeros((ROWS, SEGMENT), tl.float32)
        for done in range(0, DIM, DEPTH):
            depths = done + tl.arange(0, DEPTH)[None, :]
            query = tl.load(queries + depths, is_query & (depths < DIM), 0.0)
            query = swap_pairs(rounded_for(query, out.dtype.element_ty))
            # Joining the odd keys and the even ones puts a tile in shared memory with its keys
            # adjacent. With its dimensions adjacent, all of a warp's reads would meet in one bank.
            even = pages + even_heads[:, None] * DIM + depths
            odd = _keys(even + STORED_HEADS * DIM, evens + 1, begin, end, depths < DIM)
            both = tl.join(odd, _keys(even, evens, begin, end, depths < DIM))
            scores = fma_chain(query, tl.reshape(both, (DEPTH, SEGMENT)), scores)
        if scales is not None:
            key_heads = _slots(table, first_blocks, segment, keys, is_key) * STORED_HEADS + kv_head
            scores *= widen(tl.load(scales + key_heads, is_key, 0.0))[None, :]
        is_seen = (keys[None, :] > positions - window) & is_key[None, :]
        if CAUSAL:
            is_seen &= keys[None, :] <= positions
        best = tl.max(tl.where(is_seen, scores, -float("inf")), 1, keep_dims=True) * scale
        best = at_least(_FLOOR, best)
        weights = tl.where(is_seen, _exp2_bfloat16(fma(scores, scale, -best)), 0.0)
        tl.store(scratch + tl.arange(0, SEGMENT)[None, :], weights, is_query)
        tl.debug_barrier()

        _, masses, total = _empty_softmax(ROWS, WIDTH)
        # `sum_lanes` gives the same bits with each pair of lanes swapped, as they are here.
        for done in tl.static_range(0, SEGMENT, LANES):
            masses += tl.load(scratch + done + lanes[None, :], is_query, 0.0)
        first_key = tl.maximum(begin - start, 0) // KEYS * KEYS
        for done in range(first_key, tl.minimum(end - start, SEGMENT), KEYS):
            own = start + done + (tl.arange(0, KEYS) ^ 1)
            is_value = (begin <= own) & (own < end)
            value_heads = _slots(table, first_blocks, segment, own, is_value) * STORED_HEADS
            value_heads += TO_VALUES + kv_head
            shares = tl.load(scratch + done + tl.arange(0, KEYS)[None, :], is_query, 0.0)
            if scales is not None:
                shares *= widen(tl.load(scales + value_heads, is_value, 0.0))[None, :]
                shares = rounded_for(shares, tl.bfloat16)
            values = pages + value_heads[:, None] * DIM + dims
            values = tl.load(values, is_value[:, None] & (dims < DIM), 0.0)
            total = fma_chain(shares, widen(values), total)
        tl.debug_barrier()
        if partials is None:
            all_best, all_masses, all_total = _merge(
                all_best, all_masses, all_total, best, masses, total
            )
        else:
            partial = tl.load(partial_starts + sequence) * SEGMENTS_PER_PARTIAL + segment
            result = partials + (partial * KV_HEADS * GROUP + heads).to(tl.int64) * (DIM + TRAILER)
            tl.store(result + dims, total, is_query & (dims < DIM))
            tl.store(result + DIM + lanes[None, :], masses, is_query)
            tl.store(result + DIM + LANES, best, is_query)
    if partials is None:
        outputs = out + (rows * KV_HEADS * GROUP + heads) * DIM
        _store_outputs(outputs, sinks, heads, is_query, all_best, all_masses, all_total, DIM)


@triton.jit(do_not_specialize=["heads", "window"])
def merge_chained(
    partials: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    lengths: tl.tensor,
    partial_starts: tl.tensor,
    heads: tl.tensor,
    window: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> None:
    """Merges a stream's partial results in order. The grid is [tile of heads][stream token]."""
    begin_short_kernel(EARLY)
    row, tile_heads = tl.program_id(1), tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None]
    is_head, dims = tile_heads < heads, tl.arange(0, WIDTH)[None, :]
    length, first = tl.load(lengths + row), tl.load(partial_starts + row) * SEGMENTS_PER_PARTIAL
    best, masses, total = _empty_softmax(HEADS, WIDTH)
    for segment in range(tl.maximum(length - window, 0) // SEGMENT, tl.cdiv(length, SEGMENT)):
        result = partials + ((first + segment) * heads + tile_heads).to(tl.int64) * (DIM + TRAILER)
        next_total = tl.load(result + dims, is_head & (dims < DIM))
        next_masses = tl.load(result + DIM + tl.arange(0, LANES)[None, :], is_head)
        next_best = tl.load(result + DIM + LANES, is_head)
        best, masses, total = _merge(best, masses, total, next_best, next_masses, next_total)
    outputs = out + (row * heads + tile_heads) * DIM
    _store_outputs(outputs, sinks, tile_heads, is_head, best, masses, total, DIM)
