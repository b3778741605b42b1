"""OpenAI's request bodies, validated and turned into a `GenerateRequest`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, field_validator

from common.api.bodies import JsonBody, Strict
from common.api.limits import check_message_count, check_tool_count
from common.api.openai import shapes
from kvrelay import InvalidRequestError
from kvrelay.protocol.fields import set_field
from kvrelay.v1 import inference_pb2 as pb

# Options that may be long. For a list of prompts, only the first request carries them, and the
# router gives the others what it resolved for that one.
_LONG_OPTIONS = (
    *("logit_bias", "suppress_tokens", "allowed_token_ids", "bad_words"),
    *("stop_token_ids", "stop", "structured_outputs"),
)

# Fields that cannot change a reply, and so are accepted with any value.
_IGNORED_FIELDS = frozenset(
    (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
)
# Values that have no effect, and so are dropped. A route that lacks the field accepts no other.
_NEUTRAL_VALUES: dict[str, list[object]] = {
    "best_of": [1],
    "echo": [False],
    "top_logprobs": [0],
    "suffix": [""],
    "modalities": [["text"]],
    "tools": [[]],
    "tool_choice": ["auto"],
    "parallel_tool_calls": [True],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "reasoning_effort": ["medium"],
    "verbosity": ["medium"],
    "length_penalty": [1],
    "bad_words": [[]],
    "priority": [0],
    "add_generation_prompt": [True],
    "continue_final_message": [False],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [False],
    "include_stop_str_in_output": [False],
    "use_beam_search": [False],
}

_Ids = Annotated[list[int], Field(fail_fast=True)]
_Texts = Annotated[list[str], Field(fail_fast=True)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchemaFormat(Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    def to_structured_outputs(self) -> dict[str, object] | None:
        if self.type != "json_schema":
            return None if self.type == "text" else {"json_object": True}
        if (form := self.json_schema) is None:
            raise InvalidRequestError("response_format needs json_schema", "response_format")
        if form.json_schema is None:
            return {"json_object": True}
        return {"json": form.json_schema, "strict": bool(form.strict)}


def _length(value: object) -> int:
    return len(value) if isinstance(value, list | dict) else 0


def _whole_numbers(value: Any, depth: int = 2) -> Any:
    """Turns 3.0 into 3, also in lists of token ids, since pandas and spreadsheets write that.

    A float past 2**53 is left alone, as it may not be the number that was meant.
    """
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if depth and isinstance(value, list) and value:
        first = value[0][0] if value[0] and isinstance(value[0], list) else value[0]
        if isinstance(first, float):
            return [_whole_numbers(item, depth - 1) for item in value]
    return value


def check_counts(fields: dict[str, Any]) -> None:
    """Runs before validation, which for millions of entries would hold up every stream."""
    check_tool_count(_length(fields.get("tools")))
    if isinstance(messages := fields.get("messages"), list):
        check_message_count(len(messages))
        objects = [message for message in messages if isinstance(message, dict)]
        for key in ("content", "tool_calls"):
            check_message_count(sum(_length(message.get(key)) for message in objects))


def template_variables(
    chat_template_kwargs: dict[str, Any] | None, documents: list[Any] | None
) -> dict[str, Any]:
    return ({"documents": documents} if documents else {}) | (chat_template_kwargs or {})


class Body(JsonBody):
    """The fields that completions and chat have in common."""

    # Fields that go into the request as they are.
    copied: ClassVar[tuple[str, ...]] = (
        *("model", "n", "temperature", "top_k", "top_p", "min_p", "seed", "logit_bias"),
        *("repetition_penalty", "frequency_penalty", "presence_penalty", "suppress_tokens"),
        *("min_tokens", "stop", "stop_token_ids", "ignore_eos"),
        *("allowed_token_ids", "bad_words", "skip_special_tokens", "include_stop_str_in_output"),
        *("corpus", "cache_salt", "truncate_prompt_tokens", "add_special_tokens"),
        *("prompt_logprobs", "priority", "system_fingerprint", "logprobs_mode", "return_receipt"),
    )
    neutral_values: ClassVar[dict[str, list[object]]] = _NEUTRAL_VALUES

    model: str | None = None
    system_fingerprint: str | None = None
    n: int = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: shapes.LogitBias = None
    seed: int | None = None
    stop: str | _Texts | None = None
    stop_token_ids: _Ids | None = None
    ignore_eos: bool | None = None
    suppress_tokens: _Ids | None = None
    allowed_token_ids: _Ids | None = None
    bad_words: _Texts | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    add_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    priority: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: shapes.StructuredOutputs = None
    corpus: shapes.Corpus = None
    cache_salt: str | None = None
    truncate_prompt_tokens: int | None = None
    return_token_ids: bool = False
    return_receipt: bool = False
    logprobs_mode: shapes.LogprobsMode | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        check_counts(fields)
        known, kept = cls.model_fields, {}
        for name, value in fields.items():
            if name == "best_of" and value == fields.get("n"):
                continue  # the best n of n choices are just the n choices
            if (
                value is not None
                and name not in _IGNORED_FIELDS
                and value not in cls.neutral_values.get(name, ())
            ):
                if name not in known:
                    raise InvalidRequestError(f"{name[:100]} is not supported", name[:100])
                kept[name] = _whole_numbers(value)
        return super().parse(kept)

    def _request(self, without: Sequence[str], **more: object) -> pb.GenerateRequest:
        request = pb.GenerateRequest()
        form = self.response_format.to_structured_outputs() if self.response_format else None
        if form is not None and self.structured_outputs is not None:
            problem = "response_format and structured_outputs cannot both be set"
            raise InvalidRequestError(problem, "response_format")
        if self.stream and self.prompt_logprobs is not None:
            problem = (
                "prompt_logprobs cannot be used with stream, whose events have no place for it"
            )
            raise InvalidRequestError(problem, "prompt_logprobs")
        newer_limit = self.max_completion_tokens
        fields = {name: getattr(self, name) for name in self.copied} | more
        fields["max_tokens"] = self.max_tokens if newer_limit is None else newer_limit
        request.return_prompt_token_ids = self.return_token_ids
        for name, value in (
            fields | {"structured_outputs": form or self.structured_outputs}
        ).items():
            if name not in without:
                set_field(request, name, value)
        return request

    @property
    def prompt_count(self) -> int:
        return 1

    @property
    def repeats_prompt(self) -> bool:
        """Whether the reply grows with its prompt."""
        return self.prompt_logprobs is not None

    def to_request(self, index: int = 0, *, omit_long_options: bool = False) -> pb.GenerateRequest:
        """The request for the body's prompt at `index`."""
        raise NotImplementedError

    def renamed_fields(self) -> dict[str, str]:
        """Maps the name of a request's field to this body's name for it, where they differ."""
        names = {"structured_outputs": "response_format"} if self.structured_outputs is None else {}
        if self.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        return names

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Rewrites a refusal to name the field as the client wrote it."""
        try:
            yield
        except InvalidRequestError as error:
            message, names = str(error), self.renamed_fields()
            for request_name, body_name in names.items():
                message = re.sub(rf"\b{request_name}\b", body_name, message, count=1)
            error.args, error.field = (message,), names.get(error.field, error.field)
            raise


class CompletionBody(Body):
    """Continues a text, as OpenAI's Completions API does."""

    copied: ClassVar[tuple[str, ...]] = (*Body.copied, "logprobs", "echo")

    prompt: shapes.Prompt
    max_tokens: int | None = 16
    logprobs: int | None = None
    reasoning_effort: Literal["none"] | None = None
    echo: bool | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _accept_boolean(cls, value: object) -> object:
        """Some clients send true or false here, as the chat route takes it."""
        return (0 if value else None) if isinstance(value, bool) else value

    @property
    def repeats_prompt(self) -> bool:
        return bool(self.echo or self.return_token_ids) or super().repeats_prompt

    def _prompts(self) -> Sequence[Any]:
        prompt = self.prompt
        is_list = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if is_list else [prompt]

    @property
    def prompt_count(self) -> int:
        return len(self._prompts())

    def to_request(self, index: int = 0, *, omit_long_options: bool = False) -> pb.GenerateRequest:
        prompt = self._prompts()[index]
        if not isinstance(prompt, str | list):
            raise InvalidRequestError("prompt must be text or token ids", "prompt")
        return self._request(
            _LONG_OPTIONS * omit_long_options,
            **{"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt},
        )

    def renamed_fields(self) -> dict[str, str]:
        return super().renamed_fields() | {"prompt_token_ids": "prompt"}


class ChatBody(Body):
    """Answers a chat, as OpenAI's Chat Completions API does."""

    copied: ClassVar[tuple[str, ...]] = (
        *Body.copied,
        *("messages", "tools", "tool_choice", "parallel_tool_calls", "reasoning_effort"),
        *("continue_final_message", "add_generation_prompt"),
    )
    neutral_values: ClassVar[dict[str, list[object]]] = _NEUTRAL_VALUES | {
        "reasoning_effort": [],
        "add_generation_prompt": [],
    }

    messages: shapes.Messages
    logprobs: bool = False
    top_logprobs: int = 0
    tools: shapes.Tools = None
    tool_choice: shapes.ToolChoice = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: shapes.ReasoningEffort | None = None
    documents: shapes.Documents | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = Field(None, strict=False)  # 1 has always meant true

    def to_request(self, index: int = 0, *, omit_long_options: bool = False) -> pb.GenerateRequest:
        if not self.messages:
            raise InvalidRequestError("messages is empty", "messages")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        return self._request(
            _LONG_OPTIONS * omit_long_options,
            chat_template_kwargs=template_variables(self.chat_template_kwargs, self.documents),
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def renamed_fields(self) -> dict[str, str]:
        return super().renamed_fields() | ({"logprobs": "top_logprobs"} if self.logprobs else {})
