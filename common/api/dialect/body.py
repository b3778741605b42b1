"""The part of a dialect's body that is kvrelay's own: the options that a chat takes too."""

from collections.abc import Iterable
from typing import Any, ClassVar, Self

from pydantic import ConfigDict

from common.api.dialect.messages import append_joined
from common.api.limits import check_message_count
from common.api.openai.requests import Body, ChatBody
from kvrelay import InvalidRequestError
from kvrelay.protocol.fields import set_field
from kvrelay.v1 import inference_pb2 as pb


def _hide_refused(schema: dict[str, Any], body: type["DialectBody"]) -> None:
    for name in body.refused:
        schema["properties"].pop(name, None)


class DialectBody(Body):
    model_config = ConfigDict(json_schema_extra=_hide_refused)

    copied: ClassVar[tuple[str, ...]] = (
        *Body.copied,
        *("continue_final_message", "add_generation_prompt"),
    )
    # A chat's fields that the dialect has another name for, or no place to answer.
    refused: ClassVar[tuple[str, ...]] = (
        *("n", "max_completion_tokens", "response_format", "prompt_logprobs"),
    )
    # The dialect's fields that cannot change a reply.
    ignored: ClassVar[tuple[str, ...]] = ()
    # Both of the fields that shape a chat's end have a say in whether a message is continued.
    neutral_values: ClassVar[dict[str, list[object]]] = ChatBody.neutral_values | {
        "continue_final_message": []
    }
    conversation_field: ClassVar[str]

    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        for name in cls.refused:
            if fields.get(name) is not None:
                raise InvalidRequestError(f"{name} is not supported", name)
        if isinstance(entries := fields.get(cls.conversation_field), list):
            _check_counts(entries, cls.conversation_field)
        return super().parse({name: fields[name] for name in fields if name not in cls.ignored})

    def _chat_request(
        self, pieces: Iterable[pb.Message], form: dict[str, object] | None, **options: object
    ) -> pb.GenerateRequest:
        """`form` is the dialect's own structured output. `options` have a chat's shapes."""
        if form is not None and self.structured_outputs is not None:
            problem = "structured_outputs cannot be set together with a format"
            raise InvalidRequestError(problem, "structured_outputs")
        request = self._request(())
        for name, value in (options | {"structured_outputs": form}).items():
            set_field(request, name, value)
        append_joined(request, pieces)
        if not request.messages:
            raise InvalidRequestError("messages is empty", "messages")
        return request


def _check_counts(entries: list[Any], field: str) -> None:
    """Runs before validation, which for so many entries would hold up every stream."""
    contents = (entry.get("content") for entry in entries if isinstance(entry, dict))
    try:
        check_message_count(len(entries))
        check_message_count(sum(len(each) for each in contents if isinstance(each, list)))
    except InvalidRequestError as error:
        raise InvalidRequestError(str(error).replace("messages", field, 1), field) from None
