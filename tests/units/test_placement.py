"""Which worker and which store get a request."""

from collections import Counter
from dataclasses import replace

from router_svc.cluster.load import WorkerLoad
from router_svc.dispatch.placement import choose_decode, choose_prefill, choose_store


def spread(choose, candidates, requests, queued_tokens=0):
    """How many of these requests each candidate gets, if none of them ends."""
    candidates, counts = list(candidates), Counter()
    for _ in range(requests):
        index = choose(candidates)
        chosen = candidates[index]
        candidates[index] = replace(
            chosen,
            active_requests=chosen.active_requests + 1,
            queued_tokens=chosen.queued_tokens + queued_tokens,
        )
        counts[index] += 1
    return [counts[index] for index in range(len(candidates))]


def test_prefill_follows_the_cache_until_the_queue_there_costs_more():
    def choice(queued):
        return choose_prefill([WorkerLoad(), WorkerLoad(800, queued_tokens=queued)], 1000, 0)

    assert [choice(queued) for queued in (0, 700, 900)] == [1, 1, 0]


def test_prefill_goes_by_time_and_not_by_tokens():
    def choice(rate):
        busy = WorkerLoad(queued_tokens=2000, tokens_per_second=rate)
        return choose_prefill([WorkerLoad(tokens_per_second=100), busy], 1000, 0)

    assert [choice(250), choice(350)] == [0, 1]


def test_new_prefill_worker_gets_traffic_before_it_is_measured():
    veteran = WorkerLoad(queued_tokens=100, tokens_per_second=5000)
    assert choose_prefill([veteran, WorkerLoad()], 1000, 0) == 1


def test_popular_prefix_in_the_store_makes_no_hot_spot():
    workers = [WorkerLoad(cached_tokens=4000), WorkerLoad(), WorkerLoad()]

    def counts(choose, stored):
        return spread(lambda each: choose(each, 4100, stored), workers, 30, queued_tokens=100)

    for choose in (choose_prefill, choose_decode):
        assert max(counts(choose, 4000)) <= 12
        # Control: when the others would have to compute it, the cache is worth a queue.
        assert counts(choose, 0)[0] > 15


def test_decode_prefers_its_own_cache_when_loads_are_equal():
    workers = [WorkerLoad(active_requests=3), WorkerLoad(cached_tokens=960, active_requests=3)]
    assert choose_decode(workers, 1000, 992) == 1


def test_decode_avoids_a_worker_without_room_unless_none_has_any():
    full = WorkerLoad(free_tokens=999)
    assert choose_decode([full, WorkerLoad(active_requests=50)], 1000, 0) == 1
    assert choose_decode([full, WorkerLoad(active_requests=50, free_tokens=0)], 1000, 0) == 0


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
