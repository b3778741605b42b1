"""The OpenAI routes, through the openai package and by hand."""

import json
import socket
from contextlib import closing

import openai
import pydantic
import pytest

from tests.chat_models import WEATHER, check_call
from tests.cluster.harness import (
    HOST,
    REAL_MODEL,
    SAMPLED,
    TINY_CONTEXT,
    as_flags,
    run,
    tokens,
    wait_for,
)

CHAT = [{"role": "user", "content": "Hi"}]
CHOICES = {"model": "tiny", "max_tokens": 24, "temperature": 0.9, "seed": 7}
EXTRA = {"extra_body": {"ignore_eos": True, "return_token_ids": True}}
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
VALID = {"/v1/completions": {"prompt": "Hi"}, "/v1/chat/completions": {"messages": CHAT}}

# The package deprecates its completions call, which servers still have to answer.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def openai_client(cluster):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{cluster.url}/v1", api_key="unused", max_retries=0, http_client=http
    )


@pytest.fixture
def api(cluster):
    with openai_client(cluster) as client:
        yield client


def test_models_are_listed(api):
    assert [(m.id, m.max_model_len) for m in api.models.list()] == [("tiny", TINY_CONTEXT)]
    assert api.models.retrieve("tiny").id == "tiny"


def test_completion_is_the_grpc_reply_with_usage_and_trace(api, cluster):
    prompt = tokens(200)
    cold, cached = (
        api.completions.create(prompt=prompt, logprobs=3, **CHOICES, **EXTRA) for _ in "12"
    )
    expected, (choice,) = cluster.client.generate(prompt, **SAMPLED), cold.choices
    assert (choice.text, choice.token_ids) == (expected.text, expected.token_ids)
    assert choice.logprobs.token_logprobs == [entry.logprob for entry in expected.logprobs]
    assert (choice.finish_reason, cold.object) == ("length", "text_completion")
    assert cold.system_fingerprint == expected.system_fingerprint
    assert (cold.usage.prompt_tokens, cold.usage.total_tokens) == (200, 224)
    assert [r.usage.prompt_tokens_details.cached_tokens for r in (cold, cached)] == [0, 192]
    facts = {"seed": 7, "reproducible": True, "pulled_tokens": 192, "fallbacks": 0, "resumes": 0}
    assert cold.kvrelay.items() >= facts.items()
    assert cold.kvrelay["prefill_worker"] == cluster.worker("prefill")["id"]
    assert cached.kvrelay["prefill_worker"] is None


def test_completion_stream_has_one_event_for_each_token(api, cluster):
    *events, last = api.completions.create(prompt="Hi", **CHOICES, **EXTRA, **WITH_USAGE)
    expected = cluster.client.generate("Hi", **SAMPLED)
    choices = [event.choices[0] for event in events]
    assert [choice.token_ids for choice in choices] == [[token] for token in expected.token_ids]
    assert "".join(choice.text for choice in choices) == expected.text
    assert [choice.finish_reason for choice in choices] == [None] * 23 + ["length"]
    assert (last.choices, last.usage.completion_tokens, last.kvrelay["seed"]) == ([], 24, 7)


def test_chat_is_the_grpc_reply_whole_or_streamed(api, cluster):
    request = {"messages": CHAT, "logprobs": True, "top_logprobs": 3, **CHOICES, **EXTRA}
    expected = cluster.client.generate(CHAT, **SAMPLED)
    (choice,) = api.chat.completions.create(**request).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    for entry, own in zip(choice.logprobs.content, expected.logprobs, strict=True):
        assert (entry.token, bytes(entry.bytes)) == (own.token, own.token_bytes)
        assert entry.logprob == own.logprob
        assert [top.logprob for top in entry.top_logprobs] == [top.logprob for top in own.top]
    deltas = [e.choices[0].delta for e in api.chat.completions.create(stream=True, **request)]
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * 23
    assert "".join(delta.content for delta in deltas) == expected.text


