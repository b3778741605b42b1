"""A corpus outlasts its processes, and no fault changes a reply that draws on it."""

import asyncio
import os
import shutil
import signal

import grpc
import psutil
import pytest

import kvrelay
from common.corpora.passages import passage_salt, passage_sequence
from common.engine.core.chunk import ScheduledChunk
from common.kv.blocks import chain_root, extend_chain
from common.kv.client import Hold, StoreClient
from common.kv.pieces import sink_of
from common.kv.transports.links import StoreLink
from kvrelay.v1 import shelf_pb2
from kvrelay.v1.shelf_pb2_grpc import ShelfStub
from tests.cluster.corpus_checks import DOCUMENTS, QUESTION, ask, prose
from tests.cluster.disturbances import EQUAL_SPEEDS
from tests.cluster.harness import SAMPLED, at_once, bits, new_salt, run, wait_for
from tests.cluster.test_disk import CHAIN, LAYOUT, LoneStore, chain
from tests.engine.decoders import load_decoder, native_ops

PROCESSES = 6
BLOCK_BYTES = 3 * 16 * 2 * 2 * (16 + 2)
LONG = SAMPLED | {"max_tokens": 1100, "logprobs": 0}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def shared_fleet(module_launch, program, data):
    """A worker has room for one long reply, but not for two."""
    program("redis-server")
    sizes = dict.fromkeys(("kv_cache_memory", "store_memory"), 128 * BLOCK_BYTES)
    return module_launch.serve(
        redis_url=None,
        data_dir=data,
        prefill_workers=2,
        roles="fixed",
        store_nodes=2,
        kv_cache_dtype="int8",
        env=EQUAL_SPEEDS,
        **sizes,
    )


@pytest.fixture
def fleet(shared_fleet):
    yield shared_fleet.wait_until_ready(PROCESSES)
    shared_fleet.wait_until_ready(PROCESSES).wait_until_idle()
    assert "Traceback" not in shared_fleet.process.log, shared_fleet.process.log


def many(seed, count):
    return [{"id": f"{n:03}", "text": prose(f"{seed} {n}", 5 + 7 * n % 60)} for n in range(count)]


def stored_kv(address, hashes, layout):
    pieces = {}

    def keep(layers, blocks, data):
        for at, piece in enumerate(zip(layers, blocks, strict=True)):
            pieces[piece] = data[at * layout.piece_bytes : (at + 1) * layout.piece_bytes]

    async def pull():
        async with grpc.aio.insecure_channel(address) as channel:
            client = StoreClient(StoreLink(channel), new_salt(), hashes, layout)
            await (hold := Hold(client.link.stub)).open(client.request_key, hashes, sealed=True)
            await client.pull(range(len(hashes)), sink_of(keep))
            hold.release()

    asyncio.run(pull())
    return pieces


def test_a_passages_kv_is_what_it_would_be_alone_however_it_was_packed(fleet, tiny_model):
    documents, client = many("packed", 40), fleet.client
    client.corpus.add("packed", documents[0], prepare=True)
    client.corpus.add("packed", documents[1:], prepare=True)
    assert all(worker["counters"]["computed_tokens"] > 1000 for worker in fleet.workers("prefill"))
    decoder, head = load_decoder(tiny_model, native_ops(int8=True)), client.tokenize("user: ")
    root = chain_root(fleet.worker("decode")["system_fingerprint"], passage_salt(b""))
    addresses = [store["address"] for store in fleet.workers("store")]
    for document in documents[::3]:
        own = passage_sequence(head, client.tokenize(document["text"] + "\n\n")[1:])
        hashes = extend_chain([], root, own)
        decoder.queue([ScheduledChunk(own, 0, list(range(len(hashes))), 0)])
        decoder.ops.run()
        places = [(layer, block) for layer in range(3) for block in range(len(hashes))]
        wanted = {(n, block): decoder.pages.read([n], [block]) for n, block in places}
        assert wanted in [stored_kv(address, hashes, decoder.layout) for address in addresses]

    from_disk = fleet.counters("store")["hit_blocks.disk"]
    reply = ask(client, "packed", mode="reuse", documents=["007", "008", "016", "017"])
    assert fleet.counters("store")["hit_blocks.disk"] > from_disk
    assert reply.usage.cached_tokens > reply.usage.prompt_tokens * 3 / 4
    fleet.assert_untroubled()


