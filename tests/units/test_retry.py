import asyncio
import socket
import time
from collections import Counter
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from types import SimpleNamespace

import grpc
import pytest

import kvrelay
from common.cluster.rpc import MAX_MESSAGE_BYTES, open_channel
from kvrelay.v1.cluster_pb2 import WatchResponse, WorkerStatus
from kvrelay.v1.cluster_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from kvrelay.v1.prefill_pb2 import FillRequest, FillResponse
from kvrelay.v1.prefill_pb2_grpc import add_PrefillServicer_to_server
from router_svc.cluster.calls import supervised
from router_svc.cluster.member import Member
from router_svc.dispatch.fill import FillJob
from router_svc.dispatch.retry import RestartError, RetryBudget, run_with_retries
from router_svc.observe.request_trace import RequestTrace


class CountingJob:
    """Counts to 4. Each attempt gives one number, and then raises the next of `failures`."""

    def __init__(self, *failures, tries=10):
        self.trace, self.steps = SimpleNamespace(request_id="counting"), []
        self._failures, self._tries, self._next = list(failures), tries, 0

    @property
    def done(self):
        return self._next == 4

    @asynccontextmanager
    async def place(self):
        self.steps.append("claim")
        try:
            yield
        finally:
            self.steps.append("release")

    async def run_on(self, _):
        while not self.done:
            self._next += 1
            yield self._next
            if self._failures:
                raise self._failures.pop(0)

    def record(self, interruption):
        self.steps.append(str(interruption))
        self._tries -= 1
        if not self._tries:
            raise kvrelay.ServerError("no more tries")


def events_of(job):
    async def collect():
        return [event async for event in run_with_retries(job)]

    return asyncio.run(collect())


def test_job_goes_on_where_it_was_and_never_holds_two_placements():
    job = CountingJob(RestartError("a"), RestartError("b"))
    assert events_of(job) == [1, 2, 3, 4]
    assert job.steps == ["claim", "release", "a", "claim", "release", "b", "claim", "release"]


def test_job_decides_when_it_has_had_its_tries():
    with pytest.raises(kvrelay.ServerError, match="no more tries"):
        events_of(CountingJob(RestartError("a"), RestartError("b"), tries=2))


def test_refusal_is_not_retried():
    job = CountingJob(kvrelay.UnavailableError("no worker"))
    with pytest.raises(kvrelay.UnavailableError, match="no worker"):
        events_of(job)
    assert job.steps == ["claim", "release"]


def test_reader_that_leaves_releases_the_placement_at_once():
    async def read_one(job):
        async with aclosing(run_with_retries(job)) as events:
            await anext(events)
            assert job.steps == ["claim"]
        assert job.steps == ["claim", "release"]

    asyncio.run(read_one(CountingJob()))


class FakePrefill(WorkerServicer):
    def __init__(self, code):
        self._code = code

    async def Watch(self, request, context):
        await context.write(WatchResponse(status=WorkerStatus(id="prefill", state="ready")))
        await asyncio.Event().wait()

    async def Fill(self, request, context):
        if self._code:
            await context.abort(self._code, "failed to connect, says the worker itself")
        return FillResponse(computed_tokens=16)


@asynccontextmanager
async def prefill_worker(kind):
    """`kind` is "unreachable", the status code with which it ends a fill, or None."""
    async with AsyncExitStack() as stack:
        if kind == "unreachable":
            not_listening = stack.enter_context(socket.socket())
            not_listening.bind(("127.0.0.1", 0))
            port = not_listening.getsockname()[1]
        else:
            server, servicer = grpc.aio.server(), FakePrefill(kind)
            add_WorkerServicer_to_server(servicer, server)
            add_PrefillServicer_to_server(servicer, server)
            port = server.add_insecure_port("127.0.0.1:0")
            await server.start()
            stack.push_async_callback(server.stop, None)
        address, heard = f"127.0.0.1:{port}", asyncio.Event()
        channel = open_channel(address, None, "")
        stack.push_async_callback(channel.close)
        member = Member(address, channel, heard.set)
        stack.callback(member.close)
        if kind != "unreachable":
            await heard.wait()
        yield member


def fill_on(*kinds):
    """Runs a fill that tries these workers in order. Returns it, and the router's counters."""

    async def run():
        async with AsyncExitStack() as stack:
            workers = [await stack.enter_async_context(prefill_worker(kind)) for kind in kinds]
            dispatcher = SimpleNamespace(
                members=SimpleNamespace(ready=lambda *_: workers),
                balancer=SimpleNamespace(pick_for_prompt=lambda untried, *_: untried[0]),
            )
            now, counters = time.monotonic(), Counter()
            trace, budget = RequestTrace("fill", now, counters), RetryBudget(now, 30, None)
            job = FillJob(dispatcher, FillRequest(token_ids=range(16)), trace, budget, {})
            await job.run()
            return job, counters

    return asyncio.run(run())


def test_workers_that_a_fill_never_reached_do_not_count_against_its_request():
    job, counters = fill_on(*["unreachable"] * 3, None)
    assert (job.trace.proto.prefilled_tokens, job.failure) == (16, "")
    assert counters == {"fallbacks.prefill_lost": 3}


def test_workers_that_are_lost_under_a_fill_count_whatever_their_error_says():
    with pytest.raises(kvrelay.ServerError, match="3 workers in a row"):
        fill_on(*[grpc.StatusCode.UNAVAILABLE] * 3, None)


def test_fill_tries_each_worker_that_refuses_once_and_leaves_the_prompt_to_decode():
    job, counters = fill_on(*[grpc.StatusCode.INTERNAL] * 3)
    assert (job.trace.proto.prefilled_tokens, job.failure) == (0, "prefill_failed")
    assert counters == {"fallbacks.prefill_failed": 2}
    assert fill_on()[0].failure == "no_prefill"


@pytest.mark.parametrize(
    ("size", "expected"),
    [(16, kvrelay.OverloadedError), (MAX_MESSAGE_BYTES, kvrelay.InvalidRequestError)],
)
def test_refusal_without_details_means_too_large_only_for_a_large_request(size, expected):
    """A proxy refuses for overload with the very code that gRPC has for a message's size."""

    async def call():
        async with prefill_worker(grpc.StatusCode.RESOURCE_EXHAUSTED) as worker:
            request = FillRequest(request_id="x" * size)
            with supervised(worker, call := worker.prefill.Fill(request), request):
                await call

    with pytest.raises(expected):
        asyncio.run(call())
