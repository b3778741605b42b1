"""The dialects' routes have the keys, limits, overload and cancellation that a chat has."""

import json
from contextlib import ExitStack, closing

import anthropic
import openai
import pytest

import kvrelay
from tests.cluster.harness import new_salt, wait_for
from tests.dialects.site import (
    BODIES,
    CHAT,
    MESSAGES,
    RESPONSES,
    events_in,
    key,
    keyed_router,
    post,
)
from tests.dialects.talks import anthropic_client, openai_client

ENDLESS = {
    RESPONSES: BODIES[RESPONSES] | {"max_output_tokens": 60_000, "ignore_eos": True},
    MESSAGES: BODIES[MESSAGES] | {"max_tokens": 60_000, "ignore_eos": True},
}


def assert_error(path, response, status, openai_code, anthropic_type):
    body = json.loads(response.text)
    assert response.status == status, body
    if path.startswith(MESSAGES):
        assert (body["type"], body["error"]["type"]) == ("error", anthropic_type)
        assert body["request_id"] == response.headers["request-id"]
    else:
        assert (list(body), body["error"]["code"]) == (["error"], openai_code)


def begun(router, path, body, request_id=""):
    """A request whose client leaves when the connection is closed."""
    connection = router.connect()
    connection.request(
        "POST", path, json.dumps(body), key("sk-acme") | {"X-Request-Id": request_id}
    )
    return closing(connection)


@pytest.mark.parametrize("path", BODIES)
def test_route_needs_a_key_in_either_header(router, path):
    for headers in ({}, key("sk-wrong"), {"x-api-key": "sk-wrong"}):
        response = router.http(path, BODIES[path], headers=headers)
        assert_error(path, response, 401, "invalid_api_key", "authentication_error")
    for headers in ({"x-api-key": "sk-acme"}, key("sk-acme") | {"x-api-key": "unused"}):
        assert router.http(path, BODIES[path], headers=headers).status == 200


@pytest.mark.parametrize("path", BODIES)
def test_each_failure_has_the_dialects_shape(router, path):
    def send(body=BODIES[path], to=path, **options):
        return router.http(to, body, **options)

    assert_error(path, send(b"{"), 400, None, "invalid_request_error")
    other_model = send(BODIES[path] | {"model": "other"})
    assert_error(path, other_model, 404, "model_not_found", "not_found_error")
    assert_error(path, send(to=f"{path}/a/b"), 404, "unknown_url", "not_found_error")
    assert_error(path, send(method="PUT"), 405, "unknown_url", "invalid_request_error")
    too_large = send(b"{}", headers=key("sk-acme") | {"Content-Length": str(33 << 20)})
    assert_error(path, too_large, 413, "request_too_large", "request_too_large")


def test_tenants_share_no_cache_but_dialects_do(router):
    def cached(secret, path):
        system = {"instructions" if path == RESPONSES else "system": "Be brief. " * 5}
        response = router.http(path, BODIES[path] | system | salt, headers=key(secret))
        usage = json.loads(response.text)["usage"]
        return usage.get("cache_read_input_tokens", usage.get("input_tokens_details"))

    salt = {"cache_salt": new_salt()}
    assert cached("sk-acme", RESPONSES)["cached_tokens"] == 0
    assert (cached("sk-bolt", MESSAGES), cached("sk-acme", MESSAGES)) == (0, 64)


def test_corpus_is_used_as_in_a_chat_and_only_by_its_tenant(router):
    with kvrelay.Client(router.target, api_key="sk-root", timeout=120) as client:
        client.corpus.add("notes", [{"id": "greeting", "text": "Hi is a greeting."}])
    asked = {"corpus": "notes", "return_token_ids": True}
    chat = post(router, "/v1/chat/completions", messages=CHAT, max_tokens=1, **asked)
    assert [source["id"] for source in chat["kvrelay"]["sources"]] == ["greeting"]
    for path in ENDLESS:
        own = post(router, path, **asked)["kvrelay"]
        assert own["sources"] == chat["kvrelay"]["sources"]
        assert own["prompt_token_ids"] == chat["prompt_token_ids"]
        response = router.http(path, BODIES[path] | asked, headers=key("sk-bolt"))
        assert_error(path, response, 404, "corpus_not_found", "not_found_error")


