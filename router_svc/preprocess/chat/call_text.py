"""Writes tools and earlier calls as text, for a template that would leave them out."""

import json
from collections.abc import Sequence
from typing import Any

from router_svc.preprocess.chat.formats import HERMES, CallFormat, Literals, Tags
from router_svc.preprocess.chat.tools import Tool

_PREAMBLE = "You can call these functions:"
# A small model copies any example that it is shown, so the form is given in words.
_HERMES_INSTRUCTION = (
    'To call one, begin your reply with <tool_call> and give its "name" and "arguments" as a JSON '
    "object. Otherwise answer in plain words."
)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_object(arguments: dict[str, Any] | str) -> dict[str, Any]:
    """Arguments that are no JSON object are kept whole, as the value of one."""
    return {"arguments": arguments} if isinstance(arguments, str) else arguments


def literal_text(value: object, syntax: Literals) -> str:
    if syntax.is_python and (value is None or isinstance(value, bool)):
        return repr(value)
    if syntax.quote and isinstance(value, str):
        return syntax.quote + value + syntax.quote
    if syntax.quote and isinstance(value, list):
        return f"[{syntax.separator.join(literal_text(item, syntax) for item in value)}]"
    if syntax.quote and isinstance(value, dict):
        return f"{{{_arguments_text(value, syntax)}}}"
    return as_json(value)


def tagged_text(value: object) -> str:
    return value if isinstance(value, str) else as_json(value)


def _arguments_text(arguments: dict[str, Any] | str, syntax: Tags | Literals | None) -> str:
    if syntax is None:
        return as_json(arguments)
    pairs = as_object(arguments).items()
    if isinstance(syntax, Tags):
        return "".join(
            syntax.before_key + key + syntax.before_value + tagged_text(value) + syntax.after_value
            for key, value in pairs
        )
    return syntax.separator.join(
        key + syntax.before_value + literal_text(value, syntax) for key, value in pairs
    )


def calls_text(functions: list[dict[str, Any]], form: CallFormat) -> str:
    """Each of `functions` has a name and arguments."""
    calls = (
        form.before_name
        + as_json(function["name"])[1:-1]
        + form.after_name
        + _arguments_text(function["arguments"], form.arguments)
        + form.tail
        for function in functions
    )
    start = form.opener + form.start
    between = form.end + form.between + start if form.reopens else form.between
    return start + between.join(calls) + form.end


def tools_guide(tools: Sequence[Tool], form: CallFormat) -> str:
    listed = (as_json(tool.for_template()["function"]) for tool in tools)
    instruction = _HERMES_INSTRUCTION
    if form != HERMES:  # its markers cannot be put in words
        call = f"{form.before_name}NAME{form.after_name}JSON_ARGUMENTS{form.tail}"
        instruction = f"A call of one has this form:\n{form.opener}{form.start}{call}{form.end}"
    return "\n".join([_PREAMBLE, *listed, instruction])
