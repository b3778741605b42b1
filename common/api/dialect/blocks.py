"""Cuts a reply into blocks of reasoning, text and calls, which a dialect then writes."""

from dataclasses import dataclass, field
from typing import Any, Literal

import orjson

from common.api.dialect.body import DialectBody
from common.api.openai.gathering import MAX_BYTES, reply_too_large
from common.api.openai.replies import ChatReplies
from kvrelay.v1 import inference_pb2 as pb

Json = dict[str, Any]
Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    data: bytearray = field(default_factory=bytearray)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return self.data.decode()


def named_event(fields: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (fields["type"].encode(), orjson.dumps(fields))


class BlockWriter:
    """Writes one reply, whole or as events. A subclass has the dialect's shapes.

    Only the last block is open. The hooks, which return events, are called only for a stream.
    """

    resolved: pb.Resolved
    final: pb.GenerateResponse

    def __init__(self, body: DialectBody) -> None:
        self.blocks: list[Block] = []
        self.is_complete, self.size = False, 0
        self._as_chat, self._streams = ChatReplies(body), body.stream
        self._token_ids: list[int] | None = [] if body.return_token_ids else None

    def events(self, response: pb.GenerateResponse) -> bytes:
        """Adds the response to the reply, and returns its events, if it has any."""
        if response.HasField("resolved"):
            self.resolved = response.resolved
            self._as_chat.event(response)
            return self._opening() if self._streams else b""
        if self._token_ids is not None:
            self._token_ids += response.token_ids
        events, calls = b"", response.tool_calls
        if calls and not calls[0].name:  # the call that is open ends before anything else begins
            events += self._add("call", calls[0].arguments)
        if reasoning := response.reasoning:
            events += self._add("reasoning", reasoning)
        if text := response.text:
            events += self._add("text", text)
        for call in calls:
            if call.name:
                events += self._begin("call", call.id, call.name)
                events += self._add("call", call.arguments)
        if response.finish_reason:
            # Clients expect a reply to have a first block.
            events += b"" if self.blocks else self._begin("text")
            self.final, self.is_complete = response, True
            self._as_chat.event(response)
            events += self._closed(self.blocks[-1]) if self._streams else b""
        return events

    def gather(self, response: pb.GenerateResponse) -> int:
        """Adds the response to a reply that is not streamed, and returns about its bytes."""
        self.events(response)
        if self.size > MAX_BYTES:
            raise reply_too_large(f"{MAX_BYTES >> 20} MiB")
        return self.size

    def _begin(self, kind: Kind, call_id: str = "", name: str = "") -> bytes:
        events = self._closed(self.blocks[-1]) if self._streams and self.blocks else b""
        self.blocks.append(block := Block(kind, len(self.blocks), call_id, name))
        return events + self._opened(block) if self._streams else b""

    def _add(self, kind: Kind, text: str) -> bytes:
        events = b"" if self.blocks and self.blocks[-1].kind == kind else self._begin(kind)
        block, data = self.blocks[-1], text.encode()
        block.data += data
        self.size += len(data)
        return events + self._grew(block, text) if self._streams and text else events

    def _extras(self) -> Json:
        """What a chat's reply has beyond OpenAI's fields. The reply must be complete."""
        own = self._as_chat.usage_event()["kvrelay"]
        if self._token_ids is not None:
            own["prompt_token_ids"] = list(self.resolved.prompt_token_ids)
            own["token_ids"] = self._token_ids
        return {"system_fingerprint": self.resolved.system_fingerprint, "kvrelay": own}

    def _opening(self) -> bytes:
        raise NotImplementedError

    def _opened(self, block: Block) -> bytes:
        raise NotImplementedError

    def _grew(self, block: Block, text: str) -> bytes:
        raise NotImplementedError

    def _closed(self, block: Block) -> bytes:
        raise NotImplementedError