def test_chat_takes_back_its_own_message_and_text_parts(api):
    first = api.chat.completions.create(messages=CHAT, **CHOICES).choices[0].message
    parts = {"role": "user", "content": [{"type": "text", "text": "More"}]}
    as_sent = api.chat.completions.create(messages=[*CHAT, first.model_dump(), parts], **CHOICES)
    plain = [{"role": "assistant", "content": first.content}, {"role": "user", "content": "More"}]
    assert as_sent.choices == api.chat.completions.create(messages=CHAT + plain, **CHOICES).choices


def test_developer_is_system_and_nulls_are_unset(api):
    def reply(role, **fields):
        messages = [{"role": role, "content": "Be brief."}, *CHAT]
        return api.chat.completions.create(messages=messages, **CHOICES, **fields).choices

    nulls = dict.fromkeys(("n", "stop", "top_p", "tools", "tool_choice", "logit_bias", "audio"))
    assert reply("developer", user="ada", **nulls) == reply("system") != reply("user")


def test_chat_may_use_the_rest_of_the_context_and_a_completion_16_tokens(api):
    endless = {"model": "tiny", "extra_body": {"min_tokens": 200}, "logit_bias": {257: 100}}
    assert api.chat.completions.create(messages=CHAT, **endless).usage.completion_tokens == 201
    assert api.completions.create(model="tiny", prompt="Hi", **EXTRA).usage.completion_tokens == 16
    short = api.chat.completions.create(
        model="tiny", messages=CHAT, max_completion_tokens=3, **EXTRA
    )
    assert short.usage.completion_tokens == 3


def test_every_sampling_field_means_what_it_does_over_grpc(api, cluster):
    known = {"n": 2, "top_p": 0.9, "frequency_penalty": 1, "presence_penalty": -1, "seed": 7}
    known |= {"logit_bias": {5: 4}, "max_tokens": 60, "temperature": 2}
    extra = {"top_k": 40, "min_p": 0.3, "repetition_penalty": 1.5, "suppress_tokens": [9, 257]}
    body = {"return_token_ids": True, **extra}
    answer = api.completions.create(model="tiny", prompt="Hi", extra_body=body, **known)
    ids, options = [choice.token_ids for choice in answer.choices], known | extra

    def over_grpc(**changes):
        return [
            each.token_ids for each in cluster.client.generate("Hi", **options | changes).choices
        ]

    assert ids == over_grpc()
    for name in options.keys() - {"max_tokens", "suppress_tokens"}:
        assert ids != over_grpc(**{name: None}), name


def test_each_prompt_of_a_list_gets_the_reply_that_it_would_alone(api, cluster):
    prompts = [tokens(length) for length in (300, 1, *[20] * 40)]
    request = {"prompt": prompts, **CHOICES, **EXTRA, "n": 2, "max_tokens": 4}
    whole = api.completions.create(**request)
    *events, last = api.completions.create(**request, **WITH_USAGE)
    replies = cluster.client.generate_many(prompts, n=2, **SAMPLED | {"max_tokens": 4})
    expected = [choice.token_ids for reply in replies for choice in reply.choices]
    assert [(each.index, each.token_ids) for each in whole.choices] == list(enumerate(expected))
    streamed = [[] for _ in expected]
    for event in events:
        streamed[event.choices[0].index] += event.choices[0].token_ids
    assert streamed == expected
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (1101, 336)


def test_unseeded_prompts_of_a_list_each_report_their_own_seed(api):
    reply = api.completions.create(model="tiny", prompt=["Hi", "Hi"], **EXTRA)
    (first, second), seed_of_all = reply.choices, reply.kvrelay["seed"]
    assert seed_of_all is None
    assert first.token_ids != second.token_ids
    again = api.completions.create(model="tiny", prompt="Hi", seed=second.kvrelay["seed"], **EXTRA)
    assert again.choices[0].token_ids == second.token_ids


@pytest.mark.parametrize("stream", [False, True])
def test_bad_prompt_late_in_a_list_is_refused_before_any_is_begun(api, cluster, stream):
    before = cluster.counters("decode")["computed_tokens"]
    with pytest.raises(openai.BadRequestError, match="entry 99 of the list"):
        api.completions.create(prompt=[[1]] * 99 + [[999]], stream=stream, **CHOICES)
    assert cluster.counters("decode")["computed_tokens"] == before


