"""More requests than there is room for, and clients that stall."""

import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import openai
import pytest

import kvrelay
from kvrelay.protocol.channels import Dialer
from kvrelay.v1.cluster_pb2 import DescribeRequest
from kvrelay.v1.cluster_pb2_grpc import WorkerStub
from kvrelay.v1.inference_pb2 import GenerateRequest, Sampling
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from tests.cluster.harness import (
    ENDLESS,
    HOST,
    KVRELAY,
    SAMPLED,
    TINY_BLOCK_BYTES,
    bits,
    free_port,
    new_salt,
    tokens,
    wait_for,
)
from tests.cluster.test_http import CHAT, openai_client

# So many rivals that a reply soon fills every buffer on its way.
BULKY = {"temperature": 1, "seed": 3, "logprobs": 20, "ignore_eos": True}


@pytest.fixture(scope="module")
def shared_narrow(module_launch):
    return module_launch.serve(
        max_num_seqs=1, max_queued_requests=3, client_timeout=6, roles="fixed"
    )


@pytest.fixture
def narrow(shared_narrow):
    yield shared_narrow
    shared_narrow.assert_untroubled()


def queued(cluster):
    return sum(worker["queued_requests"] for worker in cluster.workers())


def test_excess_is_refused_before_any_prefill_and_the_rest_are_served(narrow):
    before = narrow.counters("prefill")
    with ThreadPoolExecutor(7) as pool:
        with closing(narrow.client.stream("Hi", **ENDLESS)) as ahead:
            next(ahead)
            waiting = [
                pool.submit(narrow.client.generate, tokens(200), **SAMPLED) for _ in range(3)
            ]
            wait_for(lambda: queued(narrow) == 3, "the worker's queue")
            for count in range(4, 8):
                waiting.append(pool.submit(narrow.client.generate, tokens(200), **SAMPLED))
                wait_for(lambda: queued(narrow) == count, "the router's queue")  # noqa: B023
            with pytest.raises(kvrelay.OverloadedError, match="3 requests are queued"):
                narrow.client.generate(tokens(200))
            with openai_client(narrow) as api, pytest.raises(openai.RateLimitError) as refusal:
                api.chat.completions.create(model="tiny", messages=CHAT)
            assert refusal.value.response.headers["Retry-After"] == "1"
            assert (narrow.http("/health").status, narrow.readiness()) == (200, 200)
            assert narrow.counters("prefill") == before
        assert [each.result().trace.pulled_tokens for each in waiting] == [192] * 7


def test_request_with_more_parts_than_the_queue_holds_waits_for_its_own(narrow):
    assert len(narrow.client.generate("Hi", n=20, **SAMPLED).choices) == 20
    assert len(narrow.client.generate_many(["Hi"] * 6, n=2, concurrency=2, **SAMPLED)) == 6
    listed = narrow.http("/v1/completions", {"prompt": ["Hi"] * 20})
    assert len(json.loads(listed.text)["choices"]) == 20


def test_one_tenants_flood_does_not_hold_up_another(launch, tmp_path):
    (keys := tmp_path / "keys").write_text("a flood\nb other admin\n")
    peer = launch.service("decode", max_num_seqs=1)
    router = launch.router(peers=peer, api_keys_file=keys)
    wait_for(lambda: router.readiness() == 200, "/ready")
    flood, other = (kvrelay.Client(router.target, api_key=key, timeout=120) for key in "ab")
    finished = []

    def send(client):
        client.generate(tokens(20), max_tokens=200, ignore_eos=True)
        finished.append(client)

    def wait_until_queued(count):
        wait_for(
            lambda: sum(w["queued_requests"] for w in other.status()["workers"]) == count, "all"
        )

    with flood, other, ThreadPoolExecutor(21) as pool:
        with closing(flood.stream("Hi", **ENDLESS)) as ahead:
            next(ahead)
            sent = [pool.submit(send, flood) for _ in range(20)]
            wait_until_queued(20)
            sent.append(pool.submit(send, other))
            wait_until_queued(21)
        for each in sent:
            each.result()
    assert finished.index(other) < 8


def test_short_request_is_served_while_long_ones_wait_for_pages(launch):
    peer = launch.service("decode", kv_cache_memory=6400 * TINY_BLOCK_BYTES)
    cluster = launch.router(peers=peer).wait_until_ready()
    long = GenerateRequest(
        prompt_token_ids=tokens(6400 * 16 - 100), sampling=Sampling(max_tokens=1)
    )
    with (
        closing(cluster.client.stream(tokens(200), **ENDLESS)) as ahead,
        grpc.insecure_channel(cluster.target) as channel,
    ):
        next(ahead)
        calls = [InferenceStub(channel).Generate(long) for _ in range(5)]
        wait_for(lambda: queued(cluster) == len(calls), "the worker's queue and the router's")
        assert cluster.client.generate(tokens(10), **SAMPLED).finish_reason == "length"
        assert queued(cluster) == len(calls) and not any(call.done() for call in calls)
    cluster.assert_untroubled()


