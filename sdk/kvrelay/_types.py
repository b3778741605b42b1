"""What calls take and return."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TypeAlias, TypedDict

from kvrelay.protocol.json_forms import token_text

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or chat messages such as {"role": "user", "content": "Hi"}."""


class _PromptOptions(TypedDict, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    model: str | None
    system_fingerprint: str | None
    request_id: str | None
    cache_salt: str | None
    priority: int | None


class ScoreOptions(_PromptOptions, total=False):
    """Keyword arguments of `score` and `score_many`. None is the same as leaving one out."""

    logprobs: int | None
    logprobs_mode: str | None  # "raw_logprobs" or "processed_logprobs"
    # The rest change a score only if its logprobs are processed.
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    suppress_tokens: Sequence[int] | None
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None
    structured_outputs: Mapping[str, Any] | None
    parallel_tool_calls: bool | None


class GenerateOptions(ScoreOptions, total=False):
    """Keyword arguments of `generate`, `generate_many` and `stream`. None leaves one out."""

    prompt_logprobs: int | None
    n: int | None
    max_tokens: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    skip_special_tokens: bool | None
    include_stop_str_in_output: bool | None
    return_receipt: bool | None
    corpus: str | Mapping[str, Any] | None  # a name, or the fields of kvrelay.v1.CorpusOptions
    return_prompt_token_ids: bool | None


@dataclass(frozen=True, kw_only=True)
class Logprob:
    """A token's log-probability in the request's `logprobs_mode`, with the likeliest in `top`."""

    token_id: int
    token_bytes: bytes  # which may be only part of a character
    logprob: float
    top: tuple["Logprob", ...] = ()

    @property
    def token(self) -> str:
        """The token's text, as the HTTP routes write it."""
        return token_text(self.token_bytes)


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None  # None if the reply moved to another router
    reasoning_tokens: int = 0  # of the completion_tokens


@dataclass(frozen=True, kw_only=True)
class Trace:
    """A request's way through the cluster; the fields are those of kvrelay.v1.Trace."""

    prefill_worker: str | None
    decode_worker: str | None
    store_worker: str | None
    prefilled_tokens: int
    pulled_tokens: int
    decode_prompt_tokens: int
    fallbacks: int
    resumes: int
    queue_ms: float
    prefill_ms: float
    transfer_ms: float
    first_step_ms: float
    decode_ms: float


@dataclass(frozen=True, kw_only=True)
class Source:
    """A passage that a reply draws on: a corpus's document, or a part of a long one."""

    id: str
    score: float
    text: str = field(repr=False)
    start: int = 0  # `text` is the document's text[start:end]
    end: int = 0


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call, or in a Chunk a piece of one; only the first piece has `id` and `name`."""

    index: int
    id: str
    name: str
    arguments: str  # JSON text

    def to_dict(self) -> dict[str, Any]:
        """The call as an entry of a chat message's `tool_calls`."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True, kw_only=True)
class Choice:
    index: int
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[Logprob]
    finish_reason: str
    stop_string: str | None = None  # the one of `stop` that ended it

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to add to the chat."""
        calls = [call.to_dict() for call in self.tool_calls]
        parts = {"reasoning": self.reasoning, "tool_calls": calls}
        present = {name: part for name, part in parts.items() if part}
        return {"role": "assistant", "content": self.text, **present}


@dataclass(frozen=True, kw_only=True)
class Reply(Choice):
    """A whole reply. Its own fields are the first choice's, and `choices` has all `n`."""

    choices: list[Choice] = field(repr=False)
    prompt_token_ids: list[int] | None = field(repr=False)  # with return_prompt_token_ids
    # With prompt_logprobs: one for each token of the prompt, and None for the first.
    prompt_logprobs: list[Logprob | None] | None = field(default=None, repr=False)
    sources: list[Source]
    approximate: bool  # the sources' stored KV was reused, which is not exact
    seed: int
    reproducible: bool
    system_fingerprint: str
    model: str
    request_id: str
    usage: Usage
    trace: Trace
    receipt: dict[str, Any] | None = field(default=None, repr=False)  # with return_receipt

    def to_dict(self) -> dict[str, Any]:
        """The reply as `json.dump` can save it, and as `verify` reads it."""

        def plain(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name: list(own) if isinstance(own, bytes) else own for name, own in fields}

        return asdict(self, dict_factory=plain)


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """A token of a streamed reply.

    The last of each choice has a `finish_reason`, and the last of all has the whole `reply`.
    """

    index: int  # of its choice
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[Logprob]
    finish_reason: str | None = None
    stop_string: str | None = None
    reply: Reply | None = None


@dataclass(frozen=True, kw_only=True)
class Score:
    token_ids: list[int]  # those that were scored
    logprobs: list[Logprob]
    loss: float  # the mean negative log-probability
    reproducible: bool
    system_fingerprint: str
    model: str
    request_id: str
    usage: Usage
    trace: Trace


@dataclass(frozen=True, kw_only=True)
class Difference:
    """Where a reply departs from its replay."""

    kind: str  # "token", "logprob", "length", "prompt", "text", "finish_reason" or "fingerprint"
    choice: int
    position: int | None  # of the choice's token, from 0; for "prompt", of the prompt's
    detail: str


@dataclass(frozen=True, kw_only=True)
class Verification:
    """What a replay found. It is true if the reply was reproduced."""

    reproduced: bool
    difference: Difference | None  # the first
    tokens: int  # those that were drawn again and found equal
    compared_text: bool  # False for a receipt alone
    model: str  # this cluster's name for what has the fingerprint
    system_fingerprint: str
    worker: str | None  # that replayed it
    same_worker: bool  # it also made the reply, and no other could check it

    def __bool__(self) -> bool:
        return self.reproduced


@dataclass(frozen=True, kw_only=True)
class UpdateResult:
    """The weights that a model's new requests now get."""

    model: str
    changed: bool  # False if they were being served already
    weights: str  # their digest
    path: str
    revision: str  # their commit on the hub
    system_fingerprints: list[str]  # one for each kind of arithmetic among the workers


@dataclass(frozen=True, kw_only=True)
class Document:
    id: str
    text: str


@dataclass(frozen=True, kw_only=True)
class AddResult:
    id: str  # or its place in the input, if it has no id
    outcome: str  # "added", "replaced", "unchanged", "skipped" or "failed"
    detail: str | None  # why it was not added, or what was assumed in reading it


@dataclass(frozen=True, kw_only=True)
class DocumentInfo:
    id: str
    passages: int
    tokens: int


@dataclass(frozen=True, kw_only=True)
class CorpusInfo:
    name: str
    documents: int
    tokens: int
    problem: str | None  # why it cannot be used


@dataclass(frozen=True, kw_only=True)
class CorpusStatus:
    """A pending count is of passages. It is None if the cluster cannot compute that thing."""

    passages: int
    selector: str  # the default
    pending_vectors: int | None
    pending_keys: int | None
    pending_kv: int | None
