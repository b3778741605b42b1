"""Logprobs as clients get them: of one token, of a prompt, and of a whole request to score."""

from collections.abc import Iterator, Sequence
from contextlib import aclosing
from itertools import islice
from statistics import fmean

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.decode_pb2 import Token
from router_svc.dispatch.scoring import ScoringJob
from router_svc.preprocess.served_model import ServedModel
from router_svc.preprocess.vocabulary import Vocabulary

_TOKENS_PER_MESSAGE = 64


def raw_logprob(token: Token) -> float:
    return token.raw_logprob if token.HasField("raw_logprob") else token.logprob


def write_logprobs(token: Token, vocabulary: Vocabulary, entry: pb.TokenLogprobs) -> None:
    chosen = entry.chosen
    chosen.token_id, chosen.logprob = token.id, token.logprob
    chosen.token_bytes = vocabulary.token_bytes(token.id)
    for top_id, logprob in zip(token.top_ids, token.top_logprobs, strict=True):
        entry.top.add(token_id=top_id, token_bytes=vocabulary.token_bytes(top_id), logprob=logprob)


def write_prompt_logprobs(
    token: int, score: Token | None, top: int, vocabulary: Vocabulary, entry: pb.TokenLogprobs
) -> None:
    """A prompt's first token has no `score`. Any other's may have more than `top` alternatives."""
    if score is None:
        entry.chosen.token_id, entry.chosen.token_bytes = token, vocabulary.token_bytes(token)
    else:
        write_logprobs(score, vocabulary, entry)
        del entry.top[top:]


def prompt_logprob_messages(
    prompt: Sequence[int], scores: Sequence[Token], top: int, vocabulary: Vocabulary
) -> Iterator[pb.GenerateResponse]:
    """`scores` are of every token but the first."""
    scored = zip(prompt, [None, *scores], strict=True)
    while batch := list(islice(scored, _TOKENS_PER_MESSAGE)):
        response = pb.GenerateResponse()
        for token, score in batch:
            write_prompt_logprobs(token, score, top, vocabulary, response.prompt_logprobs.add())
        yield response


async def score_response(model: ServedModel, job: ScoringJob) -> pb.ScoreResponse:
    adapter = job.request.adapter
    response = pb.ScoreResponse(request_id=job.request.id, model=model.name_with(adapter))
    async with aclosing(job.scores()) as batches:
        async for batch in batches:
            for token in batch:
                write_logprobs(token, model.vocabulary, response.logprobs.add())
    response.loss = -fmean(entry.chosen.logprob for entry in response.logprobs)
    response.system_fingerprint = model.system_fingerprint(job.fingerprint, adapter)
    response.reproducible = job.reproducible
    response.usage.prompt_tokens = len(job.request.tokens)
    response.usage.cached_tokens = job.cached_tokens or 0
    response.trace.CopyFrom(job.trace.proto)
    return response
