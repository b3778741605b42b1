"""Puts a corpus's passages into a request's prompt. From then on it needs no corpus."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

import kvrelay
from common.kv.grafts import passage_salt, plan_grafts
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.shelf_pb2 import ShelfSelectRequest
from kvrelay.v1.store_pb2 import Handoff, Reuse
from router_svc.checks import require
from router_svc.corpora.calls import ask
from router_svc.corpora.corpora import Corpora
from router_svc.corpora.owners import corpus_key
from router_svc.corpora.passages import last_user_message
from router_svc.entrance import Caller
from router_svc.journey import Journey
from router_svc.validation import Request, fit_length

_DEFAULTS = pb.CorpusOptions(top=16, mode="recompute", selector="bm25", recompute_tokens=4)
_MODES, _SELECTORS = ("recompute", "reuse"), ("bm25", "keys", "fusion")
_MOST_TOP, _MOST_NAMED = 256, 1024
_QUERY_CHARACTERS = 4096  # from its end
_USUAL_REPLY_TOKENS = 512  # are kept free for a reply of no set length


class CorpusNotFoundError(kvrelay.NotFoundError):
    """Or a document of it, as opposed to the model."""

    field = "corpus"


def _read_options(given: pb.GenerateRequest) -> pb.CorpusOptions:
    asked, options = given.corpus, pb.CorpusOptions()
    require(not given.prompt_token_ids, "corpus", "needs a text or messages, not token ids")
    require(not given.echo, "corpus", "cannot be used with echo")
    cuts = given.HasField("truncate_prompt_tokens")
    require(not cuts, "corpus", "cannot be used with truncate_prompt_tokens; lower its top")
    chooses = asked.HasField("top") or asked.selector or asked.query
    rule = "cannot be used with top, selector or query"
    require(not (asked.documents and chooses), "corpus.documents", rule)
    rule = f"must have at most {_MOST_NAMED:,} entries"
    require(len(asked.documents) <= _MOST_NAMED, "corpus.documents", rule)
    options.CopyFrom(_DEFAULTS)
    options.MergeFrom(asked)
    require(1 <= options.top <= _MOST_TOP, "corpus.top", f"must be from 1 to {_MOST_TOP}")
    require(options.mode in _MODES, "corpus.mode", f"must be {' or '.join(_MODES)}")
    require(options.selector in _SELECTORS, "corpus.selector", "must be bm25, keys or fusion")
    require(options.recompute_tokens >= 0, "corpus.recompute_tokens", "must not be negative")
    question = given.prompt
    if given.messages:
        message = last_user_message(given)
        question = message.content or "\n".join(part.text for part in message.parts)
    options.query = (options.query or question)[-_QUERY_CHARACTERS:]
    return options


class Asking:
    def __init__(self, corpora: Corpora, given: pb.GenerateRequest, caller: Caller) -> None:
        self._corpora, self._given, self._caller = corpora, given, caller
        self._key = corpus_key(caller.tenant.name, given.corpus.name, "corpus.name")
        self._options = _read_options(given)
        self._owner_address = ""
        if self._options.mode == "reuse":
            self._check_reuse()

    def _check_reuse(self) -> None:
        rule = "cannot be reuse: this model has no rotary positions; use recompute"
        require(self._corpora.has_rope, "corpus.mode", rule)
        # Any of them might have to take the reply over.
        for role in ("prefill", "decode"):
            for worker in self._corpora.members.ready(role):
                reason = worker.status.cannot_encode
                require(not reason, "corpus.mode", f"cannot be reuse: {reason}; use recompute")

    async def ground(self, request: Request) -> Request:
        require(not request.tiles, "corpus", "cannot be used with images")
        corpora, given, context = self._corpora, self._given, self._corpora.model.context
        now = datetime.fromisoformat(request.template_time) if given.messages else datetime.now()
        before, after = await corpora.passages.around(given, now)
        room = context - len(before) - len(after)
        if given.resume.choices:
            sources = await self._resumed_sources()
        else:
            usual = max(min(_USUAL_REPLY_TOKENS, room // 4), request.sampling.min_tokens, 1)
            room -= request.sampling.max_tokens or usual
            sources = await self._select(request, room)
        passages = await asyncio.to_thread(self._fit, sources, room)
        prompt, spans = list(before), []
        # A model heeds most what is nearest to the question, so the best goes last.
        for tokens in passages if self._options.documents else reversed(passages):
            spans.append(range(len(prompt), len(prompt) + len(tokens)))
            prompt += tokens
        prompt += after
        reuse = await self._reuse(prompt, spans) if self._options.mode == "reuse" else None
        request = replace(request, prompt=prompt, sources=sources[: len(passages)], reuse=reuse)
        fit_length(request, context, "this model's context")
        return request

    async def _resumed_sources(self) -> Sequence[pb.Source]:
        sources, model = self._given.resume.sources, self._corpora.model
        size = sum(len(source.text.strip()) + 1 for source in sources)
        fits = (
            len(sources) <= model.context and size <= model.context * model.vocabulary.longest_token
        )
        require(fits, "resume", "has more sources than the context holds")
        if self._options.mode == "reuse":
            with suppress(kvrelay.Error):  # a worker can compute what the store would give
                self._owner_address = (await self._corpora.owners.find(self._key)).address
        return sources

    async def _select(self, request: Request, room: int) -> Sequence[pb.Source]:
        options, owners = self._options, self._corpora.owners
        selection = ShelfSelectRequest(corpus=self._key, options=options, most_tokens=max(room, 0))
        if options.selector != "bm25":
            await self._encode_query(request, selection)

        async def attempt() -> Sequence[pb.Source]:
            owner = await owners.find(self._key)
            self._owner_address = owner.address
            return (await ask(owner, owner.shelf.Select, selection)).sources

        try:
            return await owners.patiently(attempt)
        except kvrelay.NotFoundError as error:
            raise CorpusNotFoundError(str(error)) from None

    async def _encode_query(self, request: Request, selection: ShelfSelectRequest) -> None:
        corpora, caller = self._corpora, self._caller
        encoding = await corpora.encoders.choose()
        rule = f"cannot be {self._options.selector}: {encoding.obstacle}; use bm25"
        require(encoding.key_space, "corpus.selector", rule)
        tokens = await corpora.model.vocabulary.encode(self._options.query, from_template=True)
        require(tokens, "corpus.query", "is empty")
        salt = caller.tenant.salted(request.salt)
        (encoded,) = await corpora.encoders.encode(
            await corpora.passages.head(),
            [tokens[-corpora.passages.most_tokens :]],
            Handoff(system_fingerprint=encoding.fingerprint, salt=salt),
            Journey(request.id, time.monotonic(), corpora.counters, caller.deadline),
        )
        if encoded.problem:
            raise kvrelay.ServerError(f"the question could not be encoded: {encoded.problem}")
        selection.keys.CopyFrom(encoded.keys)
        selection.key_space = encoding.key_space

    def _fit(self, sources: Sequence[pb.Source], room: int) -> list[list[int]]:
        """The tokens of as many, from the first, as there is room for."""
        passages: list[list[int]] = []
        needs_all, left = self._options.documents or self._given.resume.choices, room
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

    async def _reuse(self, prompt: list[int], spans: list[range]) -> Reuse | None:
        head = await self._corpora.passages.head()
        if not (grafts := plan_grafts(prompt, spans, head, self._options.recompute_tokens)):
            return None
        salt = passage_salt(self._caller.tenant.salted(b""))
        return Reuse(head=head, grafts=grafts, salt=salt, store_address=self._owner_address)
