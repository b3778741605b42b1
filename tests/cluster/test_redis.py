"""Redis as operators run it: full, failed over, clustered, shared, or Valkey."""

import asyncio
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
from redis import Redis, RedisCluster

from common.cluster.index import Index, IndexReader
from common.cluster.settings import ServiceSettings
from common.machine.errors import StartupError
from tests.cluster.harness import HOST, Launcher, free_port, wait_for
from tests.cluster.test_disk import CHAIN, LoneStore, chain


@pytest.fixture(scope="module", params=["redis", pytest.param("valkey", marks=pytest.mark.slow)])
def server(request, program):
    return program(f"{request.param}-server")


def new_store(launch, **settings):
    (folder := launch.folder / f"store-{free_port()}").mkdir()
    return LoneStore(launch, folder, store_disk=0, **settings)


def addresses(router):
    return {store["address"] for store in router.workers("store", "ready")}


def read(index, question):
    async def ask():
        try:
            return await question(IndexReader(index))
        finally:
            await index.disconnect()

    return asyncio.run(ask())


def listed_blocks(url, store, names):
    ids = ["nobody", store.status().id]
    return read(Index(url), lambda reader: reader.prefix_lengths(ids, names))[1]


@pytest.fixture(scope="module")
def shared_site(module_launch, server, tmp_path_factory):
    """Two servers. The URL names a link to one of them, as a DNS name would a primary."""
    folder = tmp_path_factory.mktemp("r")
    with Launcher(folder, folder, module_launch.model) as launch:
        urls = [launch.redis(server, "--unixsocket", folder / name) for name in "ab"]
        (link := folder / "primary").symlink_to("a")
        url = f"unix://{link}"
        router, store = launch.router(redis_url=url), new_store(launch, redis_url=url)
        store.push(chain(0))
        wait_for(router.readiness, "the router")
        a, b = (launch.enter_context(Redis.from_url(own, protocol=2)) for own in urls)
        yield SimpleNamespace(url=url, link=link, a=a, b=b, router=router, store=store)


@pytest.fixture
def site(shared_site):
    wait_until_well(shared_site)
    yield shared_site
    for process in (shared_site.router.process, shared_site.store.process):
        assert "Traceback" not in process.log, process.log


def wait_until_well(site):
    wait_for(lambda: site.store.address in addresses(site.router), "the store")
    wait_for(lambda: listed_blocks(site.url, site.store, chain(0)) == CHAIN, "its blocks")
    status = wait_for(lambda: (own := site.router.status())["index"] == "redis" and own, "health")
    assert status["index_problem"] == ""


def wait_until_degraded(router, reason):
    status = wait_for(lambda: reason in (own := router.status())["index_problem"] and own, reason)
    assert status["index"] == "degraded"


def test_an_evicted_set_of_blocks_is_published_again(site):
    with Redis.from_url(site.url, protocol=2) as redis:
        assert redis.unlink(f"kvrelay:v1:blocks:{site.store.status().id}")
    wait_until_well(site)


def test_clusters_with_their_own_prefixes_share_a_redis(site, launch):
    store = new_store(launch, redis_url=site.url, redis_prefix="blue")
    for prefix, own in (("blue", store), ("kvrelay", site.store)):
        index = Index(site.url, prefix)
        found = wait_for(lambda index=index: read(index, IndexReader.processes)[0], "its store")
        assert found == {own.address}


def test_a_prefix_that_would_not_keep_clusters_apart_is_refused():
    for prefix in ("", "{}"):
        with pytest.raises(StartupError, match="--redis-prefix must be"):
            ServiceSettings(redis_prefix=prefix)


@pytest.mark.slow
def test_a_redis_that_keeps_evicting_one_process_is_degraded(site):
    name = f"kvrelay:v1:blocks:{site.store.status().id}"
    with Redis.from_url(site.url, protocol=2) as redis:
        for _ in range(2):
            wait_for(lambda: redis.unlink(name), "its blocks")
    wait_until_degraded(site.router, f"{site.store.status().id}: Redis keeps evicting")


def test_after_a_demotion_everyone_moves_to_the_new_primary(site):
    site.a.replicaof(HOST, free_port())
    wait_until_degraded(site.router, "read only replica")
    (moved := site.link.with_name("moved")).symlink_to("b")
    moved.replace(site.link)
    # Each process learns of the demotion at its own next write, so either may move first.
    everyone = {site.router.worker("router")["id"].encode(), site.store.status().id.encode()}
    wait_for(lambda: site.b.smembers("kvrelay:v1:workers") == everyone, "everyone to move")
    wait_until_well(site)


@pytest.mark.parametrize(
    "policy", ["noeviction", pytest.param("volatile-lru", marks=pytest.mark.slow)]
)
def test_a_full_redis_is_degraded_and_says_why(site, policy):
    with Redis.from_url(site.url, protocol=2) as redis:
        redis.config_set("maxmemory-policy", policy, "maxmemory", 1)
        try:
            wait_until_degraded(site.router, "maxmemory")
            assert "kvrelay_index_degraded 1" in site.router.http("/metrics").text
        finally:
            redis.config_set("maxmemory", 0)


@pytest.mark.slow
def test_a_store_that_started_on_a_full_redis_is_found_once_there_is_room(site, launch):
    with Redis.from_url(site.url, protocol=2) as redis:
        redis.config_set("maxmemory-policy", "noeviction", "maxmemory", 1)
        store = new_store(launch, redis_url=site.url)
        wait_for(lambda: "maxmemory" in store.status().index_problem, "the refusal")
        redis.config_set("maxmemory", 0)
    wait_for(lambda: store.address in addresses(site.router), "the new store")
    wait_until_well(site)


@pytest.mark.slow
def test_any_node_of_a_redis_cluster_will_do(launch, server):
    with ExitStack() as clients:
        urls, nodes = [], []
        for first in (0, 8192):
            flags = ["--cluster-enabled", "yes", "--cluster-config-file", f"nodes-{first}.conf"]
            urls.append(launch.redis(server, *flags, "--cluster-port", bus := free_port()))
            nodes.append(clients.enter_context(closing(Redis.from_url(urls[-1], protocol=2))))
            nodes[-1].execute_command("CLUSTER", "ADDSLOTS", *range(first, first + 8192))
        nodes[0].execute_command("CLUSTER", "MEET", HOST, urls[1].rpartition(":")[2], bus)
        router, store = launch.router(redis_url=urls[0]), new_store(launch, redis_url=urls[1])
        store.push(chain(0))
        wait_for(lambda: router.readiness() and addresses(router), "the store")
        wait_for(lambda: router.status()["index"] == "redis", "a healthy index")
        for url in urls:
            wait_for(lambda url=url: listed_blocks(url, store, chain(0)) == CHAIN, "its blocks")
        cluster = clients.enter_context(RedisCluster.from_url(urls[0], protocol=2))
        name = f"{{kvrelay}}:v1:blocks:{store.status().id}"
        assert cluster.sadd(name, b"stale")
        wait_for(lambda: cluster.smembers(name) == set(chain(0)), "the set to be written anew")
        assert "Traceback" not in router.process.log + store.process.log