@pytest.mark.parametrize(
    ("limit", "fields"),
    [
        ("8,388,608 tokens", {"prompt": "a" * 70_000, "n": 128, "echo": True, "max_tokens": 0}),
        ("8,388,608 tokens", {"prompt": "a" * 70_000, "n": 128, **EXTRA}),
        ("2,097,152 logprobs", {"prompt": ["a" * 99] * 16, "n": 64, "echo": True, "logprobs": 20}),
        ("2,097,152 logprobs", {"prompt": "a", "n": 128, "max_tokens": 1000, "logprobs": 20}),
    ],
)
def test_reply_too_large_to_hold_is_refused_before_any_work(api, cluster, limit, fields):
    before = [cluster.counters(role)["computed_tokens"] for role in ("prefill", "decode")]
    with pytest.raises(openai.BadRequestError, match=f"at most {limit}.*set stream"):
        api.completions.create(model="tiny", **fields)
    assert [cluster.counters(role)["computed_tokens"] for role in ("prefill", "decode")] == before


def test_reply_too_large_to_hold_can_be_streamed_and_a_long_one_arrives_whole(api):
    request = {"model": "tiny", "prompt": "a", "n": 8, "logprobs": 20}
    with api.completions.create(**request, max_tokens=100_000, stream=True) as stream:
        assert next(stream).choices[0].logprobs.tokens
    request |= {"prompt": "a" * 300, "echo": True, "max_tokens": 0}
    raw = api.completions.with_raw_response.create(**request)
    assert len(raw.content) > 1 << 20
    assert [len(each["logprobs"]["tokens"]) for each in json.loads(raw.content)["choices"]] == [
        301
    ] * 8


def test_prompts_tokens_are_returned_where_vllm_has_them(api, cluster):
    asked, tokenize = {**CHOICES, **EXTRA, "n": 2, "max_tokens": 2}, cluster.client.tokenize
    assert api.chat.completions.create(messages=CHAT, **asked).prompt_token_ids == tokenize(CHAT)
    first, *rest = api.chat.completions.create(messages=CHAT, stream=True, **asked)
    assert first.prompt_token_ids == tokenize(CHAT)
    assert not any(hasattr(event, "prompt_token_ids") for event in rest)
    expected = list(enumerate(map(tokenize, "aabb")))
    whole = api.completions.create(prompt=["a", "b"], **asked).choices
    assert [(each.index, each.prompt_token_ids) for each in whole] == expected
    parts = [e.choices[0] for e in api.completions.create(prompt=["a", "b"], stream=True, **asked)]
    firsts = [each for each in parts if hasattr(each, "prompt_token_ids")]
    assert sorted((each.index, each.prompt_token_ids) for each in firsts) == expected
    assert not hasattr(api.chat.completions.create(messages=CHAT, **CHOICES), "prompt_token_ids")


def test_numbers_and_switches_may_be_written_as_other_tools_write_them(api):
    def choices(**fields):
        return api.completions.create(**CHOICES | {"prompt": [1, 2]} | fields).choices

    assert choices(prompt=[1.0, 2.0], max_tokens=24.0, seed=7.0, logprobs=False) == choices()
    assert choices(logprobs=True) == choices(logprobs=0) != choices()
    with pytest.raises(openai.BadRequestError, match="max_tokens"):
        choices(max_tokens=2.5)


def test_response_format_is_refused_for_what_cannot_be_enforced_only_if_it_is_strict(api):
    def reply(**strictness):
        schema = {"type": "array", "uniqueItems": True, "maxItems": 0}
        form = {"type": "json_schema", "json_schema": {"schema": schema, **strictness}}
        return api.chat.completions.create(model="tiny", messages=CHAT, response_format=form)

    assert json.loads(reply().choices[0].message.content) == []
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        reply(strict=True)


def test_stream_that_fails_midway_raises_the_packages_error(api, cluster):
    _, b = cluster.client.tokenize("b")
    extra = {"structured_outputs": {"regex": "ab"}, "suppress_tokens": [b]}
    with api.completions.create(model="tiny", prompt="Hi", stream=True, extra_body=extra) as stream:
        assert next(stream).choices[0].text == "a"
        with pytest.raises(openai.APIError, match="rules out every token") as raised:
            next(stream)
    assert raised.value.param == "suppress_tokens"


