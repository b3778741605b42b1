"""Windows and recurrent states in the scheduler. In place of KV, a page holds its tokens."""

import random
from collections import Counter
from functools import partial
from itertools import pairwise

import pytest

from common.engine.core.page_pool import PagePool
from common.engine.core.scheduler import Limits, Scheduler
from common.engine.core.sequence import ScheduledSequence, Sequence, State
from common.engine.core.tails import Tails, least_pages
from common.engine.core.wide_pool import WidePool
from common.engine.goals import Fill, Generation
from common.engine.sharding.microbatches import split_step
from common.kv.blocks import BLOCK_TOKENS, tail_hash
from common.kv.layout import KvLayout, StateLayout, WindowLayout
from common.kv.tails import needed, resume_point

WINDOW = 40
LAYOUTS = {"window": WindowLayout(KvLayout(1, 1, 2, "int8"), WINDOW), "state": StateLayout(1, 16)}
POOLS = {
    "single": PagePool,
    "wide": partial(WidePool, copy=lambda source, target, count: None),
    "wide without copies": partial(WidePool, copy=None),
}
both_kinds = pytest.mark.parametrize("kind", LAYOUTS)


class Engine:
    """Checks that every token of every step reads just what the tokens before it wrote."""

    def __init__(self, kind, extra_pages=200, step_tokens=100, pages=2000, seed=0, pool=PagePool):
        size = least_pages(LAYOUTS[kind], 10_000, step_tokens) + extra_pages
        tails = Tails([(LAYOUTS[kind], size)], step_tokens)
        self.scheduler = Scheduler(pool(pages), Limits(step_tokens, 8), tails)
        (self.group,), self.kind, self.rng = tails.groups, kind, random.Random(seed)
        self.memory, self.ends, self.computed = {}, {}, Counter()

    def add(self, tokens, new=1, shared_blocks=0):
        goal = Generation(None) if new else Fill()
        sequence = Sequence(list(tokens), b"root", goal, shared_blocks=shared_blocks)
        self.ends[sequence] = len(tokens) + new
        self.scheduler.add(sequence)
        return sequence

    def load(self, sequence, most_pulled=0):
        cached, (tail,) = sequence.computed // BLOCK_TOKENS, sequence.tails
        end = min(cached + most_pulled, sequence.reusable)
        for block, page in zip(tail.pulled_blocks(cached, end), tail.spare, strict=False):
            for position in range(block * BLOCK_TOKENS, (block + 1) * BLOCK_TOKENS):
                self._write(page, sequence.tokens[: position + 1])
        assert self.scheduler.start(sequence, sequence.page_generation, end)

    def _write(self, page, tokens):
        assert page not in self.group.pool.cached.values(), "wrote to a shared page"
        self.memory[self._slot(page, len(tokens) - 1)] = hash(tuple(tokens))

    def _slot(self, page, position):
        return (page, position % BLOCK_TOKENS) if self.kind == "window" else page

    def _read(self, page, tokens):
        assert self.memory[self._slot(page, len(tokens) - 1)] == hash(tuple(tokens))

    def _run(self, chunk, tokens):
        if self.kind == "window":
            for position in range(max(0, chunk.start - WINDOW + 1), chunk.end):
                page, act = chunk.window_pages[position // BLOCK_TOKENS], self._write
                (self._read if position < chunk.start else act)(page, tokens[: position + 1])
            return
        assert (chunk.states[0][0], chunk.states[-1][0]) == (chunk.start, chunk.end)
        for (start, source), (end, target) in pairwise(chunk.states):
            if start:
                self._read(source, tokens[:start])
            self._write(target, tokens[:end])

    def step(self, most_drafts=0):
        scheduler, rng = self.scheduler, self.rng
        step = [ScheduledSequence(*entry) for entry in scheduler.plan()]
        for own in (own for own in step if own.count):
            sequence = own.sequence
            if sequence.remaining == 1 and sequence.goal.generates:
                left = self.ends[sequence] - len(sequence.tokens) - 1
                count = scheduler.make_room(sequence, min(left, rng.randint(0, most_drafts)))
                own.drafts = tuple(rng.choices((0, 0, 0, 1), k=count))
            for (chunk,) in split_step(own.chunks(), rng.choice((0, 2))):
                self._run(chunk, [*sequence.tokens, *own.drafts])
            self.computed[sequence] += own.count
        for own in step:
            self._update(own.sequence, own.count, own.drafts)
        return step

    def _update(self, sequence, count, drafts):
        self.scheduler.advance(sequence, count)
        if sequence.remaining == 0 and sequence.goal.generates:
            sequence.append(0)
            for _ in range((*drafts, 1).index(1)):
                self.scheduler.advance(sequence, 1)
                sequence.append(0)
        if (
            sequence.remaining <= sequence.goal.generates
            and len(sequence.tokens) == self.ends[sequence]
        ):
            self.remove(sequence)

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.ends[sequence]

    def finish_all(self):
        while self.ends:
            for sequence in (*self.scheduler.loading, *self.scheduler.reserve()):
                if sequence.state is State.LOADING:
                    self.load(sequence)
            assert self.step(), "nothing can go on"
        assert self.group.pool.pinned == self.scheduler.pool.pinned == 0

    def cost(self, tokens, **options):
        """How many of this prompt's tokens have to be computed."""
        sequence = self.add(tokens, **options)
        self.finish_all()
        return self.computed[sequence]


def text(length, seed):
    return random.Random(seed).choices(range(2, 99), k=length)


@both_kinds
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("seed", range(12))
def test_any_history_reads_the_right_pages_leaks_none_and_finishes(kind, pool, seed):
    rng = random.Random(seed)
    sizes = (
        rng.choice((0, 3, 30)),
        rng.choice((7, 50, 300)),
        rng.choice((45 if pool == "single" else 64, 400)),
    )
    engine = Engine(kind, *sizes, seed, POOLS[pool])
    unclaimed, pinned = engine.group.unclaimed, []
    for _ in range(150):
        if rng.random() < 0.15:
            tokens = text(rng.choice((0, 40, 300)), 1) + text(
                rng.choice((1, 16, 17, 280)), rng.randrange(2)
            )
            new = rng.choice((0, 1, 40)) if len(tokens) >= BLOCK_TOKENS else 20
            engine.add(tokens if new else tokens[: len(tokens) // 16 * 16], new, rng.randrange(20))
        if rng.random() < 0.03 and engine.ends:
            engine.remove(rng.choice(list(engine.ends)))
        if rng.random() < 0.1:  # as a push in the background does
            engine.group.pool.release(pinned)
            pinned = engine.group.pool.acquire_prefix(list(engine.group.pool.cached)[-3:])
        engine.scheduler.reserve()
        for sequence in rng.sample(loading := engine.scheduler.loading, min(1, len(loading))):
            engine.load(sequence, rng.choice((0, 0, 1, 99)))
        engine.step(most_drafts=5)
    engine.group.pool.release(pinned)
    engine.finish_all()
    assert engine.group.unclaimed == unclaimed


@both_kinds
@pytest.mark.parametrize(
    ("pool", "pages", "cost"),
    [("wide", 64, 300 - 288), ("wide without copies", 64, 300 - 256), ("wide", 32, 300 - 256)],
)
def test_tails_go_on_only_from_a_prefix_that_wide_pages_can_give(kind, pool, pages, cost):
    """The smallest pool evicts the prefix's end to make room for the second prompt."""
    engine = Engine(kind, pages=pages, pool=POOLS[pool])
    assert engine.cost(text(290, 1)) == 290
    assert engine.cost(text(290, 1) + text(10, 2)) == cost


@both_kinds
def test_next_turn_and_a_different_last_question_recompute_little(kind):
    engine, first = Engine(kind), text(1500, 1)
    assert engine.cost(first, new=100) == 1599
    assert engine.cost([*first, *[0] * 100, *text(20, 2)]) < 20 + 256
    assert engine.cost([*first[:1400], *text(20, 3)]) < 20 + 256


@pytest.mark.parametrize(("kind", "second"), [("window", 1600), ("state", 1600 - 512)])
def test_a_prefix_that_two_prompts_have_shared_is_kept_for_the_third(kind, second):
    engine, shared = Engine(kind), text(600, 1)
    costs = [engine.cost([*shared, *text(1000, seed)]) for seed in (2, 3, 4)]
    assert costs == [1600, second, 1600 - 592]


@both_kinds
def test_prompts_that_arrive_together_compute_the_same_text_once(kind):
    engine = Engine(kind)
    for _ in range(3):
        engine.add(text(1000, 1))
    engine.finish_all()
    assert sum(engine.computed.values()) < 1100


def test_a_long_prompt_keeps_only_its_window_and_ever_fewer_snapshots():
    window, state = (Engine(kind, step_tokens=256) for kind in LAYOUTS)
    for engine in (window, state):
        engine._run = lambda *_: None
        engine.cost(text(16_001, 1))
    assert window.group.pool.used == 3 + 16
    assert window.group.pool.peak <= 3 + 1 + 16
    assert state.group.pool.used == 16 + 8 + 7 + 1


@pytest.mark.parametrize("seed", range(20))
def test_resume_point_is_the_longest_prefix_that_every_group_can_go_on_from(seed):
    rng, hashes, reaches = random.Random(seed), [bytes([block]) for block in range(30)], (3, 1)
    names = [[tail_hash(own, group) for own in hashes] for group in (1, 2)]
    there = {name for own in names for name in own if rng.random() < 0.6}

    def can_go_on(end):
        pairs = zip(names, reaches, strict=True)
        return all(own[block] in there for own, reach in pairs for block in needed(end, reach))

    assert resume_point(hashes, reaches, there.__contains__) == max(filter(can_go_on, range(31)))
