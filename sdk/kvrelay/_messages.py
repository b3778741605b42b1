"""Turns protobuf messages into the SDK's results."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any, TypeVar

from google.protobuf.message import Message

from kvrelay._types import (
    Difference,
    Logprob,
    Score,
    ToolCall,
    Trace,
    UpdateResult,
    Usage,
    Verification,
)
from kvrelay.protocol.receipts import verification_to_json
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.cluster_pb2 import UpdateWeightsResponse

T = TypeVar("T")


def read_record(kind: type[T], message: Message) -> T:
    """A dataclass from the message's fields of the same names. Unset or empty text is None."""

    def read(name: str) -> Any:
        optional = message.DESCRIPTOR.fields_by_name[name].has_presence
        value = getattr(message, name)
        return None if value == "" or (optional and not message.HasField(name)) else value

    return kind(**{field.name: read(field.name) for field in fields(kind)})  # type: ignore[arg-type]


def read_logprob(entry: pb.TokenLogprobs) -> Logprob:
    def read(message: pb.Logprob, top: tuple[Logprob, ...] = ()) -> Logprob:
        return Logprob(
            token_id=message.token_id,
            token_bytes=message.token_bytes,
            logprob=message.logprob,
            top=top,
        )

    return read(entry.chosen, tuple(read(alternative) for alternative in entry.top))


def read_tool_call(piece: pb.ToolCall) -> ToolCall:
    return ToolCall(index=piece.index, id=piece.id, name=piece.name, arguments=piece.arguments)


def join_tool_calls(pieces: Iterable[pb.ToolCall | ToolCall]) -> list[ToolCall]:
    calls: dict[int, list[pb.ToolCall | ToolCall]] = {}
    for piece in pieces:
        calls.setdefault(piece.index, []).append(piece)
    return [
        ToolCall(
            index=index,
            id=parts[0].id,
            name=parts[0].name,
            arguments="".join(piece.arguments for piece in parts),
        )
        for index, parts in calls.items()
    ]


def read_score(response: pb.ScoreResponse) -> Score:
    logprobs = [read_logprob(entry) for entry in response.logprobs]
    return Score(
        token_ids=[entry.token_id for entry in logprobs],
        logprobs=logprobs,
        loss=response.loss,
        reproducible=response.reproducible,
        system_fingerprint=response.system_fingerprint,
        model=response.model,
        request_id=response.request_id,
        usage=read_record(Usage, response.usage),
        trace=read_record(Trace, response.trace),
    )


def read_update(response: UpdateWeightsResponse) -> UpdateResult:
    model = response.model
    return UpdateResult(
        model=model.name,
        changed=response.changed,
        weights=model.weights,
        path=model.path,
        revision=model.revision,
        system_fingerprints=list(model.system_fingerprints),
    )


def read_verification(
    requests: Sequence[pb.VerifyRequest], responses: Sequence[pb.VerifyResponse]
) -> Verification:
    found = verification_to_json(requests, responses)
    difference = found.pop("difference")
    return Verification(**found, difference=difference and Difference(**difference))
