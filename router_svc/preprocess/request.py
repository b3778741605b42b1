"""What preprocessing makes of a request, for the stages after it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from common.kv.tiles import Tile
from kvrelay import ContextLengthError
from kvrelay.protocol.logprobs import PROCESSED_LOGPROBS
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.decode_pb2 import BadWord, Grammar
from kvrelay.v1.store_pb2 import Reuse
from router_svc.cluster.adapters import Adapter
from router_svc.preprocess.chat.prompt import PLAIN_REPLY, ReplyFormat


@dataclass(frozen=True)
class ResolvedRequest:
    """A checked request with nothing left to choose. With its tokens so far, a reply's state."""

    id: str
    prompt: list[int]
    # Every default is filled in but that of max_tokens, which depends on the workers' memory.
    sampling: pb.Sampling
    salt: bytes
    reply_format: ReplyFormat = PLAIN_REPLY
    grammar: Grammar | None = None
    bad_words: Sequence[BadWord] = ()
    tiles: tuple[Tile, ...] = ()
    template_time: str = ""  # what the chat template read from the clock
    default_max_tokens: int = 0  # from the model's generation_config.json, if that has one
    # A serialized Sampling that has only logit_bias. It may be large, so it is kept apart from
    # `sampling`, and all of a request's prompts and choices share one copy.
    logit_bias: bytes = b""
    adapter: Adapter | None = None

    # Where a resumed reply left off.
    fingerprint: str = ""  # of the weights that the reply is pinned to, if it is
    received: Sequence[pb.ReceivedChoice] = ()  # for each choice, what the client has of it

    # What expanding the prompt has added.
    sources: Sequence[pb.Source] = ()  # the passages that are in the prompt
    reuse: Reuse | None = None  # those whose stored KV is reused

    # What the reply repeats of the request.
    echo: bool = False
    echo_text: str = ""  # the prompt as it was sent, if that was text
    prompt_logprobs: int | None = None  # how many alternatives, if the prompt's are wanted
    returns_prompt_token_ids: bool = False
    returns_logit_bias: bool = False
    for_receipt: pb.GenerateRequest | None = None  # if one is wanted: what was sent, less sampling

    # Set by `for_choice`.
    choice: int = 0
    so_far: Sequence[int] = ()

    @property
    def is_resumed(self) -> bool:
        return any(choice.token_ids for choice in self.received)

    @property
    def restricts_tokens(self) -> bool:
        """Whether only a worker that has this in its status would obey the request."""
        return bool(self.bad_words or self.sampling.allowed_token_ids)

    @property
    def processes_logprobs(self) -> bool:
        sampling = self.sampling
        return sampling.logprobs_mode == PROCESSED_LOGPROBS and sampling.HasField("logprobs")

    @property
    def needs(self) -> dict[str, str]:
        """The flags that a worker's status must have, each with the options that need it."""
        needs = {}
        if self.restricts_tokens:
            needs["restricts_tokens"] = "allowed_token_ids and bad_words"
        if self.processes_logprobs:
            needs["replays_sampling"] = "processed logprobs"
        return needs

    @property
    def is_echo_only(self) -> bool:
        return self.sampling.HasField("max_tokens") and self.sampling.max_tokens == 0

    def for_choice(self, index: int, **changes: Any) -> "ResolvedRequest":
        return replace(self, choice=index, so_far=self.received[index].token_ids, **changes)


@dataclass(frozen=True)
class ResolvedScoreRequest:
    id: str
    tokens: list[int]
    first: int  # the position of the first token to score
    top_logprobs: int
    salt: bytes
    tiles: tuple[Tile, ...] = ()
    fingerprint: str = ""  # of the weights that must score it, if any must
    adapter: Adapter | None = None
    # If set, the tokens after its prompt are scored as that request's reply. Its sampling is as
    # workers take it.
    reply_to: ResolvedRequest | None = None
    draws: bool = False  # whether each of those is drawn again, and reported in its place


def fit_length(request: ResolvedRequest, room: int, limit_name: str) -> int:
    """The reply's max_tokens, given `room` tokens for the prompt and the reply together.

    Raises ContextLengthError, which calls that room `limit_name`, if the request does not fit.
    """
    prompt, sampling = len(request.prompt), request.sampling
    is_set = sampling.HasField("max_tokens")
    needed = sampling.max_tokens if is_set else max(sampling.min_tokens, 1)
    if prompt + needed <= room:
        if is_set:
            return needed
        return min(room - prompt, max(request.default_max_tokens or room, needed))
    if is_set or sampling.min_tokens:
        field = "max_tokens" if is_set else "min_tokens"
        problem = f"plus {field} {needed:,} exceeds {limit_name} of {room:,}; shorten either"
    else:
        problem = f"leaves no room for a reply in {limit_name} of {room:,}; shorten it"
    raise ContextLengthError(f"prompt of {prompt:,} tokens {problem}", "prompt")
