"""Tail groups: the layers that need only their last few blocks in order to go on.

A sliding layer needs its window, and a recurrent layer one snapshot of its state. A group's *reach*
is that number of blocks. Groups are numbered from 1, since 0 is the full group.
"""

from collections.abc import Callable, Iterable, Sequence

from common.kv.blocks import tail_hash


def needed(end: int, reach: int) -> range:
    """The blocks of a tail group that a sequence needs to go on from its first `end` blocks."""
    return range(max(0, end - reach), end)


def tail_names(hashes: Sequence[bytes], group: int, blocks: Iterable[int]) -> list[bytes]:
    return [tail_hash(hashes[block], group) for block in blocks]


def tail_key(request_key: str, group: int, end: int) -> str:
    """The key under which a request's hold has the blocks that a group needs at `end`."""
    return f"{request_key}/{group}/{end}"


def resume_point(
    hashes: Sequence[bytes], reaches: Sequence[int], has: Callable[[bytes], bool], least: int = 0
) -> int:
    """The longest prefix of these blocks that every tail group can go on from, or else `least`."""
    end = len(hashes)
    while end > least:
        lacking = (
            block
            for group, reach in enumerate(reaches, 1)
            for block in reversed(needed(end, reach))
            if not has(tail_hash(hashes[block], group))
        )
        # Every prefix from `end` down to a lacking block needs that block too.
        if (block := next(lacking, None)) is None:
            return end
        end = block
    return least
