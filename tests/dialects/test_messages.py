"""Anthropic's Messages API: its objects, its events, and what it refuses."""

import json
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import RawMessageStreamEvent

from tests.chat_models import WEATHER
from tests.dialects.site import (
    CHAT,
    CONTEXT,
    MESSAGES,
    SHORT_CONTEXT,
    THINK,
    calling,
    outline,
    post,
    saying,
)
from tests.dialects.talks import anthropic_client

TOOL = {"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}
ASK = {"model": "tiny", "messages": CHAT, "max_tokens": 500}
THINKS = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


@pytest.fixture
def api(router):
    with anthropic_client(router) as client:
        yield client


def both_ways(api, extra_body, **request):
    """The message, which must be the same if the package puts it together from a stream."""
    request = ASK | request | {"extra_body": extra_body | {"seed": 3}}
    whole = api.messages.create(**request)
    with api.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    fields = {"include": {"content", "stop_reason", "stop_sequence"}, "exclude_none": True}
    assert streamed.model_dump(**fields) == whole.model_dump(**fields)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def prompt_of(router, path=MESSAGES, **fields):
    reply = post(router, path, **{"max_tokens": 1} | fields, return_token_ids=True)
    places = (reply, reply["kvrelay"], *reply.get("choices", ()))
    return next(filter(None, (place.get("prompt_token_ids") for place in places)))


def test_events_come_in_order(router):
    script = saying("Wait." + calling("get_weather", '{"city": "é"}'))
    events = post(router, MESSAGES, **ASK | script | THINKS, tools=[TOOL], seed=3, stream=True)
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert outline(events) == ["message_start", *block * 3, "message_delta", "message_stop"]
    assert outline(
        [event["delta"] for event in events if "index" in event and "delta" in event]
    ) == [*("thinking_delta", "signature_delta", "text_delta", "input_json_delta")]
    starts = [(e["index"], e["content_block"]["type"]) for e in events if "content_block" in e]
    assert starts == [(0, "thinking"), (1, "text"), (2, "tool_use")]
    first, last = events[0]["message"]["usage"], events[-2]["usage"]
    assert first["input_tokens"] == last["input_tokens"] + last["cache_read_input_tokens"] > 0
    assert events[-2]["delta"]["stop_reason"] == "tool_use"


def test_stop_reason_says_what_ended_the_reply(api):
    def ending(**request):
        message = both_ways(api, saying("one, two; three"), **request)
        return message.content[0].text, message.stop_reason, message.stop_sequence

    assert ending() == ("one, two; three", "end_turn", None)
    assert ending(max_tokens=3) == ("one", "max_tokens", None)
    assert ending(stop_sequences=["x", "; t"]) == ("one, two", "stop_sequence", "; t")


@pytest.mark.parametrize(
    ("arguments", "max_tokens", "expected"),
    [
        ('{"city": "Bern", "unit": "C"}', 500, {"city": "Bern", "unit": "C"}),
        ('{"city": "Bern", "unit": "C"}', 80, {"city": "Bern"}),
        ("{city: Bern}", 500, {"arguments": "{city: Bern}"}),
    ],
)
def test_input_is_an_object_whatever_the_model_writes(api, arguments, max_tokens, expected):
    script = saying("Wait." + calling("get_weather", arguments))
    assert both_ways(api, script, tools=[TOOL], max_tokens=max_tokens).content[1].input == expected


def test_input_is_streamed_as_it_is_written_if_the_tool_asks(router):
    script = saying("Wait." + calling("get_weather", '{"city": "Bern"}'))

    def pieces(**more):
        events = post(router, MESSAGES, **ASK, **script, tools=[TOOL | more], stream=True)
        return list(filter(None, (event.get("delta", {}).get("partial_json") for event in events)))

    assert pieces() == ['{"city": "Bern"}']
    assert pieces(eager_input_streaming=True) == list('{"city": "Bern"}')


def test_named_tool_is_called_once(api):
    choice = {"type": "tool", "name": "get_weather", "disable_parallel_tool_use": True}
    tools = [{"name": "other", "input_schema": {"type": "object"}}, TOOL]
    message = both_ways(api, {"logit_bias": {THINK: -100}}, tools=tools, tool_choice=choice)
    (call,) = message.content
    assert (call.name, list(call.input)) == ("get_weather", ["city", "unit"])


@pytest.mark.parametrize("stream", [False, True])
def test_the_packages_tool_runner_sends_each_turn_its_whole_conversation(api, stream):
    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """Gets the weather."""
        return "Fog."

    script = saying(calling("get_weather", '{"city": "a"}'))
    runner = api.beta.messages.tool_runner(
        **ASK, tools=[get_weather], max_iterations=4, stream=stream, extra_body=script
    )
    usages = [(turn.get_final_message() if stream else turn).usage for turn in runner]
    prompts = [usage.input_tokens + usage.cache_read_input_tokens for usage in usages]
    assert len(prompts) == 4 and prompts == sorted(set(prompts))


def test_the_packages_thread_gives_the_replies_of_a_whole_conversation(api):
    options = {"model": "tiny", "max_tokens": 4, "extra_body": {"seed": 3}}
    thread, messages = api.beta.messages.thread(**options), []
    for _ in range(3):
        wanted = api.messages.create(messages=(messages := [*messages, *CHAT]), **options)
        found = thread.send(*CHAT)
        assert found.content[0].text == wanted.content[0].text
        assert found.usage.cache_read_input_tokens + found.usage.input_tokens == (
            wanted.usage.cache_read_input_tokens + wanted.usage.input_tokens
        )
        messages.append(wanted.to_param())


def test_fields_that_cannot_change_a_reply_are_ignored(router):
    idle = {"mcp_servers": [], "server_timeout_minutes": 5, "thread": {"type": "create"}}
    assert prompt_of(router, **idle) == prompt_of(router)


def test_structured_output_is_parsed_by_the_package(api):
    class Answer(pydantic.BaseModel):
        wet: bool
        unit: Literal["C", "F"]

    extra = {"seed": 1, "logit_bias": {THINK: -100}}
    reply = api.messages.parse(**ASK, output_format=Answer, extra_body=extra)
    assert isinstance(reply.parsed_output, Answer)


def test_final_assistant_message_is_continued(router):
    begun = [*CHAT, {"role": "assistant", "content": "Well,"}]
    prompt = prompt_of(router, messages=begun)
    assert prompt == prompt_of(router, "/v1/completions", prompt="user:Hi\nassistant:Well,")
    empty = [*CHAT, {"role": "assistant", "content": []}]
    assert prompt_of(router, messages=empty) == prompt_of(router) == prompt[: -len("Well,")]


def test_request_like_claude_codes_is_the_chat_that_it_means(router, api):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}

    def text(words):
        return {"type": "text", "text": words, **cached}

    use = {"type": "tool_use", "id": "toolu_1", "name": "get_weather", "input": {"city": "Bern"}}
    failed = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("No")]}
    notes = {"type": "document", "title": "N", "source": {"type": "text", "data": "Notes"}}
    thought = {"type": "thinking", "thinking": "Hm", "signature": "abc"}
    hidden = {"type": "redacted_thinking", "data": "abc"}
    request = {
        "system": [text("x-anthropic-billing-header: cch=1;"), text("You are"), text("brief.")],
        "messages": [
            {"role": "user", "content": [notes, text("Hi")]},
            {"role": "assistant", "content": [thought, hidden, text("Wait."), use]},
            {"role": "user", "content": [text("Go on"), failed | {"is_error": True} | cached]},
            {"role": "system", "content": "Hurry."},
        ],
        "tools": [TOOL | cached | {"defer_loading": True}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    call = {"id": "toolu_1", "function": {"name": "get_weather", "arguments": '{"city":"Bern"}'}}
    chat = [
        {"role": "system", "content": "You are\nbrief."},
        {"role": "user", "content": "N\nNotes\nHi"},
        {"role": "assistant", "reasoning": "Hm", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "toolu_1", "content": "Error: No"},
        {"role": "user", "content": "Go on"},
        {"role": "system", "content": "Hurry."},
    ]
    options = {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": True}}
    expected = prompt_of(router, "/v1/chat/completions", messages=chat, tools=[WEATHER], **options)
    beta = {"model": "tiny", "betas": ["interleaved-thinking-2025-05-14"], **request}
    reply = api.beta.messages.create(
        **beta, max_tokens=1, metadata={"user_id": "a"}, extra_body={"return_token_ids": True}
    )
    assert reply.kvrelay["prompt_token_ids"] == expected
    assert api.beta.messages.count_tokens(**beta).input_tokens == len(expected)


def test_max_tokens_beyond_the_context_is_held_to_it(site):
    short = {"max_tokens": 2 * CONTEXT, "ignore_eos": True, "system": "a" * (SHORT_CONTEXT - 40)}
    reply = post(site.other, MESSAGES, **short)
    assert reply["stop_reason"] == "model_context_window_exceeded"
    assert sum(n for n in reply["usage"].values() if isinstance(n, int)) == SHORT_CONTEXT
    assert post(site.router, MESSAGES, max_tokens=2 * CONTEXT, **saying("Yes"))["content"] == [
        {"type": "text", "text": "Yes"}
    ]
    error = post(site.router, MESSAGES, 400, system="a" * CONTEXT)["error"]
    assert error["message"].startswith("prompt is too long: ")


def test_models_are_listed_in_anthropics_shape(api):
    assert [(m.id, m.type, m.max_input_tokens) for m in api.models.list()] == [
        ("tiny", "model", CONTEXT)
    ]
    assert api.models.retrieve("tiny").display_name == "tiny"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        api.models.retrieve("claude")


def said(role="user", **block):
    return [{"role": role, "content": [block]}]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "w"}]}, "type web_search_20250305 is"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"messages": said("assistant", type="server_tool_use")}, "server_tool_use"),
        ({"messages": said(type="document", source={"type": "base64"})}, "type base64 is not"),
        ({"messages": said(type="image", source={"type": "url", "url": "a"})}, "a data: URL"),
        ({"messages": said(type="tool_use", id="a", name="b", input={})}, "role assistant"),
        ({"messages": []}, "messages is empty"),
        ({"messages": CHAT * 10_001}, "at most 10,000"),
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ({"tool_choice": {"type": "any"}}, "there are no tools"),
    ],
)
def test_refusal_names_what_is_wrong(router, fields, words):
    error = post(router, MESSAGES, 400, **fields)["error"]
    assert error["type"] == "invalid_request_error" and words in error["message"], json.dumps(error)
