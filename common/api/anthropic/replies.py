"""A reply as a message, or as the events that build one."""

from contextlib import suppress

import orjson
from pydantic_core import from_json

from common.api.anthropic.requests import MessagesBody
from common.api.dialect.blocks import Block, BlockWriter, Json, Kind, named_event

# Some clients send back only thinking that has a signature. kvrelay checks none.
_SIGNATURE = "kvrelay"
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
_DELTAS: dict[Kind, tuple[bytes, bytes]] = {
    "reasoning": (b"thinking_delta", b"thinking"),
    "text": (b"text_delta", b"text"),
    "call": (b"input_json_delta", b"partial_json"),
}
_DELTA = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%b","%b":%b}}\n\n'
)


class MessageWriter(BlockWriter):
    """A stream's request must ask for its prompt's tokens, since the first event counts them."""

    def __init__(self, body: MessagesBody, *, is_held_to_context: bool) -> None:
        super().__init__(body)
        self._is_held_to_context = is_held_to_context
        self._eager = {tool.name for tool in body.tools if tool.eager_input_streaming}

    def whole(self) -> bytes:
        content = [self._content(block) for block in self.blocks]
        ending = {"content": content, **self._stop(), "usage": self._usage(), **self._extras()}
        return orjson.dumps(self._message() | ending)

    def closing(self) -> bytes:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return named_event(delta | self._extras()) + named_event({"type": "message_stop"})

    def _opening(self) -> bytes:
        # How much of the prompt was cached is known only at the end.
        usage = _usage(len(self.resolved.prompt_token_ids), cached=0, output=0)
        return named_event({"type": "message_start", "message": self._message() | {"usage": usage}})

    def _opened(self, block: Block) -> bytes:
        content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        start = {"type": "content_block_start", "index": block.index, "content_block": content}
        return named_event(start)

    def _grew(self, block: Block, text: str) -> bytes:
        # A held call still sends a delta for each token, so that the stream is never silent.
        return _delta(block, "" if self._is_held(block) else text)

    def _closed(self, block: Block) -> bytes:
        last = b""
        if self._is_held(block):
            last = _delta(block, self._input(block).decode())
        elif block.kind == "reasoning":
            last = _DELTA % (
                block.index,
                b"signature_delta",
                b"signature",
                orjson.dumps(_SIGNATURE),
            )
        return last + named_event({"type": "content_block_stop", "index": block.index})

    def _is_held(self, block: Block) -> bool:
        """Clients fail on input that is not JSON, and until a call ends that cannot be known."""
        return block.kind == "call" and block.name not in self._eager

    def _message(self) -> Json:
        return {
            "id": f"msg_{self.resolved.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self.resolved.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _content(self, block: Block) -> Json:
        if block.kind == "call":
            arguments = orjson.Fragment(self._input(block))
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
        return {"type": "text", "text": block.text}

    def _input(self, block: Block) -> bytes:
        is_last = self.is_complete and block is self.blocks[-1]
        return tool_input(block.text, is_cut=is_last and self.final.finish_reason == "length")

    def _stop(self) -> Json:
        reason = _STOP_REASONS[self.final.finish_reason]
        if reason == "max_tokens" and self._is_held_to_context:
            reason = "model_context_window_exceeded"
        elif reason == "end_turn" and self.final.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.final.stop_string}
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.final.usage
        counts = _usage(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
        return counts | {"output_tokens_details": {"thinking_tokens": usage.reasoning_tokens}}


def tool_input(arguments: str, *, is_cut: bool) -> bytes:
    """Always a JSON object: the call's own, the whole part of one cut short, or its text."""
    data = arguments.encode().strip() or b"{}"
    with suppress(ValueError):
        if isinstance(orjson.loads(data), dict):
            return data
    if is_cut:
        with suppress(ValueError, TypeError):
            if isinstance(begun := from_json(data, allow_partial=True), dict):
                return orjson.dumps(begun)
    return orjson.dumps({"arguments": arguments})


def _delta(block: Block, text: str) -> bytes:
    return _DELTA % (block.index, *_DELTAS[block.kind], orjson.dumps(text))


def _usage(prompt: int, cached: int, output: int) -> Json:
    """The three counts of input add up to the prompt. Writing to the cache costs nothing more."""
    return {
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": output,
    }
