"""The scheduler's tail groups, taken together. A model that has none makes all this do nothing."""

from collections.abc import Iterable

from common.engine.core.page_pool import PagePool, Pool
from common.engine.core.sequence import Sequence
from common.engine.core.tail_pages import StatePages, TailGroup, TailPages, WindowPages
from common.kv.blocks import prefix_length
from common.kv.layout import TailLayout, WindowLayout
from common.kv.tails import resume_point


def _kind_of(layout: TailLayout) -> type[TailPages]:
    return WindowPages if isinstance(layout, WindowLayout) else StatePages


def least_pages(layout: TailLayout, tokens: int, step_tokens: int) -> int:
    """For one sequence of this length. While it loads, it has what it pulls beside what it had."""
    kind = _kind_of(layout)
    return 2 * kind.quota(tokens, layout.reach) + kind.headroom(step_tokens)


class Tails:
    def __init__(self, sizes: Iterable[tuple[TailLayout, int]] = (), step_tokens: int = 0) -> None:
        """`sizes` has each group's layout, and how many pages it has."""
        self.groups = [
            TailGroup(number, layout.reach, kind, PagePool(size), size - kind.headroom(step_tokens))
            for number, (layout, size) in enumerate(sizes, 1)
            for kind in [_kind_of(layout)]
        ]
        self.reaches = [group.reach for group in self.groups]

    def resumable(self, sequence: Sequence, first: int, pool: Pool) -> list[bytes]:
        """The blocks from `first` on that the sequence may take from the full group's pool."""
        hashes = sequence.hashes[: sequence.reusable]
        if not self.groups:
            return hashes[first:]
        shared = first + prefix_length(hashes[first:], pool.cached.__contains__)
        end = shared = shared - shared % pool.run
        while (end := resume_point(hashes[:end], self.reaches, self._has, first)) > first:
            if end % pool.run == 0:
                break
            end -= end % pool.run
        if end < shared:  # another prompt left this one there, so a third may too
            sequence.shared_blocks = max(sequence.shared_blocks, shared)
        return hashes[first:end]

    def _has(self, name: bytes) -> bool:
        return any(name in group.pool.cached for group in self.groups)

    def reserve(self, sequence: Sequence, cached_blocks: int) -> bool:
        """Whether or not this succeeds, `release` must follow in the end."""
        sequence.prompt_blocks = sequence.prompt_blocks or sequence.reusable
        tails = [group.kind(group, sequence) for group in self.groups]
        sequence.tails = list(tails)
        return all(tail.reserve(cached_blocks) for tail in tails)

    def can_queue_ahead(self, streams: int) -> bool:
        return all(own.unclaimed >= own.kind.room_to_queue_ahead(streams) for own in self.groups)

    @staticmethod
    def release(sequence: Sequence) -> None:
        tails, sequence.tails = sequence.tails, []
        for tail in tails:
            tail.release()

    @staticmethod
    def make_room(sequence: Sequence, tokens: int) -> int:
        """Gets pages for up to this many tokens after the computed ones. Returns how many fit."""
        for tail in sequence.tails:
            tokens = tail.make_room(sequence.computed + tokens) - sequence.computed
        return tokens
