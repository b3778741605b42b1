"""One sequence's pages in one tail group: its window's, or its recurrent state's.

Between steps a sequence has no more pages than it has claimed. For a step it takes more, from the
group's headroom or from what nobody has claimed, and it waits for a later step if there are none.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.page_pool import PagePool
from common.engine.core.sequence import Sequence
from common.kv.blocks import BLOCK_TOKENS, blocks_covering, tail_hash
from common.kv.tails import needed, tail_names

# A prompt's window is kept with this many blocks before it, for prompts that end differently.
SLACK_BLOCKS = 16
# A snapshot is kept this often. In a long prompt they thin out, to one in every sixteenth of the
# distance to its end.
SNAPSHOT_BLOCKS = 16


@dataclass(eq=False)
class TailGroup:
    number: int
    reach: int
    kind: "type[TailPages]"
    pool: PagePool
    unclaimed: int  # pages, not counting the headroom

    def keeps(self, sequence: Sequence, block: int) -> bool:
        """Whether the block is worth caching, once the sequence has computed it."""
        return self.kind.keeps(sequence, block, self.reach)


class TailPages(ABC):
    def __init__(self, group: TailGroup, sequence: Sequence) -> None:
        self._group, self._pool, self._sequence = group, group.pool, sequence
        self._claim = 0
        self.spare: list[int] = []  # while the sequence loads: pages for the blocks that it pulls

    @staticmethod
    @abstractmethod
    def quota(tokens: int, reach: int) -> int:
        """The most pages that a sequence of this length has between steps."""

    @staticmethod
    @abstractmethod
    def headroom(step_tokens: int) -> int: ...

    @staticmethod
    def room_to_queue_ahead(streams: int) -> int:
        """The pages that must be unclaimed for these streams' next step to be queued ahead."""
        return 0

    @staticmethod
    @abstractmethod
    def keeps(sequence: Sequence, block: int, reach: int) -> bool: ...

    @abstractmethod
    def needed_pages(self) -> list[int]:
        """Those of the blocks that it needs to go on, if the sequence is at the end of a block."""

    @abstractmethod
    def make_room(self, end: int) -> int:
        """Gets pages for a step to this position. Returns the position that it has pages for."""

    @abstractmethod
    def placed(self, chunk: ScheduledChunk) -> ScheduledChunk: ...

    @abstractmethod
    def advance(self, start: int) -> None:
        """The sequence has been computed from `start` on to where it now is."""

    @abstractmethod
    def trim(self) -> None:
        """Gives back the pages of whatever a step did not reach, such as rejected drafts.

        Those of a step that is queued ahead are kept.
        """

    def changes_in_place(self) -> bool:
        """Whether the planned step overwrites what it starts from, and so cannot be run again."""
        return False

    @abstractmethod
    def _resume(self, end: int, pages: list[int]) -> None:
        """Gives up what it has for these pages, which have the last of the first `end` blocks."""

    def _publish(self, page: int, block: int) -> None:
        self._pool.publish(page, tail_hash(self._sequence.hashes[block], self._group.number))
        self._pool.changes.clear()  # the index lists only the full group's blocks

    def claim(self, least: int = 0) -> bool:
        """Makes its claim fit the sequence's length. Returns False if that is too much."""
        group = self._group
        wanted = max(least, self.quota(len(self._sequence.tokens), group.reach))
        if wanted - self._claim > group.unclaimed:
            return False
        group.unclaimed, self._claim = group.unclaimed + self._claim - wanted, wanted
        return True

    def reserve(self, cached: int) -> bool:
        """Takes what it needs to go on from the first `cached` blocks, or from any it pulls."""
        reach = self._group.reach
        spare = min(reach, self._sequence.reusable - cached)
        if not self.claim(len(needed(cached, reach)) + spare):
            return False
        self.adopt(cached)
        return self._pool.grow(self.spare, spare)

    def adopt(self, end: int) -> None:
        """Goes on from the first `end` blocks, whose last few must be cached."""
        group = self._group
        names = tail_names(self._sequence.hashes, group.number, needed(end, group.reach))
        self._resume(end, self._pool.acquire_prefix(names))

    def pulled_blocks(self, cached: int, end: int) -> range:
        """Which blocks go into `spare`, in order, if the sequence is to go on from `end`."""
        return range(max(cached, end - self._group.reach), end)

    def start(self, cached: int, end: int) -> None:
        """Its owner has loaded the sequence up to block `end`."""
        for block, page in zip(self.pulled_blocks(cached, end), self.spare, strict=False):
            self._publish(page, block)
        self.adopt(end)
        self._pool.release(self.spare)
        self.spare = []
        self.claim()

    def release(self) -> None:
        self._resume(0, [])
        self._pool.release(self.spare)
        self._group.unclaimed += self._claim


