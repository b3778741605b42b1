"""The random choice of a token, and the sum under a softmax.

Top-k, top-p, min-p and the choice itself each keep a prefix of the tokens in order of likelihood.
A prefix's end is found by bisecting the scores, so nothing is sorted. As in the native sampler,
probabilities are summed as integers, whose sum has no order.
"""

import triton
import triton.language as tl

_MASS_OF_BEST = tl.constexpr(2.0**40)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _weights(scores: tl.tensor, best: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    """An extreme temperature makes 0 * inf of the best score, or of a suppressed one."""
    weights = tl.where(scores == best, 1.0, tl.exp((scores - best) * sharpness))
    return tl.where(scores > -_INFINITY, weights, 0.0)


@triton.jit
def _mass(weights: tl.tensor) -> tl.tensor:
    return (weights * _MASS_OF_BEST).to(tl.int64)


@triton.jit
def _load(starts: tl.tensor, widths: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return tl.load(starts + columns, columns < widths, -_INFINITY)


@triton.jit
def _shortest_prefix(
    rows: tl.tuple,
    low: tl.tensor,
    most_tokens: tl.tensor,
    enough_mass: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The likeliest tokens, until they number `most_tokens` or have `enough_mass`.

    Returns the last one's score, how many tokens of that score are among them, and their mass.
    That score must be known to be at least `low`.
    """
    starts, widths, best, sharpness = rows
    high, tokens_above, mass_above = best, tl.zeros_like(most_tokens), tl.zeros_like(enough_mass)
    while tl.max((low < high).to(tl.int32)) > 0:
        middle = low * 0.5 + high * 0.5
        pivot = tl.where((low < middle) & (middle < high), middle, low)
        counts = tl.zeros((starts.shape[0], COLUMNS), tl.int32)
        masses, lowest = counts.to(tl.int64), tl.full(counts.shape, _INFINITY, tl.float32)
        highest = -lowest
        for first in tl.range(0, WIDTH, COLUMNS, num_stages=4):
            scores = _load(starts, widths, first + tl.arange(0, COLUMNS)[None, :])
            is_above = scores > pivot
            counts += is_above.to(tl.int32)
            masses += _mass(tl.where(is_above, _weights(scores, best, sharpness), 0.0))
            lowest = tl.minimum(lowest, tl.where(is_above, scores, _INFINITY))
            highest = tl.maximum(highest, tl.where(is_above, -_INFINITY, scores))
        tokens, mass = tl.sum(counts, 1, keep_dims=True), tl.sum(masses, 1, keep_dims=True)
        # Both bounds move to scores that some token has. A row that is done stays as it is.
        is_enough = (tokens >= most_tokens) | (mass >= enough_mass)
        low = tl.where(is_enough, tl.min(lowest, 1, keep_dims=True), low)
        high = tl.where(is_enough, high, tl.max(highest, 1, keep_dims=True))
        tokens_above = tl.where(is_enough, tokens_above, tokens)
        mass_above = tl.where(is_enough, mass_above, mass)
    each = tl.maximum(_mass(_weights(low, best, sharpness)), 1)
    ties = tl.minimum(most_tokens - tokens_above, (enough_mass - mass_above + each - 1) // each)
    return low, ties, mass_above + ties * each


@triton.jit(do_not_specialize=["count"])
def pick(
    all_scores: tl.tensor,
    bests: tl.tensor,
    settings: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Draws `count` rows' tokens. A row whose best score is not finite is left as it is.

    For each, `settings` has its number, 1 / temperature, top-k, top-p, min-p and a random number.
    """
    places = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    settings += tl.minimum(places, count - 1) * 6
    row, sharpness = tl.load(settings).to(tl.int64), tl.load(settings + 1).to(tl.float32)
    top_k, top_p = tl.load(settings + 2).to(tl.int32), tl.load(settings + 3)
    min_p, uniform = tl.load(settings + 4).to(tl.float32), tl.load(settings + 5)
    best, starts = tl.load(bests + row), all_scores + row * WIDTH
    is_sound = tl.abs(best) < _INFINITY
    best, widths = tl.where(is_sound, best, -_INFINITY), tl.where(is_sound, WIDTH, 0)

    masses, lowest = tl.zeros((ROWS, COLUMNS), tl.int64), tl.broadcast_to(best, ROWS, COLUMNS)
    likely = masses
    for first in tl.range(0, WIDTH, COLUMNS, num_stages=4):
        scores = _load(starts, widths, first + tl.arange(0, COLUMNS)[None, :])
        weights = _weights(scores, best, sharpness)
        mass = _mass(weights)
        masses, likely = masses + mass, likely + tl.where(weights >= min_p, mass, 0)
        lowest = tl.where(mass > 0, tl.minimum(lowest, scores), lowest)
    kept, low = tl.sum(masses, 1, keep_dims=True), tl.min(lowest, 1, keep_dims=True)
    likely_mass = tl.sum(likely, 1, keep_dims=True)

    rows, any_number = (starts, widths, best, sharpness), tl.full((ROWS, 1), WIDTH, tl.int32)
    if tl.min(top_k) < WIDTH:
        low, _, kept = _shortest_prefix(rows, low, top_k, tl.maximum(kept, 1), WIDTH, COLUMNS)
    if tl.min(top_p) < 1:
        wanted = tl.maximum(tl.minimum((top_p * kept).to(tl.int64), kept), 1)
        low, _, kept = _shortest_prefix(rows, low, any_number, wanted, WIDTH, COLUMNS)
    kept = tl.minimum(kept, likely_mass)
    wanted = tl.maximum(tl.minimum((uniform * kept).to(tl.int64) + 1, kept), 1)
    score, nth, _ = _shortest_prefix(rows, low, any_number, wanted, WIDTH, COLUMNS)

    # Tokens of one score are in order of their ids.
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        is_tied = is_sound & (_load(starts, widths, columns) == score)
        ties = tl.sum(is_tied.to(tl.int32), 1, keep_dims=True)
        if tl.max(ties) > 0:
            is_chosen = is_tied & (tl.cumsum(is_tied.to(tl.int32), 1) == nth)
            token = tl.max(tl.where(is_chosen, columns, -1), 1, keep_dims=True)
            tl.store(tokens + row, token, token >= 0)
        nth -= ties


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