@pytest.mark.parametrize(
    "call",
    [
        lambda api: api.moderations.create(model="tiny", input="Hi"),
        lambda api: api.images.generate(model="tiny", prompt="Hi"),
        lambda api: api.batches.list(),
    ],
)
def test_route_that_we_lack_says_so(api, call):
    with pytest.raises(openai.NotFoundError, match="kvrelay has no route"):
        call(api)


@pytest.mark.parametrize("stream", [False, True])
def test_refusals_are_the_packages_typed_errors(api, stream):
    def refusal(kind, **fields):
        with pytest.raises(kind) as raised:
            api.completions.create(**{"model": "tiny", "prompt": "Hi", "stream": stream} | fields)
        return raised.value

    assert refusal(openai.NotFoundError, model="other").code == "model_not_found"
    assert refusal(openai.BadRequestError, temperature=-1).param == "temperature"
    assert refusal(openai.BadRequestError, n=129).param == "n"
    assert refusal(openai.BadRequestError, n=2, best_of=3).param == "best_of"
    assert refusal(openai.BadRequestError, suffix="end").param == "suffix"
    too_long = refusal(openai.BadRequestError, max_tokens=TINY_CONTEXT)
    assert too_long.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        ("/v1/completions", "prompt", [1, "two"]),
        ("/v1/completions", "prompt", [2**40]),
        ("/v1/completions", "prompt", ["one", 2]),
        ("/v1/completions", "prompt", ["one", ""]),
        ("/v1/completions", "prompt", ["one"] * 2049),
        ("/v1/completions", "logit_bias", {"five": 1}),
        ("/v1/completions", "max_tokens", 0),
        ("/v1/completions", "tools", [WEATHER]),
        ("/v1/chat/completions", "echo", True),
        ("/v1/chat/completions", "reasoning_effort", "high"),
        ("/v1/chat/completions", "functions", [WEATHER["function"]]),
        ("/v1/chat/completions", "tools", [{"type": "custom", "custom": {"name": "f"}}]),
        ("/v1/chat/completions", "tools", [WEATHER] * 2),
        ("/v1/chat/completions", "tools", [WEATHER] * 513),
        ("/v1/chat/completions", "tool_choice", "required"),
        ("/v1/chat/completions", "tool_choice", {"type": "function", "function": {"name": "f"}}),
        ("/v1/chat/completions", "response_format", {"type": "json_schema"}),
        (
            "/v1/chat/completions",
            "response_format",
            {"type": "json_schema", "json_schema": {"schema": {"type": 1}}},
        ),
        ("/v1/chat/completions", "chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
        ("/v1/chat/completions", "messages", [{"role": "user", "contnet": "Hi"}]),
        ("/v1/completions", "temprature", 1),
        ("/v1/chat/completions", "max_completion_tokens", 0),
        ("/v1/chat/completions", "top_logprobs", 21),
        ("/v1/chat/completions", "messages", [{"role": "user", "content": [{"type": "image"}]}]),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_refusal_names_the_field_as_the_client_wrote_it(cluster, route, field, value):
    body = VALID[route] | {"logprobs": True if "chat" in route else 0, field: value}
    response = cluster.http(route, body)
    error = json.loads(response.text)["error"]
    assert (response.status, error["param"]) == (400, field)
    assert error["message"].startswith(field)


def test_request_id_is_accepted_returned_and_logged(cluster):
    given = cluster.http("/v1/completions", {"prompt": "Hi"}, {"X-Request-Id": "ticket-42"})
    assert given.getheader("X-Request-Id") == "ticket-42"
    wait_for(lambda: "request ticket-42" in cluster.process.log, "the log line")
    made_up = [cluster.http("/v1/completions", {}).getheader("X-Request-Id") for _ in "12"]
    assert all(made_up) and made_up[0] != made_up[1]
    assert cluster.http("/health", headers={"X-Request-Id": "x" * 300}).status == 400


def test_stream_is_server_sent_events(cluster):
    body = {"prompt": "Hi", "max_tokens": 3, "ignore_eos": True, "stream": True}
    response = cluster.http("/v1/completions", body)
    assert response.getheader("Content-Type") == "text/event-stream"
    assert response.text.split("\n\n")[3:] == ["data: [DONE]", ""]


@pytest.mark.parametrize("route", VALID)
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff\xfe",
        b'{"prompt": "\\ud800"}',
        b'{"seed": NaN}',
        b"[" * 9999,
    ],
    ids=lambda body: ascii(body[:20]),
)
def test_malformed_body_is_a_400(cluster, route, body):
    response = cluster.http(route, body)
    assert response.status == 400
    assert json.loads(response.text)["error"]["type"] == "invalid_request_error"


