"""What holds on every transport. `make test-mooncake` runs this on that one."""

import asyncio
import gc
import os
import random
import re
import secrets
import sys
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import grpc
import psutil
import pytest

from common.cluster.rpc import open_channel
from common.kv.client import Hold, Pulled, StoreClient, StoreError
from common.kv.layout import KvLayout
from common.kv.pieces import Grid, sink_of, source_of
from common.kv.transports.interface import TransportError
from common.kv.transports.links import StoreLinks
from common.kv.transports.shm import ShmConnector
from common.machine.shared_memory import SharedMemory
from kvrelay.v1 import store_pb2 as pb
from kvrelay.v1.cluster_pb2 import DescribeRequest, WorkerStatus
from kvrelay.v1.cluster_pb2_grpc import WorkerStub
from tests.chaos.fleet import until
from tests.cluster.harness import (
    HOST,
    KVRELAY,
    SAMPLED,
    TRANSPORTS,
    as_flags,
    bits,
    free_port,
    new_salt,
    run,
    tokens,
)
from tests.cluster.one_process import SPLIT, assert_replies_as_one_process_does
from tests.cluster.test_handoff import plant_wrong_block

LAYOUT = KvLayout(layers=4, kv_heads=4, head_dim=64, dtype="bfloat16")
# 10 MiB, which takes several messages and a copying thread, and is over 128 of Mooncake's ranges.
BLOCKS = range(160)
LAYERS = range(LAYOUT.layers)
IN_ARENA = [name for name in TRANSPORTS if name != "grpc"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


def moved_by(counters):
    prefix = "transport_bytes."
    return {name.removeprefix(prefix) for name, n in counters.items() if n and prefix in name}


@pytest.fixture(scope="module", params=TRANSPORTS)
def served(request, module_launch):
    """shm is not asked for, since it must be chosen without that."""
    flag = None if request.param == "shm" else request.param
    cluster = module_launch.serve(kv_transport=flag, roles="fixed", **SPLIT)
    cluster.transport = request.param
    return cluster


def test_replies_are_the_same_and_all_their_kv_goes_by_the_transport(served, tiny_model):
    before = served.counters("store")
    assert_replies_as_one_process_does(served, tiny_model)
    assert moved_by(served.counters("store") - before) == {served.transport}
    assert {served.worker(role)["kv_transport"] for role in ("prefill", "decode")} == {
        served.transport
    }
    assert not any(worker["kv_transport_problem"] for worker in served.workers())


def test_only_requests_with_one_salt_share_blocks(served):
    prompt = tokens(200)
    replies = [served.client.generate(prompt, max_tokens=1, cache_salt=salt) for salt in "aba"]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0, 192]


def test_flipped_bit_in_the_store_changes_no_reply(served):
    prompt, salt, before = tokens(200), new_salt(), served.fallbacks()
    plant_wrong_block(served, prompt, salt, valid_checksums=False)
    reply = served.client.generate(prompt, cache_salt=salt, **SAMPLED)
    assert set(served.fallbacks() - before) == {"fallbacks.checksum"}
    assert bits(reply) == bits(served.client.generate(prompt, **SAMPLED))


@linux_only
def test_transport_that_cannot_be_set_up_falls_back_and_status_says_why(launch, tmp_path):
    (tmp_path / "mooncake.py").write_text("raise ImportError('libibverbs.so.1 is missing')")
    peers = [
        launch.service("store", kv_transport="grpc"),
        launch.service("prefill", kv_transport="shm"),
        launch.service("decode", kv_transport="mooncake", env={"PYTHONPATH": str(tmp_path)}),
    ]
    cluster = launch.router(peers=",".join(peers), min_prefill_tokens=1, roles="fixed")
    cluster.wait_until_ready(processes=4)
    assert cluster.client.generate(tokens(200), max_tokens=1).trace.pulled_tokens == 192
    cluster.assert_untroubled()
    assert moved_by(cluster.counters("store")) == {"grpc"}
    shown = " ".join(run("status", "--target", cluster.target).stdout.split())
    for role, cause in (("prefill", "--kv-transport grpc"), ("decode", "libibverbs.so.1")):
        worker = cluster.worker(role)
        assert worker["kv_transport"] == "grpc"
        assert cause in worker["kv_transport_problem"]
        assert worker["kv_transport_problem"] in shown


