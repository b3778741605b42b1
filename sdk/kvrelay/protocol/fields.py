"""Sets a protobuf request's fields from values that have OpenAI's shapes."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from google.protobuf.message import Message

from kvrelay._errors import InvalidRequestError
from kvrelay.protocol.images import image_bytes
from kvrelay.v1 import inference_pb2 as pb

_SAMPLING = frozenset(pb.Sampling.DESCRIPTOR.fields_by_name)
# Clients send a reply back with what their libraries added to it. None of this can change a reply.
_IGNORED_KEYS = frozenset(
    (
        *("id", "index", "status", "metadata", "annotations", "parsed", "parsed_arguments"),
        *("cache_control", "prompt_cache_breakpoint", "provider_specific_fields"),
    )
)
_MESSAGE_KEYS = (
    *("role", "content", "refusal", "name", "reasoning", "reasoning_content"),
    *("tool_calls", "tool_call_id"),
)
_TOOL_KEYS = ("name", "description", "parameters", "strict")


class _ShapeError(Exception):
    """Says what is wrong with a value. `set_field` adds the name of the field."""


def _object(value: object, what: str, keys: Sequence[str] | None = None) -> dict[str, Any]:
    """The value as a dict without nulls. `what` names it in errors.

    A key that is not among `keys` is dropped if it cannot change a reply, and is refused otherwise.
    """
    value = value.model_dump() if hasattr(value, "model_dump") else value  # the openai package's
    if not isinstance(value, Mapping):
        raise _ShapeError(f"{what} must be an object")
    present = {}
    for key, item in value.items():
        if item is not None and (keys is None or key in keys):
            present[key] = item
        elif not (item is None or item is False or key in _IGNORED_KEYS or item in ("", [], {})):
            raise _ShapeError(f"{str(key)[:100]} is not supported in {what}")
    return present


def _list(value: object, what: str) -> Sequence[Any]:
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise _ShapeError(f"{what} must be a list")
    return value


def _json_text(value: object) -> str:
    """Text is taken to be JSON already."""
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise _ShapeError("it is nested too deeply") from None


def _function(value: object, what: str, keys: Sequence[str]) -> dict[str, Any]:
    if (kind := _object(value, what).get("type", "function")) != "function":
        raise _ShapeError(f"{what} of type {str(kind)[:100]} is not supported; only function is")
    wrapper = _object(value, what, ("type", "function"))
    function = _object(wrapper.get("function"), f"{what}'s function", keys)
    if "name" not in function:
        raise _ShapeError(f"{what}'s function needs a name")
    return function


def _image(source: object, detail: str) -> pb.ContentPart:
    try:
        return pb.ContentPart(image=pb.Image(data=image_bytes(source), detail=detail))
    except ValueError as error:
        raise _ShapeError(str(error)) from None


def _part(part: object) -> pb.ContentPart:
    fields = _object(part, "a part of content")
    if (kind := fields.get("type")) in ("text", "refusal", "image", "image_url"):
        _object(fields, f"a part of type {kind}", ("type", kind, *["detail"] * (kind == "image")))
    if kind == "image":
        return _image(fields.get("image"), fields.get("detail", ""))
    if kind == "image_url":
        inner = fields.get(kind)
        inner = (
            {"url": inner} if isinstance(inner, str) else _object(inner, kind, ("url", "detail"))
        )
        return _image(inner.get("url"), inner.get("detail", ""))
    if kind not in ("text", "refusal"):
        raise _ShapeError(
            f"content of type {str(kind)[:100]} is not supported; only text and images are"
        )
    if not isinstance(text := fields.get(kind), str):
        raise _ShapeError(f"a part of type {kind} needs its {kind} as a string")
    return pb.ContentPart(text=text)


def _tool_call(value: object) -> pb.ToolCall:
    function = _function(value, "a tool call", ("name", "arguments"))
    call = _object(value, "a tool call")
    arguments = _json_text(function.get("arguments", ""))
    return pb.ToolCall(id=call.get("id", ""), name=function["name"], arguments=arguments)


def _message(value: object) -> pb.Message:
    fields = _object(value, "a message", _MESSAGE_KEYS)
    content = fields.get("content", fields.get("refusal"))
    if content is None and fields.get("role") != "assistant":
        raise _ShapeError("each message needs content")
    parts = []
    if not isinstance(content, str | None):
        content, parts = (
            "",
            [_part(part) for part in _list(content, "content that is not a string")],
        )
    return pb.Message(
        role=fields.get("role", ""),
        content=content or "",
        parts=parts,
        name=fields.get("name", ""),
        reasoning=fields.get("reasoning", fields.get("reasoning_content", "")),
        tool_calls=[_tool_call(call) for call in _list(fields.get("tool_calls", ()), "tool_calls")],
        tool_call_id=fields.get("tool_call_id", ""),
    )


def _tool(value: object) -> pb.Tool:
    function = _function(value, "a tool", _TOOL_KEYS)
    function["parameters"] = _json_text(function.get("parameters", ""))
    return pb.Tool(**function)


def _tool_choice(value: object) -> pb.ToolChoice:
    if isinstance(value, str):
        return pb.ToolChoice(mode=value)
    if _object(value, "a choice").get("type") != "allowed_tools":
        return pb.ToolChoice(name=_function(value, "a choice", ("name",))["name"])
    wrapper = _object(value, "a choice", ("type", "allowed_tools"))
    allowed = _object(wrapper.get("allowed_tools"), "allowed_tools", ("mode", "tools"))
    if not (tools := _list(allowed.get("tools"), "allowed_tools.tools")):
        raise _ShapeError("allowed_tools.tools is empty")  # on the wire, that would allow all
    names = [_function(tool, "an allowed tool", _TOOL_KEYS)["name"] for tool in tools]
    return pb.ToolChoice(mode=allowed.get("mode", "auto"), allowed=names)


def _structured_outputs(value: object) -> pb.StructuredOutputs:
    form = _object(value, "it", list(pb.StructuredOutputs.DESCRIPTOR.fields_by_name))
    if "json" in form:
        form["json"] = _json_text(form["json"])
    _list(form.get("choice", ()), "choice")
    return pb.StructuredOutputs(**form)


def _corpus(value: object) -> pb.CorpusOptions:
    keys = list(pb.CorpusOptions.DESCRIPTOR.fields_by_name)
    options = {"name": value} if isinstance(value, str) else _object(value, "it", keys)
    _list(options.get("documents", ()), "documents")
    if "documents" in options and not options["documents"]:
        raise _ShapeError("documents is empty")
    return pb.CorpusOptions(**options)


def _logit_bias(value: object) -> dict[int, float]:
    """JSON makes strings of the token ids."""
    biases = _object(value, "it").items()
    return {int(token) if isinstance(token, str) else token: bias for token, bias in biases}


def _allowed_token_ids(value: Any) -> object:
    if not len(value):  # on the wire, that would allow all
        raise _ShapeError("it is empty, which leaves no token to choose")
    return value


_CONVERTERS: dict[str, Callable[[Any], object]] = {
    "messages": lambda value: [_message(message) for message in _list(value, "it")],
    "tools": lambda value: [_tool(tool) for tool in _list(value, "it")],
    "tool_choice": _tool_choice,
    "structured_outputs": _structured_outputs,
    "chat_template_kwargs": lambda value: _json_text(dict(value.items())) if value else "",
    "corpus": _corpus,
    "logit_bias": _logit_bias,
    "stop": lambda value: [value] if isinstance(value, str) else value,
    "bad_words": lambda value: _list(value, "it"),
    "allowed_token_ids": _allowed_token_ids,
}


def set_field(request: Message, name: str, value: Any) -> None:
    """None leaves the field unset. A sampling option is set in `request.sampling`."""
    if value is None:
        return
    is_sampling = name in _SAMPLING and name not in request.DESCRIPTOR.fields_by_name
    if is_sampling and isinstance(request, pb.GenerateRequest | pb.ScoreRequest):
        request = request.sampling
    try:
        converted = _CONVERTERS[name](value) if name in _CONVERTERS else value
        request.MergeFrom(type(request)(**{name: converted}))
    except _ShapeError as error:
        raise InvalidRequestError(f"{name}: {error}", name) from None
    except (TypeError, ValueError, OverflowError, AttributeError) as error:
        problem = f"{name} has the wrong type or size: {str(error)[:200]}"
        raise InvalidRequestError(problem, name) from None
