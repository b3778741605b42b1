"""What ordinary clients send and expect, beyond the plainest request."""

import json
import re
import socket
from contextlib import closing
from http.client import HTTPResponse

import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import kvrelay
from tests.chat_models import WEATHER, tool
from tests.cluster.harness import HOST, free_port, run

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "seed": 1}
COMPLETION = {"prompt": "Hi", "max_tokens": 4, "seed": 1}
H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}


def answer(cluster, body):
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    response = cluster.http(route, body)
    assert response.status == 200, response.text
    if not body.get("stream"):
        return json.loads(response.text)
    return [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n")[:-2]]


def test_offer_to_upgrade_is_declined_and_the_request_served(cluster):
    expected, data = answer(cluster, COMPLETION)["choices"], json.dumps(COMPLETION).encode()
    with closing(cluster.connect()) as connection:
        for body in (data, iter([data[:9], data[9:]]), data + b" " * 300_000):
            connection.request("POST", "/v1/completions", body, H2C)
            assert json.load(connection.getresponse())["choices"] == expected
        connection.request("GET", "/health", headers=H2C)
        assert connection.getresponse().status == 200
    # The head and the body in one packet, from a client that will not use the connection again.
    head = b"POST /v1/completions HTTP/1.1\r\nConnection: close, Upgrade\r\nUpgrade: h2c\r\n"
    with socket.create_connection((HOST, cluster.port), 60) as link:
        link.sendall(head + b"Content-Length: %d\r\n\r\n%b" % (len(data), data))
        with HTTPResponse(link) as response:
            response.begin()
            assert json.load(response)["choices"] == expected


@pytest.fixture
def dead_proxy(monkeypatch):
    for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy", "grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", f"http://{HOST}:{free_port()}")


@pytest.mark.parametrize("host", [HOST, "localhost", "dns:///LocalHost", f"ipv4:{HOST}"])
def test_loopback_never_goes_through_a_proxy(cluster, dead_proxy, host):
    with kvrelay.Client(cluster.target.replace(HOST, host), timeout=20) as client:
        assert client.tokenize("Hi") == cluster.client.tokenize("Hi")


def test_command_line_reaches_loopback_despite_a_proxy(cluster, dead_proxy):
    result = run("status", "--target", cluster.target)
    assert result.returncode == 0, result.stderr


def test_spare_slashes_do_not_change_a_route(cluster):
    for path in ("/v1/models/", "//v1/models", "/v1//models//?limit=1"):
        assert cluster.http(path).text == cluster.http("/v1/models").text
    assert json.loads(cluster.http("/v1/models/tiny/").text)["id"] == "tiny"
    assert cluster.http("/v1//completions/", COMPLETION).status == 200
    assert cluster.http("/health/").status == 200
    assert cluster.http("/v1/models/other/").status == 404


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "string", "maxLength": 2, "pattern": r"^(?!\.)[a-z.]+$"},
        {"type": "string", "maxLength": 2, "pattern": r"^[a-z[\]]+$"},
        {"type": "object", "maxProperties": 0, "patternProperties": {"a": {}, "b": {}}},
    ],
)
def test_pattern_that_cannot_be_enforced_is_let_pass_and_the_rest_is_held(cluster, odd):
    fields = {
        "odd": odd,
        "pattern": {"type": "string", "pattern": "^[0-9]{3}$"},
        "const": {"const": {"pattern": "("}},
    }
    loose, strict = (tool("f", each, **fields) for each in (False, True))
    ask = {"tool_choice": "required", "parallel_tool_calls": False, "seed": 1}
    (call,) = cluster.client.generate(CHAT["messages"], tools=[loose], **ask).tool_calls
    form = {"json": loose["function"]["parameters"], "strict": False}
    for text in (call.arguments, cluster.client.generate("Hi", structured_outputs=form).text):
        written = json.loads(text)
        assert re.fullmatch("[0-9]{3}", written["pattern"])
        assert (len(written["odd"]) <= 2, written["const"]) == (True, {"pattern": "("})
    with pytest.raises(kvrelay.InvalidRequestError, match="tools cannot be enforced"):
        cluster.client.generate(CHAT["messages"], tools=[strict], **ask)


def test_field_that_asks_for_what_is_done_anyway_is_accepted(cluster):
    for fields in (
        {"reasoning_effort": "none"},
        {"reasoning_effort": "medium", "verbosity": "medium", "function_call": "none"},
    ):
        for body in (CHAT, COMPLETION):
            assert answer(cluster, body | fields)["choices"] == answer(cluster, body)["choices"]
    newer = {"prompt": "Hi", "max_completion_tokens": 4, "seed": 1}
    assert answer(cluster, newer)["choices"] == answer(cluster, COMPLETION)["choices"]
    forms = ({"type": "json_schema", "json_schema": {"name": "any"}}, {"type": "json_object"})
    unnamed, any_object = (answer(cluster, CHAT | {"response_format": form}) for form in forms)
    assert unnamed["choices"] == any_object["choices"]


def test_replies_fit_the_openai_packages_types_strictly(cluster):
    Model.model_validate_json(cluster.http("/v1/models/tiny").text, strict=True)
    Completion.model_validate(answer(cluster, COMPLETION | {"logprobs": 2}), strict=True)
    calling = {"tools": [WEATHER], "tool_choice": "required", "max_tokens": 60}
    for body in (CHAT, CHAT | calling, CHAT | {"logprobs": True, "top_logprobs": 2}):
        whole = ChatCompletion.model_validate(answer(cluster, body), strict=True)
        streamed = answer(cluster, body | {"stream": True, "stream_options": {"include_usage": 1}})
        *events, last = (ChatCompletionChunk.model_validate(e, strict=True) for e in streamed)
        # The package lets these be left out, but OpenAI's schema requires them.
        assert "refusal" in whole.choices[0].message.model_fields_set
        assert all("usage" in event.model_fields_set and not event.usage for event in events)
        assert last.usage.total_tokens == whole.usage.total_tokens
    for reply in (whole, *events):
        assert "refusal" in reply.choices[0].logprobs.model_fields_set
    assert not any("usage" in event for event in answer(cluster, CHAT | {"stream": True}))
