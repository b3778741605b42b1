"""Versions of the weights take turns in one scheduler."""

from common.engine.core.page_pool import PagePool
from common.engine.core.scheduler import Limits, Scheduler, TimeLimit
from common.machine.step_time import Work
from tests.units.test_scheduler import add, run_step, start
from tests.units.test_step_time import COSTS


def scheduler_with(*versions_and_lengths):
    scheduler = Scheduler(PagePool(5000), Limits(256, 64))
    for token, (version, length) in enumerate(versions_and_lengths):
        start(scheduler, add(scheduler, length, token)).version = version
    return scheduler


def versions_of_steps(scheduler, steps):
    return ["".join(own.version for own, _ in run_step(scheduler)) for _ in range(steps)]


def test_each_step_has_one_version_and_each_version_its_turn():
    scheduler = scheduler_with(("a", 1), ("b", 1), ("a", 1), ("c", 4000))
    assert versions_of_steps(scheduler, 6) == ["aa", "b", "c"] * 2
    scheduler.remove(scheduler.running[1])
    assert versions_of_steps(scheduler, 4) == ["aa", "c"] * 2


def test_version_that_can_compute_nothing_passes_its_turn():
    scheduler = scheduler_with(("a", 1), ("b", 1))
    scheduler.tails.make_room = lambda sequence, count: count * (sequence.version == "b")
    assert versions_of_steps(scheduler, 3) == ["b"] * 3


def test_prompts_of_other_versions_keep_to_a_streams_gap():
    def seconds_of_a_round(gap_target):
        scheduler = scheduler_with(("a", 1), ("b", 4000), ("c", 4000))
        scheduler.time_limit = lambda: TimeLimit(COSTS, gap_target)
        steps = [run_step(scheduler) for _ in range(3)]
        return sum(COSTS.seconds(Work.of([(0, count)], 0)) for ((_, count),) in steps)

    # Each further version reads its own weights, which is the fixed cost of a step.
    assert seconds_of_a_round(0.1) <= 0.1 + 2 * COSTS.step < seconds_of_a_round(10)
