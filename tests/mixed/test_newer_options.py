"""A worker of the last release ignores options that it does not know, so it must not get them."""

import os
import signal

import pytest

import kvrelay
from tests.cluster.harness import HOST, SAMPLED, at_once, bits, free_port, new_salt, wait_for

RESTRICTED = [{"allowed_token_ids": [64, 65, 66]}, {"bad_words": ["a"], "logit_bias": {64: 100}}]
# The router does these itself, or they change no reply.
FOR_ANY_WORKER = {"priority": -1, "skip_special_tokens": False}


def test_restricted_request_goes_only_to_a_worker_that_obeys_it(launch, commands):
    old, new = (launch.service("decode", command=commands[version]) for version in ("old", "new"))
    cluster = launch.router(peers=f"{old},{new}", routing="round-robin", queue_timeout=2)
    cluster.wait_until_ready(processes=3)
    workers = {worker["address"]: worker for worker in cluster.workers("decode")}

    def generate(options):
        return cluster.client.generate("Hi", cache_salt=new_salt(), **SAMPLED | options)

    replies = [generate(FOR_ANY_WORKER) for _ in range(4)]
    assert {reply.trace.decode_worker for reply in replies} == {w["id"] for w in workers.values()}
    assert all(bits(reply) == bits(replies[0]) for reply in replies)
    replies = at_once(generate, RESTRICTED * 3)
    assert {reply.trace.decode_worker for reply in replies} == {workers[new]["id"]}
    assert set(replies[0].text) <= set("abc") and "a" not in replies[1].text

    endless = cluster.client.stream("Hi", max_tokens=100_000, **RESTRICTED[0])
    next(endless)
    os.kill(workers[new]["pid"], signal.SIGKILL)
    wait_for(lambda: len(cluster.workers("decode", "ready")) == 1, "the worker's loss")
    with pytest.raises(kvrelay.UnavailableError, match="too old for allowed_token_ids"):
        generate(RESTRICTED[1])
    with pytest.raises(kvrelay.UnavailableError, match="too old for allowed_token_ids"):
        for chunk in endless:
            assert chunk.text in "abc"
    assert generate({}).trace.decode_worker == workers[old]["id"]


def test_old_worker_gives_receipts_but_neither_processed_logprobs_nor_a_replay(launch, commands):
    old, new = launch.service("decode", command=commands["old"]), f"{HOST}:{(port := free_port())}"
    cluster = launch.router(peers=f"{old},{new}", routing="round-robin", queue_timeout=2)
    client, processed = cluster.wait_until_ready().client, {"logprobs_mode": "processed_logprobs"}
    reply = client.generate("Hi", return_receipt=True, **SAMPLED)
    for call in (
        lambda: client.generate("Hi", **SAMPLED, **processed),
        lambda: client.score("Hi", **processed),
        lambda: client.verify(reply),
    ):
        with pytest.raises(kvrelay.UnavailableError, match=r"too old for .*processed logprobs"):
            call()

    launch.service("decode", grpc_port=port)
    cluster.wait_until_ready(processes=3)
    result = client.verify(reply)
    assert (result.reproduced, result.same_worker) == (True, False)
    replies = [client.generate("Hi", **SAMPLED, **processed) for _ in range(4)]
    assert {own.trace.decode_worker for own in replies} == {result.worker}
