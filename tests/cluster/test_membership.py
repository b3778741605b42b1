"""Services that are started one by one."""

import asyncio
import os
import shutil
import signal
from contextlib import ExitStack, closing

import pytest
from redis import Redis

import kvrelay
from common.cluster import index
from tests.cluster.disturbances import EQUAL_SPEEDS
from tests.cluster.harness import (
    ENDLESS,
    HOST,
    KVRELAY,
    SAMPLED,
    TINY_BLOCK_BYTES,
    TINY_CONTEXT,
    at_once,
    bits,
    free_port,
    tokens,
    wait_for,
)
from tests.tiny_models import save_tiny_llama


@pytest.fixture(scope="module")
def redis_url(module_launch, program):
    return module_launch.redis(program("redis-server"))


@pytest.fixture
def redis(redis_url):
    with Redis.from_url(redis_url, protocol=2) as client:
        yield client


@pytest.fixture(scope="module")
def shared_fleet(module_launch, redis_url):
    router = module_launch.router(redis_url=redis_url)
    for number, role in enumerate(["store", "prefill", "decode"] * 2):
        env = EQUAL_SPEEDS | {"PYTHONHASHSEED": str(number)}
        module_launch.service(role, redis_url=redis_url, env=env)
    return router.wait_until_ready(processes=7)


@pytest.fixture
def fleet(shared_fleet):
    """Two of everything, told of nothing but Redis."""
    yield shared_fleet
    shared_fleet.assert_untroubled()


def index_is_complete(fleet, redis):
    return all(
        redis.sismember("kvrelay:v1:workers", worker["id"])
        and redis.hget(f"kvrelay:v1:worker:{worker['id']}", "address") == worker["address"].encode()
        and redis.scard(f"kvrelay:v1:blocks:{worker['id']}") == worker["cached_blocks"]
        for worker in fleet.workers()
    )


def test_services_find_each_other_through_redis(fleet, cluster):
    prompt = tokens(300)
    reply = fleet.client.generate(prompt, **SAMPLED)
    assert (fleet.status()["index"], reply.trace.pulled_tokens) == ("redis", 288)
    assert bits(reply) == bits(cluster.client.generate(prompt, **SAMPLED))


def test_index_lists_every_block_and_is_rebuilt_after_a_flush(fleet, redis):
    prompt = tokens(500)
    first = fleet.client.generate(prompt, **SAMPLED)
    wait_for(lambda: index_is_complete(fleet, redis), "the index")
    assert redis.scard(f"kvrelay:v1:blocks:{first.trace.store_worker}") >= 31
    assert redis.ttl(f"kvrelay:v1:worker:{first.trace.store_worker}") > 0
    redis.flushall()
    redis.script_flush()
    assert fleet.client.generate(tokens(300), max_tokens=1).trace.pulled_tokens == 288
    wait_for(lambda: index_is_complete(fleet, redis), "the index to be rebuilt")
    again = fleet.client.generate(prompt, **SAMPLED)
    assert (again.trace.store_worker, again.usage.cached_tokens) == (first.trace.store_worker, 496)


def test_index_lists_a_request_while_it_is_held(fleet, redis):
    keys = [f"kvrelay:v1:requests:{store['id']}" for store in fleet.workers("store")]
    with closing(fleet.connect()) as connection:
        connection.request("POST", "/v1/completions", f'{{"prompt": {tokens(100_000)}}}')
        wait_for(lambda: redis.exists(*keys), "the request's entry")
    wait_for(lambda: not redis.exists(*keys), "the request's entry to go")


def test_work_spreads_over_workers_and_stores(fleet):
    prompts = [tokens(3000) for _ in range(12)]
    replies = at_once(lambda prompt: fleet.client.generate(prompt, max_tokens=4), prompts)
    for role in ("prefill", "decode", "store"):
        assert len({getattr(reply.trace, f"{role}_worker") for reply in replies}) == 2


