"""A streamed reply as server-sent events."""

import orjson

from common.api.openai.replies import Replies
from kvrelay.v1 import inference_pb2 as pb


def event_bytes(body: object) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(body)


class Events:
    """Most of a choice's events differ only in their text, so the bytes around that are kept."""

    def __init__(self, replies: Replies) -> None:
        self._replies = replies
        self._frames: dict[int, tuple[bytes, bytes]] = {}  # by choice

    def of(self, response: pb.GenerateResponse) -> bytes:
        """The response's event, or nothing if it has none."""
        index = response.index
        frame = self._frames.get(index)
        if frame and not (response.finish_reason or response.reasoning or response.tool_calls):
            return orjson.dumps(response.text).join(frame)
        if not (fields := self._replies.event(response)):
            return b""
        if not (frame or response.finish_reason or self._replies.has_token_lists):
            self._frames[index] = self._frame(index)
        return event_bytes(fields)

    def _frame(self, index: int) -> tuple[bytes, bytes]:
        """The choice's first event, which has more fields, must have been made."""
        sample = self._replies.event(pb.GenerateResponse(index=index, text="\0"))
        before, _, after = event_bytes(sample).rpartition(orjson.dumps("\0"))
        return before, after
