"""The choice of experts, their products, and the sum of their results.

A *term* is one choice of one row, numbered `row * PER_TOKEN + choice`.
"""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.matmul import finish, multiply

_NEVER = tl.constexpr(-float("inf"))


@triton.jit
def _best(merits: tl.tensor, numbers: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's highest merit, and the lowest number that has it."""
    best = tl.max(merits, 1, keep_dims=True)
    return best, tl.min(tl.where(merits == best, numbers, 1 << 30), 1, keep_dims=True)


@triton.jit
def _within_best_groups(
    merits: tl.tensor,
    experts: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    BEST_TWO: tl.constexpr,
) -> tl.tensor:
    groups = experts // SIZE
    of_group = tl.full(merits.shape, _NEVER, tl.float32)
    for group in range(GROUPS):
        own = tl.where(groups == group, merits, _NEVER)
        merit, leader = _best(own, experts)
        if BEST_TWO:
            merit += tl.max(tl.where(experts == leader, _NEVER, own), 1, keep_dims=True)
        of_group = tl.where(groups == group, merit, of_group)
    kept = tl.full(merits.shape, _NEVER, tl.float32)
    for _ in range(KEPT):
        is_chosen = groups == _best(of_group, groups)[1]
        kept, of_group = tl.where(is_chosen, merits, kept), tl.where(is_chosen, _NEVER, of_group)
    return kept


@triton.jit(do_not_specialize=["rows"])
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    slots: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    queues: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_PER_TOKEN: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Puts each term in its expert's queue, in any order: a product does not depend on its place.

    Rows that only pad a step, whose `slots` are negative, are put in none.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    experts, is_row = tl.arange(0, PADDED)[None, :], row < rows
    if slots is not None:
        is_row &= tl.load(slots + row, is_row, -1) >= 0
    is_expert = experts < EXPERTS
    scores = tl.load(logits + row * EXPERTS + experts, is_row & is_expert, _NEVER)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    merits = scores + tl.load(bias + experts, is_expert, 0.0)
    # A row of NaN still chooses each expert at most once, or a queue would overflow.
    merits = tl.where(is_expert, tl.where(merits > _NEVER, merits, 0.0), _NEVER)
    if GROUPS > 1:
        SIZE: tl.constexpr = EXPERTS // GROUPS
        merits = _within_best_groups(
            merits, experts, SIZE, GROUPS, GROUPS_PER_TOKEN, SIGMOID and SIZE > 1
        )
    choices = tl.full(merits.shape, -1, tl.int32)
    for choice in range(PER_TOKEN):
        is_best = experts == _best(merits, experts)[1]
        choices, merits = tl.where(is_best, choice, choices), tl.where(is_best, _NEVER, merits)
    if NORMALIZE:
        scores /= tl.sum(tl.where(choices >= 0, scores, 0.0), 1, keep_dims=True) + 1e-20
    is_term, terms = is_row & is_expert & (choices >= 0), row * PER_TOKEN + choices
    experts = tl.broadcast_to(experts, terms.shape)
    tl.store(chosen + terms, experts, is_term)
    tl.store(weights + terms, scores * scale, is_term)
    places = tl.atomic_add(counts + experts, 1, is_term, sem="relaxed")
    tl.store(queues + experts * rows + places, terms, is_term)


@triton.jit(do_not_specialize=["rows", "first_expert"])
def expert_linear(
    x: tl.tensor,
    stack: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    queues: tl.tensor,
    rows: tl.tensor,
    first_expert: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    out_stride: tl.tensor,
    TERMS_PER_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    """The grid is tiles of outputs, by the experts that are here. `out` has a row for each term."""
    tile, expert = tl.program_id(0), first_expert + tl.program_id(1)
    columns = tl.minimum(tile * COLUMNS + tl.arange(0, COLUMNS), outputs - 1)
    weight_rows = stack + (tl.program_id(1) * outputs + columns).to(tl.int64) * inputs
    count = tl.load(counts + expert)
    for first in range(0, count, ROWS):
        places = first + tl.arange(0, ROWS)
        is_term = places < count
        terms = tl.load(queues + expert * rows + places, is_term, 0).to(tl.int64)
        x_rows = x + terms // TERMS_PER_ROW * inputs
        total = multiply(x_rows, is_term, weight_rows, inputs, DEPTH, EVEN)
        if weights is not None:
            total *= tl.load(weights + terms)[:, None]
        finish(total, out + terms * out_stride, is_term, tile, outputs, ACTIVATION, False)


@triton.jit(do_not_specialize=["rows"])
def add_terms(
    terms: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """In the order of choice, as a sharded layer adds them."""
    places = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    row, column = places // WIDTH, places % WIDTH
    total = tl.load(out + places, row < rows)
    for choice in tl.static_range(PER_TOKEN):
        total += tl.load(terms + (row * PER_TOKEN + choice) * WIDTH + column, row < rows)
    tl.store(out + places, total, row < rows)
