"""The scheduler and its page pool."""

from collections import Counter

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from common.engine.core.page_pool import PagePool
from common.engine.core.scheduler import Limits, Scheduler
from common.engine.core.sequence import Sequence, State
from common.engine.goals import Fill, Generation
from common.kv.blocks import BLOCK_TOKENS, blocks_covering


def cached_pool(size, names):
    pool = PagePool(size)
    pages = pool.allocate(len(names))
    for page, name in zip(pages, names, strict=True):
        pool.publish(page, name)
    pool.release(pages)
    return pool


def test_pool_gives_all_the_pages_or_none():
    pool = cached_pool(3, [b"a"])
    assert pool.allocate(4) is None
    assert (pool.pinned, list(pool.cached)) == (0, [b"a"])
    assert sorted(pool.allocate(3)) == [0, 1, 2]


def test_pool_reuses_empty_pages_first_and_then_the_end_of_a_chain():
    pool = cached_pool(4, [b"a", b"b", b"c"])
    pool.allocate(1)
    assert len(pool.cached) == 3
    pool.allocate(1)
    assert pool.changes == {b"a": True, b"b": True, b"c": False}


def test_pool_keeps_a_shared_page_until_its_last_user_leaves():
    pool = cached_pool(1, [b"a"])
    first, second = pool.acquire_prefix([b"a"]), pool.acquire_prefix([b"a"])
    pool.release(first)
    assert pool.allocate(1) is None
    pool.release(second)
    assert pool.allocate(1) == [0]


def test_prefix_ends_at_the_first_missing_block():
    assert cached_pool(2, [b"a", b"c"]).acquire_prefix([b"a", b"b", b"c"]) == [0]


def add(scheduler, length, token, *, samples=True):
    sequence = Sequence([token] * length, b"root", Generation(None) if samples else Fill())
    scheduler.add(sequence)
    return sequence