def test_oversized_body_is_refused_before_it_is_sent(cluster):
    with closing(cluster.connect()) as connection:
        connection.request("POST", "/v1/completions", b"{", {"Content-Length": str(33 << 20)})
        assert connection.getresponse().status == 413


def test_client_that_leaves_in_mid_body_harms_nobody(cluster):
    with socket.create_connection((HOST, cluster.port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
    assert cluster.http("/v1/completions", {"prompt": "Hi"}).status == 200


def test_unknown_route_and_method_are_json_errors(cluster):
    for path, status in (("/v1/nothing", 404), ("/v1/models/%ff", 404), ("/v1/completions", 405)):
        response = cluster.http(path)
        assert (response.status, "error" in json.loads(response.text)) == (status, True)


def test_cluster_route_describes_every_process(cluster):
    workers = cluster.workers()
    assert [w["role"] for w in workers] == ["router", "prefill", "decode", "store"]
    assert {w["state"] for w in workers} == {"ready"}
    assert cluster.worker("decode")["backend"] == "native"
    assert cluster.worker("decode")["isa"] in ("avx2", "avx512", "neon", "portable")


def test_real_model_answers_a_question(real_cluster):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with openai_client(real_cluster) as api:
        assert api.models.retrieve(REAL_MODEL).id == REAL_MODEL
        reply = api.chat.completions.create(
            model=REAL_MODEL, messages=question, temperature=0, max_tokens=20
        )
    assert "Paris" in reply.choices[0].message.content


def test_real_model_fills_a_pydantic_class_and_calls_a_tool(real_cluster):
    class Capital(pydantic.BaseModel):
        city: str
        is_in_europe: bool

    ask = {"model": REAL_MODEL, "temperature": 0, "max_tokens": 60}
    with openai_client(real_cluster) as api:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = api.chat.completions.parse(messages=question, response_format=Capital, **ask)
        assert reply.choices[0].message.parsed.city == "Paris"
        question = [{"role": "user", "content": "What is the weather in Paris?"}]
        reply = api.chat.completions.create(
            messages=question,
            tools=[WEATHER],
            tool_choice="required",
            parallel_tool_calls=False,
            **ask,
        )
    (call,) = reply.choices[0].message.tool_calls
    check_call(call.function.name, call.function.arguments)
    assert "Paris" in call.function.arguments


def test_characters_that_span_tokens_are_streamed_whole(real_cluster):
    phrase = " 你好世界 🦀"
    body = {"prompt": phrase * 8, "temperature": 0, "max_tokens": 30, "stream": True}
    events = real_cluster.http("/v1/completions", body).text.split("\n\n")[:-2]
    pieces = [json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events]
    assert "" in pieces
    assert "".join(pieces).startswith(phrase)
    assert "\ufffd" not in "".join(pieces)


def test_bench_measures_a_real_cluster(real_cluster, tmp_path):
    result = tmp_path / "result.json"
    load = as_flags(num_prompts=4, random_prefix_len=96, random_input_len=16, random_output_len=4)
    targets = as_flags(request_rate=4, ttft_target_ms=100_000, itl_target_ms=100_000)
    done = run(
        "bench", *load, *targets, "--base-url", real_cluster.url, "--result-filename", result
    )
    assert done.returncode == 0, done.stderr
    (measured,) = json.loads(result.read_text())["runs"]
    assert (measured["attainment"], measured["fallbacks"], measured["short_replies"]) == (1, 0, 0)
    assert measured["cache_hit_rate"] > 0
    assert result.with_suffix(".png").exists()
