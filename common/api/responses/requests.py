"""The body of `POST /v1/responses`, validated and turned into a `GenerateRequest`."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, WithJsonSchema

from common.api.bodies import JsonBody
from common.api.dialect.body import DialectBody
from common.api.dialect.shapes import BY_TYPE, FAIL_FAST, Shape, only
from common.api.openai.requests import JsonSchemaFormat, ResponseFormat
from common.api.responses.items import Item, ItemReference
from kvrelay import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb

# The router checks it. pydantic would say of a wrong mode only that it is not an object.
_Mode = Annotated[str, WithJsonSchema({"type": "string", "enum": ["auto", "none", "required"]})]


class FunctionTool(Shape):
    # There is no tool search, so every tool is shown at once. A result's schema is not shown.
    ignored: ClassVar[frozenset[str]] = Shape.ignored | {"defer_loading", "output_schema"}

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def for_chat(self) -> dict[str, Any]:
        return {"function": {key: value for key, value in self if key != "type"}}


_Tools = Annotated[list[Annotated[FunctionTool, only(FunctionTool)]], FAIL_FAST]


class NamedFunction(Shape):
    type: Literal["function"]
    name: str

    def for_chat(self) -> dict[str, Any]:
        return {"function": {"name": self.name}}


class AllowedTools(Shape):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: _Tools

    def for_chat(self) -> dict[str, Any]:
        tools = [tool.for_chat() for tool in self.tools]
        return {"type": self.type, self.type: {"mode": self.mode, "tools": tools}}


_Choice = Annotated[NamedFunction | AllowedTools, BY_TYPE, only(NamedFunction, AllowedTools)]


class TextFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")

    def to_structured_outputs(self) -> dict[str, object] | None:
        form = JsonSchemaFormat(strict=self.strict, schema=self.json_schema)
        return ResponseFormat(type=self.type, json_schema=form).to_structured_outputs()


class TextOptions(Shape):
    format: TextFormat = TextFormat(type="text", schema=None)
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Shape):
    # A reply has the reasoning itself, so there is nothing to summarise.
    ignored: ClassVar[frozenset[str]] = frozenset(("summary", "generate_summary"))

    effort: str | None = None
    # The chat template decides which earlier reasoning the model sees.
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class _Storing(JsonBody):
    """A chat ignores these two, so `Body.parse` drops them."""

    store: bool = True
    metadata: Annotated[dict[str, str], Field(max_length=16)] = {}  # noqa: RUF012


class ResponsesBody(DialectBody, _Storing):
    """A conversation to go on with, as OpenAI's Responses API takes it."""

    refused: ClassVar[tuple[str, ...]] = (*DialectBody.refused, "max_tokens")
    # max_tool_calls counts only the calls of hosted tools.
    ignored: ClassVar[tuple[str, ...]] = ("max_tool_calls", "client_metadata", "storage_routing")
    conversation_field: ClassVar[str] = "input"

    input: str | Annotated[list[Item], FAIL_FAST] = []  # noqa: RUF012
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = None
    tools: _Tools = []  # noqa: RUF012
    tool_choice: _Choice | _Mode = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Annotated[list[str], FAIL_FAST] = []  # noqa: RUF012
    top_logprobs: int = 0
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        storing = _Storing.parse({name: fields.get(name) for name in _Storing.model_fields})
        return super().parse(fields).model_copy(update=dict(storing))

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def referenced_items(self) -> list[str]:
        items = () if isinstance(self.input, str) else self.input
        return [item.id for item in items if isinstance(item, ItemReference)]

    def input_pieces(self, look_up: Callable[[str], pb.Message]) -> list[pb.Message]:
        """`look_up` gives the stored item that has an id."""
        if isinstance(self.input, str):
            return [pb.Message(role="user", content=self.input)]
        return [
            look_up(item.id) if isinstance(item, ItemReference) else item.to_piece()
            for item in self.input
        ]

    def request_for(self, pieces: Sequence[pb.Message]) -> pb.GenerateRequest:
        """`pieces` are the whole conversation: those of earlier responses, and then the input's."""
        if not pieces:
            raise InvalidRequestError("input is empty", "input")
        system = [pb.Message(role="system", content=self.instructions)] if self.instructions else []
        choice = self.tool_choice
        return self._chat_request(
            [*system, *pieces],
            self.text.format.to_structured_outputs(),
            max_tokens=self.max_output_tokens,
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else choice.for_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
            logprobs=self.top_logprobs if self.wants_logprobs else None,
        )

    def echoed(self) -> dict[str, Any]:
        """The fields that a response repeats."""
        names = (
            *("instructions", "previous_response_id", "max_output_tokens", "parallel_tool_calls"),
            *("top_logprobs", "truncation", "background", "store", "metadata"),
        )
        choice = self.tool_choice
        return {name: getattr(self, name) for name in names} | {
            "tools": [dict(tool) for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.as_sent(),
            "text": self.text.as_sent(),
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
        }

    def renamed_fields(self) -> dict[str, str]:
        names = {"structured_outputs": "text.format"} if self.structured_outputs is None else {}
        return names | {
            "messages": "input",
            "prompt": "input",  # this API's own `prompt` names a stored template
            "max_tokens": "max_output_tokens",
            "reasoning_effort": "reasoning.effort",
            "logprobs": "top_logprobs",
        }
