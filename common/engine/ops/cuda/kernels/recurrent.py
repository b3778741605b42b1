"""Kernels of the layers that carry a state from token to token, in csrc/recurrent.h's order.

A program takes its part of one sequence's state through the rows in order, and holds it in
registers meanwhile. It leaves a copy in a page at the end of each leg. Every sum is written out, so
no bit depends on the shape of a tile.
"""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.arithmetic import INTERPRETED
from common.engine.ops.cuda.kernels.elementary import (
    LANES,
    LEAST_FLOAT32,
    at_least,
    at_most,
    exp,
    fma,
    sigmoid,
    silu,
    softplus,
    zero_below,
)
from common.engine.ops.cuda.kernels.overlap import begin_short_kernel

CHAINS = tl.constexpr(4)  # a sum over a key is made in this many interleaved chains


@triton.jit
def _leg(legs: tl.tensor, number: tl.tensor) -> tl.tuple:
    """Its first row, how many rows it has, and the pages that it goes from and to."""
    leg = legs + 4 * number
    row, source, target = tl.load(leg), tl.load(leg + 2), tl.load(leg + 3)
    return row.to(tl.int64), tl.load(leg + 1), source.to(tl.int64), target.to(tl.int64)


@triton.jit
def _input(
    first_row: tl.tensor, rows: tl.tensor, mask: tl.tensor, history: tl.tuple, STRIDE: tl.constexpr
) -> tl.tensor:
    """These rows, counted from `first_row`. Earlier ones are overwritten, and are in `history`."""
    values = tl.load(first_row + rows * STRIDE, mask & (rows >= 0), 0.0)
    for at in tl.static_range(len(history)):
        values = tl.where(rows == at - len(history), history[at], values)
    return values