class Store:
    """A store's process, with room for BLOCKS once and a bit more."""

    def __init__(self, launch, transport):
        self.transport, self._launch, self._port = transport, launch, free_port()
        self.address = f"{HOST}:{self._port}"
        self.start()

    def start(self):
        flags = as_flags(
            grpc_port=self._port,
            kv_transport=self.transport,
            store_memory=(len(BLOCKS) + 1) * LAYOUT.block_bytes,
            store_disk=0,
            data_dir=self._launch.folder / str(self._port),
        )
        self.process = self._launch.start(*KVRELAY, "store", *flags)


class Peer:
    """This process, as a worker."""

    def __init__(self, store, channel):
        self._channel, self._store = channel, store
        self.links = StoreLinks(lambda _: channel, store.transport, HOST)
        self.link = self.links(store.address)

    async def status(self):
        call = WorkerStub(self._channel).Describe(DescribeRequest(), wait_for_ready=True)
        return (await call).status

    async def wait_until_idle(self):
        async def is_idle():
            status = await self.status()
            return status.state == "ready" and not (status.pinned_blocks or status.active_requests)

        await until(is_idle, "the store to be ready, with no pins")

    def new_request(self):
        names = [secrets.token_bytes(16) for _ in BLOCKS]
        return StoreClient(self.link, secrets.token_hex(8), names, LAYOUT)


@asynccontextmanager
async def peer_of(store):
    async with asyncio.timeout(120):
        channel = open_channel(store.address, None, "")
        peer = Peer(store, channel)
        try:
            await peer.wait_until_idle()
            yield peer
            await peer.wait_until_idle()
        finally:
            peer.link.close()
            await channel.close()
    assert "Traceback" not in store.process.log, store.process.log


