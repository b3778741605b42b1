"""Real stores with real folders."""

import asyncio
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import grpc
import pytest
import redis

from common.kv.blocks import chain_root, extend_chain
from common.kv.client import Hold, StoreClient, StoreError
from common.kv.layout import KvLayout
from common.kv.pieces import Grid, sink_of, source_of
from common.kv.transports.links import StoreLink
from kvrelay.v1 import cluster_pb2
from kvrelay.v1.cluster_pb2_grpc import WorkerStub
from tests.cluster.harness import (
    HOST,
    KVRELAY,
    SAMPLED,
    TINY_BLOCK_BYTES,
    as_flags,
    bits,
    free_port,
    run,
    tokens,
    wait_for,
)

LAYOUT = KvLayout(layers=4, kv_heads=4, head_dim=64, dtype="bfloat16")
CHAIN = 10  # blocks, and all that a lone store's memory has room for


def chain(seed):
    return [random.Random(f"{seed} {block}").randbytes(16) for block in range(CHAIN)]


def pieces(names, layers, blocks):
    return b"".join(
        (names[block][1:] + bytes([layer])) * (LAYOUT.piece_bytes // 16)
        for layer, block in zip(layers, blocks, strict=True)
    )


class LoneStore:
    def __init__(self, launch, folder, prefix=(), **settings):
        self.blocks, port = folder / "blocks", free_port()
        self.address = f"{HOST}:{port}"
        flags = as_flags(
            grpc_port=port, data_dir=folder, store_memory=CHAIN * LAYOUT.block_bytes, **settings
        )
        self.process = launch.start(*prefix, *KVRELAY, "store", *flags)
        wait_for(lambda: "is ready" in self.process.log or self.process.popen.poll(), "the store")
        assert "is ready" in self.process.log, self.process.log

    def _call(self, use):
        async def main():
            async with grpc.aio.insecure_channel(self.address) as channel, asyncio.timeout(60):
                return await use(channel)

        return asyncio.run(main())

    def push(self, names):
        async def use(channel):
            client = StoreClient(StoreLink(channel), "", names, LAYOUT)
            async with client.push(range(CHAIN), source_of(lambda *at: pieces(names, *at))) as send:
                if send:
                    await send([Grid(range(CHAIN), range(LAYOUT.layers))])

        self._call(use)

    def found(self, names):
        """How many blocks a hold gets. They are pulled and compared."""

        def compare(layers, blocks, data):
            assert data == pieces(names, layers, blocks)

        async def use(channel):
            link, key = StoreLink(channel), os.urandom(8).hex()
            stored = await (hold := Hold(link.stub)).open(key, names)
            pulled = await StoreClient(link, key, names, LAYOUT).pull(
                range(stored), sink_of(compare)
            )
            hold.release()
            assert pulled.end == stored
            return stored

        stored = self._call(use)
        wait_for(lambda: not self.status().pinned_blocks, "the hold's end")
        return stored

    def match(self, names):
        request = cluster_pb2.MatchRequest(block_hashes=names)
        return self._call(lambda channel: WorkerStub(channel).Match(request)).blocks

    def status(self):
        request = cluster_pb2.DescribeRequest()
        return self._call(lambda channel: WorkerStub(channel).Describe(request)).status

    def wait_until_written(self, blocks):
        wait_for(lambda: self.status().counters["disk_written_blocks"] == blocks, "the writes")

    def stop(self):
        self.process.popen.terminate()
        assert self.process.popen.wait(60) == 0
        assert "Traceback" not in self.process.log


def test_blocks_on_disk_are_held_matched_and_indexed_and_outlast_a_stop(launch, tmp_path, program):
    url = launch.redis(program("redis-server"))
    store = LoneStore(launch, tmp_path, redis_url=url)
    for seed in range(3):
        store.push(chain(seed))
    assert (store.match(chain(0)), store.found(chain(0)), store.found(chain(0))) == (CHAIN,) * 3
    counters = store.status().counters
    assert (counters["hit_blocks.disk"], counters["hit_blocks.memory"]) == (CHAIN, CHAIN)
    store.push(chain(3))
    store.stop()

    store = LoneStore(launch, tmp_path, redis_url=url)
    assert "which has 40 blocks" in store.process.log
    status, everything = store.status(), {name for seed in range(4) for name in chain(seed)}
    assert (status.cached_blocks, status.kv_bytes_used) == (len(everything), 0)
    with closing(redis.Redis.from_url(url, protocol=2)) as index:
        wait_for(lambda: index.smembers(f"kvrelay:v1:blocks:{status.id}") == everything, "Redis")
    assert [store.found(chain(seed)) for seed in range(5)] == [CHAIN] * 4 + [0]


def test_store_that_is_killed_while_writing_serves_only_whole_blocks(launch, tmp_path):
    store, pushed = LoneStore(launch, tmp_path), []

    def push_until_it_dies():
        with suppress(StoreError):
            while True:
                pushed.append(chain(len(pushed)))
                store.push(pushed[-1])

    def caught_writing():
        store.process.popen.send_signal(signal.SIGSTOP)
        os.waitpid(store.process.popen.pid, os.WUNTRACED)
        if len(pushed) > 5 and (store.blocks / "partial").exists():
            return True
        store.process.popen.send_signal(signal.SIGCONT)

    with ThreadPoolExecutor(1) as pool, closing(store.process):
        pool.submit(push_until_it_dies)
        wait_for(caught_writing, "a write")
    store = LoneStore(launch, tmp_path)
    assert not (store.blocks / "partial").exists()
    assert sum(store.found(names) for names in pushed[:3] + pushed[-4:]) >= CHAIN
    assert not [name for name in store.status().counters if name.startswith("disk_errors")]


def test_full_file_system_costs_only_cache_misses(launch, tmp_path):
    mount = f'mount -t tmpfs -o size={2 * CHAIN * LAYOUT.block_bytes} none "$0" && exec "$@"'
    prefix = ("unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path)
    if run("true", command=("env", *prefix)).returncode:
        pytest.skip("a small file system needs Linux's user namespaces")
    store = LoneStore(launch, tmp_path, prefix, store_disk="1GiB")
    for seed in range(8):
        store.push(chain(seed))
    wait_for(lambda: store.status().counters["disk_errors.full"], "a failed write")
    assert store.found(chain(7)) == CHAIN
    assert store.found(chain(0)) == 0
    store.stop()


def test_hung_disk_holds_up_no_hold_no_push_and_no_stop(launch, tmp_path):
    store = LoneStore(launch, tmp_path, drain_timeout=0)
    for seed in range(2):
        store.push(chain(seed))
    store.wait_until_written(CHAIN)
    # Opening a pipe that has no other end never returns.
    (stuck := store.blocks / f"{chain(0)[0].hex()}.kv").unlink()
    os.mkfifo(stuck)
    os.mkfifo(store.blocks / "partial")
    assert [store.found(chain(0)), store.found(chain(0))] == [0, 0]
    store.push(chain(2))
    assert store.found(chain(2)) == CHAIN
    assert store.status().counters["disk_errors.slow"] == 2
    store.stop()
    assert "was not saved" in store.process.log


def test_folder_is_locked_unless_the_disk_is_off(launch, tmp_path):
    LoneStore(launch, tmp_path)
    refused = run("store", *as_flags(grpc_port=free_port(), data_dir=tmp_path))
    assert refused.returncode == 1
    assert "another kvrelay is using" in refused.stderr
    diskless = LoneStore(launch, tmp_path, store_disk=0)
    for seed in range(2):
        diskless.push(chain(seed))
    assert diskless.found(chain(0)) == 0
    diskless.stop()
    assert not list(diskless.blocks.iterdir())


def test_restarted_cluster_is_warm_and_bad_files_change_no_reply(launch, tmp_path):
    settings = {"data_dir": tmp_path, "store_memory": 60 * TINY_BLOCK_BYTES}
    cluster, prompts = launch.serve(**settings), [tokens(500) for _ in range(4)]
    expected, files = [], []
    for prompt in prompts:
        expected.append(bits(cluster.client.generate(prompt, **SAMPLED)))
    cluster.assert_untroubled()
    root = chain_root(cluster.worker("decode")["system_fingerprint"], b"")
    cluster.process.popen.terminate()
    assert cluster.process.popen.wait(60) == 0

    for prompt in prompts[1:3]:
        name = extend_chain([], root, prompt)[10]
        files.append(tmp_path / "store-0" / "blocks" / f"{name.hex()}.kv")
    raw = files[0].read_bytes()
    files[0].write_bytes(raw[:999] + bytes([raw[999] ^ 16]) + raw[1000:])
    os.truncate(files[1], 999)
    cluster = launch.serve(**settings)
    replies = [cluster.client.generate(prompt, **SAMPLED) for prompt in prompts]
    assert [bits(reply) for reply in replies] == expected
    assert [reply.usage.cached_tokens for reply in replies] == [496, 160, 160, 496]
    assert [reply.trace.prefill_worker is None for reply in replies] == [True, False, False, True]
    assert cluster.counters("store")["disk_errors.corrupt"] == 2
    cluster.assert_untroubled()
