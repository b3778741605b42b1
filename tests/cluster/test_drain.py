"""Processes that are asked to stop, and clusters that are replaced while they serve."""

import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import kvrelay
from tests.cluster.disturbances import LONG_REPLY, busy_decode, has_exited, reply_despite
from tests.cluster.harness import (
    ENDLESS,
    HOST,
    KVRELAY,
    SAMPLED,
    TINY_BLOCK_BYTES,
    as_flags,
    bits,
    free_port,
    new_salt,
    run,
    tokens,
    wait_for,
)


@pytest.fixture(scope="module")
def shared_pair(module_launch):
    return module_launch.serve(decode_workers=2)


@pytest.fixture
def pair(shared_pair):
    yield shared_pair.wait_until_ready(processes=5)
    shared_pair.wait_until_ready(processes=5).wait_until_idle()
    assert not shared_pair.fallbacks()
    assert "Traceback" not in shared_pair.process.log


@pytest.mark.parametrize("how", ["signal", pytest.param("call", marks=pytest.mark.slow)])
def test_draining_worker_moves_its_reply_to_a_peer_and_exits(pair, how):
    ways = {
        "signal": lambda worker: os.kill(worker["pid"], signal.SIGTERM),
        "call": lambda worker: pair.client.drain(worker["address"]),
    }
    drained, trace = reply_despite(pair, ways[how])
    assert (trace.resumes, trace.fallbacks) == (1, 0)
    assert trace.decode_worker != drained["id"]
    assert trace.pulled_tokens >= 2 * 496  # the peer pulled what it could have recomputed
    wait_for(lambda: has_exited(drained["pid"]), "it to exit")


def test_drain_command_waits_for_the_process_and_names_an_unknown_one(pair):
    old = pair.worker("prefill")
    result = run("drain", old["id"], "--target", pair.target)
    assert (result.returncode, f"{old['id']} has left" in result.stdout) == (0, True)
    assert old["id"] not in [w["id"] for w in pair.workers() if w["state"] != "lost"]
    unknown = run("drain", "decode-0", "--target", pair.target)
    assert (unknown.returncode, "'decode-0'" in unknown.stderr) == (1, True)


def test_draining_worker_finishes_a_reply_that_no_peer_has_room_for(launch):
    cluster = launch.serve(decode_workers=2, max_num_seqs=1, prefill_workers=0)
    with closing(cluster.client.stream("Hi", **ENDLESS)) as other:
        next(other)
        full = busy_decode(cluster)["id"]
        (drained,) = [worker for worker in cluster.workers("decode") if worker["id"] != full]
        chunks = cluster.client.stream(tokens(50), **LONG_REPLY)
        next(chunks)
        cluster.client.drain(drained["id"])
        *_, last = chunks
    assert (last.reply.trace.resumes, last.reply.trace.decode_worker) == (0, drained["id"])


def test_draining_router_turns_unready_then_refuses_then_ends_what_is_left(launch):
    router = launch.router(peers=launch.service("decode"), drain_delay=3, drain_timeout=2)
    router.wait_until_ready()
    with closing(router.connect()) as connection:
        body = {"prompt": "Hi", "stream": True, **ENDLESS}
        connection.request("POST", "/v1/completions", json.dumps(body))
        stream = connection.getresponse()
        with ThreadPoolExecutor(1) as pool:
            events = pool.submit(stream.read)
            router.client.drain(router.worker("router")["id"])
            wait_for(lambda: router.readiness() == 503, "it to turn unready")
            late = router.http("/v1/completions", {"prompt": "Hi"})
            assert (late.status, late.getheader("Connection")) == (200, "close")
            wait_for(lambda: router.http("/v1/completions", {"prompt": "Hi"}).status == 503, "503")
            *_, error, done = events.result().decode().strip().split("\n\n")
    assert json.loads(error.removeprefix("data: "))["error"]["code"] == "unavailable"
    assert done == "data: [DONE]"
    assert router.process.popen.wait(60) == 0
    assert "Traceback" not in router.process.log