def contents(request, layers, blocks):
    return b"".join(
        (request.hashes[block][1:] + bytes([layer])) * (LAYOUT.piece_bytes // 16)
        for layer, block in zip(layers, blocks, strict=True)
    )


def source_for(request):
    return source_of(lambda *pieces: contents(request, *pieces))


async def push(request, source=None, layers=LAYERS):
    async with request.push(BLOCKS, source or source_for(request)) as send:
        await send([Grid(BLOCKS, layers)])


@asynccontextmanager
async def held(request, *, sealed=False):
    hold = Hold(request.link.stub)
    try:
        await hold.open(request.request_key, request.hashes, sealed=sealed)
        yield hold
    finally:
        hold.release()


async def pull(request):
    def compare(layers, blocks, data):
        assert data == contents(request, layers, blocks)

    return await request.pull(BLOCKS, sink_of(compare))


async def hand_off(peer):
    async with held(request := peer.new_request()):
        pulled, _ = await asyncio.gather(pull(request), push(request))
    assert pulled == Pulled(len(BLOCKS))
    await peer.wait_until_idle()


@pytest.fixture(scope="module")
def stores(module_launch):
    return {name: Store(module_launch, name) for name in TRANSPORTS}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_large_hand_offs_arrive_whole_in_memory_that_is_reused(stores, transport):
    async def main():
        async with peer_of(stores[transport]) as peer:
            for _ in range(3):
                await hand_off(peer)
            assert moved_by((await peer.status()).counters) == {transport}

    asyncio.run(main())


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_second_push_completes_what_the_first_left(stores, transport):
    async def main():
        async with peer_of(stores[transport]) as peer, held(request := peer.new_request()):
            pulling = asyncio.create_task(pull(request))
            await push(request, layers=range(1))
            await push(request)
            assert await pulling == Pulled(len(BLOCKS))

    asyncio.run(main())


class Stalled:
    """A source that stops at its first copy, until it is let go."""

    def __init__(self, request):
        self._source = source_for(request)
        self.began, self.go, self.ended = (threading.Event() for _ in range(3))

    def __call__(self, *arguments):
        self.began.set()
        assert self.go.wait(60)
        checksums = self._source(*arguments)
        self.ended.set()
        return checksums


@pytest.mark.parametrize("transport", IN_ARENA)
def test_cancelled_push_keeps_its_slots_until_its_copy_has_ended(stores, transport):
    async def main():
        async with peer_of(stores[transport]) as peer:
            source = Stalled(request := peer.new_request())
            pushing = asyncio.create_task(push(request, source))
            assert await asyncio.to_thread(source.began.wait, 20)
            pushing.cancel()
            with pytest.raises(StoreError, match="store_full"):
                await push(peer.new_request())
            assert not pushing.done()
            source.go.set()
            await asyncio.wait([pushing])
            assert pushing.cancelled() and source.ended.is_set()
            await peer.wait_until_idle()
            await hand_off(peer)

    asyncio.run(main())


@pytest.mark.parametrize("transport", IN_ARENA)
def test_writer_that_the_store_has_given_up_on_causes_only_a_miss(stores, transport):
    """It thaws after its slots have gone to another request, perhaps another tenant's."""

    async def main():
        async with peer_of(store := stores[transport]) as peer:
            late = Peer(store, channel := open_channel(store.address, None, ""))
            source = Stalled(stale := late.new_request())
            pushing = asyncio.create_task(push(stale, source))
            assert await asyncio.to_thread(source.began.wait, 20)
            await channel.close()
            await peer.wait_until_idle()
            await push(victim := peer.new_request())
            source.go.set()
            with pytest.raises(StoreError):
                await pushing
            async with held(victim, sealed=True):
                assert (await pull(victim)).shortfall == "checksum"
            assert (await peer.status()).counters["discarded_blocks"]

    asyncio.run(main())


def arenas_here():
    """The names of those that this process has mapped or open. Other tests may have left some."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    return set(re.findall(r"kvrelay-arena-\S+", "\n".join(lines + links)))


def test_a_link_that_falls_back_lets_go_of_the_stores_memory(launch):
    earlier = arenas_here()

    async def is_unmapped():
        return arenas_here() <= earlier

    async def main():
        async with peer_of(Store(launch, "shm")) as peer:
            await hand_off(peer)
            assert arenas_here() - earlier
            peer.new_request().link.fall_back("a test")
            await until(is_unmapped, "the arena to be unmapped", 20)

    asyncio.run(main())


@pytest.mark.parametrize("transport", IN_ARENA)
def test_killed_store_leaves_no_memory_behind_and_its_successor_is_used(launch, transport):
    earlier = arenas_here()

    async def is_unmapped():
        return arenas_here() <= earlier

    async def main():
        async with peer_of(store := Store(launch, transport)) as peer:
            await hand_off(peer)
            assert bool(arenas_here() - earlier) == (transport == "shm")
            mapped = psutil.Process(store.process.popen.pid).memory_maps()
            assert not any(own.path.startswith("/dev/shm") for own in mapped)
            store.process.close()
            with pytest.raises(StoreError) as raised:
                await push(peer.new_request())
            # The error is kept meanwhile, as it would be if it were part of a cycle.
            await until(is_unmapped, "the arena to be unmapped", 20)
            assert raised.match("store_lost")
            store.start()
            await peer.wait_until_idle()
            await hand_off(peer)
            assert moved_by((await peer.status()).counters) == {transport}
            peer.links.describe(status := WorkerStatus())
            assert (status.kv_transport, status.kv_transport_problem) == (transport, "")

    gc.disable()  # an idle worker might not collect for hours
    try:
        asyncio.run(main())
    finally:
        gc.enable()


@pytest.mark.parametrize("transport", IN_ARENA)
def test_worker_that_knows_another_arena_is_given_no_slots(stores, transport):
    async def slots(peer, arena_id):
        access = pb.Access(arena_id=arena_id, transport=transport)
        part, name = pb.Part(name="kv", size=LAYOUT.piece_bytes), random.randbytes(16)
        header = pb.PushHeader(
            block_hashes=[name], layers=LAYOUT.layers, parts=[part], access=access
        )
        call = peer.link.stub.Push()
        await call.write(pb.PushRequest(header=header))
        given = (await call.read()).slots
        placed = pb.PlacedPieces(blocks=[0], end_layer=1, checksums=bytes(8))
        await call.write(pb.PushRequest(placed=placed))
        await call.done_writing()
        return len(given), await call.code()

    async def main():
        async with peer_of(stores[transport]) as peer:
            own = (await peer.link.transport()).access.arena_id
            assert await slots(peer, own) == (1, grpc.StatusCode.OK)
            assert await slots(peer, "earlier") == (0, grpc.StatusCode.INVALID_ARGUMENT)

    asyncio.run(main())


@linux_only
def test_offer_from_another_host_maps_nothing_that_has_its_numbers_here():
    other = SharedMemory.create("kvrelay-arena-ours", 1 << 20)

    def connect(arena_id, descriptor):
        shm = pb.ShmOffer(pid=os.getpid(), descriptor=descriptor)
        return asyncio.run(ShmConnector().connect(pb.AttachResponse(arena_id=arena_id, shm=shm)))

    assert connect("ours", other.descriptor).name == "shm"
    for descriptor in (other.descriptor, 0, 999_999):
        with pytest.raises(TransportError, match="another host"):
            connect("theirs", descriptor)
