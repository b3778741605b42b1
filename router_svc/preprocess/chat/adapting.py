"""Finds out what a chat template would leave out or refuse, and writes that into the turns."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay import InvalidRequestError
from router_svc.preprocess.chat.formats import HERMES, CallFormat
from router_svc.preprocess.chat.tools import Tool

Turn = dict[str, Any]
Render = Callable[[list[Turn], Sequence[Tool]], str]

_TOOLS_PREAMBLE = "You can call these functions:"
_TOOLS_INSTRUCTION = "To call one, write:"


@dataclass(frozen=True)
class TemplateSupport:
    """Which parts of a chat a template puts in the prompt."""

    system: bool
    tools: bool
    calls: bool  # an assistant's earlier tool calls
    results: bool  # turns with the role `tool`


def probe_template(render: Render) -> TemplateSupport:
    """Renders sample chats. Reading would not do: many templates mention tools but ignore them."""

    def shows(word: str, turns: list[Turn], tools: Sequence[Tool] = ()) -> bool:
        try:
            return word in render(turns, tools)
        except InvalidRequestError:
            return False

    parameter = {"type": "string", "description": "A text."}
    schema = {"type": "object", "properties": {"text": parameter}, "required": ["text"]}
    tools, call_id = [Tool("probe_tool", "A tool.", schema, False)], "abcdefghi"
    function = {"name": "probe_call", "arguments": {"text": "a"}}
    call = {"id": call_id, "type": "function", "function": function}
    question = {"role": "user", "content": "Hi"}
    exchange: list[Turn] = [
        question,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "probe_result", "tool_call_id": call_id},
    ]
    system = shows("probe_system", [{"role": "system", "content": "probe_system"}, question])
    if not shows("probe_tool", [question], tools):
        return TemplateSupport(system, tools=False, calls=False, results=False)
    calls, results = (shows(word, exchange, tools) for word in ("probe_call", "probe_result"))
    return TemplateSupport(system, True, calls, results)


def adapt(
    turns: list[Turn], tools: Sequence[Tool], support: TemplateSupport, call_format: CallFormat
) -> list[Turn]:
    """The turns, with whatever the template does not support written out as plain text."""
    if not support.calls:
        turns = [_with_calls_as_text(turn, call_format) for turn in turns]
    elif call_format.is_bare:
        turns = list(_one_call_per_turn(turns))
    if not support.results:
        turns = _with_results_as_text(turns)
    return _with_tools_as_text(turns, tools, support) if tools and not support.tools else turns


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _calls_text(functions: list[dict[str, Any]], call_format: CallFormat) -> str:
    if call_format.is_list:
        return call_format.opener + _json(functions)
    return "\n".join(
        f"{HERMES.opener}\n{_json(function)}\n{HERMES.closer}" for function in functions
    )


def _with_calls_as_text(turn: Turn, call_format: CallFormat) -> Turn:
    if "tool_calls" not in turn:
        return turn
    turn = dict(turn)
    text = _calls_text([call["function"] for call in turn.pop("tool_calls")], call_format)
    return turn | {"content": "\n".join(filter(None, (turn["content"], text)))}


def _one_call_per_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Llama's templates refuse a turn with several calls, though its models write such turns."""
    for turn in turns:
        calls = turn.get("tool_calls", [])
        yield turn | {"tool_calls": calls[:1]} if calls else turn
        for call in calls[1:]:
            yield {"role": turn["role"], "content": "", "tool_calls": [call]}


def _with_results_as_text(turns: list[Turn]) -> list[Turn]:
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


def _with_tools_as_text(
    turns: list[Turn], tools: Sequence[Tool], support: TemplateSupport
) -> list[Turn]:
    """Describes the tools in the system turn, or in the first user turn if there can be none."""
    listed = (_json(tool.for_template()["function"]) for tool in tools)
    example = _calls_text([{"name": "FUNCTION", "arguments": {"PARAMETER": "VALUE"}}], HERMES)
    guide = "\n".join([_TOOLS_PREAMBLE, *listed, _TOOLS_INSTRUCTION, example])
    first, *rest = turns
    if support.system and first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{guide}"}, *rest]
    for at, turn in enumerate([] if support.system else turns):
        if turn["role"] == "user":
            guided = turn | {"content": f"{guide}\n\n{turn['content']}"}
            return [*turns[:at], guided, *turns[at + 1 :]]
    return [{"role": "system" if support.system else "user", "content": guide}, *turns]
