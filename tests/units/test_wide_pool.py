"""The scheduler over 256-token pages."""

import random
from collections import Counter

import pytest

from common.engine.core.scheduler import Limits, Scheduler
from common.engine.core.sequence import Sequence, State
from common.engine.core.wide_pool import WidePool
from common.engine.goals import Fill, Generation
from common.kv.blocks import BLOCK_TOKENS


class World:
    """Plays the engine. In place of KV, a page holds its block's hash, or who is filling it."""

    def __init__(self, wide_pages, *, copies=True, step_tokens=4096, pool_type=WidePool):
        self.held, self.copied, self.live, self.announced = {}, [], [], set()
        self.pool = pool_type(16 * wide_pages, self.copy if copies else None)
        self.scheduler = Scheduler(self.pool, Limits(step_tokens, 8))

    def copy(self, source, target, count):
        self.copied.append((source, target, count))
        for at in range(count):
            self.write(target + at, self.held[source + at])

    def write(self, page, content):
        assert not any(page in own for own in self.pool.cached.values()), "wrote to a cached page"
        self.held[page] = content

    def fill(self, sequence, end):
        for block in range(sequence.computed // BLOCK_TOKENS, -(-end // BLOCK_TOKENS)):
            is_whole = block < end // BLOCK_TOKENS
            self.write(sequence.pages[block], sequence.hashes[block] if is_whole else sequence)

    def add(self, tokens, samples=True):
        goal = Generation(None) if samples else Fill()
        self.live.append(sequence := Sequence(list(tokens), b"root", goal))
        self.scheduler.add(sequence)
        self.scheduler.reserve()
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.live.remove(sequence)

    def step(self, pulled=0):
        self.scheduler.reserve()
        for sequence in list(self.scheduler.loading):
            blocks = min(sequence.computed // BLOCK_TOKENS + pulled, sequence.reusable)
            self.fill(sequence, blocks * BLOCK_TOKENS)
            assert self.scheduler.start(sequence, sequence.page_generation, blocks)
        for sequence, count in self.scheduler.plan():
            self.fill(sequence, sequence.computed + count)
            self.scheduler.advance(sequence, count)
            if sequence.remaining == 0:
                sequence.append(0) if sequence.goal.generates else self.scheduler.finish(sequence)
        self.check()

    def run(self, tokens):
        sequence = self.add(tokens)
        self.step()
        return sequence

    def check(self):
        for sequence in self.live:
            pages = sequence.pages
            assert pages == [first + at for first in pages[::16] for at in range(16)]
            assert not any(first % 16 for first in pages[::16])
            whole, rest = divmod(sequence.computed, BLOCK_TOKENS)
            expected = sequence.hashes[:whole] + [sequence] * bool(rest)
            assert [self.held.get(page) for page in pages[: len(expected)]] == expected, "wrong KV"
        pinned = {page for sequence in self.live for page in sequence.pages}
        cached = {page: name for name, pages in self.pool.cached.items() for page in pages}
        assert all(self.held[page] == name for page, name in cached.items()), "wrong KV"
        assert self.pool.pinned == len(pinned)
        assert self.pool.used == 16 * len({page // 16 for page in pinned | cached.keys()})
        for name, present in self.pool.changes.items():
            (self.announced.add if present else self.announced.discard)(name)
        self.pool.changes = {}
        assert self.announced == set(self.pool.cached)


def test_whole_wide_pages_are_shared_and_the_remaining_blocks_copied():
    world = World(8)
    first, second = world.run([1] * 600), world.add([1] * 570 + [2])
    assert second.computed == 560
    assert second.pages[:32] == first.pages[:32]
    assert world.copied == [(first.pages[32], second.pages[32], 3)]
    assert world.pool.pinned == 4 * 16


def test_without_copies_only_whole_wide_pages_are_reused():
    world = World(8, copies=False)
    world.run([1] * 600)
    assert world.add([1] * 600).computed == 512


def test_copy_keeps_a_prefix_cached_when_its_source_is_evicted():
    world = World(3)
    first, second = world.run([1] * 100), world.run([1] * 50 + [2] * 50)
    world.remove(first)
    world.remove(second)
    world.remove(world.run([3] * 300))
    assert world.add([1] * 50 + [2] * 50).computed == 96


def test_turns_of_a_chat_leave_no_stale_wide_pages():
    world = World(8)
    for length in (40, 80, 120, 160):
        world.remove(world.run([1] * length))
    assert world.pool.used == 16


def test_request_may_need_the_whole_pool_though_its_prefix_is_cached_there():
    world = World(2)
    world.remove(world.run([1] * 300))
    assert world.add([1] * 512).state is State.LOADING
    world.step()


def live_through(seed, **options):
    chance = random.Random(seed)
    world = World(chance.randint(4, 9), step_tokens=chance.choice([50, 300, 999]), **options)
    for _ in range(120):
        if chance.random() < 0.3 and len(world.live) < 6:
            runs = (chance.choices([1, 1, 1, 2]) * chance.choice([16, 80, 240]) for _ in range(4))
            tokens = [token for run in runs for token in run][: chance.choice([17, 250, 256, 508])]
            world.add(tokens, samples=chance.random() < 0.8)
        if chance.random() < 0.15 and world.live:
            world.remove(chance.choice(world.live))
        world.step(pulled=chance.choice([0, 0, 3, 20]))
    while world.live:
        world.step()
        assert world.scheduler.running or any(own.state is State.FINISHED for own in world.live)
        world.remove(next(own for own in world.live if own.pages))
    assert world.pool.pinned == 0
    return Counter(copies=len(world.copied), preemptions=world.scheduler.preemptions)


@pytest.mark.parametrize("copies", [True, False])
def test_any_history_keeps_kv_right_and_leaks_nothing(copies):
    seen = sum((live_through(seed, copies=copies) for seed in range(25)), Counter())
    assert seen["preemptions"] and bool(seen["copies"]) == copies


def test_that_check_notices_a_pool_that_takes_blocks_from_any_wide_page():
    class Careless(WidePool):
        def _find(self, hashes):
            found = zip(hashes, super()._find(hashes), strict=False)
            return [next(iter(self.cached[own])) for own, _ in found]

    with pytest.raises(AssertionError):
        for seed in range(25):
            live_through(seed, pool_type=Careless)
