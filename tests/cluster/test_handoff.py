"""KV really travels from prefill through a store to decode."""

import asyncio
import random
import threading
from contextlib import AsyncExitStack, closing

import grpc
import pytest

from common.cluster.service import Service
from common.cluster.settings import (
    EngineSettings,
    ModelSettings,
    ServiceSettings,
    ShardSettings,
    WorkerSettings,
)
from common.kv.blocks import chain_root, extend_chain
from common.kv.client import Hold
from common.kv.pieces import checksum, split_pieces
from common.worker.worker import Worker
from kvrelay.v1 import prefill_pb2, store_pb2
from kvrelay.v1.prefill_pb2_grpc import PrefillStub, add_PrefillServicer_to_server
from kvrelay.v1.store_pb2_grpc import StoreStub
from prefill_svc.service import Prefill
from store_svc.kv_store import KVStore
from tests.cluster.harness import (
    ENDLESS,
    HOST,
    SAMPLED,
    TINY_BLOCK_BYTES,
    at_once,
    bits,
    free_port,
    new_salt,
    tokens,
)

LAYERS = 3
PIECE_BYTES = TINY_BLOCK_BYTES // LAYERS
STORE_BLOCKS = 40


@pytest.fixture(scope="module")
def cramped(module_launch):
    """A cluster with a small store."""
    cluster = module_launch.serve(store_memory=STORE_BLOCKS * TINY_BLOCK_BYTES)
    cluster.at_start = cluster.workers()
    return cluster


