"""Decides who gets pages and what each step computes. It holds no tensors."""

import itertools
import math
import threading
from bisect import insort
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from typing import Generic, TypeVar

from common.engine.page_pool import Pool
from common.kv.blocks import BLOCK_TOKENS, blocks_covering, extend_chain, reusable_blocks
from common.kv.tiles import Tile, tile_marks

# However many streams there are, one token in so many of a step is kept for prompts.
_PROMPTS_GET_ONE_IN = 4

_by_arrival = attrgetter("arrival")


class State(Enum):
    WAITING = auto()  # has no pages
    LOADING = auto()  # has a page for every token; its owner is pulling KV into them
    RUNNING = auto()
    FINISHED = auto()  # keeps its pages until it is removed
    REMOVED = auto()


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    root: bytes
    samples: bool  # or else it only wants its KV
    tiles: tuple[Tile, ...] = ()
    # Whole blocks' positions, before the last token, whose KV its owner writes as it loads.
    grafted: tuple[range, ...] = ()
    hashes: list[bytes] = field(init=False)  # one for each full block of `tokens`
    pages: list[int] = field(default_factory=list)
    computed: int = 0  # tokens whose KV is in `pages`
    state: State = State.WAITING
    arrival: int = 0  # its place in the order in which sequences were added
    due: int = 0  # the scheduler's clock when it would be done, had it the engine to itself
    paused: bool = False  # it is left out of steps, and keeps its pages
    # Counts the times that it has lost its pages. Another thread may use them while it
    # holds `lock` and `lease` is what it was when they were reserved.
    lease: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self._marks = tile_marks(self.tiles)
        self.hashes = extend_chain([], self.root, self.tokens, self._marks)

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reusable(self) -> int:
        return reusable_blocks(len(self.tokens)) if self.samples else len(self.hashes)

    @property
    def loaded(self) -> bool:
        return self.state in (State.RUNNING, State.FINISHED)

    @property
    def preemptible(self) -> bool:
        """A fill that has started keeps its pages, because they are being sent to a store."""
        return self.state is State.LOADING or (self.state is State.RUNNING and not self.is_fill)

    @property
    def is_fill(self) -> bool:
        """Whether only its KV is wanted, and no logits."""
        return not self.samples

    def runs(self, most: int) -> list[range]:
        """The next positions to compute, up to so many, passing over those that are grafted."""
        runs, start = [], self.computed
        for graft in (*self.grafted, range(len(self.tokens), len(self.tokens))):
            if run := range(start, min(graft.start, start + most)):
                runs.append(run)
                most -= len(run)
            start = max(start, graft.stop)
        return runs

    def runs_within(self, count: int) -> list[range]:
        """The positions to compute so as to get this many tokens further."""
        end = self.computed + count
        return [range(run.start, min(run.stop, end)) for run in self.runs(count) if run.start < end]

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if len(self.tokens) % BLOCK_TOKENS == 0:
            extend_chain(self.hashes, self.root, self.tokens, self._marks)


S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class Limits:
    step_tokens: int
    sequences: int
    # Pages that wait for KV do no work, so only so many sequences may hold them.
    loading: int = 64


