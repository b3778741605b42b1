"""Stored responses: whose they are, how long they last, and what Redis's troubles do to them."""

import asyncio
import json
from dataclasses import replace

import openai
import psutil
import pytest
from redis import Redis

from common.api.errors import TooLargeError
from common.api.responses.ids import item_id, new_response_id
from common.cluster.index import Index
from common.cluster.settings import RouterSettings
from kvrelay import UnavailableError
from kvrelay.v1.inference_pb2 import Message
from router_svc.api.stored.memory import MemoryCopies
from router_svc.api.stored.recall import Recall
from router_svc.api.stored.record import (
    KEPT_SECONDS,
    StoredResponse,
    pack,
)
from router_svc.api.stored.store import Found, ResponseStore
from tests.cluster.disturbances import frozen
from tests.cluster.harness import new_salt
from tests.dialects.site import RESPONSES, post, saying
from tests.dialects.talks import openai_client

KEY, USES = "kvrelay:v1:responses:{}", "kvrelay:v1:response-uses:{}"
ROUTER_BYTES, TENANT_BYTES = RouterSettings().stored_response_bytes, 64 << 20
QUARTER = bytes(TENANT_BYTES // 4)


@pytest.fixture
def redis(site):
    with Redis.from_url(site.redis_url, protocol=2) as client:
        yield client


def after(router, previous, status=200, **fields):
    options = saying("Yes") | {"return_token_ids": True} | fields
    return post(
        router, RESPONSES, status, previous_response_id=previous and previous["id"], **options
    )


def assert_not_found(router, previous, words="has expired"):
    error = after(router, previous, 400)["error"]
    assert (error["code"], error["param"]) == (
        "previous_response_not_found",
        "previous_response_id",
    )
    assert words in error["message"]


def test_conversation_goes_on_at_either_router_without_its_earlier_instructions(site):
    first = after(site.router, None, instructions="Old", input="One")
    second = after(site.other, first, input="Two", stream=True)[-1]["response"]
    after(site.router, first, input="A branch")
    third = after(site.router, second, instructions="New", input="Three")
    text = "system:New\nuser:One\nassistant:Yes\nuser:Two\nassistant:Yes\nuser:Three\nassistant:"
    plain = post(site.router, "/v1/completions", prompt=text, return_token_ids=True)
    assert third["kvrelay"]["prompt_token_ids"] == plain["choices"][0]["prompt_token_ids"]
    assert json.loads(site.other.http(f"{RESPONSES}/{third['id']}").text) == third


def test_response_is_private_to_its_tenant(site):
    ask = {"model": "tiny", "max_output_tokens": 1}
    with openai_client(site.router) as acme:
        own = acme.responses.create(input="Secret", **ask)
        for router in (site.router, site.other):
            with openai_client(router, "sk-bolt") as bolt:
                for use in (bolt.responses.retrieve, bolt.responses.delete):
                    with pytest.raises(openai.NotFoundError, match="was not found"):
                        use(own.id)
                with pytest.raises(openai.BadRequestError, match="previous response"):
                    bolt.responses.create(input="Hi", previous_response_id=own.id, **ask)
                with pytest.raises(openai.BadRequestError, match="was not found"):
                    bolt.responses.create(input=[{"id": own.output[0].id}], **ask)
        assert acme.responses.retrieve(own.id) == own
    assert site.router.http(f"{RESPONSES}/{own.id}", headers={}).status == 401


def test_response_that_is_deleted_or_not_stored_is_gone_from_every_router(site, redis):
    first = after(site.router, None, input=(secret := new_salt()))
    second = after(site.router, first)

    def is_in_redis():
        return any(secret.encode() in value for value in redis.hvals(KEY.format("ops")))

    assert is_in_redis()
    assert site.other.http(f"{RESPONSES}/{first['id']}", method="DELETE").status == 200
    unstored = after(site.router, None, input=secret, store=False)
    assert not is_in_redis()
    for router in (site.router, site.other):
        assert_not_found(router, first)
        assert_not_found(router, unstored)
        assert_not_found(router, second, "goes on from a response that was not found")
        assert router.http(f"{RESPONSES}/{first['id']}").status == 404


@pytest.mark.parametrize("lost", [[KEY], [USES], [KEY, USES]])
def test_what_redis_loses_is_written_again_with_the_next_turn(site, redis, lost):
    first = after(site.router, None)
    redis.delete(*(name.format("ops") for name in lost))
    assert_not_found(site.other, first)
    after(site.other, after(site.router, first))


def test_response_expires_in_redis_unless_it_is_used(site, redis):
    def age(response, seconds):
        redis.zincrby(USES.format("ops"), -seconds * 1e6, response["id"])

    unused, used = (after(site.router, None) for _ in range(2))
    age(used, KEPT_SECONDS * 0.6)
    later = after(site.router, used)
    age(used, KEPT_SECONDS * 0.6)
    age(unused, KEPT_SECONDS + 1)
    assert_not_found(site.other, unused)
    after(site.other, later)
    assert all(0 < redis.ttl(name.format("ops")) <= KEPT_SECONDS for name in (KEY, USES))


def test_each_turn_takes_the_same_room_however_long_the_conversation(site, redis):
    reply, sizes = None, []
    for _ in range(6):
        reply = after(site.router, reply, input="a" * 1000, return_token_ids=False)
        sizes.append(redis.hstrlen(KEY.format("ops"), f"{reply['id']}:data"))
    assert min(sizes) > 1000 and max(sizes) - min(sizes) < 500


def stored(previous=None, data=b""):
    return StoredResponse(new_response_id(), previous.id if previous else "", data, b"", b"{}")


def with_stores(url, work, budget=ROUTER_BYTES):
    """Runs `work` with two routers' stores."""

    async def run():
        index = Index(url)
        try:
            await work(ResponseStore(budget, index), ResponseStore(budget, index))
        finally:
            await index.disconnect()

    asyncio.run(run())


async def has(store, tenant, response):
    return (await store.load(tenant, [response.id])).get(response.id) == response


def test_tenant_over_its_budget_loses_its_least_recently_used(site, redis):
    async def work(here, there):
        await here.save("modest", modest := stored())
        first, idle = stored(data=QUARTER), stored(data=QUARTER)
        second = stored(first, QUARTER)
        for response in (first, idle, second, last := stored(data=QUARTER)):
            await here.save("flood", response)
        for store in (here, there):
            kept = [await has(store, "flood", each) for each in (first, idle, second, last)]
            assert kept == [True, False, True, True] and await has(store, "modest", modest)

    with_stores(site.redis_url, work)
    assert sum(redis.hstrlen(KEY.format("flood"), f) for f in redis.hkeys(KEY.format("flood"))) < (
        TENANT_BYTES
    )
    redis.delete(KEY.format("flood"))


def test_with_no_memory_for_them_nothing_is_stored_anywhere(site, redis):
    async def work(here, there):
        await here.save("private", response := stored())
        assert not await has(here, "private", response)

    with_stores(
        site.redis_url, work, RouterSettings(stored_responses_memory="0").stored_response_bytes
    )
    assert not redis.exists(KEY.format("private"))


@pytest.mark.parametrize("trouble", ["frozen", "dead"])
def test_router_goes_on_from_its_own_copies_when_redis_does_not_answer(site, program, trouble):
    async def work(here, there):
        await here.save("acme", first := stored())
        with frozen({"pid": pid}):
            if trouble == "dead":
                process.kill()
            assert await has(here, "acme", first)
            await here.save("acme", second := stored(first))
            assert await has(here, "acme", second)
            with pytest.raises(UnavailableError, match="Redis"):
                await has(there, "acme", first)
        if trouble == "frozen":
            assert await has(there, "acme", first)

    url = site.launch.redis(program("redis-server"))
    with Redis.from_url(url, protocol=2) as client:
        process = psutil.Process(pid := client.info()["process_id"])
    with_stores(url, work)


def test_record_of_another_version_or_cut_short_counts_as_lost():
    response = stored(stored(), b"input")
    data = response.to_bytes()
    assert StoredResponse.from_bytes(response.id, data) == response
    for damaged in (b"\2" + data[1:], data[:20], b""):
        assert StoredResponse.from_bytes(response.id, damaged) is None


def test_memory_forgets_a_response_an_hour_after_its_last_use():
    now = [0.0]
    memory, (used, unused) = MemoryCopies(ROUTER_BYTES, lambda: now[0]), (stored(), stored())
    memory.use("acme", [used, unused])
    now[0] = KEPT_SECONDS - 1
    memory.use("acme", [used])
    now[0] = KEPT_SECONDS + 1
    assert [memory.get("acme", each.id) for each in (used, unused)] == [used, None]
    now[0] *= 2
    assert memory
    memory.remove_expired()
    assert not memory


def test_full_router_takes_from_the_tenants_that_have_most():
    memory, small = MemoryCopies(ROUTER_BYTES), stored()
    memory.use("modest", [small])
    large = [(f"tenant-{number // 3}", stored(data=QUARTER)) for number in range(30)]
    for tenant, response in large:
        memory.use(tenant, [response])
    kept = sum(each.size for tenant, each in large if memory.get(tenant, each.id))
    assert ROUTER_BYTES - 2 * len(QUARTER) < kept <= ROUTER_BYTES
    assert memory.get("modest", small.id)


def test_conversation_cannot_have_more_items_than_a_body_may():
    first = stored(data=pack([Message(role="user")] * 6000))
    second = stored(first, first.input)
    recall = Recall(Found({each.id: each for each in (first, second)}))
    assert len(recall.conversation(first.id)) == 6000
    with pytest.raises(TooLargeError, match="10,000 items"):
        recall.conversation(second.id)


def test_short_references_cannot_make_a_request_larger_than_a_body_may_be():
    response = replace(stored(), output=pack([Message(content="a" * (12 << 20))]))
    recall, reference = Recall(Found({response.id: response})), item_id(response.id, "text", 0)
    assert recall.item(reference) == recall.item(reference)
    with pytest.raises(TooLargeError, match="32 MiB"):
        recall.item(reference)
