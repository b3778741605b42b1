"""OpenAI's Responses API: its objects, its events, and what it refuses."""

import json
from typing import Literal

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from tests.chat_models import CLOCK, WEATHER, check_call
from tests.dialects.site import CHAT, RESPONSES, THINK, calling, outline, post, saying
from tests.dialects.talks import openai_client

TOOLS = [{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)]
LONG = {"max_output_tokens": 500, "seed": 3}


def part_events(name):
    events = ["content_part.added", f"{name}.delta", f"{name}.done", "content_part.done"]
    return ["output_item.added", *events, "output_item.done"]


def test_events_come_in_order_and_build_the_response(router):
    script = saying("Wait." + calling("get_time", '{"a": "é"}') * 2)
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    request = LONG | script | thinking | {"tools": TOOLS}
    events = post(router, RESPONSES, **request, stream=True)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    call = ["function_call_arguments.delta", "function_call_arguments.done"]
    assert [kind.removeprefix("response.") for kind in outline(events)] == [
        *("created", "in_progress", *part_events("reasoning_text"), *part_events("output_text")),
        *["output_item.added", *call, "output_item.done"] * 2,
        "completed",
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    response = events[-1]["response"]
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == (
        response["output"]
    )
    for index, item in enumerate(response["output"]):
        deltas = [event for event in events if event.get("item_id") == item["id"]]
        assert {event["output_index"] for event in deltas} == {index}
        text = item.get("arguments") or item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in deltas) == text
    whole = post(router, RESPONSES, **request)
    assert [item | {"id": 0} for item in whole["output"]] == [
        item | {"id": 0} for item in response["output"]
    ]
    usage = whole["usage"]
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]


def test_reply_that_is_cut_short_is_incomplete(router):
    events = post(router, RESPONSES, **saying("Hello there"), stream=True)
    response = events[-1]["response"]
    assert (events[-1]["type"], response["status"]) == ("response.incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    ((status, text),) = [(i["status"], i["content"][0]["text"]) for i in response["output"]]
    assert (status, text) == ("incomplete", "Hell")


def test_empty_reply_still_has_a_message(router):
    (item,) = post(router, RESPONSES, logit_bias={257: 100})["output"]
    assert (item["type"], item["status"], item["content"][0]["text"]) == (
        "message",
        "completed",
        "",
    )


def test_structured_output_is_parsed_by_the_package(router):
    class Answer(pydantic.BaseModel):
        wet: bool
        unit: Literal["C", "F"]

    with openai_client(router) as api:
        extra = {"seed": 1, "logit_bias": {THINK: -100}}
        reply = api.responses.parse(model="tiny", input="Hi", text_format=Answer, extra_body=extra)
    assert isinstance(reply.output_parsed, Answer)
    assert reply.text.format.schema_["required"] == ["wet", "unit"]


def test_tool_choice_narrows_the_calls_but_not_the_prompt(router):
    def called(choice, seed):
        request = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
        reply = post(
            router, RESPONSES, **LONG | {"seed": seed}, **request, logit_bias={THINK: -100}
        )
        (call,) = reply["output"]
        check_call(call["name"], call["arguments"])
        assert reply["tool_choice"] == choice or choice["type"] == "allowed_tools"
        return call["name"], reply["usage"]["input_tokens"]

    sizes = set()
    for name in ("get_time", "get_weather"):
        named = {"type": "function", "name": name}
        allowed = {"type": "allowed_tools", "mode": "required", "tools": [named]}
        found = {called(choice, seed) for choice in (named, allowed) for seed in (1, 2)}
        assert {each for each, _ in found} == {name}
        sizes |= {size for _, size in found}
    assert len(sizes) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_those_of_a_chat(router, stream):
    request = saying("aé€b") | {"seed": 1, "top_logprobs": 2}
    chat = post(router, "/v1/chat/completions", messages=CHAT, logprobs=True, **request)
    expected = chat["choices"][0]["logprobs"]["content"]
    reply = post(router, RESPONSES, max_output_tokens=50, stream=stream, **request)
    if stream:
        sent = [entry for event in reply if "delta" in event for entry in event["logprobs"]]
        assert sent == expected[: len("aé€b".encode())]
        reply = reply[-1]["response"]
    assert reply["output"][0]["content"][0]["logprobs"] == expected


def test_effort_reaches_the_template_and_tokens_can_be_counted_first(router):
    def count(**fields):
        counted = post(router, f"{RESPONSES}/input_tokens", **fields)["input_tokens"]
        assert counted == post(router, RESPONSES, **fields)["usage"]["input_tokens"]
        return counted

    assert count(reasoning={"effort": "high", "summary": "auto"}) == count() + len("effort: high\n")
    first = post(router, RESPONSES, **saying("Yes"))["id"]
    assert count(previous_response_id=first) == count() + len("assistant:Yes\nuser:Hi\n")


def test_what_cannot_change_a_reply_is_accepted(router):
    idle = {
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "truncation": "disabled",
        "background": False,
        "text": {"format": {"type": "text"}, "verbosity": "medium"},
        "stream_options": {"include_obfuscation": False},
        "metadata": {"run": "7"},
        "user": "me",
    }
    plain, reply = (post(router, RESPONSES, seed=1, **more) for more in ({}, idle))
    assert reply["output"][0]["content"] == plain["output"][0]["content"]
    assert reply["metadata"] == {"run": "7"}


def said(**part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools", "type web_search is not supported"),
        ({"tools": [*TOOLS, {"type": "mcp", "server_label": "a"}]}, "tools", "tools.2: type mcp"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"input": [{"type": "computer_call"}]}, "input", "computer_call"),
        ({"input": said(type="input_file", file_id="f")}, "input", "input_file"),
        ({"input": said(type="input_image", image_url="a.png")}, "input", "must be a data: URL"),
        ({"input": said(type="input_image", file_id="f")}, "input", "file_id is not supported"),
        ({"tool_choice": "any"}, "tool_choice", "must be auto"),
        ({"input": [CHAT[0] | {"tone": "rude"}]}, "input", "tone is not supported"),
        ({"input": [{"id": "msg_1"}]}, "input", "item msg_1 was not found"),
        ({"input": [3]}, "input", "input.0"),
        ({"input": []}, "input", "input is empty"),
        ({"input": CHAT * 10_001}, "input", "input may have at most 10,000"),
        ({"background": True}, "background", "background"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"truncation": "auto"}, "truncation", "disabled"),
        ({"n": 2}, "n", "not supported"),
        ({"max_output_tokens": -1}, "max_output_tokens", "max_output_tokens"),
        ({"max_output_tokens": 1 << 20}, "input", "plus max_output_tokens"),
        ({"reasoning": {"effort": "vast"}}, "reasoning.effort", "must be"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format", ""),
    ],
)
def test_refusal_names_what_is_wrong(router, fields, param, words):
    error = post(router, RESPONSES, 400, **fields)["error"]
    assert error["param"] == param and words in error["message"], json.dumps(error)
