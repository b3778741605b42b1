"""A process dies in the middle of a request."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import kvrelay
from tests.cluster.disturbances import LONG_PROMPT, undisturbed_bits
from tests.cluster.harness import (
    HOST,
    KVRELAY,
    SAMPLED,
    as_flags,
    bits,
    free_port,
    new_salt,
    tokens,
    wait_for,
)

PROMPT = tokens(200, seed=1)
LONG_REPLY = SAMPLED | {"max_tokens": 2000, "logprobs": 0}


@pytest.fixture(scope="module")
def shared_victim(module_launch, program):
    program("redis-server")
    return module_launch.serve(redis_url=None)


@pytest.fixture
def victim(shared_victim):
    """`serve` must make it whole again after each test."""
    yield shared_victim.wait_until_ready(processes=4)
    shared_victim.wait_until_ready(processes=4).wait_until_idle()
    wait_for(lambda: shared_victim.status()["index"] == "redis", "Redis")
    trace = shared_victim.client.generate(tokens(300), max_tokens=1).trace
    assert (trace.pulled_tokens, trace.fallbacks) == (288, 0)
    assert "Traceback" not in shared_victim.process.log


@pytest.fixture(scope="module")
def long_reply_bits(shared_victim):
    return undisturbed_bits(shared_victim, PROMPT, LONG_REPLY)


@pytest.fixture(scope="module")
def long_prompt_bits(shared_victim):
    return undisturbed_bits(shared_victim, LONG_PROMPT, SAMPLED)


def kill_in_mid_reply(cluster, pid, expected_bits):
    chunks = cluster.client.stream(PROMPT, cache_salt=new_salt(), **LONG_REPLY)
    for number, chunk in enumerate(chunks):
        if number == 100:
            os.kill(pid, signal.SIGKILL)
        reply = chunk.reply
    assert bits(reply) == expected_bits
    return reply


@pytest.mark.parametrize("role", ["decode", "router"])
def test_reply_is_unchanged_when_its_carrier_is_killed(victim, long_reply_bits, role):
    killed = victim.worker(role)
    reply = kill_in_mid_reply(victim, killed["pid"], long_reply_bits)
    assert reply.trace.resumes >= 1
    assert reply.usage.cached_tokens == {"decode": 0, "router": None}[role]
    successor = victim.worker(role)
    assert successor["address"] == killed["address"]
    assert successor["id"] != killed["id"]


def test_reply_is_unchanged_when_redis_is_killed(victim, long_reply_bits):
    children = psutil.Process(victim.process.popen.pid).children()
    (redis,) = [child for child in children if child.name().startswith(("redis", "valkey"))]
    trace = kill_in_mid_reply(victim, redis.pid, long_reply_bits).trace
    assert (trace.fallbacks, trace.resumes) == (0, 0)
    wait_for(lambda: "redis was killed" in victim.process.log, "the restart")


def test_decode_worker_that_is_lost_once_prefill_has_begun_leaves_nothing_pinned(
    victim, long_prompt_bits
):
    killed = victim.worker("decode")
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(victim.client.generate, LONG_PROMPT, cache_salt=new_salt(), **SAMPLED)
        wait_for(lambda: victim.worker("prefill")["active_requests"], "prefill")
        os.kill(killed["pid"], signal.SIGKILL)
        wait_for(lambda: not victim.worker("store")["pinned_blocks"], "the hold to end")
        assert (bits(pending.result()), pending.result().trace.resumes) == (long_prompt_bits, 1)


@pytest.mark.parametrize("role", ["prefill", "store"])
def test_reply_is_unchanged_when_the_handoff_is_cut(victim, long_prompt_bits, role):
    killed = victim.worker(role)
    before, fallbacks = victim.counters("store")["pulled_bytes"], victim.fallbacks()
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(victim.client.generate, LONG_PROMPT, cache_salt=new_salt(), **SAMPLED)
        wait_for(lambda: victim.counters("store")["pulled_bytes"] > before, "the transfer")
        os.kill(killed["pid"], signal.SIGKILL)
        assert bits(pending.result()) == long_prompt_bits
    assert pending.result().usage.cached_tokens == 0
    assert f"fallbacks.{role}_lost" in victim.fallbacks() - fallbacks


def test_queued_request_outlives_its_router_though_the_other_was_down_at_first(launch, cluster):
    first, port = launch.router(peers=f"{HOST}:{free_port()}", queue_timeout=120), free_port()
    wait_for(first.readiness, "the first router")
    with kvrelay.Client([first.target, f"{HOST}:{port}"]) as client, ThreadPoolExecutor() as pool:
        # Routers are taken in turn, so one of these begins with the router that is down.
        replies = [pool.submit(client.generate, "Hi", **SAMPLED) for _ in range(2)]
        wait_for(lambda: first.worker("router")["active_requests"] == 2, "both to queue")
        flags = as_flags(port=free_port(), grpc_port=port, peers=launch.service("decode"))
        second = launch.start(*KVRELAY, "router", launch.model, "--served-model-name=tiny", *flags)
        wait_for(lambda: re.search(r"decode-\S+ at \S+ is ready", second.log), "the second router")
        time.sleep(1.5)  # the longest that gRPC waits before it dials again
        first.process.close()
        expected = bits(cluster.client.generate("Hi", **SAMPLED))
        assert [bits(reply.result()) for reply in replies] == [expected] * 2
