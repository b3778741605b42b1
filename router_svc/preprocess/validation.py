"""Checks a request and fills in what it leaves unset, before any worker hears of it.

Here and in the other stages, `wire` is a request as its client sent it.
"""

import secrets
from dataclasses import replace
from datetime import datetime
from functools import partial

from kvrelay import ContextLengthError, InvalidRequestError
from kvrelay.protocol.logprobs import PROCESSED_LOGPROBS
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.decode_pb2 import Grammar
from router_svc.preprocess.bad_words import read_bad_words
from router_svc.preprocess.chat.prompt import ReplyFormat
from router_svc.preprocess.checks import check_ids, require
from router_svc.preprocess.grammars import write_grammar
from router_svc.preprocess.prompts import read_prompt, read_token_ids, tokenize
from router_svc.preprocess.request import ResolvedRequest, ResolvedScoreRequest, fit_length
from router_svc.preprocess.sampling import check_range, new_seed, resolve_sampling, worker_sampling
from router_svc.preprocess.served_model import ServedModel
from router_svc.preprocess.threads import offload_if_large

MAX_ID_CHARACTERS = 256
# A receipt leaves out what cannot change a reply's tokens, and what it has in fields of its own.
_NOT_IN_RECEIPTS = (
    *("sampling", "model", "system_fingerprint", "resume", "request_id", "cache_salt", "priority"),
    *("return_receipt", "return_prompt_token_ids", "prompt_logprobs"),
)


async def resolve(
    wire: pb.GenerateRequest, model: ServedModel, options_from: ResolvedRequest | None = None
) -> ResolvedRequest:
    """The prompts of a list take their sampling and grammar from the first, `options_from`."""
    require(not (wire.echo and wire.messages), "echo", "cannot be used with messages")
    check_range("prompt_logprobs", wire.prompt_logprobs)
    if wire.HasField("corpus") and wire.HasField("add_special_tokens"):
        is_default = wire.add_special_tokens != bool(wire.messages)
        require(is_default, "add_special_tokens", "cannot be changed when there is a corpus")
    request_id, salt = resolve_request_id(wire.request_id), _salt(wire.cache_salt)
    sampling, logit_bias = await _sampling(wire, model, options_from)
    reply_tokens = sampling.max_tokens or sampling.min_tokens or 1
    keep_last = _tokens_to_keep(wire, model.context - reply_tokens)
    now = _template_time(wire.resume.template_time)
    prompt, reply_format, tiles = await read_prompt(wire, model, keep_last=keep_last, now=now)
    request = ResolvedRequest(
        id=request_id,
        prompt=prompt,
        sampling=sampling,
        salt=salt,
        reply_format=reply_format,
        grammar=options_from.grammar if options_from else await _grammar(wire, reply_format, model),
        bad_words=(
            options_from.bad_words
            if options_from
            else await read_bad_words(sampling.bad_words, model)
        ),
        tiles=tiles,
        template_time=now.isoformat() if wire.messages else "",
        default_max_tokens=model.defaults.max_tokens,
        logit_bias=logit_bias,
        received=wire.resume.choices or [pb.ReceivedChoice()] * sampling.n,
        echo=wire.echo,
        echo_text=wire.prompt if wire.echo else "",
        prompt_logprobs=wire.prompt_logprobs if wire.HasField("prompt_logprobs") else None,
        returns_prompt_token_ids=wire.return_prompt_token_ids,
        returns_logit_bias=bool(wire.sampling.logit_bias),  # not one that a list's prompts share
        for_receipt=_for_receipt(wire, options_from) if wire.return_receipt else None,
    )
    rule = "needs a reply, so max_tokens must be at least 1"
    require(not (wire.return_receipt and request.is_echo_only), "return_receipt", rule)
    max_tokens = fit_length(request, model.context, "this model's context")
    check_ids(prompt, "prompt", model.vocab_size)
    if wire.resume.choices:
        _check_resume(wire, sampling.n, max_tokens, model.vocab_size)
    return request


