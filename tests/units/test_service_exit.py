"""A process ends even if one of its tasks loses its cancellation, as redis-py can make it."""

import asyncio
from contextlib import suppress

from common.cluster.service import Service
from common.cluster.settings import ServiceSettings
from tests.cluster.harness import free_port


def test_a_task_that_misses_its_cancellation_is_cancelled_again(monkeypatch):
    monkeypatch.setattr("common.cluster.service._GRACE_SECONDS", 0.05)

    async def hard_of_hearing():
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        await asyncio.sleep(20)

    async def run():
        async with Service("store", ServiceSettings(grpc_port=free_port())) as service:
            task = service.spawn(hard_of_hearing())
            await asyncio.sleep(0)
        return task

    assert asyncio.run(run()).cancelled()
