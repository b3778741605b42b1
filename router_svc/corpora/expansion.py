"""Puts a corpus's passages into a request's prompt. The later stages see only a prompt."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

import kvrelay
from common.api.errors import CorpusNotFoundError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.shelf_pb2 import ShelfSelectRequest
from kvrelay.v1.store_pb2 import Handoff
from router_svc.cluster.calls import call_store
from router_svc.corpora import reusing
from router_svc.corpora.corpora import Corpora
from router_svc.corpora.owners import corpus_key
from router_svc.corpora.passages import last_user_message
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.checks import require
from router_svc.preprocess.request import ResolvedRequest, fit_length

_DEFAULTS = pb.CorpusOptions(top=16, mode="recompute", selector="bm25")
_MODES, _SELECTORS = ("recompute", "reuse"), ("bm25", "keys", "fusion")
_MAX_TOP, _MAX_NAMED_DOCUMENTS = 256, 1024
_QUERY_CHARACTERS = 4096  # of a longer query, only the end is used
_DEFAULT_REPLY_TOKENS = 512  # the context kept free for a reply that has no max_tokens


def _read_options(wire: pb.GenerateRequest) -> pb.CorpusOptions:
    """Checks the request's corpus options, and fills in their defaults."""
    asked, options = wire.corpus, pb.CorpusOptions()
    require(not wire.prompt_token_ids, "corpus", "needs a text or messages, not token ids")
    require(not wire.echo, "corpus", "cannot be used with echo")
    truncates = wire.HasField("truncate_prompt_tokens")
    require(not truncates, "corpus", "cannot be used with truncate_prompt_tokens; lower its top")
    searches = asked.HasField("top") or asked.selector or asked.query
    rule = "cannot be used with top, selector or query"
    require(not (asked.documents and searches), "corpus.documents", rule)
    rule = f"must have at most {_MAX_NAMED_DOCUMENTS:,} entries"
    require(len(asked.documents) <= _MAX_NAMED_DOCUMENTS, "corpus.documents", rule)
    options.CopyFrom(_DEFAULTS)
    options.MergeFrom(asked)
    require(1 <= options.top <= _MAX_TOP, "corpus.top", f"must be from 1 to {_MAX_TOP}")
    require(options.mode in _MODES, "corpus.mode", f"must be {' or '.join(_MODES)}")
    require(options.selector in _SELECTORS, "corpus.selector", "must be bm25, keys or fusion")
    question = wire.prompt
    if wire.messages:
        message = last_user_message(wire)
        question = message.content or "\n".join(part.text for part in message.parts)
    options.query = (options.query or question)[-_QUERY_CHARACTERS:]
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
        self._key = corpus_key(caller.tenant.name, wire.corpus.name, "corpus.name")
        self._options = _read_options(wire)
        self._owner_address = ""
        reusing.check_reuse(corpora, self._options)

    async def expand(self, request: ResolvedRequest) -> ResolvedRequest:
        require(not request.tiles, "corpus", "cannot be used with images")
        corpora, wire, context = self._corpora, self._wire, self._corpora.model.context
        now = datetime.fromisoformat(request.template_time) if wire.messages else datetime.now()
        before, after = await corpora.passages.around(wire, now)
        room = context - len(before) - len(after)
        if wire.resume.choices:
            sources = await self._resumed_sources()
        else:
            default = max(min(_DEFAULT_REPLY_TOKENS, room // 4), request.sampling.min_tokens, 1)
            room -= request.sampling.max_tokens or default
            sources = await self._select(request, room)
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
                self._owner_address = (await self._corpora.owners.find(self._key)).address
        return sources

    async def _select(self, request: ResolvedRequest, room: int) -> Sequence[pb.Source]:
        options, owners = self._options, self._corpora.owners
        selection = ShelfSelectRequest(corpus=self._key, options=options, most_tokens=max(room, 0))
        if options.selector != "bm25":
            await self._encode_query(request, selection)

        async def attempt() -> Sequence[pb.Source]:
            owner = await owners.find(self._key)
            self._owner_address = owner.address
            return (await call_store(owner, owner.corpus_store.Select, selection)).sources

        try:
            return await owners.when_reachable(attempt)
        except kvrelay.NotFoundError as error:
            raise CorpusNotFoundError(str(error)) from None

    async def _encode_query(self, request: ResolvedRequest, selection: ShelfSelectRequest) -> None:
        corpora, caller = self._corpora, self._caller
        target = await corpora.encoder.choose_target()
        rule = f"cannot be {self._options.selector}: {target.obstacle}; use bm25"
        require(target.key_space, "corpus.selector", rule)
        tokens = await corpora.model.vocabulary.encode(self._options.query, from_template=True)
        require(tokens, "corpus.query", "is empty")
        (encoded,) = await corpora.encoder.encode(
            await corpora.passages.head(),
            [tokens[-corpora.passages.max_tokens :]],
            Handoff(system_fingerprint=target.fingerprint, salt=request.salt),
            corpora.new_trace(request.id),
            caller,
        )
        if encoded.problem:
            raise kvrelay.ServerError(f"the question could not be encoded: {encoded.problem}")
        selection.keys.CopyFrom(encoded.keys)
        selection.key_space = target.key_space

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