def test_popular_prefix_does_not_make_a_hot_spot(fleet):
    prefix = tokens(1000)
    fleet.client.generate(prefix, max_tokens=1)
    with ExitStack() as streams:
        for _ in range(6):
            stream = fleet.client.stream(prefix + tokens(5), **ENDLESS)
            next(streams.enter_context(closing(stream)))
        assert min(worker["active_requests"] for worker in fleet.workers("decode")) >= 2


@pytest.mark.parametrize("difference", ["weights", "kv_dtype"])
def test_workers_that_differ_share_nothing_and_status_says_so(
    launch, tmp_path, cluster, difference
):
    addresses = [cluster.worker(role)["address"] for role in ("store", "prefill", "decode")]
    if difference == "weights":
        other = save_tiny_llama(tmp_path, seed=1, max_position_embeddings=TINY_CONTEXT)
        addresses.append(launch.service("decode", other))
    else:
        addresses.append(launch.service("decode", kv_cache_dtype="int8"))
    router = launch.router(peers=",".join(addresses)).wait_until_ready(processes=5)
    assert router.status()["index"] == "embedded"
    (odd,) = [worker for worker in router.workers() if worker["problem"]]
    assert odd["address"] == addresses[-1]
    assert f"different {difference}" in odd["problem"]

    prompt = tokens(300)
    # A long reply keeps one worker busy, so that the next request goes to the other.
    with closing(router.client.stream(prompt, **ENDLESS)) as busy:
        next(busy)
        replies = [router.client.generate(prompt, **SAMPLED)]
        assert replies[0].usage.cached_tokens == 0
    router.wait_until_idle()
    wait_for(
        lambda: (
            replies.extend(at_once(lambda p: router.client.generate(p, **SAMPLED), [prompt] * 6))
            or len({reply.system_fingerprint for reply in replies}) == 2
        ),
        "both workers to answer",
    )
    usual = bits(cluster.client.generate(prompt, **SAMPLED))
    for reply in replies:
        is_odd = reply.trace.decode_worker == odd["id"]
        assert (bits(reply) != usual) == is_odd
        assert reply.system_fingerprint.startswith(odd["system_fingerprint"]) == is_odd
        assert not (is_odd and reply.trace.prefill_worker)
    router.assert_untroubled()


def test_router_without_workers_is_alive_but_not_ready(launch):
    router = launch.router(peers=f"{HOST}:{free_port()}", queue_timeout=0.1)
    assert wait_for(router.readiness, "the router") == 503
    assert router.http("/health").status == 200
    wait_for(lambda: "Connection refused" in router.workers()[1]["problem"], "the reason")
    assert router.http("/v1/completions", {"prompt": "Hi", "stream": True}).status == 503
    with pytest.raises(kvrelay.UnavailableError, match="no decode worker"):
        router.client.generate("Hi")


def test_burst_of_lookups_does_not_degrade_the_index(fleet):
    async def burst():
        async with kvrelay.AsyncClient(fleet.target) as client:
            await asyncio.gather(*(client.generate(tokens(40), max_tokens=1) for _ in range(300)))

    asyncio.run(burst())
    assert "cannot read Redis" not in fleet.process.log


def test_worker_known_by_two_addresses_is_one_worker(launch, cluster):
    address = cluster.worker("decode")["address"]
    router = launch.router(peers=f"{address},{address.replace(HOST, 'localhost')}")
    router.wait_until_ready()
    wait_for(lambda: router.process.log.count("decode-") == 2, "both addresses to answer")
    assert [worker["role"] for worker in router.workers()] == ["router", "decode"]


def test_replies_of_no_set_length_go_to_workers_of_any_size(launch):
    sizes = [blocks * TINY_BLOCK_BYTES for blocks in (4000, 5000)]
    addresses = [launch.service("decode", env=EQUAL_SPEEDS, kv_cache_memory=size) for size in sizes]
    router = launch.router(peers=",".join(addresses)).wait_until_ready(processes=3)
    with ExitStack() as streams:
        for _ in range(2):
            next(streams.enter_context(closing(router.client.stream("Hi", ignore_eos=True))))
        assert [worker["active_requests"] for worker in router.workers("decode")] == [1, 1]


