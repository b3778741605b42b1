"""Attention that reads its keys and values from the pages.

Keys are walked in tiles, and tiles in segments, both fixed by position. Each segment's softmax
starts afresh, and the segments are merged in rising order. A prompt's program merges as it goes. A
stream's segments go to several programs, and `merge_segments` does the same merges afterwards. A
key that a query cannot see adds exactly nothing, so a token gets the same bits either way.
"""

import triton
import triton.language as tl

from common.engine.ops.cuda.batch import SEGMENT_TOKENS
from common.engine.ops.cuda.kernels.arithmetic import dot, narrow, store, widen
from common.engine.wide_pool import WIDE_TOKENS

# A partial result is a head's weighted values, then its best score and its mass, in 16 bytes.
TRAILER = tl.constexpr(4)
_WIDE_TOKENS, _SEGMENT = tl.constexpr(WIDE_TOKENS), tl.constexpr(SEGMENT_TOKENS)
# Below every score. It is finite, so that a query that has seen no key yet makes no NaN.
_FLOOR = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load(
    starts: tl.tensor, mask: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Some dimensions of each of some heads, as bfloat16."""
    dims = first + tl.arange(0, WIDTH)
    mask = mask[:, None] & (dims < DIM)[None, :] if DIM % WIDTH else mask[:, None]
    values = tl.load(starts[:, None] + dims[None, :], mask, 0.0)
    return values if values.dtype == tl.bfloat16 else narrow(values.to(tl.float32), tl.bfloat16)


@triton.jit
def _merge(
    best: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    own_best: tl.tensor,
    own_mass: tl.tensor,
    own_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    higher = tl.maximum(best, own_best)
    old, new = tl.exp2(best - higher), tl.exp2(own_best - higher)
    return higher, mass * old + own_mass * new, total * old[:, None] + own_total * new[:, None]


@triton.jit
def _nothing(ROWS: tl.constexpr, SLICE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each query's best score, the sum of its weights, and the sum of its weighted values."""
    zeros = tl.zeros((ROWS,), tl.float32)
    return zeros + _FLOOR, zeros, tl.zeros((ROWS, SLICE), tl.float32)


@triton.jit(do_not_specialize=["table_stride", "window", "splits"])
def attend(
    queries: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    pages: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    partial_starts: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    splits: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    SLICE: tl.constexpr,
    LATENT: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The grid is KV heads and slices of their values, by tiles and splits, by sequences.

    A tile's rows are the queries of one KV head: each token's `GROUP`, token after token. A head's
    dimensions are read as a `FRONT` and perhaps a `BACK`, each a power of two. With `partials`, a
    program does every `splits`-th segment and leaves each one's result there.
    """
    kv_head, first_dim = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * SLICE
    turn = tl.num_programs(1) - 1 - tl.program_id(1)  # the latest queries take longest
    sequence, first, split = tl.program_id(2), turn // splits * ROWS, turn % splits
    first_row, length = tl.load(query_starts + sequence), tl.load(lengths + sequence)
    count = tl.load(query_starts + sequence + 1) - first_row
    earliest = length - count + first // GROUP
    latest = tl.minimum(length - count + (first + ROWS - 1) // GROUP, length - 1)
    begin, end = tl.maximum(earliest + 1 - window, 0), latest + 1 if CAUSAL else length
    segments = begin // _SEGMENT + split, tl.cdiv(end, _SEGMENT)
    if first >= count * GROUP or segments[0] >= segments[1]:
        return

    pairs = first + tl.arange(0, ROWS)
    is_query, heads = pairs < count * GROUP, kv_head * GROUP + pairs % GROUP
    rows, positions = (first_row + pairs // GROUP).to(tl.int64), length - count + pairs // GROUP
    own_ends = positions + 1 if CAUSAL else tl.zeros_like(positions) + length
    queries += rows * query_stride + heads * DIM
    front = _load(queries, is_query, 0, FRONT, DIM)
    if BACK:
        back = _load(queries, is_query, FRONT, BACK, DIM)
    ones = narrow(tl.full((KEYS, 16), 1.0, tl.float32), tl.bfloat16)
    TO_VALUES: tl.constexpr = 0 if LATENT else KV_HEADS
    STORED_HEADS: tl.constexpr = KV_HEADS + TO_VALUES
    key_heads = tl.arange(0, KEYS) * STORED_HEADS
    table += sequence * table_stride
    scale *= _LOG2_E

    all_best, all_mass, all_total = _nothing(ROWS, SLICE)
    for segment in range(segments[0], segments[1], splits):
        best, mass, total = _nothing(ROWS, SLICE)
        masses = tl.zeros((ROWS, 16), tl.float32)
        # Looked up here, since a load in the loop would hold up the loads that depend on it.
        wide_pages = ()
        for at in tl.static_range(_SEGMENT // _WIDE_TOKENS):
            entry = segment * (_SEGMENT // _WIDE_TOKENS) + at
            wide_pages += (tl.load(table + entry, entry * _WIDE_TOKENS < end, 0),)  # type: ignore[assignment]
        first_key = tl.maximum(begin, _SEGMENT * segment)
        last_key = tl.minimum(end, _SEGMENT * (segment + 1)) - 1
        for key_tile in range(first_key // KEYS, last_key // KEYS + 1):
            start = key_tile * KEYS
            wide_page = wide_pages[0]  # type: ignore[misc]
            for at in tl.static_range(1, len(wide_pages)):
                wide_page = tl.where(
                    start % _SEGMENT >= at * _WIDE_TOKENS, wide_pages[at], wide_page
                )
            slot = wide_page.to(tl.int64) * _WIDE_TOKENS + start % _WIDE_TOKENS
            first_head = slot * STORED_HEADS + kv_head
            own_keys = pages + first_head * DIM + key_heads * DIM
            keys = start + tl.arange(0, KEYS)
            is_key = keys < end  # an unused slot may hold NaN, so it is not even read
            scores = tl.zeros((ROWS, KEYS), tl.float32)
            scores = dot(front, _load(own_keys, is_key, 0, FRONT, DIM).T, scores)
            if BACK:
                rest = _load(own_keys, is_key, FRONT, BACK, DIM)
                scores = dot(back, rest.T, scores)
            if scales is not None:
                scores *= widen(tl.load(scales + first_head + key_heads, is_key, 0.0))[None, :]
            if start + KEYS > earliest + 1 or start <= latest - window:
                is_early = keys[None, :] <= positions[:, None] - window
                is_hidden = is_early | (keys[None, :] >= own_ends[:, None])
                scores = tl.where(is_hidden, -float("inf"), scores)
            higher = tl.maximum(best, tl.max(scores, 1) * scale)
            weights = tl.exp2(tl.fma(scores, scale, -higher[:, None]))
            kept, best = tl.exp2(best - higher), higher
            # As a product, since the order of `tl.sum` depends on the shape of the tile.
            masses = dot(narrow(weights, tl.bfloat16), ones, masses * kept[:, None])
            if scales is not None:
                weights *= widen(tl.load(scales + first_head + TO_VALUES + key_heads, is_key, 0.0))[
                    None, :
                ]
            values = _load(own_keys + TO_VALUES * DIM, is_key, first_dim, SLICE, DIM)
            total = dot(narrow(weights, tl.bfloat16), values, total * kept[:, None])
        mass = tl.max(masses, 1)  # its columns are all equal
        if partials is None:
            all_best, all_mass, all_total = _merge(all_best, all_mass, all_total, best, mass, total)
        else:
            partial = tl.load(partial_starts + sequence) + segment
            own = partials + (partial * KV_HEADS * GROUP + heads).to(tl.int64) * (DIM + TRAILER)
            _store_heads(own, total, is_query, first_dim, DIM)
            tl.store(own + DIM, best, is_query)
            tl.store(own + DIM + 1, mass, is_query)
    if partials is None:
        own = out + (rows * KV_HEADS * GROUP + heads) * DIM
        _store_heads(own, all_total * (1 / all_mass)[:, None], is_query, first_dim, DIM)


@triton.jit
def _store_heads(
    starts: tl.tensor, values: tl.tensor, mask: tl.tensor, first: tl.tensor, DIM: tl.constexpr
) -> None:
    dims = first + tl.arange(0, values.shape[1])
    store(starts[:, None] + dims[None, :], values, mask[:, None] & (dims < DIM)[None, :])


@triton.jit(do_not_specialize=["heads", "window"])
def merge_segments(
    partials: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    partial_starts: tl.tensor,
    heads: tl.tensor,
    window: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """The grid is tiles of heads, by streams."""
    row, own_heads = tl.program_id(1), tl.program_id(0) * HEADS + tl.arange(0, HEADS)
    is_head, dims = own_heads < heads, tl.arange(0, WIDTH)
    length, first_partial = tl.load(lengths + row), tl.load(partial_starts + row)
    best, mass, total = _nothing(HEADS, WIDTH)
    for segment in range(tl.maximum(length - window, 0) // _SEGMENT, tl.cdiv(length, _SEGMENT)):
        own = partials + ((first_partial + segment) * heads + own_heads).to(tl.int64) * (
            DIM + TRAILER
        )
        own_total = tl.load(own[:, None] + dims[None, :], is_head[:, None] & (dims < DIM)[None, :])
        own_best, own_mass = tl.load(own + DIM, is_head), tl.load(own + DIM + 1, is_head)
        best, mass, total = _merge(best, mass, total, own_best, own_mass, own_total)
    _store_heads(
        out + (row * heads + own_heads) * DIM, total * (1 / mass)[:, None], is_head, 0, DIM
    )
