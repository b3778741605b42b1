"""One result, in OpenAI's batch format."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

import kvrelay
from common.api.openai.errors import status_and_body
from common.kv.handoff import split_fingerprint
from kvrelay_cli.batch.entries import Entry


class Origin(NamedTuple):
    """What made a reply. The lines of one batch may name different models and adapters."""

    model: str
    is_adapter: bool
    fingerprint: str

    @classmethod
    def of(cls, body: dict[str, Any]) -> "Origin":
        _, tag = split_fingerprint(fingerprint := body["system_fingerprint"])
        return cls(body["model"], bool(tag), fingerprint)


@dataclass(frozen=True)
class Result:
    id: str
    line: bytes
    origin: Origin | None = None
    problem: str = ""


def start_of(entry: Entry) -> bytes:
    """The start of the entry's result line, up to its `response` field."""
    return b'{"id":"%b","custom_id":%b,' % (entry.id.encode(), entry.custom_id)


def _line(entry: Entry, status: int, body: object, error: object) -> bytes:
    response = {"status_code": status, "request_id": entry.id, "body": body}
    return start_of(entry) + orjson.dumps({"response": response, "error": error})[1:] + b"\n"


def success(entry: Entry, body: dict[str, Any]) -> Result:
    return Result(entry.id, _line(entry, 200, body, None), Origin.of(body))


def failure(entry: Entry, error: kvrelay.Error) -> Result:
    status, body = status_and_body(error)
    problem = f"line {entry.line}: {error}"
    summary = {"code": body["error"]["code"] or body["error"]["type"], "message": problem}
    return Result(entry.id, _line(entry, status, body, summary), problem=problem)
