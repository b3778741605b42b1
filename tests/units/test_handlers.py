"""What a gRPC handler's exceptions leave in the log."""

import asyncio
from contextlib import suppress

import grpc
import pytest

from common.cluster.rpc import handler
from kvrelay.v1.weights_pb2 import FollowWeightsRequest
from kvrelay.v1.weights_pb2_grpc import (
    WeightsServicer,
    WeightsStub,
    add_WeightsServicer_to_server,
)


class Late(WeightsServicer):
    """It takes its last step only when it is let go, even if its call has been cancelled."""

    def __init__(self, last_step):
        self._last_step, self.task = last_step, None
        self.began, self.go = asyncio.Event(), asyncio.Event()

    @handler
    async def FollowWeights(self, requests, context):
        self.task = asyncio.current_task()
        self.began.set()
        while not self.go.is_set():
            with suppress(asyncio.CancelledError):
                await self.go.wait()
        await self._last_step(context)


async def read(context):
    await context.read()


async def write(context):
    await context.write(FollowWeightsRequest())


async def misuse(context):
    raise grpc.aio.UsageError("a bug")


@pytest.mark.parametrize(
    ("last_step", "is_stopped", "errors"), [(read, True, 0), (write, True, 0), (misuse, False, 1)]
)
def test_call_that_outlives_its_server_is_no_error(caplog, last_step, is_stopped, errors):
    async def main():
        server, servicer = grpc.aio.server(), Late(last_step)
        add_WeightsServicer_to_server(servicer, server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            call = WeightsStub(channel).FollowWeights()
            await servicer.began.wait()
            if is_stopped:
                await server.stop(None)
            servicer.go.set()
            await asyncio.wait([servicer.task])
            call.cancel()
        await server.stop(None)

    asyncio.run(asyncio.wait_for(main(), 60))
    assert [record.levelname for record in caplog.records].count("ERROR") == errors