def with_each_value_replaced(value):
    """By a mark, which stands for some JSON text."""
    yield "MARK"
    if isinstance(value, dict):
        for name, item in value.items():
            yield from (value | {name: other} for other in with_each_value_replaced(item))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            others = with_each_value_replaced(item)
            yield from ([*value[:at], other, *value[at + 1 :]] for other in others)


FORMAT = {"type": "json_schema", "schema": {}}
FULL = {
    RESPONSES: {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            {"type": "function_call", "call_id": "a", "name": "a", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "a"},
        ],
        "tools": [{"type": "function", "name": "a", "parameters": {}}],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "a"}]},
        "text": {"format": FORMAT},
        "previous_response_id": None,
        "metadata": {"a": "a"},
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "a", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "is_error": True}],
            },
        ],
        "tools": [{"name": "a", "input_schema": {}, "input_examples": [{}]}],
        "tool_choice": {"type": "tool", "name": "a"},
        "output_config": {"format": FORMAT},
        "max_tokens": 1,
    },
}


@pytest.mark.parametrize("path", FULL)
def test_no_wrong_value_is_an_internal_error(router, path):
    """The model is not served, so each request is translated whole, and none is run."""
    deep = ['{"a":' * depth + "1" + "}" * depth for depth in (300, 1000)]
    statuses = set()
    for body in with_each_value_replaced(FULL[path]):
        text = json.dumps(body if body == "MARK" else body | {"model": "other"})
        for value in ("null", "-1", '"b"', "[[]]", '{"type": []}', *deep):
            statuses.add(router.http(path, text.replace('"MARK"', value).encode()).status)
    assert statuses == {400, 404}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ENDLESS)
def test_work_ends_when_the_client_leaves(router, path, stream):
    def cancelled():
        records = json.loads(router.http("/kvrelay/v1/requests").text)["requests"]
        return (request_id, "cancelled") in [(r["request_id"], r["outcome"]) for r in records]

    with begun(router, path, ENDLESS[path] | {"stream": stream}, request_id := new_salt()):
        wait_for(lambda: router.worker("decode")["active_requests"], "the reply")
    wait_for(cancelled, "the record")
    router.wait_until_idle()


def test_full_queue_refuses_each_route(site):
    def is_full():
        # A router also counts a request that it is still reading, but that has no tokens yet.
        return any(router["queued_tokens"] for router in site.other.workers("router"))

    def queued():
        return site.other.worker("decode")["queued_requests"] + is_full()

    with ExitStack() as held:
        for path, body in ENDLESS.items():
            connection = held.enter_context(begun(site.router, path, body | {"stream": True}))
            held.enter_context(connection.getresponse())
        while not is_full():
            before = queued()
            held.enter_context(begun(site.other, MESSAGES, BODIES[MESSAGES]))
            wait_for(lambda: queued() > before, "a longer queue")  # noqa: B023
        for path, body in BODIES.items():
            response = site.other.http(path, body, headers=key("sk-acme"))
            assert_error(path, response, 429, "overloaded", "rate_limit_error")
            assert response.headers["Retry-After"] == "1"


def test_stream_that_fails_ends_with_the_dialects_error(site):
    """This router has no Redis, and so also shows that one is not needed to go on from a reply."""
    peers = site.router.worker("decode")["address"]
    lone = keyed_router(site.launch, peers=peers, drain_timeout=0, drain_delay=0).wait_until_ready()
    first = post(lone, RESPONSES)
    assert post(lone, RESPONSES, previous_response_id=first["id"])["status"] == "incomplete"
    options = {"model": "tiny", "stream": True, "extra_body": {"ignore_eos": True}}
    with openai_client(lone) as gpt, anthropic_client(lone) as claude:
        raw = gpt.responses.with_raw_response.create(input="Hi", **options).http_response
        events = claude.messages.create(messages=CHAT, max_tokens=60_000, **options)
        lone.process.popen.terminate()
        with pytest.raises(anthropic.APIStatusError, match="router stopped") as failure:
            list(events)
        assert failure.value.body["error"]["type"] == "overloaded_error"
        *earlier, error, failed = events_in(raw.read().decode())
        with pytest.raises(openai.APIError, match="router stopped"):
            list(openai.Stream(cast_to=object, response=raw, client=gpt))
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert (error["sequence_number"], failed["sequence_number"]) == (len(earlier), len(earlier) + 1)
    response = failed["response"]
    assert (response["status"], response["error"]["code"]) == ("failed", "server_error")
    lone.process.popen.wait(60)
