"""The body of `POST /v1/messages`, validated and turned into a `GenerateRequest`."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from common.api.anthropic.content import InputMessage, TextBlock, json_text
from common.api.dialect.body import DialectBody
from common.api.dialect.shapes import FAIL_FAST, Shape, only
from common.api.errors import ThreadNotFoundError
from kvrelay import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb

# Claude Code begins its system prompt with this line, which is not meant for the model. It changes
# with each request, so no block after it would ever be found in a cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n?")


class CustomTool(Shape):
    # There is no tool search, so every tool is shown at once.
    ignored: ClassVar[frozenset[str]] = Shape.ignored | {"defer_loading"}

    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: Annotated[list[dict[str, Any]], FAIL_FAST] = []  # noqa: RUF012
    strict: bool = False
    eager_input_streaming: bool = False
    allowed_callers: Annotated[list[Literal["direct"]], FAIL_FAST] = []  # noqa: RUF012

    def for_chat(self) -> dict[str, Any]:
        description = self.description
        if self.input_examples:
            description += f"\nExamples of its input: {json_text(self.input_examples, 'tools')}"
        function = {"name": self.name, "description": description, "strict": self.strict}
        return {"function": function | {"parameters": self.input_schema}}


class ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> object:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Shape):
    # The budget is a target that open models have no way to be told. Thinking is always shown.
    ignored: ClassVar[frozenset[str]] = frozenset(("budget_tokens", "display"))

    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Shape):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Shape):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class KeepAll(Shape):
    type: Literal["all"]


class KeepThinking(Shape):
    """The one edit of the context that changes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeepAll


class ContextManagement(Shape):
    edits: Annotated[list[Annotated[KeepThinking, only(KeepThinking)]], FAIL_FAST] = []  # noqa: RUF012


class Thread(Shape):
    """Asks the server to hold a conversation. Clients must cope with one that has been lost."""

    type: Literal["create", "continue"]
    previous_message_id: str = ""


_Tool = Annotated[CustomTool, only(CustomTool, default="custom")]


class CountBody(DialectBody):
    """Counts the tokens of a message's prompt, as Anthropic's API does."""

    refused: ClassVar[tuple[str, ...]] = (*DialectBody.refused, "stop", "stream_options")
    ignored: ClassVar[tuple[str, ...]] = (
        *("cache_control", "diagnostics", "inference_geo", "speed"),
        *("billing_policy", "server_timeout_minutes"),
    )
    neutral_values: ClassVar[dict[str, list[object]]] = DialectBody.neutral_values | {
        "mcp_servers": [[]]
    }
    conversation_field: ClassVar[str] = "messages"

    messages: Annotated[list[InputMessage], FAIL_FAST]
    system: str | Annotated[list[Annotated[TextBlock, only(TextBlock)]], FAIL_FAST] = ""
    stop_sequences: Annotated[list[str], FAIL_FAST] | None = None
    tools: Annotated[list[_Tool], FAIL_FAST] = []  # noqa: RUF012
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # what output_config.format was called at first
    context_management: ContextManagement | None = None
    thread: Thread | None = None

    def to_request(self, index: int = 0, *, omit_long_options: bool = False) -> pb.GenerateRequest:
        if self.thread and self.thread.type == "continue":
            raise ThreadNotFoundError("kvrelay holds no threads; send the whole conversation")
        pieces = [piece for message in self.messages for piece in message.to_pieces()]
        if pieces and pieces[-1] == pb.Message(role="assistant", content=""):
            pieces.pop()  # an empty prefill
        if not pieces:
            raise InvalidRequestError("messages is empty", "messages")
        form = self.output_config.format or self.output_format
        request = self._chat_request(
            [*self._system(), *pieces],
            {"json": form.json_schema, "strict": True} if form else None,
            stop=self.stop_sequences,
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self._effort(),
            chat_template_kwargs=self._variables() | (self.chat_template_kwargs or {}),
        )
        is_left_to_us = self.continue_final_message is None and self.add_generation_prompt is None
        if is_left_to_us and pieces[-1].role == "assistant":
            request.continue_final_message = True
        return request

    def _system(self) -> list[pb.Message]:
        system = self.system
        text = system if isinstance(system, str) else "\n".join(block.text for block in system)
        text = _BILLING_HEADER.sub("", text, count=1)
        return [pb.Message(role="system", content=text)] if text else []

    def _effort(self) -> str | None:
        if self.thinking and self.thinking.type == "disabled":
            return "none"
        return "medium" if self.output_config.effort == "medium" else None

    def _variables(self) -> dict[str, object]:
        """Clients send a level of effort to every model, so a template that has none ignores it."""
        if self._effort() == "none":
            return {}
        variables: dict[str, object] = {"enable_thinking": True} if self.thinking else {}
        if (effort := self.output_config.effort) not in (None, "medium"):
            variables["reasoning_effort"] = "low" if effort == "low" else "high"
        return variables

    def renamed_fields(self) -> dict[str, str]:
        names = {"stop": "stop_sequences", "reasoning_effort": "thinking"}
        if self.structured_outputs is None:
            names["structured_outputs"] = "output_config.format"
        return names


class MessagesBody(CountBody):
    """Generates a message, as Anthropic's API does."""

    max_tokens: int
