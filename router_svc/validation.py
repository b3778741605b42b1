"""Checks a request and fills in what it leaves unset, before any worker hears of it."""

import secrets
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from common.kv.tiles import Tile
from kvrelay import ContextLengthError, InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.decode_pb2 import Grammar
from kvrelay.v1.store_pb2 import Reuse
from router_svc.chat.prompt import PLAIN, Dialect, check_messages, images_in, render_chat
from router_svc.chat.tools import read_tool_use
from router_svc.checks import check_ids, refuse_unknown_fields, require
from router_svc.grammars import write_grammar
from router_svc.sampling import check_range, new_seed, resolve_sampling
from router_svc.served_model import ServedModel
from router_svc.turns import Places, aside_if_large

MAX_ID_CHARACTERS = 256
# Tokenize also counts texts that do not fit the context, up to this many tokens.
_MOST_COUNTED_TOKENS = 1 << 20
# As Python's strings a prompt can take ten times its size, so few huge ones are read at once.
_HUGE_BYTES = 1 << 20
_huge_prompts = Places(2)

Prompted = pb.GenerateRequest | pb.ScoreRequest | pb.TokenizeRequest


@dataclass(frozen=True)
class Request:
    """With the tokens so far, the whole state of a reply."""

    id: str
    prompt: list[int]
    sampling: pb.Sampling  # every default filled in, but max_tokens, which waits for a worker
    salt: bytes
    dialect: Dialect = PLAIN
    grammar: Grammar | None = None
    tiles: tuple[Tile, ...] = ()
    fingerprint: str = ""  # the workers', if it is tied to some
    template_time: str = ""
    usual_max_tokens: int = 0  # the model's own, if it has one
    sources: Sequence[pb.Source] = ()  # of a corpus, which are in the prompt
    reuse: Reuse | None = None
    # A serialized Sampling that has only this. Kept apart, so prompts and choices share one copy.
    logit_bias: bytes = b""
    # Of one choice:
    choice: int = 0
    so_far: Sequence[int] = ()


@dataclass(frozen=True)
class Passage:
    """Tokens to be scored, from position `first` on."""

    id: str
    tokens: list[int]
    first: int
    top_logprobs: int
    salt: bytes
    tiles: tuple[Tile, ...] = ()


def request_id(given: str) -> str:
    # It goes into logs and headers.
    plain = len(given) <= MAX_ID_CHARACTERS and given.isascii() and given.isprintable()
    require(plain, "request_id", f"must be at most {MAX_ID_CHARACTERS} printable ASCII characters")
    return given.strip() or secrets.token_hex(12)


def _salt(given: str) -> bytes:
    rule = f"must have at most {MAX_ID_CHARACTERS} characters"
    require(len(given) <= MAX_ID_CHARACTERS, "cache_salt", rule)
    return given.encode()


def _template_time(resumed: str) -> datetime:
    try:
        return datetime.fromisoformat(resumed) if resumed else datetime.now().replace(microsecond=0)
    except ValueError:
        raise InvalidRequestError("resume has a template_time that is no time", "resume") from None


def _tokens_to_keep(given: pb.GenerateRequest | pb.ScoreRequest, room: int) -> int | None:
    if not given.HasField("truncate_prompt_tokens"):
        return None
    keep = given.truncate_prompt_tokens
    require(keep > 0 or keep == -1, "truncate_prompt_tokens", "must be -1 or > 0")
    return max(1, room) if keep == -1 else keep


def _too_long(what: str, most: int, model: ServedModel) -> ContextLengthError:
    limit = "this model's context of" if most == model.context else "the limit of"
    return ContextLengthError(f"{what} exceeds {limit} {most:,} tokens; shorten it", "prompt")


async def _encode(
    text: str, model: ServedModel, *, special: bool, most: int, keep: int | None = None
) -> list[int]:
    """Only as much of it is tokenized as is kept, or as shows that it has over `most` tokens."""
    segmenter, longest = (
        model.vocabulary.segmenter,
        (model.context + 16) * model.vocabulary.longest_token,
    )
    if keep and keep <= most:
        return await segmenter.tail(text[-longest:], special=special, length=keep)
    if len(text) > longest:
        most = model.context
    elif (tokens := await segmenter.encode(text, special=special, most=most)) is not None:
        return tokens
    raise _too_long(f"prompt of {len(text):,} characters", most, model)


