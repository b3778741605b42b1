"""Each family's calls and reasoning are read, written and constrained as it was trained."""

import json
import random
from functools import cache
from types import SimpleNamespace

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay._messages import join_tool_calls
from kvrelay.v1.inference_pb2 import GenerateResponse
from router_svc.output.parsing import ReplyParser
from tests.chat_families import (
    ARGUMENTS,
    CALLS,
    FAMILIES,
    QUESTION,
    RUN,
    TOKENS,
    TOOLS,
    TURNS,
    Chat,
    family_template,
)
from tests.chat_models import CLOCK, tool
from tests.units.test_chat import refused

REQUIRED = {"tools": TOOLS, "tool_choice": "required"}
YES_OR_NO = {"structured_outputs": {"choice": ["yes", "no"]}}
NOT_JSON = ["qwen-xml", "glm-4.5", "glm-4.7", "minimax", "gemma-4", "lfm-2", "olmo-3"]
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@cache
def chat(family, spelled=False):
    return Chat(family_template(FAMILIES[family][0]), spelled=spelled)


def calls_of(family):
    return CALLS[:1] if family == "gpt-oss" else CALLS


def parse(pieces, form):
    parser, responses = ReplyParser(form, str), []
    for count, piece in enumerate(pieces, 1):
        if not parser.is_done:
            responses.append(GenerateResponse())
            parser.add(piece, responses[-1], last=count == len(pieces))
    calls = join_tool_calls(piece for each in responses for piece in each.tool_calls)
    texts = ("".join(getattr(each, name) for each in responses) for name in ("reasoning", "text"))
    return *texts, [(call.name, call.arguments) for call in calls]


