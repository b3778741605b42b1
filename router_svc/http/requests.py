"""OpenAI request bodies, turned into the one request that the router knows."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, Self

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from kvrelay import InvalidRequestError
from kvrelay._requests import set_field
from kvrelay.v1 import inference_pb2 as pb
from router_svc.checks import check_message_count, check_tool_count, require

# These may be long, so the prompts of a list share what the first made of them.
_SHARED = ("logit_bias", "suppress_tokens", "stop_token_ids", "stop", "structured_outputs")

# These cannot change a reply.
_IGNORED = frozenset(
    (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
)
# These could, and one route or both lack them: each is accepted with a value that does nothing.
_NEUTRAL: dict[str, list[object]] = {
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
    "include_stop_str_in_output": [False],
    "use_beam_search": [False],
}

_Ids = Annotated[list[int], Field(fail_fast=True)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchemaFormat(_Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(_Strict):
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


def plain_path(path: str) -> str:
    """Without the doubled and trailing slashes that joining a base URL to a route leaves."""
    return "/" + "/".join(filter(None, path.split("/")))


def read_json(data: bytearray) -> dict[str, Any]:
    try:
        given = orjson.loads(memoryview(data)[len(BOM_UTF8) * data.startswith(BOM_UTF8) :])
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return given


def _length(value: object) -> int:
    return len(value) if isinstance(value, list | dict) else 0


def _whole_numbers(value: Any, depth: int = 2) -> Any:
    """pandas and spreadsheets write 3 as 3.0. Past 2**53 a float may not be what was written."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if depth and isinstance(value, list) and value:
        first = value[0][0] if value[0] and isinstance(value[0], list) else value[0]
        if isinstance(first, float):
            return [_whole_numbers(each, depth - 1) for each in value]
    return value


def _check_counts(given: dict[str, Any]) -> None:
    """First, since validating millions of things would hold up every stream."""
    check_tool_count(_length(given.get("tools")))
    if isinstance(messages := given.get("messages"), list):
        check_message_count(len(messages))
        objects = [message for message in messages if isinstance(message, dict)]
        for key in ("content", "tool_calls"):
            check_message_count(sum(_length(message.get(key)) for message in objects))


class Body(_Strict):
    """What the two routes share."""

    # Fields that go into the request as they are.
    copied: ClassVar[tuple[str, ...]] = (
        *("model", "n", "temperature", "top_k", "top_p", "min_p", "seed", "logit_bias"),
        *("repetition_penalty", "frequency_penalty", "presence_penalty", "suppress_tokens"),
        *("min_tokens", "stop", "stop_token_ids", "ignore_eos"),
        *("corpus", "cache_salt", "truncate_prompt_tokens"),
    )

    model: str | None = None
    n: int = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    reasoning_effort: Literal["none"] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Any = None
    seed: int | None = None
    stop: str | Annotated[list[str], Field(fail_fast=True)] | None = None
    stop_token_ids: _Ids | None = None
    ignore_eos: bool | None = None
    suppress_tokens: _Ids | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Any = None
    corpus: Any = None
    cache_salt: str | None = None
    truncate_prompt_tokens: int | None = None
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        _check_counts(given)
        known, fields = cls.model_fields, {}
        for name, value in given.items():
            if name == "best_of" and value == given.get("n"):
                continue  # the best n of n
            if value is not None and name not in _IGNORED and value not in _NEUTRAL.get(name, ()):
                require(name in known, name[:100], "is not supported")
                fields[name] = _whole_numbers(value)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _explain(error) from None

    def _request(self, without: Sequence[str], **more: object) -> pb.GenerateRequest:
        request = pb.GenerateRequest()
        form = self.response_format.to_structured_outputs() if self.response_format else None
        alone = form is None or self.structured_outputs is None
        require(alone, "response_format", "and structured_outputs cannot both be set")
        newer = self.max_completion_tokens
        fields = {name: getattr(self, name) for name in self.copied} | more
        fields["max_tokens"] = self.max_tokens if newer is None else newer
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
        """Whether each choice of the reply has its prompt in it."""
        return False

    def to_request(self, index: int = 0, *, shares: bool = False) -> pb.GenerateRequest:
        """For one of its prompts. One that `shares` another's options leaves out the long ones."""
        raise NotImplementedError

    def own_names(self) -> dict[str, str]:
        """What this body calls those of the request's fields that it names differently."""
        names = {"structured_outputs": "response_format"} if self.structured_outputs is None else {}
        if self.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        return names

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """A refusal names the field as the client wrote it."""
        try:
            yield
        except InvalidRequestError as error:
            message, names = str(error), self.own_names()
            for theirs, ours in names.items():
                message = re.sub(rf"\b{theirs}\b", ours, message, count=1)
            error.args, error.field = (message,), names.get(error.field, error.field)
            raise


def _explain(error: ValidationError) -> InvalidRequestError:
    # Of a union's alternatives, the one that got furthest is the one that was meant.
    problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
    field = str(problem["loc"][0])
    steps = [str(step)[:100] for step in problem["loc"] if step != "str" and "[" not in str(step)]
    if problem["type"] == "extra_forbidden":
        return InvalidRequestError(f"{'.'.join(steps)} is not supported", field)
    return InvalidRequestError(f"{'.'.join(steps)}: {problem['msg']}", field)


class CompletionBody(Body):
    copied: ClassVar[tuple[str, ...]] = (*Body.copied, "logprobs", "echo")

    prompt: str | list[Any]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _as_chat_has_it(cls, given: object) -> object:
        return (0 if given else None) if isinstance(given, bool) else given

    @property
    def repeats_prompt(self) -> bool:
        return bool(self.echo or self.return_token_ids)

    def _prompts(self) -> Sequence[Any]:
        prompt = self.prompt
        is_list = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if is_list else [prompt]

    @property
    def prompt_count(self) -> int:
        return len(self._prompts())

    def to_request(self, index: int = 0, *, shares: bool = False) -> pb.GenerateRequest:
        prompt = self._prompts()[index]
        require(isinstance(prompt, str | list), "prompt", "must be text or token ids")
        return self._request(
            _SHARED * shares,
            **{"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt},
        )

    def own_names(self) -> dict[str, str]:
        return super().own_names() | {"prompt_token_ids": "prompt"}


class ChatBody(Body):
    copied: ClassVar[tuple[str, ...]] = (
        *Body.copied,
        *("messages", "tools", "tool_choice", "parallel_tool_calls"),
    )

    messages: list[Any]
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def to_request(self, index: int = 0, *, shares: bool = False) -> pb.GenerateRequest:
        require(self.messages, "messages", "is empty")
        require(self.logprobs or not self.top_logprobs, "top_logprobs", "needs logprobs to be true")
        variables = self.chat_template_kwargs or {}
        if self.reasoning_effort:
            variables = {"reasoning_effort": "none", "enable_thinking": False} | variables
        return self._request(
            _SHARED * shares,
            chat_template_kwargs=variables,
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def own_names(self) -> dict[str, str]:
        return super().own_names() | ({"logprobs": "top_logprobs"} if self.logprobs else {})