@pytest.mark.slow
def test_replacing_every_process_with_new_weights_under_load_fails_no_request(
    launch, program, tmp_path
):
    from tests.tiny_models import save_tiny_llama

    url = launch.redis(program("redis-server"))
    new_model = save_tiny_llama(tmp_path / "new", seed=1, max_position_embeddings=4096)
    roles = ("store", "prefill", "decode", "decode")
    old = [launch.service(role, redis_url=url) for role in roles]
    routers = [launch.router(redis_url=url) for _ in range(2)]
    for router in routers:
        router.wait_until_ready(processes=6)
    spare = launch.router(redis_url=url)
    prompts, options = [tokens(length) for length in (5, 300, 700)], SAMPLED | {"max_tokens": 150}

    def references(router):
        replies = [router.client.generate(prompt, **options) for prompt in prompts]
        return {(r.system_fingerprint, index): bits(r) for index, r in enumerate(replies)}

    expected, replies, stop = references(routers[0]), [], threading.Event()
    client = kvrelay.Client([router.target for router in (*routers, spare)], timeout=120)

    retiring = threading.Event()

    def load(index):
        while not stop.is_set():
            retiring.wait(2)  # a lighter load, while a process starts
            replies.append(
                (index, client.generate(prompts[index], cache_salt=new_salt(), **options))
            )

    def retire(address):
        (status,) = [w for w in spare.workers() if w["address"] == address]
        retiring.set()
        wait_for(lambda: any(w["active_requests"] for w in spare.workers("decode")), "the load")
        os.kill(status["pid"], signal.SIGTERM)
        wait_for(lambda: has_exited(status["pid"]), f"{status['id']} to exit")
        retiring.clear()

    with client, ThreadPoolExecutor(len(prompts)) as pool:
        loads = [pool.submit(load, index) for index in range(len(prompts))]
        try:
            spare.wait_until_ready(processes=7)
            for role, address in zip(roles, old, strict=True):
                new = launch.service(role, new_model, redis_url=url)
                wait_for(lambda: new in [w["address"] for w in spare.workers(role, "ready")], role)  # noqa: B023
                retire(address)
            for router in routers:
                retire(router.target)
        finally:
            stop.set()
    for each in loads:
        each.result()
    expected |= references(spare)
    assert len({fingerprint for fingerprint, _ in expected}) == 2
    assert {(reply.system_fingerprint, index) for index, reply in replies} == set(expected)
    for index, reply in replies:
        assert bits(reply) == expected[reply.system_fingerprint, index]
    spare.wait_until_idle()
    assert not any("Traceback" in log.read_text() for log in launch.folder.glob("*.log"))


@pytest.mark.slow
def test_reply_of_no_set_length_goes_on_with_a_smaller_worker(launch):
    sizes = (200 * TINY_BLOCK_BYTES, 199 * TINY_BLOCK_BYTES)
    ports = [free_port() for _ in sizes]
    router = launch.router(peers=",".join(f"{HOST}:{port}" for port in ports))

    def start(index):
        flags = as_flags(
            served_model_name="tiny", grpc_port=ports[index], kv_cache_memory=sizes[index]
        )
        return launch.start(*KVRELAY, "decode", launch.model, *flags)

    first, options = start(0), SAMPLED | {"max_tokens": None, "logprobs": 0}
    expected = router.wait_until_ready().client.generate("Hi", **options)
    chunks = router.client.stream("Hi", **options)
    next(chunks)
    first.close()
    start(1)
    with ThreadPoolExecutor(1) as pool:
        rest = pool.submit(list, chunks)
        wait_for(lambda: "outgrown" in router.process.log, "it to fill the smaller worker")
        start(0)
        assert bits(rest.result()[-1].reply) == bits(expected)


def test_sigterm_to_every_process_of_serve_lets_a_reply_finish(launch):
    cluster = launch.serve()
    chunks = cluster.client.stream(tokens(100), **LONG_REPLY)
    next(chunks)
    for pid in (*(worker["pid"] for worker in cluster.workers()), cluster.process.popen.pid):
        os.kill(pid, signal.SIGTERM)
    *_, last = chunks
    assert (len(last.reply.token_ids), cluster.process.popen.wait(60)) == (3000, 0)


def test_stopping_router_sends_its_connections_away_but_finishes_their_streams(launch):
    router = launch.router(peers=launch.service("decode"), drain_delay=0).wait_until_ready()
    with closing(router.client.stream("Hi", **ENDLESS)) as chunks:
        next(chunks)
        router.process.popen.terminate()

        def has_stopped_listening():
            with socket.socket() as probe:
                return probe.connect_ex((HOST, int(router.target.rpartition(":")[2]))) != 0

        # gRPC may never answer a call that arrives in the instant that its server begins to stop.
        wait_for(has_stopped_listening, "the router to close its port")

        def must_connect_anew():
            try:
                router.client.tokenize("Hi")
            except kvrelay.UnavailableError as error:
                return "failed to connect" in str(error)

        wait_for(must_connect_anew, "the router to send it away")
        assert router.worker("router")["active_requests"] == 1
