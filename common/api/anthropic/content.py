"""A request's messages and their content blocks, and the pieces of a chat that they become."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from common.api.dialect.messages import call_piece, image_part, message_of, reasoning_piece
from common.api.dialect.shapes import BY_TYPE, FAIL_FAST, Shape, only
from kvrelay import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb


def json_text(value: object, field: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise InvalidRequestError(f"{field} is nested too deeply", field) from None


class _Said(Shape):
    """A block that is one part of a chat's message."""

    def to_part(self) -> pb.ContentPart:
        raise NotImplementedError


class TextBlock(_Said):
    type: Literal["text"]
    text: str

    def to_part(self) -> pb.ContentPart:
        return pb.ContentPart(text=self.text)


class Base64Source(Shape):
    type: Literal["base64"]
    media_type: str = ""  # an image's own bytes say what it is
    data: str


class UrlSource(Shape):
    type: Literal["url"]
    url: str


class ImageBlock(_Said):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, BY_TYPE, only(Base64Source, UrlSource)]

    def to_part(self) -> pb.ContentPart:
        if isinstance(self.source, UrlSource):
            return image_part(self.source.url)
        return image_part(f"data:;base64,{self.source.data}")


class TextSource(Shape):
    type: Literal["text"]
    media_type: str = ""
    data: str


class NoCitations(Shape):
    enabled: Literal[False] = False


class DocumentBlock(_Said):
    type: Literal["document"]
    source: Annotated[TextSource, only(TextSource)]
    title: str = ""
    context: str = ""
    citations: NoCitations | None = None

    def to_part(self) -> pb.ContentPart:
        lines = (self.title, self.context, self.source.data)
        return pb.ContentPart(text="\n".join(filter(None, lines)))


class ToolReferenceBlock(_Said):
    """What a client's own tool search finds. The model has been shown every tool already."""

    type: Literal["tool_reference"]
    tool_name: str

    def to_part(self) -> pb.ContentPart:
        return pb.ContentPart(text=self.tool_name)


class _Piece(Shape):
    """A block that is a piece by itself, in the messages of one role."""

    role: ClassVar[str] = "assistant"

    def to_piece(self) -> pb.Message:
        raise NotImplementedError


class ThinkingBlock(_Piece):
    # A signature or redacted data means something only to the server that made it.
    ignored: ClassVar[frozenset[str]] = Shape.ignored | {"signature", "data"}

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    def to_piece(self) -> pb.Message:
        return reasoning_piece(self.thinking)


class ToolUseBlock(_Piece):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def to_piece(self) -> pb.Message:
        return call_piece(self.id, self.name, json_text(self.input, "messages"))


_InResult = Annotated[
    TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock,
    BY_TYPE,
    only(TextBlock, ImageBlock, DocumentBlock, ToolReferenceBlock),
]


class ToolResultBlock(_Piece):
    role: ClassVar[str] = "user"

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Annotated[list[_InResult], FAIL_FAST] = ""
    is_error: bool = False

    def to_piece(self) -> pb.Message:
        if isinstance(self.content, str):
            parts = [pb.ContentPart(text=self.content)]
        else:
            parts = [block.to_part() for block in self.content]
        if self.is_error:  # chat templates have no such flag, and the model must be told
            if not (parts and parts[0].HasField("text")):
                parts.insert(0, pb.ContentPart())
            parts[0].text = f"Error: {parts[0].text}"
        return message_of("tool", parts, self.tool_use_id)


_InMessage = Annotated[
    TextBlock | ImageBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    BY_TYPE,
    only(TextBlock, ImageBlock, DocumentBlock, ThinkingBlock, ToolUseBlock, ToolResultBlock),
]


class InputMessage(Shape):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[_InMessage], FAIL_FAST]

    def to_pieces(self) -> Iterator[pb.Message]:
        if isinstance(self.content, str) or not self.content:
            text = self.content if isinstance(self.content, str) else ""
            yield pb.Message(role=self.role, content=text)
            return
        # Results go first, since templates want them straight after their calls.
        blocks = sorted(self.content, key=lambda block: block.type != "tool_result")
        for _, group in groupby(blocks, lambda block: isinstance(block, _Said)):
            run = list(group)
            if parts := [block.to_part() for block in run if isinstance(block, _Said)]:
                yield message_of(self.role, parts)
            for block in run:
                if isinstance(block, _Piece):
                    if block.role != self.role:
                        problem = f"messages may have {block.type} only in the role {block.role}"
                        raise InvalidRequestError(problem, "messages")
                    yield block.to_piece()