def stalled_http(cluster, **fields):
    connection = cluster.connect()
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.sock.settimeout(120)
    connection.sock.connect((HOST, cluster.port))
    body = {"prompt": "Hi", "stream": True, "return_token_ids": True, **BULKY, **fields}
    connection.request("POST", "/v1/completions", json.dumps(body))
    return closing(connection)


def test_client_that_pauses_holds_up_nobody_and_then_gets_its_reply_unchanged(narrow):
    expected = narrow.client.generate("Hi", max_tokens=10_000, cache_salt=new_salt(), **BULKY)
    pauses = narrow.counters("router")["pauses"]
    with stalled_http(narrow, max_tokens=10_000) as connection:
        stream = connection.getresponse()
        wait_for(lambda: narrow.counters("router")["pauses"] > pauses, "the pause")
        wait_for(lambda: not narrow.worker("decode")["pinned_blocks"], "its pages")
        assert narrow.client.generate("Hi", max_tokens=2).finish_reason
        events = [json.loads(line[6:]) for line in stream if line.startswith(b"data: {")]
    choices = [event["choices"][0] for event in events]
    assert [choice["token_ids"][0] for choice in choices] == expected.token_ids
    logprobs = [choice["logprobs"]["token_logprobs"][0] for choice in choices]
    assert logprobs == [entry.logprob for entry in expected.logprobs]


def test_clients_that_stop_reading_are_dropped(narrow):
    request = GenerateRequest(prompt="Hi", sampling=Sampling(max_tokens=100_000, **BULKY))
    small_window = [("grpc.http2.bdp_probe", 0)]
    with (
        grpc.insecure_channel(narrow.target, small_window) as channel,
        stalled_http(narrow, max_tokens=100_000),
    ):
        call = InferenceStub(channel).Generate(request)
        wait_for(lambda: narrow.worker("router")["active_requests"] == 2, "both")
        narrow.wait_until_idle()
        with pytest.raises(grpc.RpcError, match="read nothing for 6 s"):
            list(call)


def test_client_that_never_finishes_its_request_is_dropped(launch):
    router = launch.router(client_timeout=1)
    wait_for(router.readiness, "the router")
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"
    for sent in (b"", head, head + b"Content-Length: 9\r\n\r\n{"):
        with socket.create_connection((HOST, router.port), timeout=60) as connection:
            connection.sendall(sent)
            assert connection.recv(100) == b""
    router.assert_untroubled()


def test_deadline_reaches_the_worker_even_if_the_router_cannot_pass_on_the_end(narrow):
    router, decode = narrow.worker("router"), narrow.worker("decode")
    chunks = narrow.client.stream("Hi", timeout=1, **ENDLESS)
    next(chunks)
    with grpc.insecure_channel(decode["address"]) as channel, closing(chunks):
        describe = WorkerStub(channel).Describe
        os.kill(router["pid"], signal.SIGSTOP)
        try:
            wait_for(lambda: not describe(DescribeRequest()).status.active_requests, "the end")
        finally:
            os.kill(router["pid"], signal.SIGCONT)
    # Had keepalive ended it instead, the connection would have gone too.
    narrow.wait_until_idle()
    assert f"lost {decode['id']}" not in narrow.process.log


def test_reply_that_has_begun_outwaits_the_queue_timeout(launch):
    cluster = launch.serve(decode_workers=2, max_num_seqs=1, queue_timeout=1, prefill_workers=0)
    options = SAMPLED | {"max_tokens": 2000, "logprobs": 0}
    expected = cluster.client.generate("Hi", **options)
    cluster.wait_until_idle()
    with ThreadPoolExecutor(1) as pool:
        with closing(cluster.client.stream("Other", **ENDLESS)) as other:
            next(other)
            (idle,) = [w for w in cluster.workers("decode") if not w["active_requests"]]
            chunks = cluster.client.stream("Hi", **options)
            next(chunks)
            os.kill(idle["pid"], signal.SIGKILL)
            rest = pool.submit(list, chunks)
            wait_for(lambda: queued(cluster), "it to queue on the other worker")
            time.sleep(2)
        assert bits(rest.result()[-1].reply) == bits(expected)


@pytest.mark.slow
def test_stream_that_stays_quiet_is_not_cut_for_its_pings(launch):
    """gRPC ends a connection at the third ping that comes too soon; the SDK's are 5 s apart."""
    router = launch.router(peers=f"{HOST}:{(port := free_port())}", queue_timeout=120)
    wait_for(router.readiness, "the router")
    request = GenerateRequest(prompt="Hi", sampling=Sampling(max_tokens=1))
    with Dialer(None, False).blocking(router.target) as channel:
        call = InferenceStub(channel).Generate(request)
        time.sleep(22)
        launch.start(
            *KVRELAY, "decode", launch.model, "--served-model-name", "tiny", "--grpc-port", port
        )
        assert list(call)[-1].finish_reason


def test_headers_that_never_end_are_refused(narrow):
    with socket.create_connection((HOST, narrow.port), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: " + b"a" * 70_000)
        assert b"400" in connection.recv(100)
