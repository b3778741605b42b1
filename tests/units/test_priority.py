"""A priority orders one tenant's requests, and takes nothing from another tenant."""

import pytest

import kvrelay
from common.engine.core.page_pool import PagePool
from common.engine.core.scheduler import Limits, Scheduler
from common.engine.core.sequence import Sequence
from common.engine.goals import Generation
from tests.units.test_admission import in_a_loop, queue, state  # noqa: F401 (a fixture)
from tests.units.test_scheduler import run_step, start


def admit_one_by_one(own, running, waiting):
    """The names of the waiting requests, in the order in which they are admitted."""
    order = []
    while waiting:
        own.admission.mark_started(running[-1].ticket)
        (name,) = (name for name, request in waiting.items() if state(request) == "in")
        order.append(name)
        running.append(waiting.pop(name))
    return "".join(order)


@in_a_loop
async def test_lowest_priority_leaves_the_queue_first(queue):  # noqa: F811
    own = queue()
    running = await own.send_many(4)
    waiting = {
        name: await own.send(priority=p) for name, p in zip("abcd", (1, 0, -5, 0), strict=True)
    }
    waiting["s"] = await own.send(priority=0, is_sibling=True)
    waiting["r"] = await own.send(priority=9, fingerprint="old")
    assert admit_one_by_one(own, running, waiting) == "rcsbda"


@in_a_loop
async def test_tenants_take_turns_whatever_their_priorities(queue):  # noqa: F811
    own = queue()
    running = await own.send_many(4, tenant="third")
    waiting = {name: await own.send("pushy", priority=-99) for name in "abc"}
    waiting |= {name: await own.send("modest", priority=99) for name in "xyz"}
    assert admit_one_by_one(own, running, waiting) == "axbycz"


@in_a_loop
async def test_full_queue_gives_up_its_least_urgent_request(queue):  # noqa: F811
    own = queue(max_queued=2)
    _running = await own.send_many(4)
    bulk, usual = await own.send(priority=1), await own.send()
    own.admission.check("")
    newest = await own.send()
    assert list(map(state, (bulk, usual, newest))) == ["refused", "queued", "queued"]
    with pytest.raises(kvrelay.OverloadedError):
        await bulk.wait
    with pytest.raises(kvrelay.OverloadedError):
        own.admission.check("")


def add(scheduler, tenant, priority, length=16):
    token = len(scheduler.waiting) + len(scheduler.running)
    sequence = Sequence([token] * length, b"", Generation(None), tenant=tenant, priority=priority)
    scheduler.add(sequence)
    return sequence


def test_tenant_reorders_only_its_own_places_in_the_wait_for_pages():
    scheduler = Scheduler(PagePool(8), Limits(64, 8))
    asked = [("a", 5), ("b", 9), ("a", 0), ("a", -1), ("a", 0)]
    bulk, other, usual, urgent, later = (add(scheduler, *each) for each in asked)
    assert scheduler.reserve() == [urgent, other, usual, later, bulk]


def test_ever_more_urgent_requests_do_not_starve_another_tenant():
    scheduler = Scheduler(PagePool(1), Limits(64, 8))
    add(scheduler, "pushy", 0)
    other, served = add(scheduler, "modest", 99), []
    for priority in (-1, -2):
        add(scheduler, "pushy", priority)
        served += scheduler.reserve()
        scheduler.remove(served[-1])
    assert [sequence.priority for sequence in served] == [-1, other.priority]


@pytest.mark.parametrize(
    ("tenants", "priorities", "victim"),
    [("aa", (0, 0), 1), ("aa", (1, 0), 0), ("ab", (1, 0), 1), ("aba", (0, 9, -1), 0)],
)
def test_least_urgent_of_the_latest_tenant_loses_its_pages(tenants, priorities, victim):
    scheduler = Scheduler(PagePool(2 * len(tenants)), Limits(64, 8))
    streams = [
        start(scheduler, add(scheduler, *each, 1)) for each in zip(tenants, priorities, strict=True)
    ]
    while not scheduler.preemptions:
        run_step(scheduler)
    assert scheduler.waiting == [streams[victim]]
    assert (scheduler.reserve(), scheduler.preemptions) == ([], 1)