async def resolve_score(wire: pb.ScoreRequest, model: ServedModel) -> ResolvedScoreRequest:
    request_id, salt = resolve_request_id(wire.request_id), _salt(wire.cache_salt)
    check_range("logprobs", wire.logprobs)
    continuation = await _continuation(wire, model)
    keep_last = _tokens_to_keep(wire, model.context - len(continuation))
    prompt, reply_format, tiles = await read_prompt(wire, model, keep_last=keep_last)
    rule = "needs two tokens, as the first has no score"
    require(continuation or len(prompt) > 1, "prompt", rule)
    if len(prompt) + len(continuation) > model.context:
        raise ContextLengthError(
            f"prompt of {len(prompt):,} tokens plus a continuation of {len(continuation):,} "
            f"exceeds this model's context of {model.context:,}; shorten either",
            "prompt",
        )
    check_ids(prompt, "prompt", model.vocab_size)
    check_ids(continuation, "continuation", model.vocab_size)
    tokens, first = prompt + continuation, len(prompt) if continuation else 1
    work = partial(resolve_sampling, wire.sampling, model)
    sampling, logit_bias = await offload_if_large(wire.sampling.ByteSize(), work)
    if sampling.logprobs_mode != PROCESSED_LOGPROBS:
        _refuse_unused_sampling(wire)
        return ResolvedScoreRequest(request_id, tokens, first, wire.logprobs, salt, tiles)
    sampling.logprobs = wire.logprobs
    request = ResolvedRequest(
        id=request_id,
        prompt=tokens[:first],
        sampling=sampling,
        salt=salt,
        reply_format=reply_format,
        grammar=await _grammar(wire, reply_format, model),
        bad_words=await read_bad_words(sampling.bad_words, model),
        tiles=tiles,
        logit_bias=logit_bias,
    )
    rule = "is needed for processed logprobs under a grammar"
    require(continuation or not request.grammar, "continuation", rule)
    return as_reply(request, tokens[first:], model)


def as_reply(
    request: ResolvedRequest, reply: list[int], model: ServedModel, *, draws: bool = False
) -> ResolvedScoreRequest:
    """Asks for the logprobs that `request` would report of `reply`, or for its own tokens there."""
    sampling = worker_sampling(request, model)
    sampling.logprobs = 0 if draws else sampling.logprobs
    return ResolvedScoreRequest(
        id=request.id,
        tokens=request.prompt + reply,
        first=len(request.prompt),
        top_logprobs=sampling.logprobs,
        salt=request.salt,
        tiles=request.tiles,
        fingerprint=request.fingerprint,
        adapter=request.adapter,
        reply_to=replace(request, sampling=sampling),
        draws=draws,
    )


def prompt_scoring(
    request: ResolvedRequest, top_logprobs: int | None, model: ServedModel
) -> ResolvedScoreRequest:
    """Asks for the prompt's logprobs, or for none if `top_logprobs` is None.

    Processed ones take the prompt for the reply to its first token, without any grammar.
    """
    prompt = request.prompt
    if top_logprobs is not None and request.sampling.logprobs_mode == PROCESSED_LOGPROBS:
        sampling = pb.Sampling()
        sampling.CopyFrom(request.sampling)
        sampling.logprobs, sampling.min_tokens = top_logprobs, 0
        opening = replace(request, prompt=prompt[:1], sampling=sampling, grammar=None)
        return as_reply(opening, prompt[1:], model)
    return ResolvedScoreRequest(
        id=request.id,
        tokens=prompt,
        first=len(prompt) if top_logprobs is None else 1,
        top_logprobs=top_logprobs or 0,
        salt=request.salt,
        tiles=request.tiles,
        fingerprint=request.fingerprint,
        adapter=request.adapter,
    )


def _refuse_unused_sampling(wire: pb.ScoreRequest) -> None:
    """Whoever sends a temperature with raw logprobs expects it to count, and it would not."""
    given = [field.name for field, _ in wire.sampling.ListFields() if field.name != "logprobs_mode"]
    rule = f"changes a score only if logprobs_mode is {PROCESSED_LOGPROBS}"
    require(not given, next(iter(given), ""), rule)
    require(not wire.HasField("structured_outputs"), "structured_outputs", rule)


def _for_receipt(
    wire: pb.GenerateRequest, options_from: ResolvedRequest | None
) -> pb.GenerateRequest:
    kept = pb.GenerateRequest()
    kept.CopyFrom(wire)
    for field in _NOT_IN_RECEIPTS:
        kept.ClearField(field)  # type: ignore[arg-type]
    first = options_from.for_receipt if options_from else None
    if first and first.HasField("structured_outputs"):
        kept.structured_outputs.CopyFrom(first.structured_outputs)
    return kept


