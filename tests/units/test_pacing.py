"""What a worker has told routers of its speed by the time that they believe it."""

from types import SimpleNamespace

import pytest

from common.engine.core import pacing
from common.machine.step_time import Work
from tests.units.test_step_time import COSTS

PROMPT_STEP = Work.of([(0, 256)], 0)


class Worker:
    """It shares cores with one other, and a busy start made its trials five times too slow."""

    def __init__(self, monkeypatch):
        self.now, self.busy = 0.0, 1
        monkeypatch.setattr(pacing, "time", SimpleNamespace(perf_counter=lambda: self.now))
        works = [Work.of([(0, count)], 1) for count in (1, 8, 16, 32)]
        self.pacing = pacing.Pacing([(own, 5 * COSTS.seconds(own)) for own in works], cores=self)

    def busy_workers(self):
        return self.busy

    def compute_prompt(self, slowdown=1.0, busy=(1, 1)):
        """`busy` is how many workers are so as the step begins, and as it ends."""
        sequence = SimpleNamespace(computed=0, preloaded=())
        step = [SimpleNamespace(sequence=sequence, count=256, logits=0, drafts=())]
        self.busy = busy[0]
        self.pacing.begin_step(step)
        self.now += slowdown * COSTS.seconds(PROMPT_STEP)
        self.busy = busy[1]
        self.pacing.end_step(step, is_whole=True)

    def slowdown(self, busy):
        return self.pacing.speed.among(busy).seconds(PROMPT_STEP) / COSTS.seconds(PROMPT_STEP)


@pytest.fixture
def worker(monkeypatch):
    return Worker(monkeypatch)


@pytest.mark.parametrize("busy", [(1, 1), (2, 2), (1, 2), (2, 1)], ids=str)
def test_first_prompt_corrects_the_speed_by_which_a_worker_gets_a_busy_ones_work(worker, busy):
    assert worker.slowdown(busy=2) > 8
    worker.compute_prompt(slowdown=max(busy), busy=busy)
    assert worker.now < 1 and worker.pacing.prompt_tokens_per_second
    assert worker.slowdown(busy=2) == pytest.approx(2, rel=0.1)


def test_slow_first_step_does_not_stand_for_a_whole_prompt(worker):
    worker.compute_prompt(slowdown=1.5)
    first = worker.slowdown(busy=1)
    worker.compute_prompt()
    assert worker.now < 1
    assert (first, worker.slowdown(busy=1)) == pytest.approx((1.5, 1.25), rel=0.05)


def test_shared_steps_have_costs_of_their_own_once_there_is_one(worker):
    worker.compute_prompt()
    worker.compute_prompt(slowdown=1.2, busy=(2, 2))
    assert (worker.slowdown(busy=1), worker.slowdown(busy=2)) == pytest.approx((1, 1.2), rel=0.1)


def test_later_step_that_had_company_for_only_a_part_is_not_counted(worker):
    for _ in range(20):
        worker.compute_prompt()
    worker.compute_prompt(slowdown=30, busy=(1, 2))
    assert (worker.slowdown(busy=1), worker.slowdown(busy=2)) == pytest.approx((1, 2), rel=0.1)