def test_a_preempted_reply_is_grafted_again(fleet):
    def generate(seed):
        options = LONG | {"seed": seed, "max_tokens": 400, "cache_salt": new_salt()}
        return fleet.client.generate(QUESTION, corpus={"name": "two", "mode": "reuse"}, **options)

    fleet.client.corpus.add("two", DOCUMENTS)
    expected = [bits(generate(seed)) for seed in range(2)]
    assert list(map(bits, at_once(generate, range(2)))) == expected
    assert fleet.counters("decode")["preemptions"]


def kill(*workers):
    for worker in workers:
        os.kill(worker["pid"], signal.SIGKILL)


def test_what_was_acknowledged_outlasts_a_crash_in_mid_add(fleet, data):
    """The stores and Redis lose all that they had in memory, and a prefill worker its batches."""
    client, documents, results = fleet.client, many("crash", 60), []
    client.corpus.add("kept", DOCUMENTS)
    expected, doomed = ask(client, "kept", mode="reuse"), fleet.workers("store")
    children = psutil.Process(fleet.process.popen.pid).children()
    doomed += [{"pid": own.pid} for own in children if own.name().startswith(("redis", "valkey"))]
    doomed.append(fleet.workers("prefill")[0])

    def crash(_, new):
        results.extend(new)
        if results and doomed:
            kill(*doomed)
            doomed.clear()
            # The add may have pushed the first corpus's KV to the disk tier by now.
            for block in list(data.glob("store-*/blocks/**/*.kv")):
                block.unlink(missing_ok=True)

    client.corpus.add("crash", documents, prepare=True, on_progress=crash)
    assert {result.outcome for result in results} <= {"added", "unchanged"}
    assert [vars(document) for document in client.corpus.export("crash")] == documents
    assert client.corpus.status("crash").pending_kv == 0

    fleet.wait_until_ready(PROCESSES)
    before = fleet.fallbacks()
    lost, back = (ask(client, "kept", mode="reuse") for _ in range(2))
    assert bits(lost) == bits(back) == bits(expected)
    assert fleet.fallbacks() - before == {"fallbacks.passage_missing": 1}
    assert (lost.trace.fallbacks, back.trace.fallbacks) == (1, 0)


@pytest.mark.slow
def test_preparing_goes_on_where_it_was_after_its_router_and_stores_crash(fleet):
    corpus, doomed, shares = (
        fleet.client.corpus,
        [fleet.worker("router"), *fleet.workers("store")],
        [],
    )

    def crash(done):
        shares.append(done)
        if doomed and done > 0.5:
            kill(*doomed)
            doomed.clear()

    for name in ("broken", "whole"):
        corpus.add(name, many("twice", 200))
    corpus.prepare("broken", only="keys", on_progress=crash)
    assert (shares != sorted(shares), corpus.status("broken").pending_keys) == (True, 0)
    broken, whole = (
        corpus.search(own, "abc", selector="keys", top=200) for own in ("broken", "whole")
    )
    assert broken == whole


@pytest.mark.parametrize(
    "roles",
    [["router", "decode"], pytest.param(["decode", "prefill", "store"], marks=pytest.mark.slow)],
    ids="-".join,
)
def test_a_reply_finishes_on_its_passages_though_the_corpus_is_gone(fleet, roles):
    client, corpus = fleet.client, {"name": "gone", "mode": "reuse"}
    client.corpus.add("gone", DOCUMENTS)
    expected = client.generate(QUESTION, corpus=corpus, cache_salt=new_salt(), **LONG)
    doomed = [worker for worker in fleet.workers() if worker["role"] in roles]
    # Stopped, so that the reply cannot end before the fault.
    decode = psutil.Process(fleet.worker("decode")["pid"])
    chunks = client.stream(QUESTION, corpus=corpus, cache_salt=new_salt(), **LONG)
    next(chunks)
    decode.suspend()
    try:
        client.corpus.remove("gone")
    finally:
        decode.resume()
    kill(*doomed)
    *_, last = chunks
    assert bits(last.reply) == bits(expected)
    assert (last.reply.sources, last.reply.trace.resumes > 0) == (expected.sources, True)