def _listed(
    ids: Sequence[int], what: str, model: ServedModel, keep: int | None = None
) -> list[int]:
    """Its length is checked first, since listing millions would hold up every stream."""
    if (length := min(len(ids), keep or len(ids))) > model.context:
        raise _too_long(f"{what} of {length:,} tokens", model.context, model)
    return list(ids[len(ids) - length :])


async def read_prompt(
    request: Prompted, model: ServedModel, *, keep: int | None = None, now: datetime | None = None
) -> tuple[list[int], Dialect, tuple[Tile, ...]]:
    """With `keep`, only so many tokens from its end."""
    size = request.ByteSize()
    async with _huge_prompts.own() if size > _HUGE_BYTES else nullcontext():
        return await _read_prompt(request, size, model, keep, now)


async def _read_prompt(
    request: Prompted, size: int, model: ServedModel, keep: int | None, now: datetime | None
) -> tuple[list[int], Dialect, tuple[Tile, ...]]:
    model.check_name(request.model)
    refuse_unknown_fields(request, nested=False)
    ids = () if isinstance(request, pb.TokenizeRequest) else request.prompt_token_ids
    text, dialect, tiles = await aside_if_large(size, lambda: request.prompt), PLAIN, list[Tile]()
    require(text or request.messages or ids, "prompt", "is empty")
    require(not (text and request.messages), "prompt", "and messages cannot both be set")
    alone = not (text or request.messages)
    require(alone or not ids, "prompt_token_ids", "cannot be set with prompt or messages")
    if request.messages:
        check_messages(request.messages)
        images = images_in(request.messages)
        require(
            model.images or not images, "messages", "has an image, but this model reads only text"
        )
        require(not (images and keep), "truncate_prompt_tokens", "cannot be used with images")
        now, in_parts = now or datetime.now(), bool(model.images)
        render = partial(render_chat, request, model.vocabulary, now, in_parts=in_parts)
        text, dialect = await aside_if_large(size, render)
        if images and model.images:
            text, tiles = await model.images.expand(text, images)
    else:
        for field in ("tools", "chat_template_kwargs"):
            require(not getattr(request, field), field, "can only be used with messages")
        read_tool_use(request)
    # Only now are its lists known to be short.
    await aside_if_large(size, partial(refuse_unknown_fields, request, nested=True))
    most = max(model.context, _MOST_COUNTED_TOKENS * isinstance(request, pb.TokenizeRequest))
    tokens = _listed(ids, "prompt", model, keep) or await _encode(
        text, model, special=not request.messages, most=most, keep=keep
    )
    require(tokens, "prompt", "has no tokens")
    return tokens, dialect, model.images.place(tiles, tokens) if tiles and model.images else ()


def fit_length(request: Request, room: int, limit: str) -> int:
    """The reply's most tokens, if it fits `room` with the prompt. `limit` says whose room it is."""
    prompt, sampling = len(request.prompt), request.sampling
    is_set = sampling.HasField("max_tokens")
    needed = sampling.max_tokens if is_set else max(sampling.min_tokens, 1)
    if prompt + needed <= room:
        return (
            needed if is_set else min(room - prompt, max(request.usual_max_tokens or room, needed))
        )
    if is_set or sampling.min_tokens:
        field = "max_tokens" if is_set else "min_tokens"
        problem = f"plus {field} {needed:,} exceeds {limit} of {room:,}; shorten either"
    else:
        problem = f"leaves no room for a reply in {limit} of {room:,}; shorten it"
    raise ContextLengthError(f"prompt of {prompt:,} tokens {problem}", "prompt")