class Scheduler(Generic[S]):
    def __init__(self, pool: Pool, limits: Limits) -> None:
        self.pool, self.limits = pool, limits
        # Each of these is in order of arrival.
        self.waiting: list[S] = []
        self.loading: list[S] = []
        self.running: list[S] = []
        self._finished: list[S] = []
        self.preemptions = 0
        self._arrivals = itertools.count()
        self._clock = 0  # tokens planned so far

    def add(self, sequence: S) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def reserve(self) -> list[S]:
        """Gives pages in order of arrival. Returns the sequences that may now be loaded.

        A shorter sequence overtakes one that does not fit. It gives its pages back once only
        overtakers are in that one's way, so a long prompt waits no longer for them.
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

    def _give_pages(self, sequence: S) -> bool:
        # A page is left for each running sequence to grow into, or this one would soon be
        # preempted again.
        spare = sum(other.samples for other in self.running)
        hashes = sequence.hashes[: sequence.reusable]
        given = self.pool.reserve(hashes, blocks_covering(len(sequence.tokens)), spare)
        if given:
            sequence.pages, sequence.computed = given[0], given[1] * BLOCK_TOKENS
            self._move(sequence, State.LOADING)
        return given is not None

    def _fits_beside_earlier_ones(self, sequence: S) -> bool:
        holders = (*self.loading, *self.running, *self._finished)
        taken = sum(_pages_kept(other) for other in holders if other.arrival < sequence.arrival)
        return taken + blocks_covering(len(sequence.tokens)) <= self.pool.size

    def _take_from_overtakers(self, sequence: S) -> bool:
        """Preempts nobody if it would still have to wait, as for pages that are being sent."""
        overtakers = [other for other in self._preemptible() if other.arrival > sequence.arrival]
        within_reach = self.pool.size - self.pool.pinned + sum(len(o.pages) for o in overtakers)
        while overtakers and within_reach >= blocks_covering(len(sequence.tokens)):
            self.preempt(overtakers.pop())
            if self._give_pages(sequence):
                return True
        return False

    def _preemptible(self) -> list[S]:
        """In order of arrival."""
        holders = (*self.loading, *self.running)
        return sorted((each for each in holders if each.preemptible), key=_by_arrival)

    def start(self, sequence: S, lease: int, blocks: int) -> bool:
        """Its first `blocks` blocks are in its pages. False if it has lost them meanwhile."""
        if sequence.state is not State.LOADING or sequence.lease != lease:
            return False
        self.advance(sequence, blocks * BLOCK_TOKENS - sequence.computed)
        sequence.due = self._clock + sequence.remaining
        self._move(sequence, State.RUNNING)
        return True

    def plan(self) -> list[tuple[S, int]]:
        """The next step: sequences, and how many tokens further each gets.

        Streams come before prompts, and take turns if the step cannot hold them all. A short
        prompt overtakes a long one, but only until the long one is due, so none starves.
        """
        for sequence in list(self.running):
            if sequence.state is State.RUNNING:
                self._grow(sequence)
        ready = sorted((each for each in self.running if not each.paused), key=attrgetter("due"))
        prompts = [each for each in ready if each.remaining > 1]
        budget = self.limits.step_tokens
        room = budget - self._kept_for(prompts, budget)
        step = [(each, each.remaining) for each in ready if each.remaining <= 1][:room]
        for stream, work in step:
            budget -= work
            self._clock += work
            stream.due = self._clock + 1
        for sequence in prompts:
            if budget == 0:
                break
            self._adopt_cached(sequence)
            tokens = work = min(sequence.remaining, budget)
            if sequence.grafted and (runs := sequence.runs(budget)):
                tokens, work = runs[-1].stop - sequence.computed, sum(map(len, runs))
            step.append((sequence, tokens))
            budget -= work
            self._clock += work
        return step

    def _kept_for(self, prompts: list[S], budget: int) -> int:
        # Counted on the clock, so that steps of one token are shared too.
        share = (self._clock % _PROMPTS_GET_ONE_IN + budget) // _PROMPTS_GET_ONE_IN
        return min(share, sum(prompt.remaining for prompt in prompts))

    def make_room(self, sequence: S, tokens: int) -> int:
        """For how many of these further tokens it has pages. Nobody is preempted for them."""
        if (blocks := blocks_covering(len(sequence.tokens) + tokens)) > len(sequence.pages):
            self.pool.grow(sequence.pages, blocks, len(self.running))
        return min(tokens, len(sequence.pages) * BLOCK_TOKENS - len(sequence.tokens))

    def advance(self, sequence: S, count: int) -> None:
        first = sequence.computed // BLOCK_TOKENS
        sequence.computed += count
        for block in range(first, sequence.computed // BLOCK_TOKENS):
            self.pool.publish(sequence.pages[block], sequence.hashes[block])

    def preempt(self, sequence: S) -> None:
        """It will be given pages, and be loaded, again."""
        assert sequence.preemptible
        self._take_pages(sequence)
        self._move(sequence, State.WAITING)
        self.preemptions += 1

    def finish(self, sequence: S) -> None:
        self._move(sequence, State.FINISHED)

    def remove(self, sequence: S) -> None:
        self._take_pages(sequence)
        self._move(sequence, State.REMOVED)

    def put_back(self, sequence: S) -> None:
        """One that was removed before it started gets its place in the line again."""
        self._move(sequence, State.WAITING)

    def _adopt_cached(self, sequence: S) -> None:
        """Takes blocks that another sequence has computed since this one got its pages."""
        first = sequence.computed // BLOCK_TOKENS
        hashes = sequence.hashes[first : sequence.reusable]
        if hashes and hashes[0] in self.pool.cached:
            with sequence.lock:
                if adopted := self.pool.adopt(sequence.pages, first, hashes):
                    sequence.computed = (first + adopted) * BLOCK_TOKENS

    def _grow(self, sequence: S) -> None:
        while len(sequence.pages) * BLOCK_TOKENS < len(sequence.tokens):
            if not self.pool.grow(sequence.pages, len(sequence.pages) + 1):
                self.preempt(victim := self._preemptible()[-1])
                if victim is sequence:
                    return

    def _take_pages(self, sequence: S) -> None:
        with sequence.lock:
            sequence.lease += 1
            pages, sequence.pages, sequence.computed = sequence.pages, [], 0
        self.pool.release(pages)

    def _move(self, sequence: S, state: State) -> None:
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
    """Its own, and the one that is left for it to grow into."""
    return len(sequence.pages) + sequence.samples