def resolve_request_id(sent: str) -> str:
    """The client's id or a new one. It goes into logs and headers, so it must be plain."""
    is_plain = len(sent) <= MAX_ID_CHARACTERS and sent.isascii() and sent.isprintable()
    rule = f"must be at most {MAX_ID_CHARACTERS} printable ASCII characters"
    require(is_plain, "request_id", rule)
    return sent.strip() or secrets.token_hex(12)


def _salt(cache_salt: str) -> bytes:
    rule = f"must have at most {MAX_ID_CHARACTERS} characters"
    require(len(cache_salt) <= MAX_ID_CHARACTERS, "cache_salt", rule)
    return cache_salt.encode()


async def _sampling(
    wire: pb.GenerateRequest, model: ServedModel, options_from: ResolvedRequest | None
) -> tuple[pb.Sampling, bytes]:
    if options_from is None:
        work = partial(resolve_sampling, wire.sampling, model, echo=wire.echo)
        return await offload_if_large(wire.sampling.ByteSize(), work)
    sampling = pb.Sampling()
    sampling.CopyFrom(options_from.sampling)
    if not wire.sampling.HasField("seed"):
        sampling.seed = new_seed()
    return sampling, options_from.logit_bias


def _tokens_to_keep(wire: pb.GenerateRequest | pb.ScoreRequest, room: int) -> int | None:
    """Reads truncate_prompt_tokens, where -1 means as many as there is `room` for."""
    if not wire.HasField("truncate_prompt_tokens"):
        return None
    keep = wire.truncate_prompt_tokens
    require(keep > 0 or keep == -1, "truncate_prompt_tokens", "must be -1 or > 0")
    return max(1, room) if keep == -1 else keep


def _template_time(resumed: str) -> datetime:
    """A resumed reply tells its template the time that it began with, to get the same prompt."""
    try:
        return datetime.fromisoformat(resumed) if resumed else datetime.now().replace(microsecond=0)
    except ValueError:
        raise InvalidRequestError("resume has a template_time that is no time", "resume") from None


async def _grammar(
    wire: pb.GenerateRequest | pb.ScoreRequest, reply_format: ReplyFormat, model: ServedModel
) -> Grammar | None:
    outputs = wire.structured_outputs if wire.HasField("structured_outputs") else None
    if outputs is None and not reply_format.calls:
        return None
    write = partial(write_grammar, outputs, reply_format, model.vocabulary.added_token)
    if grammar := await offload_if_large(wire.ByteSize(), write):
        rule = f"cannot be used with {grammar.field}, whose reply must be able to end"
        require(not wire.sampling.ignore_eos, "ignore_eos", rule)
    return grammar


def _check_resume(wire: pb.GenerateRequest, choices: int, max_tokens: int, vocab_size: int) -> None:
    received = wire.resume.choices
    require(wire.sampling.HasField("seed"), "resume", "needs the resolved sampling")
    require(len(received) == choices, "resume", f"needs an entry for each of {choices} choices")
    require(not all(choice.finished for choice in received), "resume", "has nothing left to do")
    for choice in received:
        has_room = choice.finished or len(choice.token_ids) < max(max_tokens, 1)
        require(has_room, "resume", "already has max_tokens tokens")
        check_ids(choice.token_ids, "resume", vocab_size)
        has_logprobs = not wire.return_receipt or len(choice.raw_logprobs) == len(choice.token_ids)
        require(has_logprobs, "resume", "needs each token's raw_logprobs, for the receipt")


async def _continuation(wire: pb.ScoreRequest, model: ServedModel) -> list[int]:
    tokens = read_token_ids(wire.continuation_token_ids, "continuation", model)
    if not wire.HasField("continuation"):
        return tokens
    require(not tokens, "continuation", "and continuation_token_ids cannot both be set")
    tokens = await tokenize(wire.continuation, model, special=False, limit=model.context)
    require(tokens, "continuation", "has no tokens")
    return await model.vocabulary.as_continuation(wire.continuation, tokens)
