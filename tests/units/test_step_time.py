"""How a worker learns its speed, and sizes its steps by it."""

import math
import random

import pytest

from common.engine.core.page_pool import PagePool
from common.engine.core.scheduler import Limits, Scheduler, TimeLimit
from common.engine.core.step_fit import StepFit
from common.machine.step_time import PLANNED_SHARE, Speed, StepTime, Work
from tests.units.test_scheduler import add, run_step, start

COSTS = StepTime(step=0.01, token=1e-3, sample=3e-4, pair=5e-7, read=1e-6)


def random_step(rng):
    streams = [(rng.randrange(2000), 1) for _ in range(rng.choice((0, 1, 2, 8, 32)))]
    prompts = [(rng.randrange(4000), rng.choice((16, 64, 256)))] * rng.randrange(not streams, 2)
    return Work.of(streams + prompts, len(streams))


def train(fit, costs, steps=2000):
    rng = random.Random(0)
    for number in range(steps):
        work = random_step(rng)
        fit.add(work, costs.seconds(work) * rng.uniform(0.95, 1.05))
        if number % 100 == 0:
            fit.solve()
    return fit


def worst_error(learned, costs):
    rng = random.Random(1)
    steps = [random_step(rng) for _ in range(200)]
    return max(abs(learned.seconds(work) / costs.seconds(work) - 1) for work in steps)


def test_fit_predicts_steps_that_it_has_not_seen_and_follows_a_change():
    fit, slower = train(StepFit(), COSTS), COSTS._replace(token=2e-3)
    assert worst_error(fit.solve(), COSTS) < 0.05
    assert worst_error(fit.solve(), slower) > 0.4
    assert worst_error(train(fit, slower).solve(), slower) < 0.1


def test_stalled_step_hardly_moves_the_fit():
    fit = train(StepFit(), COSTS)
    fit.add(Work.of([(100, 1)], 1), 600.0)
    assert worst_error(fit.solve(), COSTS) < 0.15


def trials_slowed_by(slowdown, rng):
    shapes = ([(0, 1)], [(0, 1)] * 8, [(0, 16)], [(2048, 32)])
    works = [Work.of(chunks, len(chunks)) for chunks in shapes]
    return [(work, slowdown * COSTS.seconds(work) * rng.uniform(0.95, 1.05)) for work in works]


@pytest.mark.parametrize("slowdown", [1, 2, 4])
@pytest.mark.parametrize("seed", range(5))
def test_worker_that_started_slowly_learns_from_prompts_alone_what_streams_cost(slowdown, seed):
    rng = random.Random(seed)
    fit = StepFit(trials_slowed_by(slowdown, rng))
    for first in [*range(0, 2048, 256)] * 20:
        work = Work.of([(first, 256)], 0)
        fit.add(work, COSTS.seconds(work) * rng.uniform(0.95, 1.05))
        learned = fit.solve()
    for streams in (1, 16):
        batch = streams, streams * 200
        assert learned.of_streams(*batch) == pytest.approx(COSTS.of_streams(*batch), rel=0.3)


def test_stall_in_the_first_step_of_a_trials_shape_is_bounded():
    fit, work = StepFit(trials_slowed_by(1, random.Random(0))), Work.of([(0, 1)], 1)
    fit.add(work, 600.0)
    assert fit.solve().seconds(work) < 3 * COSTS.seconds(work)


@pytest.mark.parametrize(("first", "count"), [(0, 1), (0, 256), (5000, 40)])
def test_longest_chunk_is_the_inverse_of_a_chunks_time(first, count):
    assert COSTS.longest_chunk(first, COSTS.of_chunk(first, count)) == pytest.approx(count)


@pytest.mark.parametrize(("step", "gap"), [(0.001, 0.05), (0.005, 0.12), (0.02, 0.2), (0.5, 2)])
def test_default_gap_follows_the_workers_speed_within_bounds(step, gap):
    costs = StepTime(step, 0, 0, 0, 0)
    assert Speed(costs, costs).default_gap_target == pytest.approx(gap)


def steps_of_a_long_prompt(gap_target, streams):
    """Each step's seconds, and its tokens of the prompt."""
    scheduler, steps = Scheduler(PagePool(5000), Limits(256, 64)), []
    for number in range(streams):
        start(scheduler, add(scheduler, 1, number))
    scheduler.time_limit = lambda: TimeLimit(COSTS, gap_target)
    prompt = start(scheduler, add(scheduler, 4000, 99))
    while prompt.computed < 4000:
        step = run_step(scheduler)
        assert len(step) == streams + 1
        work = Work.of([(own.computed - count, count) for own, count in step], streams)
        steps.append((COSTS.seconds(work), step[-1][1]))
    return steps[:-1]


def test_prompt_fills_the_streams_gap_and_its_chunks_shrink_as_attention_grows():
    steps, planned = steps_of_a_long_prompt(0.1, streams=4), PLANNED_SHARE * 0.1
    assert all(0.95 * planned < seconds <= planned for seconds, _ in steps)
    assert steps[0][1] > 2 * steps[-1][1]
    assert min(seconds for seconds, _ in steps_of_a_long_prompt(math.inf, streams=4)) > 0.25


def test_steps_are_whole_while_no_stream_waits_for_them():
    assert {tokens for _, tokens in steps_of_a_long_prompt(0.02, streams=0)} == {256}


def test_prompt_advances_although_streams_alone_miss_the_target():
    assert min(tokens for _, tokens in steps_of_a_long_prompt(0.001, streams=30)) >= 3
