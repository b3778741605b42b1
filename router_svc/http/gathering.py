"""A reply that is not streamed is held until it is whole, so it is kept compact and is limited."""

from collections import defaultdict
from typing import Any

import orjson

from kvrelay import InvalidRequestError, ToolCall
from kvrelay.v1 import inference_pb2 as pb
from router_svc.http.budgets import Budget

MAX_TOKENS = 1 << 23
MAX_LOGPROBS = 1 << 21
MAX_BYTES = 256 << 20
_MOST_HELD_BYTES = 2 * MAX_BYTES  # for one tenant
_WAY_OUT = "set stream, or ask for fewer choices, prompts, tokens or logprobs"


def excess(request: pb.GenerateRequest, prompts: int, repeated_tokens: int) -> str:
    """Which limit it asks too much for, if any. `repeated_tokens` are of all its prompts."""
    sampling = request.sampling
    n, own_tokens = sampling.n or 1, prompts * sampling.max_tokens
    scored = (own_tokens + repeated_tokens * request.echo) * sampling.HasField("logprobs")
    for what, count, most in (
        ("tokens", n * (own_tokens + repeated_tokens), MAX_TOKENS),
        ("logprobs", n * scored * (1 + sampling.logprobs), MAX_LOGPROBS),
    ):
        if count > most:
            return f"{most:,} {what}, and this one could have {count:,}"
    return ""


def too_large(limit: str) -> InvalidRequestError:
    problem = f"a reply that is not streamed may have at most {limit}; {_WAY_OUT}"
    return InvalidRequestError(problem, "stream")


class GatheredChoice:
    """Its lists are kept as the JSON that they will be, which is a tenth the size of objects."""

    def __init__(self) -> None:
        self.text, self.reasoning, self.finish_reason = bytearray(), bytearray(), ""
        self._calls: list[tuple[str, str, bytearray]] = []
        self._lists = defaultdict[str, bytearray](bytearray)

    def add(self, response: pb.GenerateResponse, lists: dict[str, list[Any]]) -> int:
        """Returns the bytes that it grew by."""
        parts = [(self.text, response.text.encode()), (self.reasoning, response.reasoning.encode())]
        for piece in response.tool_calls:
            if piece.name:
                self._calls.append((piece.id, piece.name, bytearray()))
            parts.append((self._calls[piece.index][2], piece.arguments.encode()))
        for name, items in lists.items():
            parts.append((self._lists[name], orjson.dumps(items)[1:-1] + b"," if items else b""))
        self.finish_reason, size = response.finish_reason, 0
        for whole, more in parts:
            whole.extend(more)
            size += len(more)
        return size

    def calls(self) -> list[ToolCall]:
        return [
            ToolCall(index=index, id=call_id, name=name, arguments=arguments.decode())
            for index, (call_id, name, arguments) in enumerate(self._calls)
        ]

    def lists(self) -> dict[str, orjson.Fragment]:
        return {
            name: orjson.Fragment(b"".join((b"[", memoryview(items)[:-1], b"]")))
            for name, items in self._lists.items()
        }


class Holdings(Budget):
    """What all of a tenant's unsent replies hold."""

    def __init__(self) -> None:
        problem = f"over {_MOST_HELD_BYTES >> 20} MiB of replies are held at once; {_WAY_OUT}"
        super().__init__(_MOST_HELD_BYTES, problem)
