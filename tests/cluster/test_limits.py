"""Clients that leave, and requests that do not fit."""

import json
import shutil
from contextlib import closing, contextmanager

import grpc
import pytest

import kvrelay
from kvrelay.v1.inference_pb2 import GenerateRequest, Sampling
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from tests.cluster.harness import ENDLESS, TINY_BLOCK_BYTES, tokens, wait_for

LONG_PROMPT = 100_000


@contextmanager
def over_grpc(cluster, prompt, **sampling):
    with grpc.insecure_channel(cluster.target) as channel:
        request = GenerateRequest(prompt_token_ids=prompt, sampling=Sampling(**sampling))
        call = InferenceStub(channel).Generate(request)
        yield
        call.cancel()


@contextmanager
def over_http(cluster, prompt, **fields):
    with closing(cluster.connect()) as connection:
        connection.request("POST", "/v1/completions", json.dumps({"prompt": prompt, **fields}))
        yield


def over_http_stream(cluster, prompt, **fields):
    return over_http(cluster, prompt, stream=True, **fields)


ways = pytest.mark.parametrize("waiting", [over_grpc, over_http, over_http_stream])


@pytest.fixture(scope="module")
def one_at_a_time(module_launch):
    return module_launch.serve(max_num_seqs=1, queue_timeout=3, roles="fixed")


@ways
def test_client_that_leaves_the_queue_costs_no_prefill(one_at_a_time, waiting):
    cluster = one_at_a_time
    with closing(cluster.client.stream("Hi", **ENDLESS)) as ahead:
        next(ahead)
        with waiting(cluster, tokens(500), max_tokens=1):
            wait_for(lambda: cluster.worker("decode")["queued_requests"], "it to queue")
        wait_for(lambda: not cluster.worker("decode")["queued_requests"], "it to leave")
    cluster.assert_untroubled()
    assert not cluster.counters("prefill")["computed_tokens"]


def test_request_that_finds_no_room_in_time_is_refused_as_overload(one_at_a_time):
    with closing(one_at_a_time.client.stream("Hi", **ENDLESS)) as ahead:
        next(ahead)
        response = one_at_a_time.http("/v1/completions", {"prompt": tokens(500), "stream": True})
        assert (response.status, response.getheader("Retry-After")) == (429, "1")
        assert one_at_a_time.readiness() == 200
    one_at_a_time.assert_untroubled()


@pytest.fixture(scope="module")
def fixed_roles(module_launch):
    """A decode worker has room for one long prompt. With adaptive roles, a status that still counts
    the last one would send the next request whole to the prefill worker, and nothing would move."""
    return module_launch.serve(roles="fixed")


@ways
@pytest.mark.parametrize("phase", ["prefill", "transfer"])
def test_prefill_stops_when_its_client_leaves(fixed_roles, waiting, phase):
    cluster = fixed_roles
    computed, pulled = cluster.counters("prefill"), cluster.counters("store")["pulled_bytes"]
    reached = {
        "prefill": lambda: cluster.worker("prefill")["active_requests"],
        "transfer": lambda: cluster.counters("store")["pulled_bytes"] > pulled,
    }
    with waiting(cluster, tokens(LONG_PROMPT), max_tokens=1):
        wait_for(reached[phase], phase)
    cluster.wait_until_idle()
    assert (cluster.counters("prefill") - computed)["computed_tokens"] < LONG_PROMPT // 2
    cluster.assert_untroubled()


@ways
def test_decode_stops_when_its_client_leaves(cluster, waiting):
    before = cluster.counters("decode")

    def computed():
        return (cluster.counters("decode") - before)["computed_tokens"]

    with waiting(cluster, tokens(200), **ENDLESS):
        wait_for(lambda: computed() > 100, "tokens")
    cluster.wait_until_idle()
    assert computed() < ENDLESS["max_tokens"] // 2


def test_request_that_can_never_fit_the_pages_is_refused_with_the_sizes(launch):
    small = launch.serve(kv_cache_memory=8 * TINY_BLOCK_BYTES)
    with pytest.raises(kvrelay.ContextLengthError, match=r"100 .* 29 .*kv-cache-memory.* 128"):
        small.client.generate(tokens(100), max_tokens=29)
    reply = small.client.generate(tokens(100), ignore_eos=True)
    assert (len(reply.token_ids), reply.finish_reason) == (28, "length")
    small.assert_untroubled()


def test_reply_ends_at_the_context_or_at_any_end_of_text_id(launch, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    short = launch.serve(model, max_model_len=64, prefill_workers=0, store_nodes=0)
    reply = short.client.generate(tokens(50), ignore_eos=True)
    assert (len(reply.token_ids), reply.finish_reason) == (14, "length")
    fitted = short.client.generate(tokens(99), truncate_prompt_tokens=-1, max_tokens=4)
    assert fitted.usage.prompt_tokens == 60
    for token, reason in ((5, "stop"), (6, "stop"), (7, "length")):
        others = [other for other in range(258) if other != token]
        assert short.client.generate("Hi", suppress_tokens=others).finish_reason == reason


def test_too_many_messages_are_refused_with_the_limit(cluster):
    messages = [{"role": "user", "content": ""}] * 10_001
    with pytest.raises(kvrelay.InvalidRequestError, match="at most 10,000"):
        cluster.client.generate(messages)
    response = cluster.http("/v1/chat/completions", {"messages": messages})
    assert (response.status, json.loads(response.text)["error"]["param"]) == (400, "messages")
