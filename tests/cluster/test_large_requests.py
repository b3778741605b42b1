"""Requests that are large enough to harm the others. benchmarks/large_requests.py times them."""

import json
from contextlib import closing
from pathlib import Path

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvrelay
from kvrelay.v1 import inference_pb2 as pb
from router_svc.preprocess.size_limits import JsonCount
from tests.cluster.harness import TINY_CONTEXT
from tests.cluster.test_clients import answer
from tests.cluster.test_malformed import JSON, code_of

LOGS = "12:00:01 INFO GET /items/3f status=200\n" * 12_000  # 3.6 contexts


def peak_mib(cluster):
    status = Path(f"/proc/{cluster.worker('router')['pid']}/status")
    if not status.exists():
        pytest.skip("needs /proc")
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024


def test_text_that_cannot_fit_is_refused_before_all_of_it_is_tokenized(cluster):
    chat, problem = [{"role": "user", "content": LOGS}], f"characters exceeds .* {TINY_CONTEXT:,}"
    for route, body in (("", {"prompt": LOGS}), ("/chat", {"messages": chat})):
        error = json.loads(cluster.http(f"/v1{route}/completions", body).text)["error"]
        assert (error["code"], "characters" in error["message"]) == (
            "context_length_exceeded",
            True,
        )
    for call in (cluster.client.generate, cluster.client.score):
        for prompt in (LOGS, chat):
            with pytest.raises(kvrelay.ContextLengthError, match=problem):
                call(prompt)


def test_text_that_cannot_fit_can_still_be_counted_and_truncated(cluster):
    tokens = cluster.client.tokenize(LOGS)
    assert len(tokens) == 1 + len(LOGS)
    options = {"truncate_prompt_tokens": 50, "max_tokens": 1, "return_prompt_token_ids": True}
    assert cluster.client.generate(LOGS, **options).prompt_token_ids == tokens[-50:]


@pytest.mark.parametrize(
    ("field", "opening", "entry", "closing_"),
    [
        ("prompt", b"[", b"[],", b"[]]"),
        ("prompt", b"[", b"10,", b"1]"),
        ("stop", b"[", b'"a",', b'"a"]'),
        ("metadata", b"{", b'"a":[0],', b'"a":0}'),
    ],
)
def test_body_of_millions_of_values_is_refused_unparsed(cluster, field, opening, entry, closing_):
    body = b'{"%b":%b}' % (field.encode(), opening + entry * (30_000_000 // len(entry)) + closing_)
    before = peak_mib(cluster)
    with closing(cluster.connect()) as connection:
        connection.request("POST", "/v1/completions", body)
        response = connection.getresponse()
        assert (response.status, b"send fewer" in response.read()) == (413, True)
    assert peak_mib(cluster) - before < 50


def test_signs_within_strings_are_not_counted_as_values(cluster):
    assert answer(cluster, {"prompt": "Hi", "max_tokens": 1, "user": '[{,"\\' * 1_300_000})


def test_values_in_the_arguments_of_earlier_calls_are_counted_together(cluster):
    function = {"name": "f", "arguments": json.dumps({"a": [[]] * 160_000})}
    broken = {"name": "f", "arguments": '{"a'}
    calls = [{"function": each} for each in (broken, function, function)]
    with pytest.raises(kvrelay.InvalidRequestError, match="messages has over 300,000"):
        cluster.client.generate([{"role": "assistant", "tool_calls": calls}])


@settings(max_examples=60)
@given(JSON | st.lists(st.text('\\"[,u', max_size=6)), st.integers(1, 5))
def test_count_does_not_depend_on_how_a_body_arrives(value, size):
    data, whole, chunked = json.dumps(value).encode(), JsonCount(), JsonCount()
    whole.add(data)
    for start in range(0, len(data), size):
        chunked.add(data[start : start + size])
    assert chunked.parsed_bytes == whole.parsed_bytes


@pytest.mark.parametrize(
    ("request_", "problem"),
    [
        ({"messages": [{"parts": [{}] * 1000}]}, "over 300,000 fields"),
        ({"sampling": {"suppress_tokens": [1] * 20_000}}, "over 4,194,304 token ids"),
    ],
)
def test_message_of_too_many_fields_is_refused_unparsed(cluster, request_, problem):
    data = pb.GenerateRequest(**request_).SerializeToString() * 1000
    with grpc.insecure_channel(cluster.target) as channel:
        code, details = code_of(channel, "Generate", data)
    assert (code, problem in details) == ("INVALID_ARGUMENT", True)


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": dict.fromkeys(range(64, 68), 100), "suppress_tokens": [64], "stop": "bb"},
        {"logit_bias": dict.fromkeys(range(64, 68), 100), "stop_token_ids": [66]},
        {"structured_outputs": {"json": {"pattern": "(?!a)", "type": "string"}, "strict": False}},
    ],
)
def test_prompts_of_a_list_share_options_and_reply_as_they_would_alone(cluster, options):
    prompts, body = ["One", "Two", "Two"], options | {"max_tokens": 12, "temperature": 2, "n": 2}
    choices = answer(cluster, body | {"prompt": prompts})["choices"]
    seeds = [choice["kvrelay"]["seed"] for choice in choices[::2]]
    assert len(set(seeds)) == len(prompts)
    alone = [
        choice["text"]
        for prompt, seed in zip(prompts, seeds, strict=True)
        for choice in answer(cluster, body | {"prompt": prompt, "seed": seed})["choices"]
    ]
    assert [choice["text"] for choice in choices] == alone
    assert "logit_bias" not in options or set("".join(alone)) <= set("abcd")


def test_resolved_sampling_has_the_bias_that_a_resume_needs(cluster):
    request = pb.GenerateRequest(prompt="Hi", sampling={"max_tokens": 1, "logit_bias": {5: 1.5}})
    with grpc.insecure_channel(cluster.target) as channel:
        call = channel.unary_stream("/kvrelay.v1.Inference/Generate")
        first, _ = map(pb.GenerateResponse.FromString, call(request.SerializeToString()))
    assert first.resolved.sampling.logit_bias == {5: 1.5}