def test_loss_of_every_prefill_worker_is_counted_after_it_is_forgotten(launch, program):
    url = launch.redis(program("redis-server"))
    router = launch.router(redis_url=url)
    for role in ("store", "prefill", "decode"):
        launch.service(role, redis_url=url)
    router.wait_until_ready(processes=4)
    assert router.client.generate(tokens(300), max_tokens=1).trace.fallbacks == 0
    os.kill(router.worker("prefill")["pid"], signal.SIGTERM)
    wait_for(lambda: not router.workers("prefill"), "the worker to be forgotten")
    assert router.client.generate(tokens(300), max_tokens=1).trace.fallbacks == 1
    assert list(router.fallbacks()) == ["fallbacks.no_prefill"]


def test_another_chat_template_is_another_fingerprint(launch, cluster, tiny_model, tmp_path):
    launch.model = shutil.copytree(tiny_model, tmp_path / "model")
    template = launch.model / "chat_template.jinja"
    template.write_text(template.read_text() + " ")
    router = launch.router(peers=cluster.worker("decode")["address"]).wait_until_ready()
    usual, other = (
        each.client.generate("Hi", max_tokens=1).system_fingerprint.split("-")
        for each in (cluster, router)
    )
    assert usual[0] == other[0]
    assert usual[1] != other[1]


def test_lookups_that_are_cancelled_midway_cross_no_replies(redis_url, redis):
    hashes = [bytes([number]) * 16 for number in range(20)]
    for count in range(1, 20):
        redis.sadd(f"kvrelay:v1:blocks:holder-{count}", *hashes[:count])

    async def look_up():
        reader = index.IndexReader(client := index.Index(redis_url))
        cancelled = 0
        for turn in range(300):
            doomed = asyncio.create_task(reader.prefix_lengths(["holder-19"], hashes))
            for _ in range(turn % 12):
                await asyncio.sleep(0)
            cancelled += doomed.cancel()
            count = turn % 18 + 1
            assert await reader.prefix_lengths([f"holder-{count}"], hashes) == [count]
        await client.disconnect()
        return cancelled

    assert asyncio.run(look_up()) > 50


def test_entries_of_a_worker_that_restarted_on_its_address_are_ignored(launch, program):
    url, port, prompt = launch.redis(program("redis-server")), free_port(), tokens(2000)
    flags = ["--served-model-name", "tiny", "--redis-url", url, "--grpc-port", port]
    first = launch.start(*KVRELAY, "decode", launch.model, *flags)
    router = launch.router(redis_url=url).wait_until_ready()
    old = router.client.generate(prompt, max_tokens=1).trace.decode_worker
    with Redis.from_url(url, protocol=2) as redis:
        wait_for(lambda: redis.scard(f"kvrelay:v1:blocks:{old}") == 125, "its blocks")
        first.close()
        redis.persist(f"kvrelay:v1:blocks:{old}")
        launch.service("decode", redis_url=url, env=EQUAL_SPEEDS)
        # Less than the old entry claims, so it wins only if that is ignored.
        other = router.client.generate(prompt[:1880], max_tokens=1).trace.decode_worker
        wait_for(lambda: redis.scard(f"kvrelay:v1:blocks:{other}") == 117, "its blocks")
    launch.start(*KVRELAY, "decode", launch.model, *flags, env=EQUAL_SPEEDS)
    router.wait_until_ready(processes=3).wait_until_idle()
    reply = router.client.generate(prompt, max_tokens=1)
    assert (reply.trace.decode_worker, reply.usage.cached_tokens) == (other, 1872)
    assert old not in [worker["id"] for worker in router.workers()]