def start(scheduler, sequence):
    scheduler.reserve()
    assert scheduler.start(sequence, sequence.page_generation, sequence.computed // BLOCK_TOKENS)
    return sequence


def run_step(scheduler):
    step = scheduler.plan()
    for sequence, count in step:
        scheduler.advance(sequence, count)
        if sequence.remaining == 0:
            sequence.append(0)
    return step


def test_short_request_overtakes_one_that_waits_for_pages():
    scheduler = Scheduler(PagePool(4), Limits(64, 8))
    first, long, short = add(scheduler, 32, 1), add(scheduler, 48, 2), add(scheduler, 1, 3)
    assert scheduler.reserve() == [first, short]
    assert scheduler.waiting == [long]


def test_overtakers_give_back_only_the_pages_that_the_long_prompt_lacks():
    scheduler = Scheduler(PagePool(10), Limits(64, 8))
    first, long = start(scheduler, add(scheduler, 50, 1)), add(scheduler, 96, 2)
    older, younger = (start(scheduler, add(scheduler, 20, token)) for token in (3, 4))
    scheduler.finish(first)
    assert (scheduler.reserve(), scheduler.preemptions) == ([], 0)
    scheduler.remove(first)
    assert scheduler.reserve() == [long]
    assert (scheduler.running, scheduler.waiting) == ([older], [younger])


@pytest.mark.parametrize("samples", [True, False])
def test_endless_short_requests_do_not_starve_a_long_one(samples):
    scheduler = Scheduler(PagePool(8), Limits(64, 8))
    first = start(scheduler, add(scheduler, 32, 1))
    long, short = add(scheduler, 128, 2), [start(scheduler, add(scheduler, 5, 3, samples=samples))]
    scheduler.remove(first)
    for token in range(4, 7):  # each arrives before the last has left
        short.append(add(scheduler, 5, token, samples=samples))
        for sequence in scheduler.reserve():
            scheduler.start(sequence, sequence.page_generation, 0)
        scheduler.remove(short.pop(0))
    assert scheduler.running == [long]


def test_fill_that_has_started_keeps_its_pages_from_an_older_stream():
    scheduler = Scheduler(PagePool(4), Limits(4, 8))
    stream = start(scheduler, add(scheduler, 15, 1))
    fill = start(scheduler, add(scheduler, 32, 2, samples=False))
    fill.paused, pages = True, list(fill.pages)
    while not scheduler.preemptions:
        run_step(scheduler)
    assert (scheduler.waiting, fill.pages, fill.page_generation) == ([stream], pages, 0)


@pytest.mark.parametrize("step_tokens", [1, 3, 8])
def test_prompt_advances_among_as_many_streams_as_a_step_has_tokens(step_tokens):
    scheduler = Scheduler(PagePool(99), Limits(step_tokens, 20))
    streams = [start(scheduler, add(scheduler, 1, token)) for token in range(8)]
    prompt = start(scheduler, add(scheduler, 200, 9))
    for _ in range(96 // step_tokens):
        run_step(scheduler)
    assert prompt.computed == 24
    assert [stream.computed for stream in streams] == [9] * 8


def test_only_so_many_reservations_wait_for_kv():
    scheduler = Scheduler(PagePool(9), Limits(64, 8, loading=2))
    sequences = [add(scheduler, 5, token) for token in range(3)]
    assert scheduler.reserve() == sequences[:2]
    start(scheduler, sequences[0])
    assert scheduler.reserve() == sequences[2:]


def test_streams_come_before_an_older_prompt_which_gets_the_rest_of_the_budget():
    scheduler = Scheduler(PagePool(9), Limits(10, 8))
    prompt = start(scheduler, add(scheduler, 50, 1))
    stream = start(scheduler, add(scheduler, 1, 2))
    assert run_step(scheduler) == [(stream, 1), (prompt, 9)]


def test_block_is_shared_only_once_it_is_computed():
    scheduler = Scheduler(PagePool(9), Limits(15, 8))
    sequence = start(scheduler, add(scheduler, 40, 1))
    run_step(scheduler)
    assert not scheduler.pool.cached
    run_step(scheduler)
    assert list(scheduler.pool.cached) == sequence.hashes[:1]


@pytest.mark.parametrize(("samples", "reused"), [(True, 16), (False, 32)])
def test_cached_prompt_computes_its_last_token_only_to_sample(samples, reused):
    scheduler = Scheduler(PagePool(9), Limits(64, 8))
    start(scheduler, add(scheduler, 32, 1))
    run_step(scheduler)
    assert start(scheduler, add(scheduler, 32, 1, samples=samples)).computed == reused


def test_latest_arrival_is_preempted_first():
    scheduler = Scheduler(PagePool(4), Limits(64, 8))
    old, young, loading = add(scheduler, 16, 1), add(scheduler, 2, 2), add(scheduler, 32, 3)
    start(scheduler, old)
    start(scheduler, young)
    while scheduler.preemptions == 0:
        run_step(scheduler)
    assert list(scheduler.waiting) == [loading]
    while scheduler.preemptions == 1:
        run_step(scheduler)
    assert (scheduler.running, list(scheduler.waiting)) == ([old], [young, loading])


class SchedulerMachine(RuleBasedStateMachine):
    """Plays the engine. In place of KV, a slot holds the tokens that it was computed from."""

    pool_type = PagePool

    @initialize(
        pages=st.integers(5, 10),
        step_tokens=st.sampled_from([1, 7, 16, 50]),
        sequences=st.integers(1, 6),
        loading=st.integers(1, 4),
    )
    def build(self, pages, step_tokens, sequences, loading):
        self.pool = self.pool_type(pages)
        self.scheduler = Scheduler(self.pool, Limits(step_tokens, sequences, loading))
        self.ends, self.slots, self.announced, self.fill_generations = {}, {}, set(), {}

    def slot(self, sequence, position):
        return sequence.pages[position // BLOCK_TOKENS], position % BLOCK_TOKENS

    def fill(self, sequence, end):
        for position in range(sequence.computed, end):
            slot = self.slot(sequence, position)
            assert slot[0] not in self.pool.cached.values(), "wrote to a shared page"
            self.slots[slot] = sequence.tokens[: position + 1]

    @rule(
        blocks=st.lists(st.integers(0, 1), max_size=2),
        tail=st.sampled_from([1, 14, 15, 16]),
        new=st.sampled_from([0, 1, 5, 20, 32]),
        tenant=st.sampled_from(["", "other"]),
        priority=st.integers(-1, 1),
    )
    def arrive(self, blocks, tail, new, tenant="", priority=0):
        tokens = [token for token in blocks for _ in range(BLOCK_TOKENS)] + [0] * tail
        sequence = Sequence(tokens, b"root", Generation(None) if new else Fill())
        sequence.tenant, sequence.priority = tenant, priority
        self.ends[sequence] = len(tokens) + new
        self.scheduler.add(sequence)
        self.scheduler.reserve()

    @precondition(lambda self: self.scheduler.loading)
    @rule(index=st.integers(0, 3), pulled=st.integers(0, 3))
    def load(self, index, pulled):
        sequence = self.scheduler.loading[index % len(self.scheduler.loading)]
        blocks = min(sequence.computed // BLOCK_TOKENS + pulled, sequence.reusable)
        self.fill(sequence, blocks * BLOCK_TOKENS)
        assert not self.scheduler.start(sequence, sequence.page_generation - 1, blocks)
        assert self.scheduler.start(sequence, sequence.page_generation, blocks)

    @rule(steps=st.sampled_from([1, 3, 20]))
    def compute(self, steps):
        for _ in range(steps):
            self.scheduler.reserve()
            step = self.scheduler.plan()
            assert sum(count for _, count in step) <= self.scheduler.limits.step_tokens
            for sequence, count in step:
                self.fill(sequence, sequence.computed + count)
            for sequence, count in step:
                assert count or not sequence.goal.generates
                self.scheduler.advance(sequence, count)
                if sequence.remaining == 0:
                    if sequence.goal.generates:
                        sequence.append(0)
                    if len(sequence.tokens) == self.ends[sequence]:
                        self.scheduler.finish(sequence)

    @precondition(lambda self: self.ends)
    @rule(index=st.integers(0, 20))
    def leave(self, index):
        self.remove(list(self.ends)[index % len(self.ends)])

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.ends[sequence]

    @invariant()
    def started_fills_keep_their_pages(self):
        for fill in (each for each in self.ends if each.goal.is_fill):
            if fill.loaded or fill in self.fill_generations:
                assert (
                    self.fill_generations.setdefault(fill, fill.page_generation)
                    == fill.page_generation
                )

    @invariant()
    def every_sequence_sees_its_own_kv(self):
        for sequence in self.ends:
            for position in range(sequence.computed):
                seen = self.slots.get(self.slot(sequence, position))
                assert seen == sequence.tokens[: position + 1], "wrong KV"

    @invariant()
    def pages_are_accounted_for(self):
        users = Counter(page for sequence in self.ends for page in sequence.pages)
        cached = set(self.pool.cached.values())
        assert self.pool.pinned == len(users), "pages leaked"
        assert self.pool.used == len(cached | set(users))
        assert all(count == 1 or page in cached for page, count in users.items())

    @invariant()
    def limits_hold(self):
        scheduler = self.scheduler
        assert len(scheduler.loading) <= scheduler.limits.loading
        assert len(scheduler.loading) + len(scheduler.running) <= scheduler.limits.sequences
        assert not any(sequence.pages for sequence in scheduler.waiting)
        for sequence in scheduler.loading:
            assert len(sequence.pages) == blocks_covering(len(sequence.tokens))

    @invariant()
    def changes_describe_the_cache(self):
        for name, present in self.pool.changes.items():
            (self.announced.add if present else self.announced.discard)(name)
        self.pool.changes = {}
        assert self.announced == set(self.pool.cached)

    def teardown(self):
        """Left alone, every sequence finishes."""
        if not hasattr(self, "ends"):
            return
        for _ in range(200 * len(self.ends)):
            for sequence in [each for each in self.ends if each.state is State.FINISHED]:
                self.every_sequence_sees_its_own_kv()
                self.remove(sequence)
            if not self.ends:
                break
            while self.scheduler.loading:
                self.load(0, 0)
            self.compute(1)
        assert not self.ends, "never finished"
        assert self.pool.pinned == 0, "pages leaked"


def test_any_history_keeps_kv_right_leaks_nothing_and_finishes():
    run_state_machine_as_test(SchedulerMachine)


def test_that_check_notices_a_pool_that_forgets_to_evict():
    class StalePool(PagePool):
        def allocate(self, count):
            before = dict(self.cached)
            pages = super().allocate(count)
            self.cached |= before
            return pages

    machine = SchedulerMachine()
    machine.pool_type = StalePool
    machine.build(pages=2, step_tokens=50, sequences=1, loading=1)
    with pytest.raises(AssertionError, match="wrote to a shared page"):
        for token in (0, 1):
            machine.arrive([token], tail=1, new=1)
            machine.load(0, 0)
            machine.compute(1)
            machine.leave(0)


def test_short_prompts_overtake_a_long_one_but_do_not_starve_it():
    scheduler = Scheduler(PagePool(1000), Limits(step_tokens=32, sequences=100))
    long = start(scheduler, add(scheduler, 320, 0, samples=False))
    served = []
    for token in range(1, 40):
        start(scheduler, add(scheduler, 32, token, samples=False))
        for sequence, count in scheduler.plan():
            served.append(sequence)
            scheduler.advance(sequence, count)
            if sequence.remaining == 0:
                scheduler.remove(sequence)
    assert served[0] is not long
    assert long.state is State.REMOVED
