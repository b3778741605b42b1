"""Processes that stop making progress without dying, and requests that kill them."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvrelay
from tests.cluster.disturbances import (
    LONG_PROMPT,
    breakable,
    frozen,
    has_exited,
    reply_despite,
    sabotage,
    undisturbed_bits,
)
from tests.cluster.harness import SAMPLED, bits, new_salt, tokens, wait_for
from tests.cluster.sabotage.sitecustomize import POISON


@pytest.fixture(scope="module")
def shared_spare(module_launch):
    return module_launch.serve(decode_workers=2, env=breakable("loop hangs"))


@pytest.fixture
def spare(shared_spare):
    yield shared_spare.wait_until_ready(processes=5)
    shared_spare.wait_until_ready(processes=5).wait_until_idle()
    assert "Traceback" not in shared_spare.process.log


def test_reply_moves_off_a_frozen_worker_which_serves_again_when_it_thaws(spare):
    stopped = []

    def freeze(worker):
        stopped.append(worker["pid"])
        os.kill(worker["pid"], signal.SIGSTOP)

    try:
        worker, trace = reply_despite(spare, freeze)
        # A hedge has finished the reply, and keepalive finds the frozen worker only later.
        lost = wait_for(lambda: spare.workers(state="lost"), "the loss")
        assert [own["id"] for own in lost] == [worker["id"]]
    finally:
        for pid in stopped:
            os.kill(pid, signal.SIGCONT)
    assert (trace.resumes, trace.fallbacks) == (1, 0)
    wait_for(lambda: worker["id"] in [w["id"] for w in spare.workers(state="ready")], "the thaw")


def test_decode_computes_the_prompt_when_prefill_is_frozen(spare):
    prompt = tokens(500)
    expected = spare.client.generate(prompt, cache_salt=new_salt(), **SAMPLED)
    with frozen(spare.worker("prefill")):
        reply = spare.client.generate(prompt, **SAMPLED)
    assert (bits(reply), reply.trace.fallbacks) == (bits(expected), 1)


@pytest.fixture(scope="module")
def long_prompt_bits(shared_spare):
    return undisturbed_bits(shared_spare, LONG_PROMPT, SAMPLED)


@pytest.mark.parametrize(
    "role", [pytest.param("prefill", marks=pytest.mark.slow), "store", "decode"]
)
def test_process_whose_event_loop_hangs_is_routed_around(spare, long_prompt_bits, role):
    before = spare.counters("store")["pulled_bytes"]
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(spare.client.generate, LONG_PROMPT, cache_salt=new_salt(), **SAMPLED)
        wait_for(lambda: spare.counters("store")["pulled_bytes"] > before, "the transfer")
        (hung,) = [worker for worker in spare.workers(role) if worker["active_requests"]]
        os.kill(hung["pid"], signal.SIGUSR1)
        try:
            reply = pending.result()
        finally:
            os.kill(hung["pid"], signal.SIGKILL)
    assert bits(reply) == long_prompt_bits
    assert reply.trace.fallbacks + reply.trace.resumes >= 1
    assert f"{hung['id']} at {hung['address']}: it has said nothing" in spare.process.log


@pytest.mark.parametrize(
    "fault", ["engine hangs", pytest.param("engine dies", marks=pytest.mark.slow)]
)
def test_worker_whose_engine_fails_gives_up_its_replies_and_is_restarted(launch, fault):
    cluster = launch.serve(prefill_workers=0, watchdog_timeout=2, env=breakable(fault))
    worker, trace = reply_despite(cluster, lambda worker: sabotage(cluster, worker))
    assert (trace.resumes, has_exited(worker["pid"])) == (1, True)
    cluster.wait_until_idle()


def test_long_step_is_not_taken_for_a_freeze(launch):
    slow = breakable("layers are slow")
    cluster = launch.serve(prefill_workers=0, store_nodes=0, watchdog_timeout=2.5, env=slow)
    sabotage(cluster, cluster.worker("decode"))
    # Three layers of a second each, in the prompt's step and in each of the reply's.
    assert cluster.client.generate(tokens(100), max_tokens=3).trace.decode_ms > 2 * 2400
    cluster.assert_untroubled()


def test_request_that_kills_three_workers_is_failed_for_good(launch):
    poisoned = breakable("poison kills")
    cluster = launch.serve(prefill_workers=0, store_nodes=0, decode_workers=4, env=poisoned)
    workers = cluster.workers("decode")
    sabotage(cluster, *workers)
    with pytest.raises(kvrelay.ServerError, match="3 workers in a row") as failure:
        cluster.client.generate(POISON)
    assert not failure.value.retryable
    assert cluster.counters("router")["resumes"] == 2
    assert cluster.client.generate("Hi", max_tokens=2).finish_reason


@pytest.mark.slow
def test_serve_replaces_a_process_that_stays_frozen(launch):
    cluster = launch.serve(prefill_workers=0, store_nodes=0, watchdog_timeout=1)
    old = cluster.worker("decode")
    os.kill(old["pid"], signal.SIGSTOP)
    assert cluster.client.generate("Hi", max_tokens=1).trace.decode_worker != old["id"]
    assert has_exited(old["pid"])
