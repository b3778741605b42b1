import asyncio
from collections import Counter
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

import kvrelay
from router_svc.dispatch import admission as module
from router_svc.dispatch.admission import Admission, Capacity


class Queue:
    """An Admission whose workers and clock the test controls."""

    def __init__(self, monkeypatch, max_queued=100, seconds=30):
        self.now, self.capacity = 0.0, Capacity(1, 1000.0, {"old"})
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.counters = Counter()
        self.admission = Admission(lambda: self.capacity, max_queued, seconds, self.counters)

    async def send(self, tenant="", tokens=100, fingerprint="", size=0, **options):
        request = SimpleNamespace(claims=ExitStack())
        ticket = self.admission.ticket(tenant, size, resumes=bool(fingerprint), **options)
        try:
            request.ticket = request.claims.enter_context(ticket)
        except kvrelay.OverloadedError as refusal:
            request.wait, verdict = asyncio.Future(), asyncio.Future()
            request.wait.set_exception(refusal)
            verdict.set_result(refusal)
            request.ticket = SimpleNamespace(verdict=verdict)
            return request
        request.wait = asyncio.ensure_future(
            self.admission.wait(request.ticket, tokens, fingerprint)
        )
        await asyncio.sleep(0)
        return request

    async def send_many(self, count, **options):
        return [await self.send(**options) for _ in range(count)]


def state(request):
    verdict = request.ticket.verdict
    return "queued" if not verdict.done() else "refused" if verdict.result() else "in"


def states(requests):
    return Counter(map(state, requests))


@pytest.fixture
def queue(monkeypatch):
    return lambda **options: Queue(monkeypatch, **options)


def in_a_loop(test):
    return lambda queue: asyncio.run(test(queue))


@in_a_loop
async def test_long_prompts_that_wait_for_pages_do_not_hold_up_a_short_one(queue):
    own = queue()
    long = await own.send_many(6, tokens=8000)
    short = await own.send_many(6, tokens=10)
    assert states(long) == states(short) == {"in": 4, "queued": 2}
    for request in (*short[:4], long[0], *short[4:]):
        own.admission.mark_started(request.ticket)
    assert (states(long), states(short)) == ({"in": 5, "queued": 1}, {"in": 6})


@in_a_loop
async def test_only_a_few_requests_wait_for_pages_on_each_worker(queue):
    own = queue()
    requests = await own.send_many(10)
    assert states(requests) == {"in": 4, "queued": 6}
    own.admission.mark_placed(requests[0].ticket, 100)
    assert [state(request) for request in requests[4:6]] == ["in", "queued"]
    own.capacity = Capacity(2, 1000.0, {"old"})
    own.admission.workers_changed()
    assert states(requests) == {"in": 9, "queued": 1}


@in_a_loop
async def test_prefill_backlog_is_bounded_and_cached_prompts_do_not_count(queue):
    for uncached, admitted in ((2000, 4), (16, 10)):
        own = queue()
        requests = await own.send_many(10, tokens=2000)
        for request in requests:
            if state(request) == "in":
                own.admission.mark_placed(request.ticket, uncached)
        assert states(requests)["in"] == admitted


@in_a_loop
async def test_tenant_that_is_served_least_goes_first(queue):
    own = queue()
    greedy, modest = await own.send_many(20, tenant="a"), await own.send_many(3, tenant="b")
    for request in greedy[:3]:
        request.claims.close()
    assert (states(modest), state(greedy[4])) == ({"in": 2, "queued": 1}, "in")


@in_a_loop
async def test_full_queue_refuses_the_tenant_with_most_in_it(queue):
    own = queue(max_queued=5)
    greedy = await own.send_many(10, tenant="a")
    assert states(greedy) == {"in": 4, "queued": 5, "refused": 1}
    with pytest.raises(kvrelay.OverloadedError, match="5 requests"):
        own.admission.check("a")
    own.admission.check("b")
    assert (state(await own.send("b")), state(greedy[8])) == ("queued", "refused")
    for refused in greedy[8:]:
        with pytest.raises(kvrelay.OverloadedError):
            await refused.wait
    assert own.counters == {"refusals.queue_full": 3}


@in_a_loop
async def test_queue_is_bounded_in_tokens_and_bytes_too(queue):
    for large in ({"tokens": 1_000_000}, {"tokens": 1, "size": 64 << 20}):
        requests = await queue().send_many(10, **large)
        assert states(requests) == {"in": 4, "queued": 4, "refused": 2}
        await asyncio.gather(*(request.wait for request in requests[8:]), return_exceptions=True)


@in_a_loop
async def test_request_that_would_wait_in_vain_is_refused_at_once(queue):
    own = queue()
    requests = await own.send_many(40)
    own.now = 5
    own.admission.check("")  # it may yet be a burst
    own.now = 12
    with pytest.raises(kvrelay.OverloadedError, match=r"about \d+ s"):
        own.admission.check("")
    own.admission.check("another")
    for request in requests[:20]:
        request.claims.close()
    own.admission.check("")


@in_a_loop
async def test_requests_wait_out_a_lack_of_workers(queue):
    own = queue()
    own.capacity = Capacity(0, 0.0, set())
    requests = await own.send_many(3)
    own.now = 20
    own.admission.check("")
    own.capacity = Capacity(1, 1000.0, {"new"})
    own.admission.workers_changed()
    assert states(requests) == {"in": 3}


@in_a_loop
async def test_resumed_reply_goes_first_but_holds_up_nobody_if_its_weights_are_gone(queue):
    own = queue(seconds=0.05)
    requests = await own.send_many(6)
    resumed, orphan = [await own.send(fingerprint=name) for name in ("old", "gone")]
    requests[0].claims.close()
    assert [state(each) for each in (resumed, requests[4])] == ["in", "queued"]
    requests[1].claims.close()
    assert [state(each) for each in (orphan, requests[4])] == ["queued", "in"]
    with pytest.raises(kvrelay.UnavailableError, match="gone"):
        await orphan.wait
    with pytest.raises(kvrelay.OverloadedError, match="had room"):
        await requests[5].wait


@in_a_loop
async def test_requests_that_leave_at_any_stage_leave_nothing(queue):
    own = queue(max_queued=5)
    requests = await own.send_many(12)
    own.admission.mark_placed(requests[0].ticket, 50)
    own.admission.mark_started(requests[1].ticket)
    for request in reversed(requests):
        request.wait.cancel()
        with suppress(asyncio.CancelledError, kvrelay.Error):
            await request.wait
        request.claims.close()
    assert (own.admission.queued, own.admission.queued_tokens) == (0, 0)
    assert states(await own.send_many(5)) == {"in": 4, "queued": 1}


@in_a_loop
async def test_choices_of_a_request_push_nobody_out_and_are_not_pushed_out(queue):
    own = queue(max_queued=5)
    others = await own.send_many(8) + await own.send_many(1, tenant="b")
    choices = await own.send_many(127, tokens=100_000, fingerprint="old", is_sibling=True)
    assert (states(others), states(choices)) == ({"in": 4, "queued": 5}, {"queued": 127})
    assert (own.admission.queued, own.admission.queued_tokens) == (5, 500)
    assert (state(await own.send("c")), state(others[7])) == ("queued", "refused")
    assert states(choices) == {"queued": 127}
    with pytest.raises(kvrelay.OverloadedError):
        await others[7].wait
