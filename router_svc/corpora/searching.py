"""Chooses a question's passages, for a reply or for a search alone."""

from dataclasses import dataclass

import kvrelay
from common.api.errors import CorpusNotFoundError
from kvrelay.v1 import shelf_pb2 as pb
from kvrelay.v1.inference_pb2 import CorpusOptions
from router_svc.cluster.calls import call_store
from router_svc.corpora.corpora import Corpora
from router_svc.corpora.keys_and_kv import EncodingWork
from router_svc.corpora.owners import Owner, corpus_key
from router_svc.corpora.preparation import Work
from router_svc.corpora.reranking import EXTRA_CANDIDATES, rerank
from router_svc.corpora.vectors import VectorWork
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.checks import require

_BY_VECTORS, _BY_KEYS = ("embedding", "hybrid"), ("keys", "fusion")
_DEFAULT_TOP, _MAX_TOP = 16, 256
_QUERY_CHARACTERS = 4096  # of a longer query, only the end is used
# Each round computes what is pending. Another is needed only if documents came meanwhile.
_MAX_ROUNDS = 16


@dataclass(frozen=True)
class Found:
    owner: Owner
    passages: pb.ShelfSelectResponse


def default_selector(corpora: Corpora, owner: Owner) -> str:
    """It turns on how documents were added, and never on how many have their vectors yet."""
    embedder = corpora.embedder
    return "hybrid" if embedder and embedder.name == owner.embedding_model else "bm25"


class Search:
    def __init__(
        self, corpora: Corpora, options: CorpusOptions, caller: Caller, prefix: str = ""
    ) -> None:
        """Checks the options. An error names them with `prefix`."""
        self._corpora, self._options, self._caller, self._prefix = corpora, options, caller, prefix
        self.key = corpus_key(caller.tenant.name, options.name, f"{prefix}name")
        self._top = options.top if options.HasField("top") else _DEFAULT_TOP
        require(1 <= self._top <= _MAX_TOP, f"{prefix}top", f"must be from 1 to {_MAX_TOP}")
        selector, field = options.selector, f"{prefix}selector"
        rule = "must be bm25, embedding, hybrid, keys or fusion"
        require(selector in ("", "bm25", *_BY_VECTORS, *_BY_KEYS), field, rule)
        rule = f"cannot be {selector}: no --embedding-model is served; use bm25"
        require(corpora.embedder or selector not in _BY_VECTORS, field, rule)
        rule = "needs a rerank model, and no --rerank-model is served"
        require(corpora.reranker or not options.rerank, f"{prefix}rerank", rule)

    async def run(self, salt: bytes, most_tokens: int = 0) -> Found:
        """`salt` is for the query's own KV. `most_tokens` limits documents that are named."""
        try:
            return await self._corpora.owners.when_reachable(
                lambda: self._attempt(salt, most_tokens)
            )
        except kvrelay.NotFoundError as error:
            raise CorpusNotFoundError(str(error)) from None

    async def _attempt(self, salt: bytes, most_tokens: int) -> Found:
        corpora, asked = self._corpora, self._options
        owner = await corpora.owners.find(self.key)
        query = asked.query[-_QUERY_CHARACTERS:]
        selector = asked.selector or default_selector(corpora, owner)
        if asked.documents or (selector in _BY_VECTORS and not query.strip()):
            selector = "bm25"  # there is nothing to embed
        reranks = asked.rerank if asked.HasField("rerank") else selector in _BY_VECTORS
        reranker = corpora.reranker if reranks else None
        top = self._top + EXTRA_CANDIDATES * bool(reranker)
        options = CorpusOptions(top=top, selector=selector, query=query, documents=asked.documents)
        selection = pb.ShelfSelectRequest(corpus=self.key, options=options, most_tokens=most_tokens)
        found = await self._select(owner, selection, await self._describe(owner, selection, salt))
        if reranker and found.sources:
            found = await rerank(reranker, corpora.embedder, query, found, self._top, self._caller)
        return Found(owner, found)

    async def _describe(
        self, owner: Owner, selection: pb.ShelfSelectRequest, salt: bytes
    ) -> Work | None:
        """Adds what the selector compares of the query. Returns the work that passages need."""
        corpora, selector = self._corpora, selection.options.selector
        if selector in _BY_VECTORS and (embedder := corpora.embedder):
            owner.require_current(f"the {selector} selector")
            vectors = VectorWork(embedder, await embedder.space(), self._caller)
            await vectors.describe_query(selection)
            return vectors
        if selector in _BY_KEYS:
            keys = await EncodingWork.choose(corpora, self._caller, "keys")
            rule = f"cannot be {selector}: {keys.obstacle}; use bm25"
            require(not keys.obstacle, f"{self._prefix}selector", rule)
            require(selection.options.query, f"{self._prefix}query", "is empty")
            await keys.describe_query(selection, salt)
            return keys
        return None

    async def _select(
        self, owner: Owner, selection: pb.ShelfSelectRequest, work: Work | None
    ) -> pb.ShelfSelectResponse:
        store = owner.store
        if work:
            selection.space.CopyFrom(work.space)
        for _ in range(_MAX_ROUNDS):
            found = await call_store(store, store.corpus_store.Select, selection)
            if not (work and found.is_pending):
                return found
            await self._corpora.preparation.finish(work, self.key, store)
        raise kvrelay.OverloadedError(
            f"corpus {self.key.name!r} gains documents faster than they can be prepared for "
            f"{selection.options.selector}; try again later, or use bm25"
        )