async def _grammar(
    given: pb.GenerateRequest, dialect: Dialect, model: ServedModel
) -> Grammar | None:
    form = given.structured_outputs if given.HasField("structured_outputs") else None
    if form is None and not dialect.calls:
        return None
    write = partial(write_grammar, form, dialect, model.vocabulary.added_token)
    if grammar := await aside_if_large(given.ByteSize(), write):
        rule = f"cannot be used with {grammar.field}, whose reply must be able to end"
        require(not given.sampling.ignore_eos, "ignore_eos", rule)
    return grammar


def _check_resume(given: pb.GenerateRequest, choices: int, most: int, vocab_size: int) -> None:
    received = given.resume.choices
    require(given.sampling.HasField("seed"), "resume", "needs the resolved sampling")
    require(len(received) == choices, "resume", f"needs an entry for each of {choices} choices")
    require(not all(choice.finished for choice in received), "resume", "has nothing left to do")
    for choice in received:
        has_room = choice.finished or len(choice.token_ids) < max(most, 1)
        require(has_room, "resume", "already has max_tokens tokens")
        check_ids(choice.token_ids, "resume", vocab_size)


async def _sampling(
    given: pb.GenerateRequest, model: ServedModel, like: Request | None
) -> tuple[pb.Sampling, bytes]:
    if like is None:
        work = partial(resolve_sampling, given.sampling, model, echo=given.echo)
        return await aside_if_large(given.sampling.ByteSize(), work)
    sampling = pb.Sampling()
    sampling.CopyFrom(like.sampling)
    if not given.sampling.HasField("seed"):
        sampling.seed = new_seed()
    return sampling, like.logit_bias


async def resolve(
    given: pb.GenerateRequest, model: ServedModel, like: Request | None = None
) -> Request:
    """A list's prompts take their sampling and grammar from the first, which they are `like`."""
    model.check_name(given.model)
    require(not (given.echo and given.messages), "echo", "cannot be used with messages")
    name, salt = request_id(given.request_id), _salt(given.cache_salt)
    sampling, logit_bias = await _sampling(given, model, like)
    keep = _tokens_to_keep(given, model.context - (sampling.max_tokens or sampling.min_tokens or 1))
    now = _template_time(given.resume.template_time)
    prompt, dialect, tiles = await read_prompt(given, model, keep=keep, now=now)
    grammar = like.grammar if like else await _grammar(given, dialect, model)
    request = Request(
        *(name, prompt, sampling, salt, dialect, grammar, tiles),
        logit_bias=logit_bias,
        template_time=now.isoformat() if given.messages else "",
        usual_max_tokens=model.defaults.max_tokens,
    )
    most = fit_length(request, model.context, "this model's context")
    check_ids(prompt, "prompt", model.vocab_size)
    if given.resume.choices:
        _check_resume(given, sampling.n, most, model.vocab_size)
    return request


async def resolve_passage(given: pb.ScoreRequest, model: ServedModel) -> Passage:
    name, salt = request_id(given.request_id), _salt(given.cache_salt)
    model.check_name(given.model)
    check_range("logprobs", given.logprobs)
    following = _listed(given.continuation_token_ids, "continuation", model)
    if given.HasField("continuation"):
        require(not following, "continuation", "and continuation_token_ids cannot both be set")
        following = await _encode(given.continuation, model, special=False, most=model.context)
        require(following, "continuation", "has no tokens")
        following = await model.vocabulary.as_continuation(given.continuation, following)
    keep = _tokens_to_keep(given, model.context - len(following))
    prompt, _, tiles = await read_prompt(given, model, keep=keep)
    require(following or len(prompt) > 1, "prompt", "needs two tokens, as the first has no score")
    if len(prompt) + len(following) > model.context:
        raise ContextLengthError(
            f"prompt of {len(prompt):,} tokens plus a continuation of {len(following):,} exceeds "
            f"this model's context of {model.context:,}; shorten either",
            "prompt",
        )
    check_ids(prompt, "prompt", model.vocab_size)
    check_ids(following, "continuation", model.vocab_size)
    first = len(prompt) if following else 1
    return Passage(name, prompt + following, first, given.logprobs, salt, tiles)