@pytest.mark.parametrize("spelled", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_familys_own_calls_are_read_and_allowed_by_its_grammars(family, spelled):
    model, reply = chat(family, spelled), FAMILIES[family][1]
    assert model.read(reply, tools=TOOLS) == ("", "", calls_of(family), "tool_calls")
    assert model.read(reply, tools=TOOLS, parallel_tool_calls=False)[2:] == (
        CALLS[:1],
        "tool_calls",
    )
    strict = [{"function": each["function"] | {"strict": True}} for each in TOOLS]
    for options in (REQUIRED, {"tools": strict}, {"tools": TOOLS, **YES_OR_NO}):
        assert model.allows(reply, **options)
        assert not model.allows(reply.replace("times", "tries"), **options)
    assert not model.allows(reply, tools=TOOLS, tool_choice={"function": {"name": "get_time"}})


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt-oss"])
def test_earlier_calls_are_written_as_the_family_writes_them(family):
    calls = [{"function": {"name": name, "arguments": json.dumps(each)}} for name, each in CALLS]
    prompt = chat(family).prompt([*QUESTION, {"role": "assistant", "tool_calls": calls}])
    written = FAMILIES[family][1].replace("\nTrue\n", "\ntrue\n")
    assert f"assistant: {written};" in prompt


@pytest.mark.parametrize("family", FAMILIES)
def test_call_of_no_known_tool_stays_in_the_text(family):
    reply = FAMILIES[family][1]
    expected = reply.partition("<|message|>")[2] or reply
    assert chat(family).read(reply, tools=[tool("other")]) == ("", expected, [], "stop")


@pytest.mark.parametrize("family", FAMILIES)
def test_strings_are_streamed_before_they_end(family):
    reply, response = FAMILIES[family][1], GenerateResponse()
    parser = ReplyParser(chat(family).reply_format(tools=TOOLS), str)
    parser.add(reply[: reply.index("urn")], response, last=False)
    assert response.tool_calls[0].arguments == r'{"code": "  if a < \"b\":\n\tret'


@settings(max_examples=150)
@given(st.sampled_from(list(FAMILIES)), st.data())
def test_damaged_reply_has_the_same_parts_whole_or_streamed(family, data):
    reply, form = FAMILIES[family][1], chat(family).reply_format(tools=TOOLS)
    for _ in range(2):
        at, length = data.draw(st.integers(0, len(reply))), data.draw(st.sampled_from([0, 3, 999]))
        extra = data.draw(st.sampled_from([*TOKENS, *"\\'\n ,([{", "\\u00", "' ,", ""]))
        reply = reply[:at] + extra + reply[at + length :]
    assert parse([*reply, ""], form) == parse([reply], form)


SHORT = {"type": "string", "maxLength": 4}
NODE = {
    "type": "object",
    "properties": {"name": SHORT, "next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}},
    "required": ["next"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "$defs": {"node": NODE},
    "properties": {
        "unit": {"enum": ["C", "1", 2]},
        "code": {"type": "string", "pattern": r"^\d{3}$|^x[ab]$"},
        "day": {"type": "string", "format": "date"},
        "note": {"type": ["string", "null"], "minLength": 1, "maxLength": 3},
        "sizes": {"type": "array", "items": SHORT, "minItems": 1, "maxItems": 2},
        "size": {"type": "integer", "minimum": -5, "maximum": 20},
        "list": {"$ref": "#/$defs/node", "description": "A chain."},
        "on": {"type": "boolean"},
    },
    "required": ["code", "list"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("spelled", [False, True])
@pytest.mark.parametrize("family", [*NOT_JSON, "deepseek-v3", "gpt-oss"])
def test_every_call_that_a_grammar_allows_fits_the_schema(family, spelled):
    model, chance, seen = chat(family, spelled), random.Random(0), set()
    tools = [{"function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
    options = {"tools": tools, "tool_choice": {"function": {"name": "f"}}}
    matcher = model.matcher(**options)
    if family == "gpt-oss":  # at random, its analysis might never end
        assert matcher.consume_tokens(model.encode(ANALYSIS))
    for _ in range(16):
        _, text, ((_, arguments),), reason = model.read(
            model.random_reply(matcher, chance), **options
        )
        assert (text, reason) == ("", "tool_calls")
        jsonschema.validate(arguments, SCHEMA, format_checker=jsonschema.FormatChecker())
        seen.update(arguments)
    assert len(seen) > 5


@pytest.mark.parametrize(
    ("family", "odd"),
    [
        ("qwen-xml", {"type": "string", "format": "shoe"}),
        ("glm-4.7", {"type": "string", "not": {"const": "a"}}),
        ("gemma-4", {"type": "array", "uniqueItems": True}),
    ],
)
def test_only_a_strict_tool_is_refused_for_what_a_format_cannot_enforce(family, odd):
    assert chat(family).matcher(tools=[tool("f", a=odd)], tool_choice="required")
    with refused("tools", f"{list(odd)[1]}.* cannot be enforced"):
        chat(family).matcher(tools=[tool("f", True, a=odd)])


def test_grammars_allow_what_a_familys_other_templates_write():
    assert chat("qwen-xml").allows(FAMILIES["qwen-xml"][1] + "\n", **REQUIRED)
    assert chat("lfm-2").allows(FAMILIES["lfm-2"][1].replace('"12"', r"'it\'s'"), **REQUIRED)


def test_schema_that_would_grow_without_bound_is_refused_or_cut_off():
    refs = {f"p{n}": {"type": "array", "items": {"$ref": "#"}, "minItems": n} for n in range(500)}
    with refused("tools", "too large"):
        chat("qwen-xml").matcher(tools=[tool("f", **refs)], tool_choice="required")
    loop = {"$ref": "#/properties/a"}
    reply = "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"
    assert chat("glm-4.7").read(reply, tools=[tool("f", a=loop)])[2] == [("f", {"a": 1})]


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("'it's \\'so\\', \"no\"'", "it's 'so', \"no\""),
        (r'"\x41\u00e9\ud83d\ude00\n\d"', "Aé😀\n\\d"),
        ("{'a': (1, -2.5e3,), 'b': None,}", {"a": [1, -2500], "b": None}),
    ],
)
def test_pythons_literals_become_json(written, value):
    reply = f"So. <|tool_call_start|>[run(code = {written})]<|tool_call_end|>On it."
    assert chat("lfm-2").read(reply, tools=TOOLS)[1:3] == ("So.On it.", [("run", {"code": value})])


@pytest.mark.parametrize(
    ("family", "handover"),
    [("gemma-4", "<|tool_response>"), ("glm-4.5", "<|observation|>"), ("gpt-oss", "<|call|>")],
)
def test_reply_ends_where_the_model_waits_for_results(family, handover):
    reply = f"{FAMILIES[family][1]}{handover}a result that it made up"
    assert chat(family).read(reply, tools=TOOLS) == ("", "", calls_of(family), "tool_calls")


@pytest.mark.parametrize("spelled", [False, True])
def test_gpt_oss_channels_are_reasoning_answer_and_calls(spelled):
    model, final = chat("gpt-oss", spelled), f"{ANALYSIS}<|channel|>final<|message|>"
    assert model.read(f"{final} Yes <b>") == ("Hm.", " Yes <b>", [], "stop")
    assert model.read("tomorrow")[:2] == ("", "tomorrow")
    assert model.read(f"{ANALYSIS}<|channel|>fin")[:2] == ("Hm.", "")
    assert model.allows(f"{final}yes", **YES_OR_NO)
    assert not model.allows(f"{final}maybe", **YES_OR_NO)
    assert not model.allows("yes", **YES_OR_NO)
    preamble = "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
    call = " to=functions.get_time<|channel|>commentary json<|message|>{}"
    assert model.read(ANALYSIS + preamble + call, tools=TOOLS)[:3] == ("Hm.", "On it.", CALLS[1:])
    assert model.allows(ANALYSIS + call, **REQUIRED)
    assert not model.allows(f"{final}No.", **REQUIRED)
    strict = [{"function": RUN["function"] | {"strict": True}}, CLOCK]
    assert model.allows(f"{final}No.", tools=strict)
    assert model.allows(ANALYSIS + preamble + call, tools=strict)
    with refused("reasoning_effort", "cannot be none"):
        model.prompt(QUESTION, chat_template_kwargs={"reasoning_effort": "none"})


@pytest.mark.parametrize("spelled", [False, True])
@pytest.mark.parametrize(
    ("family", "sign", "ending", "thought"),
    [
        ("qwen-xml", "</think>", "<think>\n", "Hm.\n</think>\n\n"),
        ("glm-4.5", "</think>", "", "\n<think>Hm.</think>\n"),
        ("deepseek-v3.1", "</think>", "<think>", "Hm.</think>"),
        ("gemma-4", "<|channel> <channel|>", "", "<|channel>thought\nHm.\n<channel|>"),
        ("gemma-4", "<channel|>", "<|channel>thought\n", "Hm.<channel|>"),
        ("gemma-4", "", "<|channel>thought\n<channel|>", ""),
    ],
)
def test_reasoning_may_precede_a_required_call_or_a_form(family, sign, ending, thought, spelled):
    signs, calls = FAMILIES[family]
    model, reasoning = Chat(family_template(f"{signs} {sign}") + ending, spelled=spelled), "Hm."
    assert model.allows(thought + calls, **REQUIRED)
    assert model.read(thought + calls, **REQUIRED)[:3] == (reasoning * bool(thought), "", CALLS)
    assert model.allows(f"{thought}yes", **YES_OR_NO)
    assert not model.allows(f"{thought}Hm.", **YES_OR_NO)


def test_granites_answer_comes_without_the_words_that_introduce_it():
    tagged = Chat(family_template("<think></think> <response></response>"))
    assert tagged.read("<think>Hm.</think><response>Yes.</response>")[:2] == ("Hm.", "Yes.")
    words = "Here is my thought process: Hm. Here is my response: Yes."
    worded = Chat("{{ 'Here is my thought process:' if thinking }}" + TURNS + " " * 100)
    assert worded.read(words, chat_template_kwargs={"thinking": True})[:2] == ("Hm.", "Yes.")
    assert worded.read(words)[:2] == ("", words)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "model_type"), [("qwen-xml", "qwen3_5"), ("gemma-4", "gemma4")])
def test_transformers_reads_the_same_calls(family, model_type):
    from transformers.cli.serving.utils import get_response_template
    from transformers.utils.chat_parsing import parse_response

    template = get_response_template(None, SimpleNamespace(model_type=model_type))
    parsed = parse_response(FAMILIES[family][1], template, prefix="", tools=TOOLS)
    theirs = [call["function"]["arguments"] for call in parsed["tool_calls"]]
    # In Qwen's calls it strips a string's own indentation, which code cannot do without.
    code = ARGUMENTS["code"].strip() if family == "qwen-xml" else ARGUMENTS["code"]
    assert theirs == [ARGUMENTS | {"code": code}, {}]