class WindowPages(TailPages):
    def __init__(self, group: TailGroup, sequence: Sequence) -> None:
        super().__init__(group, sequence)
        self._first, self._pages = 0, list[int]()  # of the blocks from `_first` on

    @staticmethod
    def quota(tokens: int, reach: int) -> int:
        return min(blocks_covering(tokens), reach + 1)

    @staticmethod
    def headroom(step_tokens: int) -> int:
        return blocks_covering(step_tokens) + 1

    @staticmethod
    def keeps(sequence: Sequence, block: int, reach: int) -> bool:
        is_late = block >= sequence.prompt_blocks - reach - SLACK_BLOCKS
        return is_late or block in needed(sequence.shared_blocks, reach)

    def needed_pages(self) -> list[int]:
        return self._pages

    def make_room(self, end: int) -> int:
        wanted = blocks_covering(end) - self._first
        self._pool.grow(self._pages, min(wanted, len(self._pages) + self._pool.available))
        return min(end, (self._first + len(self._pages)) * BLOCK_TOKENS)

    def placed(self, chunk: ScheduledChunk) -> ScheduledChunk:
        return replace(chunk, window_pages=[0] * self._first + self._pages)

    def advance(self, start: int) -> None:
        end = self._sequence.computed // BLOCK_TOKENS
        for block in range(start // BLOCK_TOKENS, end):
            if self._group.keeps(self._sequence, block):
                self._publish(self._pages[block - self._first], block)
        if passed := needed(end, self._group.reach).start - self._first:
            self._pool.release(self._pages[:passed][::-1])  # so that the earliest is evicted first
            self._first, self._pages = self._first + passed, self._pages[passed:]

    def trim(self) -> None:
        kept = (
            blocks_covering(self._sequence.computed + self._sequence.is_queued_ahead) - self._first
        )
        self._pool.release(self._pages[kept:])
        del self._pages[kept:]

    def _resume(self, end: int, pages: list[int]) -> None:
        self._pool.release(self._pages[::-1])
        self._first, self._pages = end - len(pages), pages


class StatePages(TailPages):
    """A step changes the state in place, unless it is a snapshot that others may be reading.

    A step that is queued ahead never does, since it may be dropped.
    """

    def __init__(self, group: TailGroup, sequence: Sequence) -> None:
        super().__init__(group, sequence)
        self._now: list[int] = []  # the state's page; none at the start of a text
        self._is_own = False
        self._planned: dict[int, int] = {}  # where the step will leave the state, by position

    @staticmethod
    def quota(tokens: int, reach: int) -> int:
        return 1

    @staticmethod
    def headroom(step_tokens: int) -> int:
        return 2  # for a state that leaves a snapshot, and for one more snapshot on its way

    @staticmethod
    def room_to_queue_ahead(streams: int) -> int:
        return 2 * streams + 2  # the targets of two steps, and what a newcomer claims

    @staticmethod
    def keeps(sequence: Sequence, block: int, reach: int) -> bool:
        end, last = block + 1, sequence.prompt_blocks
        interval = end & -end  # the greatest power of two that divides it
        is_periodic = interval >= max(SNAPSHOT_BLOCKS, (last - end) / SNAPSHOT_BLOCKS)
        return is_periodic or end in (last, sequence.shared_blocks)

    def needed_pages(self) -> list[int]:
        return self._now

    def make_room(self, end: int) -> int:
        """A call after a step's first is for drafts or for the next step, which may be dropped."""
        if self._planned:
            for position in range(max(self._planned) + 1, end + 1):
                if not self._plan(position):
                    return position - 1
        elif end > (start := self._sequence.computed):
            if self._is_own:
                self._planned[end] = self._now[0]
            elif not self._plan(end):
                return start
            for block in reversed(range(start // BLOCK_TOKENS, (end - 1) // BLOCK_TOKENS)):
                if self._group.keeps(self._sequence, block):
                    self._plan((block + 1) * BLOCK_TOKENS)
        return end

    def _plan(self, position: int) -> bool:
        if pages := self._pool.allocate(1):
            self._planned[position] = pages[0]
        return bool(pages)

    def placed(self, chunk: ScheduledChunk) -> ScheduledChunk:
        start, end = chunk.start, chunk.end
        source = self._planned.get(start, self._now[0] if self._now else -1)
        planned = sorted(entry for entry in self._planned.items() if start < entry[0] <= end)
        return replace(chunk, states=((start, source), *planned))

    def advance(self, start: int) -> None:
        sequence, passed = self._sequence, list(self._now)
        for position in sorted(own for own in self._planned if own <= sequence.computed):
            page, (blocks, rest) = self._planned.pop(position), divmod(position, BLOCK_TOKENS)
            self._now, self._is_own = (
                [page],
                bool(rest) or not self._group.keeps(sequence, blocks - 1),
            )
            if not self._is_own:
                self._publish(page, blocks - 1)
            passed.append(page)
        self._pool.release(
            [page for page in dict.fromkeys(reversed(passed)) if [page] != self._now]
        )

    def trim(self) -> None:
        if not self._sequence.is_queued_ahead:
            self._drop_plan()

    def changes_in_place(self) -> bool:
        return any([page] == self._now for page in self._planned.values())

    def _drop_plan(self) -> None:
        self._pool.release([page for page in self._planned.values() if [page] != self._now])
        self._planned.clear()

    def _resume(self, end: int, pages: list[int]) -> None:
        self._drop_plan()
        self._pool.release(self._now)
        self._now, self._is_own = pages, False
