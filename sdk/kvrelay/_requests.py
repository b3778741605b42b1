"""Turns the clients' arguments into protobuf requests."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.message import Message

from kvrelay._errors import InvalidRequestError
from kvrelay._types import GenerateOptions, Prompt, Reply, ScoreOptions
from kvrelay.protocol.fields import set_field
from kvrelay.protocol.saved_replies import verify_requests
from kvrelay.v1 import inference_pb2 as pb


def _fill(request: Message, prompt: Prompt, options: Mapping[str, object], known: type) -> None:
    """`known` is the TypedDict of the options that this call takes."""
    for name in options:
        if name not in known.__annotations__:
            raise TypeError(f"unexpected keyword argument {name!r}")
    if isinstance(prompt, str):
        set_field(request, "prompt", prompt)
    elif isinstance(prompt, Mapping | bytes) or not hasattr(prompt, "__len__"):
        raise InvalidRequestError("a prompt is text, token ids or a list of messages", "prompt")
    elif len(prompt) and isinstance(prompt[0], Mapping):
        set_field(request, "messages", prompt)
    else:
        set_field(request, "prompt_token_ids", prompt)
    for name, value in options.items():
        set_field(request, name, value)


def generate_request(prompt: Prompt, options: GenerateOptions) -> pb.GenerateRequest:
    _fill(request := pb.GenerateRequest(), prompt, options, GenerateOptions)
    return request


def score_request(
    prompt: Prompt, continuation: str | Sequence[int] | None, options: ScoreOptions
) -> pb.ScoreRequest:
    _fill(request := pb.ScoreRequest(), prompt, options, ScoreOptions)
    if isinstance(continuation, str):
        set_field(request, "continuation", continuation)
    elif continuation is not None:
        set_field(request, "continuation_token_ids", continuation)
        if not request.continuation_token_ids:  # on the wire, empty looks like unset
            raise InvalidRequestError("continuation has no tokens", "continuation")
    return request


def tokenize_request(prompt: Prompt, **options: object) -> pb.TokenizeRequest:
    _fill(request := pb.TokenizeRequest(), prompt, options, ScoreOptions)
    return request


def detokenize_request(token_ids: Sequence[int], **options: object) -> pb.DetokenizeRequest:
    request = pb.DetokenizeRequest()
    for name, value in (options | {"token_ids": token_ids}).items():
        set_field(request, name, value)
    return request


def requests_to_verify(reply: Reply | Mapping[str, Any]) -> list[pb.VerifyRequest]:
    if isinstance(reply, Reply):
        return verify_requests(reply.to_dict())
    # The replies of the openai and anthropic packages keep the fields that they do not know.
    return verify_requests(reply.model_dump() if hasattr(reply, "model_dump") else reply)
