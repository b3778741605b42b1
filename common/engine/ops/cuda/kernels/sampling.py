"""The random choice of a token, and the sum under a softmax.

Top-k, top-p, min-p and the choice itself each keep a prefix of the tokens in order of likelihood.
Tokens are counted into buckets by score, and a prefix's end is found by bisection within one
bucket, so nothing is sorted. As in the native sampler, probabilities are summed as integers, whose
sum has no order.
"""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.elementary import as_bits, from_bits

_MASS_OF_BEST = tl.constexpr(2.0**40)
_NATS_WITH_MASS = tl.constexpr(28.0)  # a token further than this from the best has no mass
_BUCKETS = tl.constexpr(2048)
# A row's tally has each bucket's mass, each bucket's count, the mass that min-p keeps, and a
# counter of members for each of three searches.
TALLY = tl.constexpr(2 * _BUCKETS.value + 4)
_LIKELY = tl.constexpr(2 * _BUCKETS.value)
_INFINITY, _MOST = tl.constexpr(float("inf")), tl.constexpr(2**63 - 1)


@triton.jit
def _open_rows(
    settings: tl.tensor, bests: tl.tensor, count: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A row's settings are its number, 1 / temperature, top-k, top-p, min-p and a random number.

    A row whose best score is not finite is not drawn from.
    """
    places = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None].to(tl.int64)
    own = settings + tl.minimum(places, count - 1) * 6
    row = tl.load(own).to(tl.int64)
    best, sharpness = tl.load(bests + row), tl.load(own + 1).to(tl.float32)
    is_drawn = (places < count) & (tl.abs(best) < _INFINITY)
    return tl.minimum(places, count - 1), own, row, is_drawn, best, sharpness


@triton.jit
def _nats(scores: tl.tensor, best: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    """An extreme temperature makes 0 * inf of the best score, or of a suppressed one."""
    nats = tl.where(scores == best, 0.0, (best - scores) * sharpness)
    return tl.where(nats < _NATS_WITH_MASS, nats, _NATS_WITH_MASS)


@triton.jit
def _bucket(nats: tl.tensor) -> tl.tensor:
    return (nats * ((_BUCKETS - 1) / _NATS_WITH_MASS)).to(tl.int32)


@triton.jit
def _mass(nats: tl.tensor) -> tl.tensor:
    return (tl.exp(-nats) * _MASS_OF_BEST).to(tl.int64)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer of the same order, and back."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit(do_not_specialize=["count"])
def tally_scores(
    all_scores: tl.tensor,
    bests: tl.tensor,
    settings: tl.tensor,
    tallies: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fills in `count` rows' tallies, which start as zeros. The grid is [rows][columns]."""
    place, own, row, is_drawn, best, sharpness = _open_rows(settings, bests, count, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_token, tally = is_drawn & (columns < WIDTH), tallies + place * TALLY
    nats = _nats(tl.load(all_scores + row * WIDTH + columns, is_token), best, sharpness)
    masses, buckets = tl.where(is_token, _mass(nats), 0), tally + _bucket(nats)
    tl.atomic_add(buckets, masses, masses > 0, sem="relaxed")
    tl.atomic_add(buckets + _BUCKETS, 1, (masses > 0) & (tl.load(own + 2) < WIDTH), sem="relaxed")
    likely = tl.where(tl.exp(-nats) >= tl.load(own + 4).to(tl.float32), masses, 0)
    tl.atomic_add(tally + _LIKELY, tl.sum(likely, 1, keep_dims=True), is_drawn, sem="relaxed")


@triton.jit
def _shortest_prefix(
    rows: tl.tuple,
    counter: tl.tensor,
    most_tokens: tl.tensor,
    enough_mass: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The likeliest tokens, until they number `most_tokens` or have `enough_mass`.

    Returns the last of them, and their mass.
    """
    scores, members, tally, is_drawn, best, sharpness = rows
    buckets, lanes = tl.arange(0, _BUCKETS)[None, :], tl.arange(0, COLUMNS)[None, :]
    masses, counts = tl.load(tally + buckets), tl.load(tally + _BUCKETS + buckets)
    is_before = (tl.cumsum(counts, 1) < most_tokens) & (tl.cumsum(masses, 1) < enough_mass)
    bucket = tl.sum(is_before.to(tl.int32), 1, keep_dims=True)
    mass_before = tl.sum(tl.where(is_before, masses, 0), 1, keep_dims=True)
    most_tokens -= tl.sum(tl.where(is_before, counts, 0), 1, keep_dims=True)

    # Each of the bucket's members gets a key that orders it: by its score, and then by its id.
    for first in tl.range(0, WIDTH, COLUMNS, loop_unroll_factor=4):
        is_token = is_drawn & (first + lanes < WIDTH)
        own = tl.load(scores + first + lanes, is_token) + 0.0  # adding zero turns -0 into 0
        is_member = is_token & (_bucket(_nats(own, best, sharpness)) == bucket)
        places = tl.atomic_add(counter + 0 * lanes, 1, is_member, sem="relaxed")
        key = (_ordered(as_bits(own)).to(tl.int64) << 32) + (WIDTH - first - lanes)
        tl.store(members + places, key, is_member)
    tl.debug_barrier()
    size = tl.load(counter, volatile=True)

    # The last token's key is from `low` to `high`. Both move to keys that some member has.
    low, high, mass_above = tl.where(is_drawn, -_MOST, 0), tl.where(is_drawn, _MOST, 0), mass_before
    while tl.max((low < high).to(tl.int32)) > 0:
        pivot = (low >> 1) + (high >> 1) + (low & high & 1)
        tokens, mass, lowest, highest = 0 * size, mass_before, high, low
        for first in range(0, tl.max(size).to(tl.int32), _BUCKETS):
            keys = tl.load(members + first + buckets, first + buckets < size, -_MOST)
            is_above = keys > pivot
            weighed = tl.where(is_above, _mass_of_key(keys, best, sharpness), 0)
            tokens += tl.sum(is_above.to(tl.int32), 1, keep_dims=True)
            mass += tl.sum(weighed, 1, keep_dims=True)
            lowest = tl.minimum(lowest, tl.min(tl.where(is_above, keys, _MOST), 1, keep_dims=True))
            below = tl.max(tl.where(is_above, -_MOST, keys), 1, keep_dims=True)
            highest = tl.maximum(highest, below)
        is_enough = (tokens >= most_tokens) | (mass >= enough_mass)
        low, high = tl.where(is_enough, lowest, low), tl.where(is_enough, high, highest)
        mass_above = tl.where(is_enough, mass_above, mass)
    tl.debug_barrier()  # the next search overwrites the members
    return WIDTH - (low & 0x7FFFFFFF), mass_above + _mass_of_key(low, best, sharpness)


@triton.jit
def _mass_of_key(keys: tl.tensor, best: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    return _mass(_nats(from_bits(_ordered((keys >> 32).to(tl.int32))), best, sharpness))


@triton.jit(do_not_specialize=["count"])
def pick(
    all_scores: tl.tensor,
    bests: tl.tensor,
    settings: tl.tensor,
    tallies: tl.tensor,
    members: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Draws the tokens of the rows that `tally_scores` has counted. `members` is scratch."""
    place, own, row, is_drawn, best, sharpness = _open_rows(settings, bests, count, ROWS)
    top_k, top_p, uniform = tl.load(own + 2).to(tl.int64), tl.load(own + 3), tl.load(own + 5)
    tally, any_number = tallies + place * TALLY, tl.full((ROWS, 1), WIDTH, tl.int64)
    rows = all_scores + row * WIDTH, members + place * WIDTH, tally, is_drawn, best, sharpness
    counters = tally + _LIKELY + 1
    kept = tl.sum(tl.load(tally + tl.arange(0, _BUCKETS)[None, :]), 1, keep_dims=True)
    if tl.min(top_k) < WIDTH:
        kept = _shortest_prefix(rows, counters, top_k, kept, WIDTH, COLUMNS)[1]
    if tl.min(top_p) < 1:
        wanted = tl.maximum(tl.minimum((top_p * kept).to(tl.int64), kept), 1)
        kept = _shortest_prefix(rows, counters + 1, any_number, wanted, WIDTH, COLUMNS)[1]
    kept = tl.minimum(kept, tl.load(tally + _LIKELY))
    wanted = tl.minimum((uniform * kept).to(tl.int64) + 1, kept)
    token = _shortest_prefix(rows, counters + 2, any_number, wanted, WIDTH, COLUMNS)[0]
    tl.store(tokens + row, token, is_drawn)


@triton.jit
def log_mass(
    logits: tl.tensor, best: tl.tensor, out: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """Writes each row's log of the sum of exp(logit - best).

    torch's own sum will not do, because its order depends on where the row begins in memory.
    """
    row = tl.program_id(0)
    row_best, sums = tl.load(best + row), tl.zeros((COLUMNS,), tl.float32)
    logits += row.to(tl.int64) * width
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        sums += tl.exp(tl.load(logits + columns, columns < width, -float("inf")) - row_best)
    tl.store(out + row, tl.log(tl.sum(sums)))
