"""Attention that reads its keys and values from the pages.

Keys are walked in tiles, and tiles in segments, both fixed by position. Each segment's softmax
starts afresh, and the segments are merged in rising order. A prompt's program merges as it goes. A
stream's segments go to several programs, and `merge_segments` does the same merges afterwards. A
key that a query cannot see adds exactly nothing, so a token gets the same bits either way.
"""

import triton
import triton.language as tl

from common.engine.core.wide_pool import WIDE_TOKENS
from common.engine.ops.cuda.batch import SEGMENT_TOKENS
from common.engine.ops.cuda.kernels.arithmetic import INTERPRETED, dot, narrow, store, widen
from common.engine.ops.cuda.kernels.overlap import begin_short_kernel
from common.kv.blocks import BLOCK_TOKENS

# A partial result is a head's weighted values, followed by a trailer of this many floats. The
# trailer holds the best score and the mass (the sum of the softmax weights), padded to 16 bytes.
TRAILER = tl.constexpr(4)
_WIDE_TOKENS, _SEGMENT = tl.constexpr(WIDE_TOKENS), tl.constexpr(SEGMENT_TOKENS)
_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)
# The running maximum starts at this floor, below every score. It is finite, so that a query that
# has seen no key yet makes no NaN.
_FLOOR = tl.constexpr(-1e30)
_ONES = tl.constexpr(8)  # the fewest columns that a tensor core makes
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load(
    starts: tl.tensor, mask: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Loads `WIDTH` dimensions, from `first` on, of the head at each of `starts`, as bfloat16."""
    dims = first + tl.arange(0, WIDTH)
    mask = mask[:, None] & (dims < DIM)[None, :] if DIM % WIDTH else mask[:, None]
    values = tl.load(starts[:, None] + dims[None, :], mask, 0.0)
    if values.dtype != tl.bfloat16:
        values = _of_unknown_origin(narrow(values.to(tl.float32), tl.bfloat16))
    return values


@triton.jit
def _of_unknown_origin(values: tl.tensor) -> tl.tensor:
    """Hides from the compiler that these values were int8.

    It would otherwise deal a product's terms to the tensor cores in another order, in short tiles.
    """
    if not INTERPRETED:
        copy: tl.constexpr = "mov.b32 $0, $1;"
        values = tl.inline_asm_elementwise(copy, "=r,r", [values], tl.bfloat16, False, pack=2)
    return values


@triton.jit
def _merge(
    best: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    next_best: tl.tensor,
    next_mass: tl.tensor,
    next_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    higher = tl.maximum(best, next_best)
    old, new = tl.exp2(best - higher), tl.exp2(next_best - higher)
    return higher, mass * old + next_mass * new, total * old[:, None] + next_total * new[:, None]


@triton.jit
def _empty_softmax(
    ROWS: tl.constexpr, SLICE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The softmax state before any key: each query's best score, mass and weighted values."""
    zeros = tl.zeros((ROWS,), tl.float32)
    return zeros + _FLOOR, zeros, tl.zeros((ROWS, SLICE), tl.float32)


@triton.jit
def _first_softmax(
    sinks: tl.tensor, heads: tl.tensor, mask: tl.tensor, SLICE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """What the segments are merged into. A sink is a key before them all, which has no value."""
    best, mass, total = _empty_softmax(heads.shape[0], SLICE)
    if sinks is not None:
        best, mass = tl.maximum(tl.load(sinks + heads, mask, 0.0) * _LOG2_E, best), mass + 1
    return best, mass, total


@triton.jit
def _first_slot(wide_pages: tl.tuple, start: tl.tensor) -> tl.tensor:
    """Where the key at `start` is stored. `wide_pages` has those of its segment."""
    wide_page = wide_pages[0]
    for at in tl.static_range(1, len(wide_pages)):
        wide_page = tl.where(start % _SEGMENT >= at * _WIDE_TOKENS, wide_pages[at], wide_page)
    return wide_page * _WIDE_TOKENS + start % _WIDE_TOKENS


@triton.jit
def _weigh(
    scores: tl.tensor, scale: tl.tensor, best: tl.tensor, masses: tl.tensor, ones: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's weights, the factor for all earlier ones, and the new best scores and masses."""
    higher = tl.maximum(best, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -higher[:, None]))
    kept = tl.exp2(best - higher)[:, None]
    # The weights are summed by a product with ones, since the order of `tl.sum` depends on the
    # shape of the tile.
    return weights, kept, higher, dot(narrow(weights, tl.bfloat16), ones, masses * kept)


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
    first_blocks: tl.tensor,
    sinks: tl.tensor,
    key_tiles: tl.tensor_descriptor,
    value_tiles: tl.tensor_descriptor,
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
    EARLY: tl.constexpr = False,
) -> None:
    """Attends one tile of queries to its sequence's keys.

    The grid's first axis, which alone may pass 65,535, is [query tile and split][slice of values]
    [KV head]. Its second is the sequence. A tile's rows are the queries of one KV head: each
    token's `GROUP`, token after token. A head's dimensions are read as a `FRONT` and perhaps a
    `BACK`, each a power of two. With `partials`, a program does every `splits`-th segment and
    writes each segment's result to `partials`. With `first_blocks`, the table has single pages from
    each sequence's first block on. `key_tiles` and `value_tiles`, if given, describe `pages` as a
    row for each slot.
    """
    begin_short_kernel(EARLY)
    SLICES: tl.constexpr = KV_HEADS * ((DIM + SLICE - 1) // SLICE)
    kv_head, first_dim = tl.program_id(0) % KV_HEADS, tl.program_id(0) % SLICES // KV_HEADS * SLICE
    # The last query tiles see the most keys and take longest, so they are started first.
    turn = (tl.num_programs(0) - 1 - tl.program_id(0)) // SLICES
    sequence, first, split = tl.program_id(1), turn // splits * ROWS, turn % splits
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
    key_ends = positions + 1 if CAUSAL else tl.zeros_like(positions) + length
    queries += rows * query_stride + heads * DIM
    front = _load(queries, is_query, 0, FRONT, DIM)
    if BACK:
        back = _load(queries, is_query, FRONT, BACK, DIM)
    ones = narrow(tl.full((KEYS, _ONES), 1.0, tl.float32), tl.bfloat16)
    TO_VALUES: tl.constexpr = 0 if LATENT else KV_HEADS
    STORED_HEADS: tl.constexpr = KV_HEADS + TO_VALUES
    table += sequence * table_stride
    if first_blocks is not None:
        table -= tl.load(first_blocks + sequence)
    scale *= _LOG2_E

    all_best, all_mass, all_total = _first_softmax(sinks, heads, is_query, SLICE)
    for segment in range(segments[0], segments[1], splits):
        best, mass, total = _empty_softmax(ROWS, SLICE)
        masses = tl.zeros((ROWS, _ONES), tl.float32)
        # The segment's wide pages are looked up before the key loop. Inside it, each lookup would
        # stall the loads of K and V that depend on it.
        wide_pages = ()
        for at in tl.static_range(_SEGMENT // _WIDE_TOKENS if first_blocks is None else 0):
            entry = segment * (_SEGMENT // _WIDE_TOKENS) + at
            wide_pages += (tl.load(table + entry, entry * _WIDE_TOKENS < end, 0),)  # type: ignore[assignment]
        first_key = tl.maximum(begin, _SEGMENT * segment)
        last_key = tl.minimum(end, _SEGMENT * (segment + 1)) - 1
        first_tile = first_key // KEYS
        if key_tiles is not None:
            # The leading tiles that every query sees whole need no mask, and are copied by TMA.
            whole_end = tl.minimum(last_key + 1, earliest + 1 if CAUSAL else end) // KEYS
            whole_end = tl.where(first_tile * KEYS > latest - window, whole_end, 0)
            for key_tile in range(first_tile, whole_end):
                first_whole = key_tile * KEYS
                row = _first_slot(wide_pages, first_whole)
                tile = key_tiles.load([row, kv_head * DIM])
                scores = dot(front, tile.T, tl.zeros((ROWS, KEYS), tl.float32))
                weights, kept, best, masses = _weigh(scores, scale, best, masses, ones)
                values = value_tiles.load([row, (kv_head + TO_VALUES) * DIM + first_dim])
                total = dot(narrow(weights, tl.bfloat16), values, total * kept)
            first_tile = tl.maximum(first_tile, whole_end)
        for key_tile in range(first_tile, last_key // KEYS + 1):
            start = key_tile * KEYS
            keys = start + tl.arange(0, KEYS)
            is_key = keys < end  # an unused slot may hold NaN, so it is not even read
            if first_blocks is None:
                first_head = _first_slot(wide_pages, start).to(tl.int64) * STORED_HEADS + kv_head
                key_heads = tl.arange(0, KEYS) * STORED_HEADS
            else:
                is_key &= keys >= begin  # the pages before the window have been given back
                page = tl.load(table + keys // _BLOCK_TOKENS, is_key, 0).to(tl.int64)
                first_head = kv_head
                key_heads = (page * _BLOCK_TOKENS + keys % _BLOCK_TOKENS) * STORED_HEADS
            key_starts = pages + first_head * DIM + key_heads * DIM
            scores = tl.zeros((ROWS, KEYS), tl.float32)
            scores = dot(front, _load(key_starts, is_key, 0, FRONT, DIM).T, scores)
            if BACK:
                rest = _load(key_starts, is_key, FRONT, BACK, DIM)
                scores = dot(back, rest.T, scores)
            if scales is not None:
                scores *= widen(tl.load(scales + first_head + key_heads, is_key, 0.0))[None, :]
            if start + KEYS > earliest + 1 or start <= latest - window:
                is_early = keys[None, :] <= positions[:, None] - window
                is_hidden = is_early | (keys[None, :] >= key_ends[:, None])
                scores = tl.where(is_hidden, -float("inf"), scores)
            weights, kept, best, masses = _weigh(scores, scale, best, masses, ones)
            if scales is not None:
                weights *= widen(tl.load(scales + first_head + TO_VALUES + key_heads, is_key, 0.0))[
                    None, :
                ]
            values = _load(key_starts + TO_VALUES * DIM, is_key, first_dim, SLICE, DIM)
            total = dot(narrow(weights, tl.bfloat16), values, total * kept)
        mass = tl.max(masses, 1)  # every column of `masses` holds the same sum
        if partials is None:
            all_best, all_mass, all_total = _merge(all_best, all_mass, all_total, best, mass, total)
        else:
            partial = tl.load(partial_starts + sequence) + segment
            result = partials + (partial * KV_HEADS * GROUP + heads).to(tl.int64) * (DIM + TRAILER)
            _store_heads(result, total, is_query, first_dim, DIM)
            tl.store(result + DIM, best, is_query)
            tl.store(result + DIM + 1, mass, is_query)
    if partials is None:
        outputs = out + (rows * KV_HEADS * GROUP + heads) * DIM
        _store_heads(outputs, all_total * (1 / all_mass)[:, None], is_query, first_dim, DIM)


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
    sinks: tl.tensor,
    heads: tl.tensor,
    window: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> None:
    """Merges a stream's partial results in order. The grid is [tile of heads][stream token]."""
    begin_short_kernel(EARLY)
    row, tile_heads = tl.program_id(1), tl.program_id(0) * HEADS + tl.arange(0, HEADS)
    is_head, dims = tile_heads < heads, tl.arange(0, WIDTH)
    length, first_partial = tl.load(lengths + row), tl.load(partial_starts + row)
    best, mass, total = _first_softmax(sinks, tile_heads, is_head, WIDTH)
    for segment in range(tl.maximum(length - window, 0) // _SEGMENT, tl.cdiv(length, _SEGMENT)):
        result = partials + ((first_partial + segment) * heads + tile_heads).to(tl.int64) * (
            DIM + TRAILER
        )
        next_total = tl.load(
            result[:, None] + dims[None, :], is_head[:, None] & (dims < DIM)[None, :]
        )
        next_best, next_mass = tl.load(result + DIM, is_head), tl.load(result + DIM + 1, is_head)
        best, mass, total = _merge(best, mass, total, next_best, next_mass, next_total)
    _store_heads(
        out + (row * heads + tile_heads) * DIM, total * (1 / mass)[:, None], is_head, 0, DIM
    )
