"""A reply as a response object, or as the events that build one."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from itertools import count

import orjson

from common.api.dialect.blocks import Block, BlockWriter, Json, Kind, named_event
from common.api.dialect.messages import call_piece, reasoning_piece
from common.api.openai.gathering import json_list
from common.api.responses.ids import item_id, new_response_id
from common.api.responses.requests import ResponsesBody
from kvrelay import InvalidRequestError
from kvrelay.protocol.json_forms import token_text
from kvrelay.v1 import inference_pb2 as pb

_EVENT_NAMES: dict[Kind, str] = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponseWriter(BlockWriter):
    def __init__(self, body: ResponsesBody, on_growth: Callable[[int], None]) -> None:
        """`on_growth` is told the size of a stream's logprobs, which its last events repeat."""
        super().__init__(body)
        self.id, self._created = new_response_id(), int(time.time())
        # Tools and instructions may be long, and a stream has them three times.
        self._echoed = {name: _as_json(name, value) for name, value in body.echoed().items()}
        self._numbers = count()
        self._delta_head = b""  # the bytes that all the open block's deltas begin with
        self._wants_logprobs, self._on_growth = body.wants_logprobs, on_growth
        # As JSON text: each block's logprobs, and those of tokens whose text has yet to come.
        self._logprobs, self._unplaced = defaultdict[int, bytearray](bytearray), bytearray()
        self._new_logprobs = b""

    def events(self, response: pb.GenerateResponse) -> bytes:
        if self._wants_logprobs:
            self._note_logprobs(response)
        return super().events(response)

    def whole(self) -> bytes:
        return self._whole

    def closing(self) -> bytes:
        return self._event(f"response.{self._status()}", response=orjson.Fragment(self._whole))

    def failure(self, error: Json) -> bytes:
        """`error` is a body in OpenAI's shape. Their package raises only at an event with one."""
        details = error["error"]
        code = "rate_limit_exceeded" if details["code"] == "overloaded" else "server_error"
        problem = {"code": code, "message": details["message"]}
        failed = self._response("failed") | {"error": problem, "output": self._output(cut=True)}
        first = self._event("error", **problem, param=details["param"], error=details)
        return first + self._event("response.failed", response=failed)

    def pieces(self) -> list[pb.Message]:
        """The output, as the pieces that it would make if a client sent it back."""
        return [_piece(block) for block in self.blocks]

    def _note_logprobs(self, response: pb.GenerateResponse) -> None:
        """Only the answer's tokens are reported, as there is no place for the others."""
        for entry in response.logprobs:
            top = [_logprob(rival) for rival in entry.top]
            self._unplaced += orjson.dumps(_logprob(entry.chosen) | {"top_logprobs": top}) + b","
        is_in_text = bool(self.blocks) and self.blocks[-1].kind == "text"
        if response.text or (response.finish_reason and is_in_text and not response.tool_calls):
            self._new_logprobs = bytes(self._unplaced)
            self._unplaced.clear()
            if not response.text:
                self._place_logprobs()
        elif response.reasoning or response.tool_calls:
            self._unplaced.clear()

    def _add(self, kind: Kind, text: str) -> bytes:
        events = super()._add(kind, text)
        if self._new_logprobs and kind == "text":
            self._place_logprobs()
        return events

    def _place_logprobs(self) -> None:
        self._logprobs[self.blocks[-1].index] += self._new_logprobs
        self.size += len(self._new_logprobs)
        self._new_logprobs = b""
        if self._streams:
            self._on_growth(self.size)

    def _event(self, kind: str, **fields: object) -> bytes:
        return named_event({"type": kind, "sequence_number": next(self._numbers), **fields})

    def _opening(self) -> bytes:
        response = self._response("in_progress")
        kinds = ("response.created", "response.in_progress")
        return b"".join(self._event(kind, response=response) for kind in kinds)

    def _opened(self, block: Block) -> bytes:
        place, item = self._place(block), self._item(block, "in_progress")
        head = named_event({"type": f"{_EVENT_NAMES[block.kind]}.delta", **place})
        self._delta_head = head.removesuffix(b"}\n\n")
        if block.kind == "call":
            return self._event("response.output_item.added", output_index=block.index, item=item)
        (part,), item["content"] = item["content"], []
        added = self._event("response.output_item.added", output_index=block.index, item=item)
        return added + self._event("response.content_part.added", **place, part=part)

    def _grew(self, block: Block, text: str) -> bytes:
        logprobs = b',"logprobs":[%b]' % self._new_logprobs[:-1] if block.kind == "text" else b""
        values = (self._delta_head, next(self._numbers), orjson.dumps(text), logprobs)
        return b'%b,"sequence_number":%d,"delta":%b%b}\n\n' % values

    def _closed(self, block: Block) -> bytes:
        place, name = self._place(block), f"{_EVENT_NAMES[block.kind]}.done"
        item = self._item(block, self._status() if self.is_complete else "completed")
        if block.kind == "call":
            events = self._event(name, **place, name=block.name, arguments=item["arguments"])
        else:
            (part,) = item["content"]
            repeated = {key: part[key] for key in ("text", "logprobs") if key in part}
            events = self._event(name, **place, **repeated)
            events += self._event("response.content_part.done", **place, part=part)
        done = self._event("response.output_item.done", output_index=block.index, item=item)
        return events + done

    def _place(self, block: Block) -> Json:
        place = {"item_id": item_id(self.id, block.kind, block.index), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": item_id(self.id, block.kind, block.index), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call", **call}
        if block.kind == "reasoning":
            thought = {"type": "reasoning_text", "text": block.text}
            return item | {"type": "reasoning", "summary": [], "content": [thought]}
        logprobs = json_list(self._logprobs[block.index])
        part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}
        return item | {"type": "message", "role": "assistant", "content": [part]}

    def _status(self) -> str:
        return "incomplete" if self.final.finish_reason == "length" else "completed"

    def _output(self, *, cut: bool) -> list[Json]:
        return [
            self._item(block, "incomplete" if cut and block is self.blocks[-1] else "completed")
            for block in self.blocks
        ]

    def _response(self, status: str) -> Json:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self.resolved.model,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "completed_at", "usage")),
            "temperature": self.resolved.sampling.temperature,
            "top_p": self.resolved.sampling.top_p,
            **self._echoed,
        }

    @cached_property
    def _whole(self) -> bytes:
        usage, is_cut = self.final.usage, self._status() == "incomplete"
        # Any block may be cached, and nothing is charged for that, so no write is reported.
        input_details = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0}
        ending = {
            "output": self._output(cut=is_cut),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "completed_at": None if is_cut else int(time.time()),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": input_details,
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        return orjson.dumps(self._response(self._status()) | ending | self._extras())


def _as_json(field: str, value: object) -> orjson.Fragment:
    try:
        return orjson.Fragment(orjson.dumps(value))
    except orjson.JSONEncodeError:
        raise InvalidRequestError(f"{field} is nested too deeply", field) from None


def _logprob(logprob: pb.Logprob) -> Json:
    data = logprob.token_bytes
    return {"token": token_text(data), "logprob": logprob.logprob, "bytes": list(data)}


def _piece(block: Block) -> pb.Message:
    if block.kind == "call":
        return call_piece(block.call_id, block.name, block.text)
    if block.kind == "reasoning":
        return reasoning_piece(block.text)
    return pb.Message(role="assistant", content=block.text)
