"""Puts a chat through the model's template, and says how the reply is to be read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import groupby
from typing import Any

from common.api.limits import check_message_count
from kvrelay import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from router_svc.preprocess.chat.adapting import Turn, reasoning_fields
from router_svc.preprocess.chat.families import (
    family_of,
    thinking_after,
    thinking_of,
    thinking_within,
)
from router_svc.preprocess.chat.formats import HARMONY, HERMES, CallFormat, Thinking
from router_svc.preprocess.chat.template import IMAGE, ChatTemplate, Ending, load_template
from router_svc.preprocess.chat.tools import ToolUse, read_tool_use
from router_svc.preprocess.checks import (
    MAX_FORM_CHARACTERS,
    read_object,
    require,
)
from router_svc.preprocess.size_limits import JsonCount
from router_svc.preprocess.vocabulary import Vocabulary

_LEVELS = ("minimal", "low", "high", "xhigh", "max")

RequestWithPrompt = pb.GenerateRequest | pb.ScoreRequest | pb.TokenizeRequest


@dataclass(frozen=True)
class ReplyFormat:
    """The tools that a reply may call, and how it marks its calls and its reasoning."""

    use: ToolUse
    calls: CallFormat | None = None
    thinking: Thinking | None = None
    has_channels: bool = False  # all of the reply is in gpt-oss's messages

    @property
    def is_plain(self) -> bool:
        return not (self.calls or self.thinking or self.has_channels)

    @property
    def markers(self) -> list[str]:
        forms = (self.thinking, HARMONY if self.has_channels else self.calls)
        return [marker for form in forms if form for marker in form.markers]


PLAIN_REPLY = ReplyFormat(ToolUse([], []))


def check_messages(messages: Sequence[pb.Message]) -> None:
    check_message_count(len(messages))
    check_message_count(sum(len(message.parts) for message in messages))
    check_message_count(sum(len(message.tool_calls) for message in messages))


def render_chat(
    request: RequestWithPrompt,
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
    source = vocabulary.chat_template(with_tools=bool(use.shown))
    template, ending = load_template(vocabulary, source, in_parts), _ending(request)
    variables = _for_effort(request.reasoning_effort, template)
    variables |= _variables(request.chat_template_kwargs, vocabulary)
    calls = template.support.call_format
    rule = "cannot be auto: this model writes calls in a form that kvrelay cannot read; require one"
    require(calls or use.is_required or not use.callable, "tool_choice", rule)
    turns = [_turn(message, source) for message in request.messages]
    text = template.render(turns, use.shown, variables, now, ending)
    thinking = thinking_after(text, thinking_of(source))
    has_channels = family_of(source).calls == HARMONY
    if variables.get("reasoning_effort") == "none":
        rule = "cannot be none: this model's chat template always starts it reasoning; leave it out"
        require(not (has_channels or (thinking and thinking.is_open)), "reasoning_effort", rule)
    calls = (calls or HERMES) if use.callable else None
    reply_format = ReplyFormat(use, calls, thinking, has_channels)
    if ending is Ending.OPEN_TURN:
        return text, _going_on(reply_format, turns[-1]["content"], source)
    return text, reply_format


def _ending(request: RequestWithPrompt) -> Ending:
    field = "continue_final_message"
    if not request.continue_final_message:
        adds_turn = request.add_generation_prompt or not request.HasField("add_generation_prompt")
        return Ending.NEW_TURN if adds_turn else Ending.CLOSED_TURN
    require(
        not request.add_generation_prompt, field, "and add_generation_prompt cannot both be true"
    )
    last = request.messages[-1]
    ends_in_text = not (last.tool_calls or (last.parts and last.parts[-1].HasField("image")))
    require(
        ends_in_text, field, "needs a last message that ends in text, not in a call or an image"
    )
    return Ending.OPEN_TURN


def _going_on(reply_format: ReplyFormat, begun: str, template: str) -> ReplyFormat:
    """How to read a reply that goes on from the text `begun`."""
    if reply_format.has_channels:  # the prompt ends inside the final message, which ends the reply
        rule = "cannot require a call after continue_final_message: this model's answer comes last"
        require(not reply_format.use.is_required, "tool_choice", rule)
        return PLAIN_REPLY
    if not begun.strip():
        return reply_format
    return replace(reply_format, thinking=thinking_within(begun, thinking_of(template)))


def images_in(messages: Sequence[pb.Message]) -> list[pb.Image]:
    return [part.image for message in messages for part in message.parts if part.HasField("image")]


def _content(message: pb.Message) -> str:
    content = message.content  # read once, since protobuf copies the text at each access
    require(not (content and message.parts), "messages", "may have content or parts, not both")
    runs = groupby(message.parts, lambda part: part.HasField("image"))
    return content or "".join(
        IMAGE * len(list(parts)) if are_images else "\n".join(part.text for part in parts)
        for are_images, parts in runs
    )


def _for_effort(effort: str, template: ChatTemplate) -> dict[str, Any]:
    field = "reasoning_effort"
    if effort in ("", "medium"):  # for a template without that level, medium is its default
        return {field: effort} if effort and template.takes_medium_effort else {}
    if effort == "none":
        return {field: effort, "enable_thinking": False}
    require(effort in _LEVELS, field, f"must be none, medium or one of {', '.join(_LEVELS)}")
    rule = f"cannot be {effort}: this model's chat template has no levels of effort; leave it out"
    require(template.reads_effort, field, rule)
    return {field: effort}


def _variables(text: str, vocabulary: Vocabulary) -> dict[str, Any]:
    field = "chat_template_kwargs"
    variables = read_object(text, field, "it") if text else {}
    taken = sorted(variables.keys() & vocabulary.reserved_variables)
    require(not taken, field, f"may not set {', '.join(taken)}, which the server sets")
    documents = variables.get("documents") or []
    is_list = isinstance(documents, list) and all(isinstance(each, dict) for each in documents)
    require(is_list, "documents", 'must be a list of objects, such as {"text": "..."}')
    check_message_count(len(documents))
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
        turn |= reasoning_fields(message.reasoning)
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
