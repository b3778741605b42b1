"""Puts a chat through the model's template, and says how the reply is to be read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from common.api.limits import check_message_count
from kvrelay import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from router_svc.preprocess.chat.adapting import TemplateSupport, Turn, adapt, probe_template
from router_svc.preprocess.chat.clock import pin_clock
from router_svc.preprocess.chat.formats import (
    HERMES,
    CallFormat,
    Thinking,
    call_format,
    thinking_after,
)
from router_svc.preprocess.chat.tools import Tool, ToolUse, read_tool_use
from router_svc.preprocess.checks import (
    MAX_FORM_CHARACTERS,
    read_object,
    require,
)
from router_svc.preprocess.size_limits import JsonCount
from router_svc.preprocess.vocabulary import Vocabulary

# Stands for an image in a turn's text. No request can contain it, since UTF-8 cannot encode it.
_IMAGE = "\ud800"


@dataclass(frozen=True)
class ReplyFormat:
    """The tools that a reply may call, and how it marks its calls and its reasoning."""

    use: ToolUse
    calls: CallFormat | None = None
    thinking: Thinking | None = None

    @property
    def markers(self) -> list[str]:
        thinking = [self.thinking.opener, self.thinking.closer] if self.thinking else []
        return thinking + (self.calls.markers if self.calls else [])


PLAIN_REPLY = ReplyFormat(ToolUse([], []))


def check_messages(messages: Sequence[pb.Message]) -> None:
    check_message_count(len(messages))
    check_message_count(sum(len(message.parts) for message in messages))
    check_message_count(sum(len(message.tool_calls) for message in messages))


def render_chat(
    request: pb.GenerateRequest | pb.ScoreRequest | pb.TokenizeRequest,
    vocabulary: Vocabulary,
    now: datetime,
    *,
    in_parts: bool = False,
) -> tuple[str, ReplyFormat]:
    """The prompt's text, and how to read its reply. The template's clock stands at `now`.

    `in_parts` gives each message's content as a list of parts, as vision models' templates want.
    """
    count = JsonCount("messages")
    for call in (call for message in request.messages for call in message.tool_calls):
        # Arguments that are longer than this are never parsed, so the rest need not be counted.
        count.add_whole(call.arguments[:MAX_FORM_CHARACTERS].encode())
    use = read_tool_use(request)
    variables = _variables(request.chat_template_kwargs, vocabulary)
    template = vocabulary.chat_template(with_tools=bool(use.shown))
    support = _template_support(vocabulary, template, in_parts)
    calls = call_format(template) if support.tools else HERMES
    rule = "cannot be auto: this model writes calls in a form that kvrelay cannot read; require one"
    require(calls or use.is_required or not use.callable, "tool_choice", rule)
    turns = [_turn(message, template) for message in request.messages]
    turns = adapt(turns, use.shown, support, calls or HERMES)
    pinned, clock_variables = pin_clock(template, now)
    render = partial(_render, vocabulary, pinned, in_parts, variables | clock_variables)
    tools = use.shown if support.tools else ()
    try:
        text = render(turns, tools)
    except InvalidRequestError:
        if not _drop_broken_arguments(turns):
            raise
        text = render(turns, tools)
    thinking = thinking_after(text, template)
    if variables.get("reasoning_effort") == "none":
        rule = "cannot be none: this model's chat template always starts it reasoning; leave it out"
        require(not (thinking and thinking.is_open), "reasoning_effort", rule)
    return text, ReplyFormat(use, (calls or HERMES) if use.callable else None, thinking)


def _render(
    vocabulary: Vocabulary,
    template: str,
    in_parts: bool,
    variables: dict[str, Any],
    turns: list[Turn],
    tools: Sequence[Tool],
) -> str:
    if in_parts:
        turns = [turn | {"content": _as_parts(turn["content"])} for turn in turns]
    described = [tool.for_template() for tool in tools] or None
    return vocabulary.apply_template(template, turns, described, variables)


@lru_cache(maxsize=8)
def _template_support(vocabulary: Vocabulary, template: str, in_parts: bool) -> TemplateSupport:
    return probe_template(partial(_render, vocabulary, template, in_parts, {}))


def images_in(messages: Sequence[pb.Message]) -> list[pb.Image]:
    return [part.image for message in messages for part in message.parts if part.HasField("image")]


def _content(message: pb.Message) -> str:
    content = message.content  # read once, since protobuf copies the text at each access
    require(not (content and message.parts), "messages", "may have content or parts, not both")
    runs = groupby(message.parts, lambda part: part.HasField("image"))
    return content or "".join(
        _IMAGE * len(list(parts)) if are_images else "\n".join(part.text for part in parts)
        for are_images, parts in runs
    )


def _as_parts(content: str) -> list[dict[str, str]]:
    pieces = list(filter(None, re.split(f"({_IMAGE})", content))) or [""]
    return [
        {"type": "image"} if piece == _IMAGE else {"type": "text", "text": piece}
        for piece in pieces
    ]


def _variables(text: str, vocabulary: Vocabulary) -> dict[str, Any]:
    field = "chat_template_kwargs"
    variables = read_object(text, field, "it") if text else {}
    taken = sorted(variables.keys() & vocabulary.reserved_variables)
    require(not taken, field, f"may not set {', '.join(taken)}, which the server sets")
    return variables


def _knows_developer_role(template: str) -> bool:
    return '"developer"' in template or "'developer'" in template


def _turn(message: pb.Message, template: str) -> Turn:
    require(message.role, "messages", "must each have a role")
    as_system = message.role == "developer" and not _knows_developer_role(template)
    turn: Turn = {"role": "system" if as_system else message.role, "content": _content(message)}
    if message.name:
        turn["name"] = message.name
    if message.tool_call_id:
        turn["tool_call_id"] = message.tool_call_id
    if message.reasoning:
        turn["reasoning"] = turn["reasoning_content"] = message.reasoning
    for call in message.tool_calls:
        function = {"name": call.name, "arguments": _arguments(call.arguments)}
        turn.setdefault("tool_calls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
    return turn


def _arguments(text: str) -> dict[str, Any] | str:
    """Text that is no JSON object stays text: the model wrote it, so it must not be refused."""
    try:
        return read_object(text, "messages", "a call's arguments")
    except InvalidRequestError:
        return {} if text.strip() in ("", "null") else text


def _drop_broken_arguments(turns: list[Turn]) -> bool:
    """Empties arguments that are not objects, which some templates refuse. False if none is."""
    functions = (call["function"] for turn in turns for call in turn.get("tool_calls", ()))
    broken = [function for function in functions if isinstance(function["arguments"], str)]
    for function in broken:
        function["arguments"] = {}
    return bool(broken)
