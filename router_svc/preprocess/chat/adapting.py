"""Finds out which parts of any chat a template has no place for, and writes those as text."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay import InvalidRequestError
from router_svc.preprocess.chat.call_text import as_json, calls_text, tools_guide
from router_svc.preprocess.chat.families import Family
from router_svc.preprocess.chat.formats import HERMES, CallFormat, Thinking
from router_svc.preprocess.chat.tools import Tool

Turn = dict[str, Any]
Render = Callable[[list[Turn], Sequence[Tool]], str]


@dataclass(frozen=True)
class TemplateSupport:
    """Which parts of a chat a template puts in the prompt, and what stands in for the others."""

    call_format: CallFormat | None
    system: bool
    tools: bool = False
    tools_key: str = ""  # failing that, the key of a system turn that it takes them from
    calls: bool = False  # an assistant's earlier tool calls
    text_before_results: bool = True  # it keeps the text beside calls in its place, if at all
    result_role: str = ""  # the role under which it takes a tool's result, if it does
    thinking: Thinking | None = None  # how to write earlier reasoning into a turn's text, if at all


def probe_template(render: Render, family: Family, thinking: Thinking | None) -> TemplateSupport:
    """Renders sample chats. Reading would not do: many templates mention tools but ignore them."""

    def shows(pattern: str, turns: list[Turn], tools: Sequence[Tool] = ()) -> bool:
        try:
            return bool(re.search(pattern, render(turns, tools), re.DOTALL))
        except InvalidRequestError:
            return False

    parameter = {"type": "string", "description": "A text."}
    schema = {"type": "object", "properties": {"text": parameter}, "required": ["text"]}
    tools, call_id = [Tool("probe_tool", "A tool.", schema, False)], "abcdefghi"
    function = {"name": "probe_call", "arguments": {"text": "a"}}
    call = {"id": call_id, "type": "function", "function": function}
    question, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}
    system = {"role": "system", "content": "probe_system"}

    has_system = shows("probe_system", [system, question])
    reasoned = [question, answer | reasoning_fields("probe_thought"), question]
    if not (thinking and thinking.stays_in_chat) or shows("probe_thought", reasoned):
        thinking = None
    has_tools, key = shows("probe_tool", [question], tools), family.tools_key
    if has_tools or not shows("probe_tool", [system | {key: "probe_tool"}, question]):
        key = ""
    if not (has_tools or key or family.needs_calls_as_text):
        return TemplateSupport(HERMES, has_system, thinking=thinking)

    def exchange(turn: Turn, role: str) -> list[Turn]:
        return [question, turn, {"role": role, "content": "probe_result", "tool_call_id": call_id}]

    tools = tools if has_tools else []
    calling: Turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    has_calls = not family.needs_calls_as_text and shows(
        "probe_call", exchange(calling, "tool"), tools
    )
    before = calling if has_calls or not family.calls else answer
    roles = (
        role
        for role in (family.result_role, "tool")
        if shows("probe_result", exchange(before, role), tools)
    )
    # Gemma 4's shows that text last, and then ends the turn that the model is to go on with.
    with_text = exchange(calling | {"content": "probe_text"}, "tool")
    in_order = not shows("probe_result.*probe_text", with_text, tools)
    return TemplateSupport(
        family.calls, has_system, has_tools, key, has_calls, in_order, next(roles, ""), thinking
    )


def reasoning_fields(reasoning: str) -> Turn:
    """Templates know an assistant's reasoning by different names."""
    return dict.fromkeys(("reasoning", "reasoning_content", "thinking"), reasoning)


def adapt(turns: list[Turn], tools: Sequence[Tool], support: TemplateSupport) -> list[Turn]:
    """The turns, with whatever the template does not support written out as plain text."""
    call_format = support.call_format or HERMES
    if support.thinking:
        turns = [_with_reasoning_as_text(turn, support.thinking) for turn in turns]
    if not support.text_before_results:
        turns = with_text_apart_from_calls(turns)
    if not support.calls:
        turns = with_calls_as_text(turns, call_format)
    elif call_format.is_bare:
        turns = list(_one_call_per_turn(turns))
    if role := support.result_role:
        turns = [turn | {"role": role} if turn["role"] == "tool" else turn for turn in turns]
    else:
        turns = with_results_as_text(turns)
    if not tools or support.tools:
        return turns
    if support.tools_key:
        return _with_tools_under(support.tools_key, turns, tools)
    return _with_guide(turns, tools_guide(tools, call_format), support)


def _with_reasoning_as_text(turn: Turn, marks: Thinking) -> Turn:
    if "reasoning" not in turn:
        return turn
    return turn | {"content": marks.opener + turn["reasoning"] + marks.closer + turn["content"]}


def with_calls_as_text(turns: list[Turn], call_format: CallFormat) -> list[Turn]:
    def written(turn: Turn) -> Turn:
        turn = dict(turn)
        text = calls_text([call["function"] for call in turn.pop("tool_calls")], call_format)
        return turn | {"content": "\n".join(filter(None, (turn["content"], text)))}

    return [written(turn) if "tool_calls" in turn else turn for turn in turns]


def with_text_apart_from_calls(turns: list[Turn]) -> list[Turn]:
    repaired = []
    for turn in turns:
        if turn["content"] and "tool_calls" in turn:
            repaired.append({"role": turn["role"], "content": turn["content"]})
            turn = turn | {"content": ""}
        repaired.append(turn)
    return repaired


def _one_call_per_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Llama's templates refuse a turn with several calls, though its models write such turns."""
    for turn in turns:
        calls = turn.get("tool_calls", [])
        yield turn | {"tool_calls": calls[:1]} if calls else turn
        for call in calls[1:]:
            yield {"role": turn["role"], "content": "", "tool_calls": [call]}


def with_results_as_text(turns: list[Turn]) -> list[Turn]:
    """Tool results and the user's next message make one turn, as roles may have to alternate."""
    runs: list[list[Turn]] = []
    for turn in turns:
        if runs and runs[-1][-1]["role"] == "tool" and turn["role"] in ("tool", "user"):
            runs[-1].append(turn)
        else:
            runs.append([turn])

    def text(turn: Turn) -> str:
        content: str = turn["content"]
        is_result = turn["role"] == "tool"
        return f"<tool_response>\n{content}\n</tool_response>" if is_result else content

    return [
        {"role": "user", "content": "\n".join(map(text, run))}
        if run[0]["role"] == "tool"
        else run[0]
        for run in runs
    ]


def _with_tools_under(key: str, turns: list[Turn], tools: Sequence[Tool]) -> list[Turn]:
    if turns[0]["role"] != "system":
        turns = [{"role": "system", "content": "You are an assistant that has tools."}, *turns]
    return [turns[0] | {key: as_json([tool.for_template() for tool in tools])}, *turns[1:]]


def _with_guide(turns: list[Turn], guide: str, support: TemplateSupport) -> list[Turn]:
    """Describes the tools in the system turn, or in the first user turn if there can be none."""
    first, *rest = turns
    if support.system and first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{guide}"}, *rest]
    for at, turn in enumerate([] if support.system else turns):
        if turn["role"] == "user":
            guided = turn | {"content": f"{guide}\n\n{turn['content']}"}
            return [*turns[:at], guided, *turns[at + 1 :]]
    return [{"role": "system" if support.system else "user", "content": guide}, *turns]
