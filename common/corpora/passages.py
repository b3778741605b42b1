"""Which blocks of a prompt can reuse a passage's stored KV. The router and workers both use this.

A passage is computed once on its own, as an ordinary sequence. To reuse it, a worker rotates that
KV to wherever the passage stands in a prompt. The protos call a ReusedPassage a Graft.
"""

from collections.abc import Sequence

from common.kv.blocks import BLOCK_TOKENS, blocks_covering, reusable_blocks
from kvrelay.v1.store_pb2 import Graft as ReusedPassage


def passage_salt(tenant_salt: bytes) -> bytes:
    """No request's own salt begins with this byte, so passages have blocks of their own."""
    return b"\xfe" + tenant_salt


def passage_sequence(head: Sequence[int], passage: Sequence[int]) -> list[int]:
    """The tokens that a passage is computed as: the head, the passage, and padding to a block.

    No token attends to what follows it, so the padding changes nothing.
    """
    return [*head, *passage, *[0] * (-(len(head) + len(passage)) % BLOCK_TOKENS)]


def plan_reuse(
    prompt: Sequence[int],
    passages: Sequence[range],
    head: Sequence[int],
    recomputed: int,
    ratio: float = 0.0,
) -> list[ReusedPassage]:
    """Reuses the whole blocks of each passage that come after its first `recomputed` tokens.

    A further `ratio` of the passages' tokens is computed, from the last passage back, since that
    one is the best. Each is taken from its start, where its stored KV is most wrong.
    """
    reused, spare = [], blocks_covering(round(ratio * sum(map(len, passages))))
    for span in reversed(passages):
        is_exact = list(prompt[: span.start]) == list(head)
        first = blocks_covering(span.start + (0 if is_exact else recomputed))
        # The last reusable block is left out, because a fill must end in tokens that it computes.
        end = min(span.stop // BLOCK_TOKENS, reusable_blocks(len(prompt)) - 1)
        if first < end and not is_exact:
            taken = min(spare, end - first)
            first, spare = first + taken, spare - taken
        if first < end:
            reused.append(
                ReusedPassage(start=span.start, end=span.stop, first_block=first, end_block=end)
            )
    return reused[::-1]


def reused_positions(reused: Sequence[ReusedPassage], tokens: int) -> tuple[range, ...]:
    """Raises ValueError unless the blocks are in order, within their passages and the prompt."""
    spans, free = [], 0
    for passage in reused:
        span = range(passage.first_block * BLOCK_TOKENS, passage.end_block * BLOCK_TOKENS)
        if not free <= passage.start <= span.start < span.stop <= min(passage.end, tokens - 1):
            raise ValueError("a reused passage does not fit its prompt")
        spans.append(span)
        free = passage.end
    return tuple(spans)
