"""Builds a chat's messages from the smaller pieces that a dialect has."""

from collections.abc import Iterable, Sequence

from kvrelay import InvalidRequestError
from kvrelay.protocol.images import image_bytes
from kvrelay.v1 import inference_pb2 as pb


def image_part(url: str, detail: str = "") -> pb.ContentPart:
    try:
        return pb.ContentPart(image=pb.Image(data=image_bytes(url), detail=detail))
    except ValueError as error:
        raise InvalidRequestError(f"messages: {error}", "messages") from None


def message_of(role: str, parts: Sequence[pb.ContentPart], tool_call_id: str = "") -> pb.Message:
    """Texts are joined by line breaks, as a chat's parts are."""
    if any(part.HasField("image") for part in parts):
        return pb.Message(role=role, parts=parts, tool_call_id=tool_call_id)
    text = "\n".join(part.text for part in parts)
    return pb.Message(role=role, content=text, tool_call_id=tool_call_id)


def call_piece(call_id: str, name: str, arguments: str) -> pb.Message:
    call = pb.ToolCall(id=call_id, name=name, arguments=arguments)
    return pb.Message(role="assistant", tool_calls=[call])


def reasoning_piece(text: str) -> pb.Message:
    return pb.Message(role="assistant", reasoning=text)


def append_joined(request: pb.GenerateRequest, pieces: Iterable[pb.Message]) -> None:
    """Appends the pieces, with each reply's reasoning, text and calls in one message."""
    for run in _runs(pieces):
        request.messages.append(run[0])
        if len(run) > 1:
            message = request.messages[-1]
            message.content = "".join(piece.content for piece in run)
            message.reasoning = "".join(piece.reasoning for piece in run)
            message.tool_calls.extend(call for piece in run[1:] for call in piece.tool_calls)


def _runs(pieces: Iterable[pb.Message]) -> list[list[pb.Message]]:
    """A reply ends with its text, unless it has calls, which their results must follow."""
    runs: list[list[pb.Message]] = []
    is_open = has_text = has_calls = False
    for piece in pieces:
        is_reply = piece.role == "assistant" and not piece.parts
        if not (is_open and is_reply and (has_calls or piece.tool_calls or not has_text)):
            runs.append([])
            has_text = has_calls = False
        runs[-1].append(piece)
        is_open = is_reply
        has_text = has_text or (is_reply and bool(piece.content))
        has_calls = has_calls or bool(piece.tool_calls)
    return runs