def plant_wrong_block(cluster, prompt, salt, *, valid_checksums):
    """Stores made-up KV as the prompt's first block."""
    root = chain_root(cluster.worker("decode")["system_fingerprint"], salt.encode())
    hashes = extend_chain([], root, prompt[:16])
    # bfloat16 values between 0.5 and 2
    data = b"".join(bytes([random.randrange(256), 0x3F]) for _ in range(TINY_BLOCK_BYTES // 2))
    sums = [checksum(piece, hashes[0], n) for n, piece in enumerate(split_pieces(data, LAYERS))]
    frame = store_pb2.Frame(layers=range(LAYERS), blocks=[0] * LAYERS, checksums=sums, data=data)
    if not valid_checksums:
        frame.data = bytes([data[0] ^ 1]) + data[1:]
    parts = [store_pb2.Part(name=name, size=PIECE_BYTES // 2) for name in "kv"]
    header = store_pb2.PushHeader(block_hashes=hashes, layers=LAYERS, parts=parts)
    messages = [store_pb2.PushRequest(header=header), store_pb2.PushRequest(frame=frame)]
    with grpc.insecure_channel(cluster.worker("store")["address"]) as channel:
        list(StoreStub(channel).Push(iter(messages), timeout=30))


def test_decode_computes_at_most_one_block_of_a_long_prompt(cluster):
    before = {role: cluster.counters(role) for role in ("prefill", "decode", "store")}
    reply = cluster.client.generate(tokens(1000), max_tokens=1)
    trace = reply.trace
    assert (trace.prefilled_tokens, trace.pulled_tokens) == (992, 992)
    assert (trace.decode_prompt_tokens, trace.fallbacks, reply.usage.cached_tokens) == (8, 0, 0)
    cluster.wait_until_idle()
    added = {role: cluster.counters(role) - counters for role, counters in before.items()}
    assert added["prefill"]["computed_tokens"] == 992
    assert added["decode"]["computed_tokens"] == 8
    assert added["store"]["pulled_bytes"] == 62 * TINY_BLOCK_BYTES
    assert len({worker["pid"] for worker in cluster.workers()}) == 4


def test_first_layer_can_be_pulled_before_prefill_computes_the_last(tiny_model, tmp_path):
    prompt, gate, layers_computed = tokens(256), threading.Event(), []

    def gated(forward):
        def forward_with_gate(spans):
            for layer in forward(spans):
                layers_computed.append(layer)
                yield layer
                if layer == LAYERS - 2:
                    gate.wait(60)

        return forward_with_gate

    async def scenario(stack):
        store_port, prefill_port = free_port(), free_port()
        store_service = Service("store", ServiceSettings(grpc_port=store_port))
        KVStore(store_service, 1 << 20)
        await stack.enter_async_context(store_service)
        engine = EngineSettings(kv_cache_memory="1MiB", cache_dir=str(tmp_path))
        settings = WorkerSettings(ModelSettings(str(tiny_model)), engine, ShardSettings(), False)
        worker = Worker(Service("prefill", ServiceSettings(grpc_port=prefill_port)), settings)
        service = worker.service
        service.add(
            add_PrefillServicer_to_server, Prefill(worker), prefill_pb2.DESCRIPTOR, "Prefill"
        )
        running = asyncio.create_task(worker.run())
        stack.push_async_callback(asyncio.wait_for, running, 30)
        stack.callback(service.stop_requested.set)
        stack.callback(gate.set)
        while service.state != "ready":
            assert not running.done()
            await asyncio.sleep(0.02)
        worker.engine.decoder.forward = gated(worker.engine.decoder.forward)

        store, prefill = [
            stub(await stack.enter_async_context(grpc.aio.insecure_channel(f"{HOST}:{port}")))
            for stub, port in ((StoreStub, store_port), (PrefillStub, prefill_port))
        ]
        fingerprint = service.describe().system_fingerprint
        hold = Hold(store)
        await hold.open("key", extend_chain([], chain_root(fingerprint, b""), prompt))
        handoff = store_pb2.Handoff(
            system_fingerprint=fingerprint, store_address=f"{HOST}:{store_port}", request_key="key"
        )
        fill = prefill.Fill(prefill_pb2.FillRequest(token_ids=prompt, handoff=handoff))

        async def pull(layers):
            request = store_pb2.PullRequest(request_key="key", end_block=16, end_layer=layers)
            return [n async for got in store.Pull(request, timeout=30) for n in got.frame.layers]

        assert await pull(1) == [0] * 16
        assert LAYERS - 1 not in layers_computed
        assert not fill.done()
        gate.set()
        assert list((await fill).fallbacks) == []
        assert len(await pull(LAYERS)) == 16 * LAYERS
        assert layers_computed == list(range(LAYERS))

    async def main():
        async with AsyncExitStack() as stack:
            await scenario(stack)

    asyncio.run(main())


def test_warm_up_stores_and_caches_nothing(cramped):
    assert not any(w["cached_blocks"] or w["kv_bytes_used"] for w in cramped.at_start)


@pytest.mark.parametrize("length", [20, 200], ids=["by-decode", "by-prefill"])
def test_wrong_kv_with_a_valid_checksum_changes_the_logprobs(cluster, length):
    prompt, salt = tokens(length), new_salt()
    plant_wrong_block(cluster, prompt, salt, valid_checksums=True)
    misled = cluster.client.generate(prompt, cache_salt=salt, **SAMPLED)
    assert misled.usage.cached_tokens == 16
    assert misled.logprobs[0].top != cluster.client.generate(prompt, **SAMPLED).logprobs[0].top


@pytest.mark.parametrize("length", [20, 200], ids=["short", "through-prefill"])
def test_flipped_bit_is_detected_counted_dropped_and_recomputed(cramped, cluster, length):
    prompt, salt = tokens(length), new_salt()
    fallbacks, store = cramped.fallbacks(), cramped.counters("store")
    plant_wrong_block(cramped, prompt, salt, valid_checksums=False)
    reply = cramped.client.generate(prompt, cache_salt=salt, **SAMPLED)
    assert bits(reply) == bits(cluster.client.generate(prompt, **SAMPLED))
    assert reply.trace.fallbacks >= 1
    assert set(cramped.fallbacks() - fallbacks) == {"fallbacks.checksum"}
    assert (cramped.counters("store") - store)["discarded_blocks"] >= 1
    cramped.wait_until_idle()
    longer = cramped.client.generate(prompt + tokens(100), cache_salt=salt, max_tokens=1)
    assert longer.trace.fallbacks == 0


def test_prefill_pulls_the_prefix_that_the_store_has(cluster):
    """Only decode has computed a reply's blocks, so prefill can get them nowhere else."""
    prompt = tokens(10)
    reply = cluster.client.generate(prompt, max_tokens=160, ignore_eos=True)
    before = cluster.counters("prefill")
    cluster.wait_until_idle()
    turn = cluster.client.generate(prompt + reply.token_ids + tokens(200), max_tokens=1)
    pulled = (cluster.counters("prefill") - before)["pulled_blocks"]
    assert pulled >= 8
    assert turn.usage.cached_tokens == 16 * pulled
    assert turn.trace.prefilled_tokens == 368 - 16 * pulled


def test_prompt_larger_than_the_store_is_served_by_decode_and_counted(cramped, cluster):
    prompt, before = tokens(16 * STORE_BLOCKS + 100), cramped.fallbacks()
    reply = cramped.client.generate(prompt, **SAMPLED)
    assert bits(reply) == bits(cluster.client.generate(prompt, **SAMPLED))
    assert (reply.trace.fallbacks, reply.trace.decode_prompt_tokens) == (1, len(prompt))
    assert cramped.fallbacks() - before == {"fallbacks.store_full": 1}
    cramped.wait_until_idle()


def test_store_evicts_to_stay_within_its_budget(cramped):
    before = cramped.counters("store")
    for _ in range(6):
        trace = cramped.client.generate(tokens(250), max_tokens=1).trace
        assert (trace.pulled_tokens, trace.fallbacks) == (240, 0)
        assert cramped.worker("store")["kv_bytes_used"] <= STORE_BLOCKS * TINY_BLOCK_BYTES
    assert (cramped.counters("store") - before)["evictions"] >= 6 * 15 - STORE_BLOCKS
    cramped.wait_until_idle()


def test_oversubscribed_store_changes_no_reply(cramped, cluster):
    prompts = [tokens(400) for _ in range(8)]
    replies = at_once(lambda prompt: cramped.client.generate(prompt, **SAMPLED), prompts)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert bits(reply) == bits(cluster.client.generate(prompt, **SAMPLED))
    cramped.wait_until_idle()


def test_only_requests_with_one_salt_share_blocks(cluster):
    prompt = tokens(200)
    replies = [
        cluster.client.generate(prompt, max_tokens=1, cache_salt=salt)
        for salt in ("ours", "theirs", None, "ours")
    ]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0, 0, 192]


def test_equal_prompts_at_once_all_get_the_same_reply(cluster):
    replies = at_once(lambda prompt: cluster.client.generate(prompt, **SAMPLED), [tokens(900)] * 8)
    assert all(bits(reply) == bits(replies[0]) for reply in replies)


def test_short_prompt_goes_to_prefill_only_when_decode_has_streams(cluster):
    assert cluster.client.generate(tokens(100), max_tokens=1).trace.prefill_worker is None
    with closing(cluster.client.stream(tokens(5), **ENDLESS)) as stream:
        next(stream)
        assert cluster.client.generate(tokens(100), max_tokens=1).trace.prefilled_tokens == 96
        assert cluster.client.generate(tokens(50), max_tokens=1).trace.prefill_worker is None


def test_prefill_stops_when_the_store_has_got_the_prompt_meanwhile(cluster):
    prompt = tokens(4096)
    cluster.client.generate([*prompt, 1], max_tokens=1, cache_salt="first")
    prefill, store = cluster.worker("prefill"), cluster.worker("store")
    handoff = store_pb2.Handoff(
        system_fingerprint=prefill["system_fingerprint"], store_address=store["address"]
    )
    handoff.salt = b"first"
    before = cluster.counters("store")["pushed_bytes"]
    with grpc.insecure_channel(prefill["address"]) as channel:
        request = prefill_pb2.FillRequest(token_ids=prompt, handoff=handoff)
        assert not PrefillStub(channel).Fill(request, timeout=60).fallbacks
    assert cluster.counters("store")["pushed_bytes"] == before
