"""How a chat's prompt ends, which of its tools may be called, and how much it reasons."""

from datetime import datetime

import pytest

from common.api.openai.requests import ChatBody
from kvrelay._requests import generate_request, score_request, tokenize_request
from kvrelay.v1.decode_pb2 import Token
from kvrelay.v1.inference_pb2 import Sampling
from router_svc.output.choice import Choice
from router_svc.preprocess.chat.prompt import render_chat
from router_svc.preprocess.request import ResolvedRequest
from tests.chat_families import FAMILIES, QUESTION, RUN, TOOLS, TURNS, Chat, family_template
from tests.chat_models import CLOCK
from tests.units.test_chat import refused

CLOSING = (
    "{# <think> #}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)
OPEN = {"continue_final_message": True}


def begun(text):
    return [*QUESTION, {"role": "assistant", "content": text}]


def read(chat, messages, reply, **options):
    """The reasoning and the text of a reply that is cut short, and its reasoning tokens."""
    form = chat._render(messages, options)[2]
    choice = Choice(ResolvedRequest("", [], Sampling(), b"", form), chat._vocabulary)
    *tokens, last = (Token(id=token) for token in chat.encode(reply))
    last.finish_reason = "length"
    pieces = [choice.message(token) for token in (*tokens, last)]
    reasoning, text = ("".join(getattr(p, part) for p in pieces) for part in ("reasoning", "text"))
    return reasoning, text, choice.reasoning_tokens


def test_prompt_ends_as_asked():
    chat, messages, closed = Chat(CLOSING), begun("It is "), "user: Hi<end>assistant: It is <end>"
    assert chat.prompt(messages) == closed + "assistant: "
    assert chat.prompt(messages, add_generation_prompt=False) == closed
    assert chat.prompt(messages, **OPEN) == closed.removesuffix("<end>")
    assert chat.prompt(messages, **OPEN, add_generation_prompt=False) == chat.prompt(
        messages, **OPEN
    )
    assert chat.prompt(QUESTION, **OPEN) == "user: Hi"


def test_message_that_cannot_be_continued_is_refused():
    chat, call = Chat(CLOSING), {"function": {"name": "get_time"}}
    with refused("continue_final_message", "cannot both be true"):
        chat.prompt(begun("It"), **OPEN, add_generation_prompt=True)
    with refused("continue_final_message", "not in a call"):
        chat.prompt([*QUESTION, {"role": "assistant", "tool_calls": [call]}], **OPEN)
    with refused("continue_final_message", "shows last"):
        chat.prompt([*QUESTION, {"role": "tool", "content": "Rain"}], **OPEN)


def test_continued_reply_is_read_from_where_its_message_ends():
    chat = Chat(CLOSING)
    assert read(chat, begun("<think>Let"), " me</think>\nYes", **OPEN) == (" me", "Yes", 4)
    assert read(chat, begun("<think>"), "\nHm</think>Yes", **OPEN) == ("Hm", "Yes", 4)
    assert read(chat, begun("<think>Hm</think>It"), " is", **OPEN) == ("", " is", 0)
    assert read(chat, begun("It"), "<think>", **OPEN) == ("", "", 0)  # a special token like another


def test_gpt_oss_goes_on_inside_its_final_message():
    chat = Chat(family_template(FAMILIES["gpt-oss"][0]))
    assert read(chat, begun("Set up"), "to=1", **OPEN, tools=TOOLS) == ("", "to=1", 0)
    with refused("tool_choice", "answer comes last"):
        chat.prompt(begun("It"), **OPEN, tools=TOOLS, tool_choice="required")


def test_reasoning_tokens_are_those_of_the_reasoning_and_its_markers():
    chat = Chat(CLOSING)
    assert read(chat, QUESTION, "<think>Hm.</think>\n\nYes") == ("Hm.", "Yes", 5)
    assert read(chat, QUESTION, "<think>Hm") == ("Hm", "", 3)
    assert read(chat, QUESTION, "Yes") == ("", "Yes", 0)
    chat = Chat(family_template(FAMILIES["gpt-oss"][0]))
    analysis = "<|channel|>analysis<|message|>Hm.<|end|>"
    reply = f"{analysis}<|start|>assistant<|channel|>final<|message|>Yes"
    assert read(chat, QUESTION, reply) == ("Hm.", "Yes", len(chat.encode(analysis)))


def allowing(*tools, mode="auto"):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
    return {"tools": TOOLS, "tool_choice": choice}


@pytest.mark.parametrize("family", ["qwen-xml", "gpt-oss"])
def test_allowed_tools_narrow_the_reply_and_leave_the_prompt(family):
    signs, reply = FAMILIES[family]
    chat, call_of_run = Chat(family_template(signs)), reply.split("\n<tool_call>")[0]
    answer = "<|channel|>final<|message|>" * (family == "gpt-oss") + "No."
    assert chat.prompt(QUESTION, **allowing(CLOCK)) == chat.prompt(QUESTION, tools=TOOLS)
    assert chat.allows(call_of_run, **allowing(RUN)) and chat.allows(answer, **allowing(RUN))
    assert not chat.allows(call_of_run, **allowing(CLOCK))
    assert chat.allows(call_of_run, **allowing(RUN, mode="required"))
    assert not chat.allows(answer, **allowing(RUN, mode="required"))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (allowing(), "is empty"),
        (allowing({"function": {"name": "other"}}), "'other', which is not among"),
        (allowing({"type": "mcp"}), "only function"),
        (allowing(RUN, mode="none"), "auto or required"),
        (allowing(*[RUN] * 513), "at most 512"),
    ],
)
def test_faulty_allowed_tools_are_refused(options, problem):
    with refused("tool_choice", problem):
        Chat(TURNS).prompt(QUESTION, **options)


@pytest.mark.parametrize("effort", ["none", "minimal", "low", "medium", "high", "xhigh", "max"])
def test_every_effort_reaches_the_template_from_every_call(effort):
    vocabulary, asked = (
        Chat("{{ reasoning_effort }} " + TURNS)._vocabulary,
        {"reasoning_effort": effort},
    )
    for wire in (
        ChatBody.parse({"messages": QUESTION} | asked).to_request(),
        generate_request(QUESTION, asked),
        score_request(QUESTION, None, asked),
        tokenize_request(QUESTION, **asked),
    ):
        assert render_chat(wire, vocabulary, datetime.now())[0].startswith(f"{effort} user")


def test_medium_is_the_default_of_a_template_that_has_no_such_level():
    picky = "{{ raise_exception('none or high') if reasoning_effort == 'medium' }}"
    for chat in (Chat(TURNS), Chat(picky + TURNS)):
        assert chat.prompt(QUESTION, reasoning_effort="medium") == chat.prompt(QUESTION)
