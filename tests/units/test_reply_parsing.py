"""Reasoning, answer and tool calls come out the same however the text is cut."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay._messages import join_tool_calls
from kvrelay.v1.inference_pb2 import GenerateResponse
from router_svc.output.parsing import ReplyParser
from router_svc.preprocess.chat.formats import HERMES, LLAMA, MISTRAL, MISTRAL_BY_NAME, Thinking
from router_svc.preprocess.chat.prompt import ReplyFormat
from router_svc.preprocess.chat.tools import Tool, ToolUse

TOOLS = [Tool(name, "", None, False) for name in ("f", "g.h")]
MAY_THINK, THINKING = Thinking("<think>", "</think>"), Thinking("<think>", "</think>", True)
TRICKY = '{"q": "a } \\" ] </tool_call> \\\\", "n": [1, {"m": null}], "é": "😀"}'
F, G = f'{{"name": "f", "arguments": {TRICKY}}}', '{"name":"g.h","arguments":{}}'
BOTH = [("f", TRICKY), ("g.h", "{}")]


def messages(pieces, form=None, thinking=None, parallel=True):
    reply_format = ReplyFormat(ToolUse(TOOLS, TOOLS, False, parallel), form, thinking)
    parser, responses = ReplyParser(reply_format, lambda index: f"id{index}"), []
    for count, piece in enumerate(pieces, 1):
        responses.append(GenerateResponse())
        parser.add(piece, responses[-1], last=count == len(pieces))
        if parser.is_done:
            break
    return responses


def parts(pieces, *args, **kwargs):
    responses = messages(pieces, *args, **kwargs)
    calls = join_tool_calls(piece for each in responses for piece in each.tool_calls)
    assert [(call.index, call.id) for call in calls] == [(i, f"id{i}") for i in range(len(calls))]
    return (
        "".join(each.reasoning for each in responses),
        "".join(each.text for each in responses),
        [(call.name, call.arguments) for call in calls],
    )


def every_cut(text):
    yield from ([text], [*text, ""])
    yield from ([text[:at], text[at:]] for at in range(len(text)))


@pytest.mark.parametrize(
    ("form", "text", "answer", "calls"),
    [
        (HERMES, f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n", "", BOTH),
        (HERMES, f"Let me see.\n\n<tool_call>{F}</tool_call>", "Let me see.", BOTH[:1]),
        (HERMES, f"<tool_call>{F}", "", BOTH[:1]),
        (HERMES, f'<tool_call>{{"arguments": {TRICKY}, "name": "f"}}</tool_call>', "", BOTH[:1]),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [("f", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "b', "", [("f", '{"a": "b')]),
        (HERMES, f"<tool_call>oops <tool_call>{G}</tool_call>", "<tool_call>oops", BOTH[1:]),
        (LLAMA, F.replace("arguments", "parameters"), "", BOTH[:1]),
        (LLAMA, f"<|python_tag|>{F}; {G}", "", BOTH),
        (LLAMA, '\n{"type": "function", "name": "f", "parameters": {}}', "", [("f", "{}")]),
        (MISTRAL, f"[TOOL_CALLS] [{F}, {G}]", "", BOTH),
        (MISTRAL, f'One moment.[TOOL_CALLS][{F[:-1]}, "id": "abc"}}]', "One moment.", BOTH[:1]),
        (MISTRAL_BY_NAME, f"[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g.h[ARGS]{{}}", "", BOTH),
        (MISTRAL_BY_NAME, "[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{}", "", [("f", "{}")]),
    ],
)
def test_calls_are_found(form, text, answer, calls):
    for pieces in every_cut(text):
        assert parts(pieces, form) == ("", answer, calls)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, " a < b, <tool_cal and space \n"),
        (HERMES, 'x \n<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>'),
        (HERMES, '<tool_call>{"name": "\\ud800", "arguments": {}}'),
        (HERMES, '<tool_call>{"name": "f'),
        (LLAMA, ' {"name": "Ada", "age": 36}'),
        (LLAMA, '{"name": "f"}'),
        (LLAMA, f"For example: {F}"),
        (MISTRAL, "[TOOL_CALLS] []"),
        (MISTRAL_BY_NAME, "[TOOL_CALLS]f is a tool"),
    ],
)
def test_what_is_not_a_call_is_the_answer_untouched(form, text):
    for pieces in every_cut(text):
        assert parts(pieces, form) == ("", text, [])


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "answer"),
    [
        (MAY_THINK, "\n<think>\nIs 1 < 2?\n</think>\n\nYes.\n", "Is 1 < 2?", "Yes.\n"),
        (MAY_THINK, "<think>\n\n</think>\n\n Yes </think>", "", " Yes </think>"),
        (MAY_THINK, " <thin air <think>", "", " <thin air <think>"),
        (THINKING, "Hm.</think>Yes", "Hm.", "Yes"),
        (THINKING, "Cut short </thi", "Cut short </thi", ""),
    ],
)
def test_reasoning_is_kept_apart(thinking, text, reasoning, answer):
    for pieces in every_cut(text):
        assert parts(pieces, None, thinking) == (reasoning, answer, [])


def test_call_that_is_only_thought_of_is_not_made():
    thought = f"<tool_call>{F}</tool_call>"
    text = f"{thought}</think><tool_call>{G}</tool_call>"
    assert parts([text], HERMES, THINKING) == (thought, "", BOTH[1:])


def test_reply_ends_with_its_first_call_if_calls_are_not_parallel():
    for pieces in every_cut(f"[TOOL_CALLS] [{F}, {G}]"):
        assert parts(pieces, MISTRAL, parallel=False) == ("", "", BOTH[:1])


def test_arguments_and_answers_are_streamed_as_they_come():
    head, *rest = messages(['<tool_call>{"name": "f", "arguments": {', '"a"', ": 1", "}}"], HERMES)
    assert (head.tool_calls[0].name, head.tool_calls[0].arguments) == ("f", "{")
    assert [each.tool_calls[0].arguments for each in rest] == ['"a"', ": 1", "}"]
    assert messages(['{"age": ', "36}"], LLAMA)[0].text == '{"age":'


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<think>"),
    *("</think>", '"name"', '"arguments"', '"id"', '"f"', '{"name": "f", "arguments": ', G),
    *'{}[]":,;\\ \nf<1',
]


@given(
    fragments=st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=25),
    form=st.sampled_from([HERMES, LLAMA, MISTRAL, MISTRAL_BY_NAME]),
    thinking=st.sampled_from([None, MAY_THINK, THINKING]),
    parallel=st.booleans(),
)
def test_any_text_has_the_same_parts_whole_or_streamed(fragments, form, thinking, parallel):
    text = "".join(fragments)
    whole = parts([text], form, thinking, parallel)
    assert parts(fragments, form, thinking, parallel) == whole
    assert parts(list(text), form, thinking, parallel) == whole