def test_a_damaged_or_doubled_corpus_says_so_and_loses_nothing(fleet, data):
    corpus = fleet.client.corpus
    corpus.add("odd", DOCUMENTS)
    (path,) = data.glob(f"store-*/corpora/*/{b'odd'.hex()}.sqlite")
    (other,) = {data / "store-0", data / "store-1"} - {path.parents[2]}
    (copy := other / path.relative_to(path.parents[2])).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(path, copy)
    with pytest.raises(kvrelay.ServerError, match="there are two"):
        ask(fleet.client, "odd")
    assert len(list(corpus.export("odd"))) == 4
    corpus.remove("odd")
    assert len(ask(fleet.client, "odd").sources) == 4

    (path if path.exists() else copy).write_bytes(b"damaged" * 1000)
    for use in (lambda: ask(fleet.client, "odd"), lambda: corpus.add("odd", DOCUMENTS)):
        with pytest.raises(kvrelay.ServerError, match="not a database"):
            use()
    assert [own.name for own in corpus.list() if own.problem] == ["odd"]
    corpus.remove("odd")


@pytest.mark.slow
def test_a_corpus_outlasts_a_change_of_numerics(launch, tmp_path):
    old = launch.serve(data_dir=tmp_path / "data", kv_cache_dtype="int8")
    old.client.corpus.add("kept", DOCUMENTS)
    chosen = ask(old.client, "kept", selector="keys").sources
    old.process.popen.terminate()
    old.process.popen.wait(60)

    new = launch.serve(data_dir=tmp_path / "data")
    assert [vars(document) for document in new.client.corpus.export("kept")] == sorted(
        DOCUMENTS, key=lambda document: document["id"]
    )
    by_keys = ask(new.client, "kept", selector="keys").sources
    assert by_keys != chosen
    assert {source.id for source in by_keys} == {source.id for source in chosen}
    reused, exact = (ask(new.client, "kept", top=1, mode=mode) for mode in ("reuse", "recompute"))
    assert bits(reused) == bits(exact)
    assert not new.fallbacks()  # under these numerics it was a first use


def test_on_a_full_disk_cache_gives_way_and_then_an_add_fails_clearly(launch, tmp_path):
    mount = f'mount -t tmpfs -o size={2 * CHAIN * LAYOUT.block_bytes} none "$0" && exec "$@"'
    prefix = ("unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path)
    if run("true", command=("env", *prefix)).returncode:
        pytest.skip("a small file system needs Linux's user namespaces")
    store, key = LoneStore(launch, tmp_path, prefix, store_disk="1GiB"), {"name": "c"}
    for seed in range(4):
        store.push(chain(seed))
    wait_for(lambda: store.status().counters["disk_errors.full"], "a failed write")
    with grpc.insecure_channel(store.address) as channel:
        shelf, kept = ShelfStub(channel), []
        with pytest.raises(grpc.RpcError, match="disk is full"):
            for number in range(100):
                document = {"id": f"{number:02}", "passages": [{"text": prose(number, 10_000)}]}
                shelf.Put(shelf_pb2.ShelfPutRequest(corpus=key, documents=[document]))
                kept.append(document["passages"][0]["text"])
        assert store.status().counters["disk_bytes_used"] == 0
        assert len(kept) >= 3
        assert shelf.Read(shelf_pb2.ShelfReadRequest(corpus=key, with_text=True)).texts == kept
        shelf.Remove(shelf_pb2.ShelfRemoveRequest(corpus=key))
        shelf.Put(shelf_pb2.ShelfPutRequest(corpus=key, documents=[document]))
