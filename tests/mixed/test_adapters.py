"""A worker of the last release knows no adapters, and must never answer for one as the base."""

import os
import signal

import grpc
import pytest

import kvrelay
from kvrelay.v1.adapters_pb2 import AdapterSource
from kvrelay.v1.scorer_pb2 import ScorerScoreRequest
from kvrelay.v1.scorer_pb2_grpc import ScorerStub
from router_svc.cluster.adapters import Adapter
from router_svc.dispatch.adapter_workers import AdapterWorkers
from tests.cluster.adapter_checks import PROMPT, adapters, ask  # noqa: F401
from tests.cluster.harness import at_once, bits, wait_for


def test_an_old_worker_gets_no_request_for_an_adapter(launch, commands, adapters):  # noqa: F811
    old, new = (launch.service("decode", command=commands[version]) for version in ("old", "new"))
    others = launch.service("prefill", command=commands["old"]), launch.service("store")
    cluster = launch.router(
        peers=",".join((old, new, *others)),
        routing="round-robin",
        queue_timeout=2,
        lora_modules=f"a={adapters / 'a'}",
    ).wait_until_ready(processes=5)
    workers = {worker["address"]: worker for worker in cluster.workers("decode")}
    replies = at_once(lambda _: ask(cluster, "a"), range(4))
    assert {reply.trace.decode_worker for reply in replies} == {workers[new]["id"]}
    assert not any(reply.trace.prefill_worker for reply in replies)
    assert bits(replies[0]) != bits(ask(cluster, "tiny"))
    score = cluster.client.score(PROMPT, replies[0].token_ids, model="a", logprobs=3)
    assert score.logprobs == replies[0].logprobs
    cluster.assert_untroubled()

    def score_on_old(adapter):
        handoff = AdapterWorkers(adapter).handoff(workers[old]["system_fingerprint"], b"")
        request = ScorerScoreRequest(token_ids=[1, 2], first=1, handoff=handoff)
        with grpc.insecure_channel(old) as channel:
            return list(ScorerStub(channel).Score(request))

    assert score_on_old(None)
    with pytest.raises(grpc.RpcError, match="system_fingerprint"):
        score_on_old(Adapter("a", AdapterSource(digest=cluster.status()["adapters"][0]["digest"])))

    os.kill(workers[new]["pid"], signal.SIGKILL)
    wait_for(lambda: len(cluster.workers("decode", "ready")) == 1, "the worker's loss")
    with pytest.raises(kvrelay.UnavailableError, match="too old for adapters"):
        ask(cluster, "a")
    with pytest.raises(kvrelay.UnavailableError, match="too old for adapters"):
        cluster.client.score(PROMPT, model="a")
    assert ask(cluster, "tiny").trace.decode_worker == workers[old]["id"]
