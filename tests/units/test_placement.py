"""Which worker and which store get a request."""

from collections import Counter
from dataclasses import replace

from common.cluster.load import WorkerLoad
from common.cluster.placement import Prompt, choose_decode, choose_prefill, choose_store
from common.machine.step_time import StepTime

TOKEN_SECONDS = WorkerLoad().step_time.token


def spread(choose, candidates, requests, queued_tokens=0):
    """How many of these requests each candidate gets, if none of them ends."""
    candidates, counts = list(candidates), Counter()
    for _ in range(requests):
        index = choose(candidates)
        chosen = candidates[index]
        candidates[index] = replace(
            chosen,
            active_requests=chosen.active_requests + 1,
            queued_seconds=chosen.queued_seconds + queued_tokens * TOKEN_SECONDS,
        )
        counts[index] += 1
    return [counts[index] for index in range(len(candidates))]


def test_prefill_follows_the_cache_until_the_queue_there_costs_more():
    def choice(queued):
        cached = WorkerLoad(800, queued_seconds=queued * TOKEN_SECONDS)
        return choose_prefill([WorkerLoad(), cached], Prompt(1000))

    assert [choice(queued) for queued in (0, 700, 900)] == [1, 1, 0]


def test_prefill_goes_by_time_and_not_by_tokens():
    def choice(rate):
        busy = WorkerLoad(queued_seconds=2000 / rate, step_time=StepTime(0, 1 / rate, 0, 0, 0))
        slow = WorkerLoad(step_time=StepTime(0, 1 / 100, 0, 0, 0))
        return choose_prefill([slow, busy], Prompt(1000))

    assert [choice(250), choice(350)] == [0, 1]


def test_popular_prefix_in_the_store_makes_no_hot_spot():
    workers = [WorkerLoad(cached_tokens=4000), WorkerLoad(), WorkerLoad()]

    def counts(choose, stored):
        return spread(
            lambda each: choose(each, Prompt(4100, stored)), workers, 30, queued_tokens=100
        )

    for choose in (choose_prefill, choose_decode):
        assert max(counts(choose, 4000)) <= 12
        # Control: when the others would have to compute it, the cache is worth a queue.
        assert counts(choose, 0)[0] > 15


def test_decode_prefers_its_own_cache_when_loads_are_equal():
    workers = [WorkerLoad(active_requests=3), WorkerLoad(cached_tokens=960, active_requests=3)]
    assert choose_decode(workers, Prompt(1000, 992)) == 1


def test_decode_avoids_a_worker_without_room_unless_none_has_any():
    full = WorkerLoad(free_tokens=999)
    assert choose_decode([full, WorkerLoad(active_requests=50)], Prompt(1000)) == 1
    assert choose_decode([full, WorkerLoad(active_requests=50, free_tokens=0)], Prompt(1000)) == 0


def test_store_with_the_longest_prefix_wins():
    assert choose_store([WorkerLoad(), WorkerLoad(cached_tokens=800, active_requests=5)], 1000) == 1


def test_chat_templates_first_blocks_draw_no_one_to_a_store():
    stores = [WorkerLoad(cached_tokens=32), WorkerLoad()]
    assert spread(lambda each: choose_store(each, 1000), stores, 10) == [5, 5]


def test_popular_prefix_spills_over_to_other_stores():
    stores = [WorkerLoad(cached_tokens=4000), WorkerLoad(), WorkerLoad()]
    counts = spread(lambda each: choose_store(each, 4100), stores, 100)
    assert min(counts) >= 20
    assert counts[0] == max(counts)


def test_emptier_store_breaks_a_tie():
    assert choose_store([WorkerLoad(fullness=0.9), WorkerLoad(fullness=0.2)], 1000) == 1
