"""A reply that is not streamed is held until it is whole, so it is kept compact and is limited."""

from collections import defaultdict
from typing import Any

import orjson

from kvrelay import InvalidRequestError, ToolCall
from kvrelay.v1 import inference_pb2 as pb

MAX_TOKENS = 1 << 23
MAX_LOGPROBS = 1 << 21
MAX_BYTES = 256 << 20
WAY_OUT = "set stream, or ask for fewer choices, prompts, tokens or logprobs"


def exceeded_limit(request: pb.GenerateRequest, prompts: int, repeated_tokens: int) -> str:
    """The limit that a reply could exceed, in words, or "" if it must fit.

    `repeated_tokens` counts the tokens of all the prompts, if the reply repeats them.
    """
    sampling = request.sampling
    n, new_tokens = sampling.n or 1, prompts * sampling.max_tokens
    scored = (new_tokens + repeated_tokens * request.echo) * sampling.HasField("logprobs")
    logprobs = n * scored * (1 + sampling.logprobs)
    repeated_tokens *= 1 if request.messages else n  # a chat has its prompt only once
    if request.HasField("prompt_logprobs"):
        logprobs += repeated_tokens * (1 + request.prompt_logprobs)
    for what, count, most in (
        ("tokens", n * new_tokens + repeated_tokens, MAX_TOKENS),
        ("logprobs", logprobs, MAX_LOGPROBS),
    ):
        if count > most:
            return f"{most:,} {what}, and this one could have {count:,}"
    return ""


def reply_too_large(limit: str) -> InvalidRequestError:
    problem = f"a reply that is not streamed may have at most {limit}; {WAY_OUT}"
    return InvalidRequestError(problem, "stream")


def json_items(items: list[Any]) -> bytes:
    """JSON text that can be joined to more such text, and then given to `json_list`."""
    return orjson.dumps(items)[1:-1] + b"," if items else b""


def json_list(items: bytearray) -> orjson.Fragment:
    return orjson.Fragment(b"".join((b"[", memoryview(items)[:-1], b"]")))


class GatheredChoice:
    """One choice so far. Its per-token lists are kept as JSON text, a tenth of objects' size."""

    def __init__(self) -> None:
        self.text, self.reasoning, self.finish_reason = bytearray(), bytearray(), ""
        self.stop_reason: str | int | None = None
        self._calls: list[tuple[str, str, bytearray]] = []
        self._lists = defaultdict[str, bytearray](bytearray)

    def add(self, response: pb.GenerateResponse, lists: dict[str, list[Any]]) -> int:
        """Returns how many bytes the choice grew by."""
        parts = [(self.text, response.text.encode()), (self.reasoning, response.reasoning.encode())]
        for piece in response.tool_calls:
            if piece.name:
                self._calls.append((piece.id, piece.name, bytearray()))
            parts.append((self._calls[piece.index][2], piece.arguments.encode()))
        for name, items in lists.items():
            parts.append((self._lists[name], json_items(items)))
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
        return {name: json_list(items) for name, items in self._lists.items()}
