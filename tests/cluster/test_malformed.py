"""No request, however wrong, gets a 500 or an UNKNOWN, hangs, or harms the cluster."""

import json
from functools import cache

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import given, settings
from hypothesis import strategies as st

from common.api.openai.requests import ChatBody, CompletionBody
from kvrelay.v1 import inference_pb2 as pb
from tests.chat_models import CLOCK, WEATHER

CHAT = [{"role": "user", "content": "Hi"}]
CALL = {"id": "a", "type": "function", "function": {"name": "get_time", "arguments": "{}"}}
SCHEMA = WEATHER["function"]["parameters"]
SAMPLING = {"n": 2, "min_tokens": 1, "logit_bias": {"5": 1.5}, "stop": ["x"], "seed": 1}
# Each has valid values, so that a change to one reaches as deep as it can.
BODIES = [
    ("/v1/completions", {"prompt": "Hi", **SAMPLING}),
    ("/v1/completions", {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 1, "stream": True}),
    ("/v1/completions", {"prompt": "Hi", "structured_outputs": {"choice": ["a", "b"]}}),
    ("/v1/chat/completions", {"messages": CHAT, "structured_outputs": {"regex": "a+"}}),
    (
        "/v1/chat/completions",
        {
            "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
            "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
            "stream": True,
            "stream_options": {"include_usage": True},
        },
    ),
    (
        "/v1/chat/completions",
        {
            "messages": [*CHAT, {"role": "assistant", "tool_calls": [CALL]}],
            "tools": [WEATHER, CLOCK],
            "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
            "chat_template_kwargs": {"a": 1},
        },
    ),
]
FIELDS = sorted({*ChatBody.model_fields, *CompletionBody.model_fields, "best_of", "user", ""})
WORDS = st.sampled_from(
    [
        *("role", "content", "type", "text", "function", "name", "parameters", "tool_calls"),
        *("json", "regex", "choice", "json_object", "$ref", "#", "enum", "object", "required"),
        *("auto", "none", "assistant", "tool", "{}", '{"a": 1}', "5", "[", "(", "\\", "/", ""),
    ]
)
TEXT = WORDS | st.text(max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(-2, 300) | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)


def paths(value, path=()):
    inner = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, each in inner:
        yield (*path, key)
        yield from paths(each, (*path, key))


@st.composite
def changed_bodies(draw):
    route, valid = draw(st.sampled_from(BODIES))
    body = place = json.loads(json.dumps(valid))
    *way, last = draw(st.sampled_from(list(paths(body))))
    for key in way:
        place = place[key]
    if draw(st.booleans()):
        place[last] = draw(JSON)
    else:
        body |= draw(st.dictionaries(st.sampled_from(FIELDS), JSON, min_size=1, max_size=2))
    # Only so that a valid reply is short.
    for name in ("max_tokens", "max_completion_tokens"):
        if type(body.get(name)) is int:
            body[name] = min(body[name], 3)
    return route, body | ({"max_tokens": 2} if body.get("max_tokens") is None else {})


@settings(max_examples=800)
@given(changed_bodies())
def test_no_body_gives_a_500(cluster, changed):
    response = cluster.http(*changed)
    assert response.status in (200, 400, 404), response.text
    assert '"server_error"' not in response.text


def values(field):
    if field.message_type and field.message_type.GetOptions().map_entry:
        return st.dictionaries(st.integers(-1, 300), st.floats(), max_size=2)
    if field.message_type:
        one = some_fields(field.message_type)
    else:
        one = {
            FieldDescriptor.CPPTYPE_STRING: st.binary() if field.type == field.TYPE_BYTES else TEXT,
            FieldDescriptor.CPPTYPE_BOOL: st.booleans(),
            FieldDescriptor.CPPTYPE_DOUBLE: st.floats() | st.floats(0, 1),
        }.get(field.cpp_type, st.integers(-2, 4) | st.integers(-(2**31), 2**31 - 1))
    return st.lists(one, max_size=2) if field.is_repeated else one


@cache
def some_fields(descriptor):
    pairs = st.one_of(st.tuples(st.just(field.name), values(field)) for field in descriptor.fields)
    return st.lists(pairs, max_size=3).map(dict)


@st.composite
def changed_messages(draw):
    method = draw(st.sampled_from(["Generate", "Score", "Tokenize"]))
    kind = getattr(pb, f"{method}Request")
    valid = draw(st.sampled_from([{"prompt": "Hi"}, {"messages": CHAT}]))
    request = kind(**valid | draw(some_fields(kind.DESCRIPTOR)))
    if method == "Generate":  # only so that a valid reply is short
        request.sampling.max_tokens = min(request.sampling.max_tokens, 3) or 2
    data = request.SerializeToString()
    # Bytes that no protobuf library would have written. They come first, so max_tokens stands.
    return method, draw(st.just(b"") | st.just(b"") | st.binary(max_size=6)) + data


@pytest.fixture(scope="module")
def channel(shared_cluster):
    with grpc.insecure_channel(shared_cluster.target) as opened:
        yield opened


def code_of(channel, method, data):
    call = channel.unary_stream(f"/kvrelay.v1.Inference/{method}")(data, timeout=60)
    try:
        assert list(call)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    return "OK", ""


@settings(max_examples=800)
@given(changed_messages())
def test_no_message_gives_an_unknown_or_internal_error(cluster, channel, changed):
    code, details = code_of(channel, *changed)
    began_elsewhere = code == "UNAVAILABLE" and "began with another tokenizer" in details
    assert code in ("OK", "INVALID_ARGUMENT", "NOT_FOUND") or began_elsewhere, (code, details)


@pytest.mark.parametrize("method", ["Generate", "Score", "Tokenize"])
@pytest.mark.parametrize("data", [b"\x0a\x01\xff", b"\x0a\x7f"], ids=["not-utf-8", "cut-short"])
def test_message_that_cannot_be_parsed_is_an_invalid_argument(cluster, channel, method, data):
    assert code_of(channel, method, data)[0] == "INVALID_ARGUMENT"
