"""Puts a corpus's passages into a request's prompt. The later stages see only a prompt."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

import kvrelay
from kvrelay.v1 import inference_pb2 as pb
from router_svc.cluster.calls import MemberLostError
from router_svc.corpora import reusing
from router_svc.corpora.corpora import Corpora
from router_svc.corpora.keys_and_kv import EncodingWork
from router_svc.corpora.passages import last_user_message
from router_svc.corpora.searching import Found, Search
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.checks import require
from router_svc.preprocess.request import ResolvedRequest, fit_length

_MODES = ("recompute", "reuse")
_MAX_NAMED_DOCUMENTS = 1024
_DEFAULT_REPLY_TOKENS = 512  # the context kept free for a reply that has no max_tokens


def _read_options(wire: pb.GenerateRequest) -> pb.CorpusOptions:
    """Checks the corpus options that a search alone does not have, and fills in the query."""
    asked, options = wire.corpus, pb.CorpusOptions(mode="recompute")
    require(not wire.prompt_token_ids, "corpus", "needs a text or messages, not token ids")
    require(not wire.echo, "corpus", "cannot be used with echo")
    truncates = wire.HasField("truncate_prompt_tokens")
    require(not truncates, "corpus", "cannot be used with truncate_prompt_tokens; lower its top")
    searches = asked.HasField("top") or asked.selector or asked.query or asked.rerank
    rule = "cannot be used with top, selector, query or rerank"
    require(not (asked.documents and searches), "corpus.documents", rule)
    rule = f"must have at most {_MAX_NAMED_DOCUMENTS:,} entries"
    require(len(asked.documents) <= _MAX_NAMED_DOCUMENTS, "corpus.documents", rule)
    options.MergeFrom(asked)
    require(options.mode in _MODES, "corpus.mode", f"must be {' or '.join(_MODES)}")
    question = wire.prompt
    if wire.messages:
        message = last_user_message(wire)
        question = message.content or "\n".join(part.text for part in message.parts)
    options.query = options.query or question
    return options


async def expand_prompt(
    corpora: Corpora, wire: pb.GenerateRequest, request: ResolvedRequest, caller: Caller
) -> ResolvedRequest:
    """The preprocessor's hook. A request that names no corpus comes back as it is."""
    if not wire.HasField("corpus"):
        return request
    return await _Expansion(corpora, wire, caller).expand(request)


class _Expansion:
    def __init__(self, corpora: Corpora, wire: pb.GenerateRequest, caller: Caller) -> None:
        self._corpora, self._wire, self._caller = corpora, wire, caller
        self._options = _read_options(wire)
        self._search = Search(corpora, self._options, caller, "corpus.")
        self._owner_address = ""
        reusing.check_reuse(corpora, self._options)

    async def expand(self, request: ResolvedRequest) -> ResolvedRequest:
        require(not request.tiles, "corpus", "cannot be used with images")
        rule = "cannot be reuse with an adapter, as passages have the base's KV; use recompute"
        require(not request.adapter or self._options.mode == "recompute", "corpus.mode", rule)
        corpora, wire, context = self._corpora, self._wire, self._corpora.model.context
        now = datetime.fromisoformat(request.template_time) if wire.messages else datetime.now()
        before, after = await corpora.passages.around(wire, now)
        room = context - len(before) - len(after)
        found = None
        if wire.resume.choices:
            sources = await self._resumed_sources()
        else:
            default = max(min(_DEFAULT_REPLY_TOKENS, room // 4), request.sampling.min_tokens, 1)
            room -= request.sampling.max_tokens or default
            found = await self._search.run(request.salt, max(room, 0))
            sources, self._owner_address = found.passages.sources, found.owner.store.address
        passages = await asyncio.to_thread(self._fit, sources, room)
        prompt, spans = list(before), []
        # A model heeds most what is nearest to the question, so the best passage goes last.
        # Documents that the request names keep their order.
        for tokens in passages if self._options.documents else reversed(passages):
            spans.append(range(len(prompt), len(prompt) + len(tokens)))
            prompt += tokens
        prompt += after
        reuse = None
        if self._options.mode != "recompute":
            if found:
                await self._compute_new_kv(found, len(passages))
            parts = prompt, spans, self._caller, self._owner_address
            reuse = await reusing.plan(corpora, self._options, *parts)
        request = replace(request, prompt=prompt, sources=sources[: len(passages)], reuse=reuse)
        fit_length(request, context, "this model's context")
        return request

    async def _resumed_sources(self) -> Sequence[pb.Source]:
        """A resumed reply brings its passages, since the corpus may have changed."""
        sources, model = self._wire.resume.sources, self._corpora.model
        size = sum(len(source.text.strip()) + 1 for source in sources)
        fits = (
            len(sources) <= model.context and size <= model.context * model.vocabulary.longest_token
        )
        require(fits, "resume", "has more sources than the context holds")
        if self._options.mode == "reuse":
            with suppress(kvrelay.Error):  # a worker can compute what the store would give
                owner = await self._corpora.owners.find(self._search.key)
                self._owner_address = owner.store.address
        return sources

    async def _compute_new_kv(self, found: Found, count: int) -> None:
        """Computes the KV of passages that have never had any, so that a miss means a loss."""
        if numbers := found.passages.numbers[:count]:
            corpora = self._corpora
            work = await EncodingWork.choose(corpora, self._caller, "kv")
            # If the store fails, a worker computes the KV for this reply, and counts a fallback.
            with suppress(kvrelay.ServerError, kvrelay.NotFoundError, MemberLostError):
                await corpora.preparation.finish(work, self._search.key, found.owner.store, numbers)

    def _fit(self, sources: Sequence[pb.Source], room: int) -> list[list[int]]:
        """The tokens of as many sources, from the first, as there is room for."""
        passages: list[list[int]] = []
        needs_all, left = self._options.documents or self._wire.resume.choices, room
        for source in sources:
            tokens = self._corpora.passages.tokens(source.text)
            if (left := left - len(tokens)) >= 0:
                passages.append(tokens)
            elif passages and not needs_all:
                break
            else:
                raise kvrelay.ContextLengthError(
                    f"the prompt and its reply leave room for {max(room, 0):,} tokens of the "
                    f"corpus, which is too little for {source.id[:256]!r}; shorten either",
                    "corpus",
                )
        return passages
