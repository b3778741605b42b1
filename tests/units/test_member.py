"""How long a router lets a worker be quiet."""

import asyncio

import pytest

from common.cluster.pace import Pace
from common.machine.step_time import Speed, StepTime
from kvrelay.v1.cluster_pb2 import WorkerStatus
from tests.units.test_retry import prefill_worker

GIVEN_UP_SECONDS = 4


def step_seconds(usual, last):
    async def main():
        costs = StepTime(usual, 0, 0, 0, 0)
        status = WorkerStatus(pace=Pace(Speed(costs, costs), gap_target=0.1).to_proto())
        status.pace.last_gap_ms = last * 1000
        async with prefill_worker("unreachable") as member:
            member._update(status)
            return member.step_seconds

    return asyncio.run(main())


def test_worker_that_froze_in_its_last_step_is_hedged_before_it_is_given_up():
    assert step_seconds(usual=0.01, last=7) <= GIVEN_UP_SECONDS / 2


@pytest.mark.parametrize(("usual", "last", "allowed"), [(0.01, 0.01, 0.1), (0.01, 1, 1), (7, 7, 7)])
def test_slow_worker_is_given_its_time(usual, last, allowed):
    assert step_seconds(usual, last) == pytest.approx(allowed)
