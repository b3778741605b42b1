"""Which worker and which store get a request."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from common.cluster.load import Ledger, WorkerLoad
from common.cluster.pace import Pace
from common.cluster.picking import shortlist
from common.cluster.placement import (
    Policy,
    Prompt,
    choose_decode,
    choose_prefill,
    choose_return,
    choose_store,
)
from common.machine.step_time import Speed, StepTime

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


COSTS = StepTime(step=0.01, token=1e-3, sample=0, pair=0, read=0)
PACE = Pace(Speed(COSTS, COSTS), gap_target=0.1)


def worker(streams=0, queued_seconds=0.0, **more):
    more = {"active_requests": streams + bool(queued_seconds), "pace": PACE} | more
    return WorkerLoad(streams=streams, queued_seconds=queued_seconds, step_time=COSTS, **more)


def test_new_worker_gets_a_prompt_although_its_trials_were_slow():
    def choice(is_guess):
        slow = WorkerLoad(step_time=COSTS.times(5), pace=replace(PACE, is_guess=is_guess))
        return choose_prefill([worker(queued_seconds=0.1), slow], Prompt(1000))

    assert [choice(True), choice(False)] == [1, 0]


def test_decode_helps_only_once_the_first_token_is_at_risk_and_it_would_be_sooner():
    def helps(policy, streams, queued):
        return policy.decode_helps(worker(streams), worker(queued_seconds=queued), Prompt(500))

    strict, lax = Policy(ttft_target=3.0), Policy(ttft_target=30.0)
    assert [helps(strict, 4, queued) for queued in (0, 0.3, 1)] == [False, False, True]
    assert [helps(lax, 4, queued) for queued in (1, 20)] == [False, True]
    assert not helps(strict, 100, 1)  # its streams leave too little of each step
    assert not helps(Policy(is_adaptive=False, ttft_target=3.0), 4, 20)


def test_lone_prompt_stays_with_prefill_by_default_however_long_it_is():
    assert not any(Policy().decode_helps(worker(4), worker(), Prompt(n)) for n in (99, 99_999))


def test_one_decode_worker_takes_a_crowded_machines_requests_while_it_has_room():
    here, there = (WorkerLoad(pace=replace(PACE, machine=name)) for name in ("here", "there"))
    crowded = replace(here, active_requests=9, is_crowded=True)

    def choice(*workers):
        return choose_decode(workers, Prompt(500))

    assert choice(here, crowded, replace(crowded, active_requests=2)) == 1
    assert choice(here, replace(crowded, is_crowded=False)) == 0
    assert choice(here, replace(crowded, free_tokens=499)) == 0
    assert choice(here, crowded, there) == 2


@pytest.mark.parametrize("shares_cores", [True, False])
def test_prompt_on_another_prefill_worker_is_in_the_way_only_on_shared_cores(shares_cores):
    decode, idle, busy = ledgers = [Ledger(lambda: 0.0) for _ in range(3)]
    for ledger in ledgers:
        ledger.pace = replace(PACE, machine="one" * shares_cores)
        ledger.neighbours = [other for other in ledgers if other is not ledger and shares_cores]
    assert not Policy().decode_helps(decode.load(), idle.load(), Prompt(2000))
    with busy.queue(0, 2000):
        assert Policy().decode_helps(decode.load(), idle.load(), Prompt(2000)) == shares_cores


@pytest.mark.parametrize("shares_cores", [True, False])
def test_decode_keeps_all_prompts_while_a_machine_that_it_shares_is_crowded(shares_cores):
    now = [0.0]
    decode, prefill = Ledger(lambda: now[0]), Ledger(lambda: now[0])
    decode.pace = prefill.pace = replace(PACE, machine="one" * shares_cores)
    decode.neighbours = [prefill] * shares_cores

    def keeps_next():
        policy, prompt = Policy(ttft_target=600), Prompt(500)
        place = policy.place([decode.load()], [prefill.load()], prompt, can_fill=True)
        assert place.keeps_prompt == policy.decode_helps(decode.load(), prefill.load(), prompt)
        return place.keeps_prompt

    decode.note_help()
    with decode.queue(0, 500):
        assert keeps_next() == shares_cores
    assert not keeps_next()  # a lone prompt is no crowd
    with prefill.queue(0, 500):
        decode.note_help()
    with decode.queue(0, 500):
        now[0] = 1.0
    assert keeps_next() == shares_cores
    now[0] = 60.0
    assert not keeps_next()


def test_fill_that_is_nearly_done_is_not_taken_over():
    def is_taken(left):
        return Policy().takes_over(worker(1), worker(), Prompt(2000), waited=9.0, left=left)

    assert [is_taken(0.1), is_taken(5.0)] == [False, True]


@pytest.mark.parametrize("full", [worker(70), worker(1, free_tokens=10)], ids=["time", "memory"])
def test_idle_prefill_worker_takes_a_stream_from_a_full_decode_worker(full):
    def index(decode, guests, is_adaptive=True):
        return Policy(is_adaptive).place([decode], guests, Prompt(100), can_fill=True).index

    busy = worker(queued_seconds=1)
    assert index(full, [busy, worker(3), worker()]) == 3
    assert index(worker(10), [worker()]) == 0
    assert index(full, [worker()], is_adaptive=False) == 0


def test_stream_returns_only_where_it_would_not_at_once_be_sent_away_again():
    between = worker(50)
    assert Policy().place([between], [worker()], Prompt(100), can_fill=True).index == 0
    assert choose_return([between], 100) is None
    assert choose_return([between, worker(30), worker(20)], 100) == 2


def test_shortlist_is_short_and_has_the_best_cached_worker():
    workers, rng = list(range(500)), Random(0)
    lists = [shortlist(workers, {7: 90, 8: 10}, rng) for _ in range(300)]
    assert all(7 in each and len(each) < 20 for each in lists)
    assert len(set().union(*lists)) > 490
    assert shortlist(workers[:8], {}, rng) == workers[:8]


def test_ledger_counts_down_a_prompt_and_forgets_it_when_its_claim_ends():
    now = [0.0]
    ledger = Ledger(lambda: now[0])
    ledger.pace = PACE
    with ledger.queue(0, 1000), ledger.queue(0, 2000) as later:
        assert ledger.load().queued_seconds == pytest.approx(3.12)
        now[0] = 1.0
        assert ledger.seconds_until_done(later) == pytest.approx(2.12)
        now[0] = 100.0
        assert ledger.load().queued_seconds > 1  # what is overdue is still to be done
    assert (ledger.load().queued_seconds, ledger.tokens) == (0, 0)


def test_worker_is_slower_while_another_uses_its_cores():
    ledger, neighbour = Ledger(), Ledger()
    ledger.pace, ledger.neighbours = PACE, [neighbour]
    with neighbour.claim(requests=1, streams=1):
        assert ledger.load().step_time == COSTS.times(2)
    assert ledger.load().step_time == COSTS
