"""The choice of each row's experts, with the bits that it has in csrc/experts.cpp."""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.elementary import exp, sigmoid

_NEVER = tl.constexpr(-float("inf"))


@triton.jit
def _best(choice_scores: tl.tensor, numbers: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's highest score, and the lowest of `numbers` that has that score."""
    best = tl.max(choice_scores, 1, keep_dims=True)
    return best, tl.min(tl.where(choice_scores == best, numbers, 1 << 30), 1, keep_dims=True)


@triton.jit
def _within_best_groups(
    choice_scores: tl.tensor,
    experts: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    BEST_TWO: tl.constexpr,
) -> tl.tensor:
    """Keeps the scores of the experts in each row's `KEPT` best groups. Others become -inf."""
    groups = experts // SIZE
    group_scores = tl.full(choice_scores.shape, _NEVER, tl.float32)
    for group in range(GROUPS):
        members = tl.where(groups == group, choice_scores, _NEVER)
        group_score, leader = _best(members, experts)
        if BEST_TWO:
            group_score += tl.max(tl.where(experts == leader, _NEVER, members), 1, keep_dims=True)
        group_scores = tl.where(groups == group, group_score, group_scores)
    kept = tl.full(choice_scores.shape, _NEVER, tl.float32)
    for _ in range(KEPT):
        is_chosen = groups == _best(group_scores, groups)[1]
        kept, group_scores = (
            tl.where(is_chosen, choice_scores, kept),
            tl.where(is_chosen, _NEVER, group_scores),
        )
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
    """Chooses each row's experts, and puts each term in its expert's queue.

    A queue's order is arbitrary, which is safe because a row's product does not depend on its
    place. Rows that only pad a step, whose `slots` are negative, are put in no queue.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    experts, is_row = tl.arange(0, PADDED)[None, :], row < rows
    if slots is not None:
        is_row &= tl.load(slots + row, is_row, -1) >= 0
    is_expert = experts < EXPERTS
    logits += row * EXPERTS
    scores = tl.load(logits + experts, is_row & is_expert, _NEVER)
    if SIGMOID:
        scores = sigmoid(scores)
    else:
        best = tl.max(scores, 1, keep_dims=True)
        total = tl.zeros_like(best)
        for expert in tl.range(EXPERTS, loop_unroll_factor=8):
            total += exp(tl.load(logits + expert, is_row, 0.0) - best)
        scores = tl.div_rn(exp(scores - best), total)
    choice_scores = scores + tl.load(bias + experts, is_expert, 0.0)
    # A row of NaN still chooses each expert at most once, or a queue would overflow.
    choice_scores = tl.where(
        is_expert, tl.where(choice_scores > _NEVER, choice_scores, 0.0), _NEVER
    )
    if GROUPS > 1:
        SIZE: tl.constexpr = EXPERTS // GROUPS
        choice_scores = _within_best_groups(
            choice_scores, experts, SIZE, GROUPS, GROUPS_PER_TOKEN, SIGMOID and SIZE > 1
        )
    choices, kept = tl.full(choice_scores.shape, -1, tl.int32), tl.zeros((ROWS, 1), tl.float32)
    for choice in range(PER_TOKEN):
        is_best = experts == _best(choice_scores, experts)[1]
        choices = tl.where(is_best, choice, choices)
        choice_scores = tl.where(is_best, _NEVER, choice_scores)
        kept += tl.sum(tl.where(is_best, scores, 0.0), 1, keep_dims=True)
    if NORMALIZE:
        scale = tl.div_rn(scale, kept + 1e-20)
    is_term, terms = is_row & is_expert & (choices >= 0), row * PER_TOKEN + choices
    experts = tl.broadcast_to(experts, terms.shape)
    tl.store(chosen + terms, experts, is_term)
    tl.store(weights + terms, scores * scale, is_term)
    places = tl.atomic_add(counts + experts, 1, is_term, sem="relaxed")
    tl.store(queues + experts * rows + places, terms, is_term)
