"""The items of a response's input. Each becomes one piece of a chat."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator

from common.api.dialect.messages import call_piece, image_part, message_of, reasoning_piece
from common.api.dialect.shapes import BY_TYPE, FAIL_FAST, Shape, only
from kvrelay.v1 import inference_pb2 as pb


class InputText(Shape):
    type: Literal["input_text", "output_text", "text"]
    text: str

    def to_part(self) -> pb.ContentPart:
        return pb.ContentPart(text=self.text)


class InputRefusal(Shape):
    type: Literal["refusal"]
    refusal: str

    def to_part(self) -> pb.ContentPart:
        return pb.ContentPart(text=self.refusal)


class InputImage(Shape):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"

    def to_part(self) -> pb.ContentPart:
        return image_part(self.image_url, "high" if self.detail == "original" else self.detail)


_Part = Annotated[
    InputText | InputRefusal | InputImage, BY_TYPE, only(InputText, InputRefusal, InputImage)
]
_Content = str | Annotated[list[_Part], FAIL_FAST]


def _parts(content: _Content) -> list[pb.ContentPart]:
    if isinstance(content, str):
        return [pb.ContentPart(text=content)]
    return [part.to_part() for part in content]


class MessageItem(Shape):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def to_piece(self) -> pb.Message:
        return message_of(self.role, _parts(self.content))


class FunctionCallItem(Shape):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""

    def to_piece(self) -> pb.Message:
        return call_piece(self.call_id, self.name, self.arguments)


class FunctionOutputItem(Shape):
    ignored: ClassVar[frozenset[str]] = Shape.ignored | {"name"}  # its call has that

    type: Literal["function_call_output"]
    call_id: str
    output: _Content

    def to_piece(self) -> pb.Message:
        return message_of("tool", _parts(self.output), self.call_id)


class ReasoningText(Shape):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class ReasoningItem(Shape):
    # Only the server that encrypted it could read it, and kvrelay encrypts nothing.
    ignored: ClassVar[frozenset[str]] = Shape.ignored | {"encrypted_content"}

    type: Literal["reasoning"]
    content: Annotated[list[ReasoningText], FAIL_FAST] = []  # noqa: RUF012
    summary: Annotated[list[ReasoningText], FAIL_FAST] = []  # noqa: RUF012

    def to_piece(self) -> pb.Message:
        return reasoning_piece("\n".join(part.text for part in self.content or self.summary))


class ItemReference(Shape):
    """Stands for an item of a stored response's output."""

    type: Literal["item_reference"] = "item_reference"
    id: str


def _mark_reference(value: object) -> object:
    """A reference, like a message, may leave out its type."""
    if isinstance(value, dict) and "id" in value and not (value.get("type") or "role" in value):
        return value | {"type": "item_reference"}
    return value


_KINDS = (MessageItem, FunctionCallItem, FunctionOutputItem, ReasoningItem, ItemReference)
Item = Annotated[
    MessageItem | FunctionCallItem | FunctionOutputItem | ReasoningItem | ItemReference,
    BY_TYPE,
    only(*_KINDS, default="message"),
    BeforeValidator(_mark_reference),
]
