"""Decides who gets pages and what each step computes. It holds no tensors."""

import itertools
import math
from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from common.engine.core.page_pool import Pool
from common.engine.core.sequence import Sequence, State
from common.engine.core.tails import Tails
from common.kv.blocks import BLOCK_TOKENS, blocks_covering
from common.kv.tiles import tile_cut_at
from common.machine.step_time import PROMPT_SHARE, StepTime, seconds_for_prompts

_PROMPTS_GET_ONE_IN = round(1 / PROMPT_SHARE)

_by_arrival = attrgetter("arrival")
_version_of = attrgetter("version")
_by_priority = attrgetter("priority", "arrival")

# The sequences of a step, each with how many tokens further it gets.
Plan = list[tuple[Sequence, int]]


@dataclass(frozen=True)
class Limits:
    step_tokens: int
    sequences: int
    # Pages that wait for KV do no work, so only so many sequences may hold them.
    loading: int = 64


@dataclass(frozen=True)
class TimeLimit:
    step_time: StepTime
    gap_target: float  # seconds between a stream's tokens


_NO_TIME_LIMIT = TimeLimit(StepTime(0, 0, 0, 0, 0), math.inf)


class Scheduler:
    """It belongs to the engine's thread."""

    def __init__(self, pool: Pool, limits: Limits, tails: Tails | None = None) -> None:
        self.pool, self.limits, self.tails = pool, limits, tails or Tails()
        self.time_limit: Callable[[], TimeLimit] = lambda: _NO_TIME_LIMIT
        # Each of these is in order of arrival.
        self.waiting: list[Sequence] = []
        self.loading: list[Sequence] = []
        self.running: list[Sequence] = []
        self._finished: list[Sequence] = []
        self.preemptions = 0
        self._arrivals = itertools.count()
        self._clock = 0  # tokens planned so far
        self._turns: list[object] = []  # the versions that have work, the longest unserved first

    def add(self, sequence: Sequence) -> None:
        """A tenant's waiting sequences share out their own places by priority.

        No other tenant's place changes, so a priority cannot keep pages from another tenant.
        """
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)
        own = [other for other in self.waiting if other.tenant == sequence.tenant]
        places = [other.arrival for other in own]
        for other, place in zip(sorted(own, key=_by_priority), places, strict=True):
            other.arrival = place
        self.waiting.sort(key=_by_arrival)

    def reserve(self) -> list[Sequence]:
        """Gives pages in order of arrival. Returns the sequences that may now be loaded.

        A short sequence may overtake a long one that does not fit. Once overtakers alone are in
        the long one's way they are preempted, so overtaking never delays it.
        """
        reserved, shortest_refused = [], math.inf
        for sequence in list(self.waiting):
            if not self._has_a_place():
                break
            if len(sequence.tokens) >= shortest_refused:
                continue
            if self._give_pages(sequence):
                reserved.append(sequence)
            elif shortest_refused < math.inf or not self._fits_beside_earlier_ones(sequence):
                shortest_refused = len(sequence.tokens)
            elif self._take_from_overtakers(sequence):
                return [*reserved, sequence, *self.reserve()]
            else:
                break
        return reserved

    def _has_a_place(self) -> bool:
        loading, limits = len(self.loading), self.limits
        return loading < limits.loading and loading + len(self.running) < limits.sequences

    def _give_pages(self, sequence: Sequence) -> bool:
        # Leave a page for each running stream to grow into, or this sequence would soon be
        # preempted for it.
        spare = sum(other.goal.generates for other in self.running)
        hashes = self.tails.resumable(sequence, 0, self.pool)
        if self.tails.reserve(sequence, len(hashes)) and (
            reserved := self.pool.reserve(hashes, blocks_covering(len(sequence.tokens)), spare)
        ):
            if sequence.tails and reserved[1] < len(hashes):
                # The pool evicted some of the prefix to make room, so the tails are past its end.
                self.pool.release(reserved[0])
                self.tails.release(sequence)
                return self._give_pages(sequence)
            sequence.pages, sequence.computed = reserved[0], reserved[1] * BLOCK_TOKENS
            self._move(sequence, State.LOADING)
            return True
        self.tails.release(sequence)
        return False

    def _fits_beside_earlier_ones(self, sequence: Sequence) -> bool:
        holders = (*self.loading, *self.running, *self._finished)
        taken = sum(_pages_kept(other) for other in holders if other.arrival < sequence.arrival)
        return taken + blocks_covering(len(sequence.tokens)) <= self.pool.size

    def _take_from_overtakers(self, sequence: Sequence) -> bool:
        """Preempts later arrivals, unless even all of their pages would not be enough."""
        overtakers = [other for other in self._preemptible() if other.arrival > sequence.arrival]
        within_reach = self.pool.size - self.pool.pinned + sum(len(o.pages) for o in overtakers)
        while overtakers and within_reach >= blocks_covering(len(sequence.tokens)):
            self.preempt(overtakers.pop())
            if self._give_pages(sequence):
                return True
        return False

    def _preemptible(self) -> list[Sequence]:
        """In order of arrival."""
        holders = (*self.loading, *self.running)
        return sorted((each for each in holders if each.preemptible), key=_by_arrival)

    def start(self, sequence: Sequence, page_generation: int, blocks: int) -> bool:
        """Runs a sequence whose first `blocks` blocks are loaded, unless it has lost its pages."""
        if sequence.state is not State.LOADING or sequence.page_generation != page_generation:
            return False
        for tail in sequence.tails:
            tail.start(sequence.computed // BLOCK_TOKENS, blocks)
        self._publish_to(sequence, blocks * BLOCK_TOKENS)
        sequence.due = self._clock + sequence.remaining
        self._move(sequence, State.RUNNING)
        return True

    def plan(self) -> Plan:
        """Chooses the next step, within one budget of tokens and the streams' time limit.

        Streams come before prompts, and take turns if the step cannot hold them all. A short
        prompt overtakes a long one, but only until the long one is due, so none starves.
        A step runs one version of the weights, so versions take turns.
        """
        for sequence in list(self.running):
            if sequence.state is State.RUNNING:
                self._grow(sequence)
        # A step that was abandoned may have left a recurrent state half changed.
        wanted = (each for each in self.running if not (each.paused or each.abandoned))
        ready = sorted(wanted, key=attrgetter("due"))
        if len(versions := dict.fromkeys(map(_version_of, ready))) < 2:
            return self._plan_among(ready, [])
        self._turns = [*(own for own in versions if own not in self._turns), *self._turns]
        self._turns = [own for own in self._turns if own in versions]
        for _ in versions:
            self._turns.append(version := self._turns.pop(0))
            others = [each for each in ready if each.version is not version]
            if step := self._plan_among([own for own in ready if own.version is version], others):
                return step
        return []

    def _plan_among(self, ready: list[Sequence], others: list[Sequence]) -> Plan:
        """`others` are of other versions. Their streams wait for this step too."""
        prompts = [each for each in ready if each.remaining > 1]
        budget = self.limits.step_tokens
        room = budget - self._kept_for(prompts, budget)
        step = [(each, each.remaining) for each in ready if each.remaining <= 1][:room]
        step = [entry for entry in step if self.tails.make_room(*entry) == entry[1]]
        for stream, work in step:
            budget -= work
            self._clock += work
            stream.due = self._clock + 1
        return step + self._plan_prompts(prompts, budget, step, others) if prompts else step

    def _plan_prompts(
        self, prompts: list[Sequence], budget: int, step: Plan, others: list[Sequence]
    ) -> Plan:
        streams = [*(own for own, _ in step), *(own for own in others if own.remaining <= 1)]
        contexts = [len(stream.tokens) for stream in streams if stream.goal.generates]
        limit = self.time_limit() if contexts else _NO_TIME_LIMIT
        costs, chunks = limit.step_time, Plan()
        streams_seconds = costs.of_streams(len(contexts), sum(contexts))
        seconds = seconds_for_prompts(streams_seconds, limit.gap_target)
        seconds /= 1 + len({own.version for own in others if own.remaining > 1})
        for sequence in prompts:
            self._adopt_cached(sequence)
            # The first prompt advances however slow the worker is.
            in_time = max(costs.longest_chunk(sequence.computed, seconds), not chunks)
            if (most := int(min(budget, in_time))) <= 0:
                break
            tokens = work = self._make_room_for_chunk(sequence, most, is_first=not chunks)
            if sequence.remaining and not tokens:
                continue
            if sequence.preloaded and (runs := sequence.runs(most)):
                tokens, work = runs[-1].stop - sequence.computed, sum(map(len, runs))
            chunks.append((sequence, tokens))
            seconds -= costs.of_chunk(sequence.computed, work)
            budget -= work
            self._clock += work
        return chunks

    def _make_room_for_chunk(self, sequence: Sequence, most: int, *, is_first: bool) -> int:
        """Returns how many tokens the chunk has. It never ends inside a bidirectional tile.

        It stops before such a tile. If that leaves nothing of a step's first prompt, it takes the
        whole tile instead, and so passes the step's limits.
        """
        start, tiles = sequence.computed, sequence.tile_spans
        cut = tile_cut_at(tiles, start + min(sequence.remaining, most))
        end = cut.stop if is_first and cut.start <= start else max(start, cut.start)
        end = start + self.tails.make_room(sequence, end - start)
        return max(0, tile_cut_at(tiles, end).start - start)

    def _kept_for(self, prompts: list[Sequence], budget: int) -> int:
        # The clock carries the remainder, so prompts get their share even of one-token steps.
        share = (self._clock % _PROMPTS_GET_ONE_IN + budget) // _PROMPTS_GET_ONE_IN
        return min(share, sum(prompt.remaining for prompt in prompts))

    def make_room(self, sequence: Sequence, tokens: int) -> int:
        """Gets pages for up to `tokens` more without preempting, and returns how many fit."""
        if (blocks := blocks_covering(len(sequence.tokens) + tokens)) > len(sequence.pages):
            self.pool.grow(sequence.pages, blocks, len(self.running))
        tokens = min(tokens, len(sequence.pages) * BLOCK_TOKENS - len(sequence.tokens))
        return self.tails.make_room(sequence, sequence.remaining + tokens) - sequence.remaining

    def advance(self, sequence: Sequence, count: int) -> None:
        self._publish_to(sequence, (start := sequence.computed) + count)
        for tail in sequence.tails:
            tail.advance(start)

    def _publish_to(self, sequence: Sequence, computed: int) -> None:
        first, sequence.computed = sequence.computed // BLOCK_TOKENS, computed
        for block in range(first, computed // BLOCK_TOKENS):
            self.pool.publish(sequence.pages[block], sequence.hashes[block])

    def preempt(self, sequence: Sequence) -> None:
        """Takes its pages. It queues for new ones, and its owner then loads it again."""
        assert sequence.preemptible
        self._take_pages(sequence)
        self._move(sequence, State.WAITING)
        self.preemptions += 1

    def finish(self, sequence: Sequence) -> None:
        self._move(sequence, State.FINISHED)

    def remove(self, sequence: Sequence) -> None:
        self._take_pages(sequence)
        self._move(sequence, State.REMOVED)

    def put_back(self, sequence: Sequence) -> None:
        """Queues, in its old place, a sequence that was removed before it started."""
        self._move(sequence, State.WAITING)

    def _adopt_cached(self, sequence: Sequence) -> None:
        """Takes blocks that another sequence has computed since this one got its pages."""
        first = sequence.computed // BLOCK_TOKENS
        hashes = self.tails.resumable(sequence, first, self.pool)
        if hashes and hashes[0] in self.pool.cached:
            with sequence.lock:
                if adopted := self.pool.adopt(sequence.pages, first, hashes):
                    sequence.computed = (first + adopted) * BLOCK_TOKENS
                    for tail in sequence.tails:
                        tail.adopt(first + adopted)

    def _grow(self, sequence: Sequence) -> None:
        while not self._has_pages_for_all_its_tokens(sequence):
            if self._preempt_for_growth() is sequence:
                return

    def _preempt_for_growth(self) -> Sequence:
        """The tenant of the latest arrival gives way, with its least urgent sequence."""
        holders = self._preemptible()
        latest = holders[-1]
        victim = max((own for own in holders if own.tenant == latest.tenant), key=_by_priority)
        if victim is not latest:
            # From its old place it would take the pages back, as from an overtaker.
            victim.arrival = next(self._arrivals)
        self.preempt(victim)
        return victim

    def _has_pages_for_all_its_tokens(self, sequence: Sequence) -> bool:
        for tail in sequence.tails:
            tail.trim()
            if not tail.claim():
                return False
        blocks = blocks_covering(len(sequence.tokens))
        return blocks <= len(sequence.pages) or self.pool.grow(sequence.pages, blocks)

    def _take_pages(self, sequence: Sequence) -> None:
        with sequence.lock:
            sequence.page_generation += 1
            pages, sequence.pages, sequence.computed = sequence.pages, [], 0
            self.tails.release(sequence)
        self.pool.release(pages)

    def _move(self, sequence: Sequence, state: State) -> None:
        queues = {
            State.WAITING: self.waiting,
            State.LOADING: self.loading,
            State.RUNNING: self.running,
            State.FINISHED: self._finished,
        }
        if sequence.state in queues:
            queues[sequence.state].remove(sequence)
        sequence.state = state
        if state in queues:
            insort(queues[state], sequence, key=_by_arrival)


def _pages_kept(sequence: Sequence) -> int:
    """Its own pages, and for a stream the one that is left for it to grow into."""
    return len(sequence.pages) + sequence.goal.generates