@triton.jit
def convolve(
    x: tl.tensor,
    weights: tl.tensor,
    states: tl.tensor,
    leg_starts: tl.tensor,
    legs: tl.tensor,
    STRIDE: tl.constexpr,
    FLOATS: tl.constexpr,
    CHANNELS: tl.constexpr,
    EARLIER: tl.constexpr,
    SILU: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> None:
    """Convolves in place, `ROWS` rows at a time. The grid is [tile of channels][sequence]."""
    begin_short_kernel(EARLY)
    first, end = tl.load(leg_starts + tl.program_id(1)), tl.load(leg_starts + tl.program_id(1) + 1)
    if first == end:
        return
    KEPT: tl.constexpr = (CHANNELS + LANES - 1) // LANES * LANES
    channels = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = tl.arange(0, ROWS)[:, None]
    is_channel, source = channels < CHANNELS, _leg(legs, first)[2]
    states += channels
    taps: tl.tuple = ()
    history: tl.tuple = ()
    for tap in tl.static_range(EARLIER + 2):
        taps += (tl.load(weights + tap * CHANNELS + channels, is_channel, 0.0),)
    for tap in tl.static_range(EARLIER):
        kept = states + source * FLOATS + tap * KEPT
        history += (tl.load(kept, is_channel & (source >= 0), 0.0),)

    for number in range(first, end):
        row, count, _source, target = _leg(legs, number)
        for done in range(0, count, ROWS):
            places, used = x + (row + done) * STRIDE + channels, tl.minimum(count - done, ROWS)
            mask, total = is_channel & (rows < used), taps[EARLIER + 1]
            latest: tl.tuple = ()
            for back in tl.static_range(EARLIER + 1):
                inputs = _input(places, rows - back, mask, history, STRIDE)
                total = fma(inputs, taps[EARLIER - back], total)
            for tap in tl.static_range(EARLIER):
                latest += (_input(places, used - EARLIER + tap, is_channel, history, STRIDE),)
            history = latest
            tl.debug_barrier()  # all threads must read their inputs before any is overwritten
            tl.store(places + rows * STRIDE, silu(total) if SILU else total, mask)
        for tap in tl.static_range(EARLIER):
            tl.store(states + target * FLOATS + tap * KEPT, history[tap], channels < KEPT)


@triton.jit(do_not_specialize=["count"])
def recurrence_gates(
    x: tl.tensor,
    constants: tl.tensor,
    gates: tl.tensor,
    count: tl.tensor,
    shortest_step: tl.tensor,
    longest_step: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    STEPS: tl.constexpr,
    STRENGTHS: tl.constexpr,
    PAIRS: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> None:
    """Writes a decay and a strength for each of `count` pairs of a row and a head."""
    begin_short_kernel(EARLY)
    pairs = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    is_pair, heads = pairs < count, pairs % HEADS
    x += (pairs // HEADS).to(tl.int64) * STRIDE + heads
    step = softplus(tl.load(x + STEPS, is_pair, 0.0) + tl.load(constants + HEADS + heads))
    step = at_most(longest_step, at_least(shortest_step, step))
    decay = exp(0.0 - exp(tl.load(constants + heads)) * step)
    strength = sigmoid(tl.load(x + STRENGTHS, is_pair, 0.0)) if STRENGTHS >= 0 else step
    tl.store(gates + 2 * pairs, zero_below(LEAST_FLOAT32, decay), is_pair)
    tl.store(gates + 2 * pairs + 1, strength, is_pair)


@triton.jit
def _load_chains(
    starts: tl.tensor, mask: tl.tensor, chains: tl.tensor, DIM: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tuple:
    """Each chain's share of `DIM` values. The first chain also has those that are left over."""
    values: tl.tuple = ()
    for turn in tl.static_range(DIM // CHAINS):
        values += (tl.load(starts + chains * STRIDE + turn * CHAINS * STRIDE, mask, 0.0),)
    for dim in tl.static_range(DIM // CHAINS * CHAINS, DIM):
        values += (tl.load(starts + dim * STRIDE, mask & (chains == 0), 0.0),)
    return values


@triton.jit
def _store_state(
    starts: tl.tensor, state: tl.tuple, mask: tl.tensor, chains: tl.tensor, DIM: tl.constexpr
) -> None:
    for turn in tl.static_range(DIM // CHAINS):
        tl.store(starts + chains * LANES + turn * CHAINS * LANES, state[turn], mask)
    for left in tl.static_range(len(state) - DIM // CHAINS):
        place = starts + (DIM // CHAINS * CHAINS + left) * LANES
        tl.store(place, state[DIM // CHAINS + left], mask & (chains == 0))


@triton.jit
def _product(vector: tl.tuple, state: tl.tuple) -> tl.tensor:
    """Every chain of a column gets the column's whole sum."""
    sums = tl.zeros_like(state[0])
    for turn in tl.static_range(len(state)):
        sums = fma(vector[turn], state[turn], sums)
    square = tl.reshape(sums, (sums.shape[0] // CHAINS, 2, 2))
    total = tl.sum(tl.sum(square, 2, keep_dims=True), 1, keep_dims=True)
    return tl.reshape(tl.broadcast_to(total, square.shape), sums.shape)


@triton.jit
def _prefetch(places: tl.tensor) -> None:
    if not INTERPRETED:
        code: tl.constexpr = "prefetch.global.L1 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,l", [places], tl.int32, is_pure=False, pack=1)


@triton.jit
def recur(
    x: tl.tensor,
    gates: tl.tensor,
    skips: tl.tensor,
    states: tl.tensor,
    leg_starts: tl.tensor,
    legs: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    FLOATS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    DELTA: tl.constexpr,
    COLUMNS: tl.constexpr,
    AHEAD: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> None:
    """The delta rule, or else Mamba-2. The grid is [tile of all heads' value columns][sequence].

    A thread has one chain of one column. With `AHEAD`, each row is loaded while the one before it
    is computed, and is fetched into the cache that many rows earlier.
    """
    begin_short_kernel(EARLY)
    first, end = tl.load(leg_starts + tl.program_id(1)), tl.load(leg_starts + tl.program_id(1) + 1)
    if first == end:
        return
    KEPT: tl.constexpr = (VALUE_DIM + LANES - 1) // LANES * LANES
    threads = tl.program_id(0) * (COLUMNS * CHAINS) + tl.arange(0, COLUMNS * CHAINS)
    chains, columns = threads % CHAINS, threads // CHAINS
    is_kept, heads = columns < HEADS * KEPT, tl.minimum(columns // KEPT, HEADS - 1)
    is_value, values = is_kept & (columns % KEPT < VALUE_DIM), heads * VALUE_DIM + columns % KEPT
    key_heads, skip = x + heads // (HEADS // KEY_HEADS) * KEY_DIM, tl.load(skips + heads)
    states += columns // LANES * (KEY_DIM * LANES) + columns % LANES
    source = _leg(legs, first)[2]
    state = _load_chains(states + source * FLOATS, is_kept & (source >= 0), chains, KEY_DIM, LANES)
    places = key_heads + QUERIES, key_heads + KEYS, x + VALUES + values, gates + 2 * heads

    for number in range(first, end):
        start, count, _source, target = _leg(legs, number)
        last = start + count - 1
        if AHEAD:
            loaded = _load_row(places, start, is_value, chains, STRIDE, HEADS, KEY_DIM)
        for done in range(count):
            row = start + done
            if AHEAD:
                query, key, value, decay, strength = loaded
                following, later = tl.minimum(row + 1, last), tl.minimum(row + AHEAD, last)
                loaded = _load_row(places, following, is_value, chains, STRIDE, HEADS, KEY_DIM)
                _prefetch(places[0] + later * STRIDE + threads % KEY_DIM)
                _prefetch(places[1] + later * STRIDE + threads % KEY_DIM)
                _prefetch(places[2] + later * STRIDE)
                _prefetch(places[3] + later * (2 * HEADS))
            else:
                inputs = _load_row(places, row, is_value, chains, STRIDE, HEADS, KEY_DIM)
                query, key, value, decay, strength = inputs
            # The delta rule writes only what the state does not yet recall.
            written = (value - decay * _product(key, state) if DELTA else value) * strength
            updated: tl.tuple = ()
            for turn in tl.static_range(len(state)):
                updated += (fma(state[turn], decay, key[turn] * written),)
            state = updated
            read = fma(value, skip, _product(query, state))
            tl.store(out + row * (HEADS * VALUE_DIM) + values, read, is_value & (chains == 0))
        _store_state(states + target * FLOATS, state, is_kept, chains, KEY_DIM)


@triton.jit
def _load_row(
    places: tl.tuple,
    row: tl.tensor,
    is_value: tl.tensor,
    chains: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple, tl.tensor, tl.tensor, tl.tensor]:
    """Its query, key, value, decay and strength."""
    query = _load_chains(places[0] + row * STRIDE, chains >= 0, chains, KEY_DIM, 1)
    key = _load_chains(places[1] + row * STRIDE, chains >= 0, chains, KEY_DIM, 1)
    value, gates = tl.load(places[2] + row * STRIDE, is_value, 0.0), places[3] + row * (2 * HEADS)
    return query, key, value, tl.load(gates), tl.load(gates + 1)
