"""One Add call: splits documents into passages and stores them, and then computes what is asked."""

import asyncio
import unicodedata
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from functools import partial

import kvrelay
from kvrelay.v1 import corpus_pb2 as pb
from kvrelay.v1 import shelf_pb2
from router_svc.cluster.calls import call_store
from router_svc.corpora.corpora import Corpora
from router_svc.corpora.old_stores import put_encoded
from router_svc.corpora.owners import Owner, corpus_key
from router_svc.corpora.pending import possible_work
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.checks import require

_MAX_DOCUMENTS, _MAX_ID_CHARACTERS, _MAX_TEXT_BYTES = 10_000, 1024, 16 << 20
# Documents are stored in transactions of about this size, since each waits for the disk.
_GROUP_CHARACTERS = 1 << 18

Responses = AsyncGenerator[pb.AddResponse, None]


def _problem_with(document: pb.Document) -> str:
    if not 1 <= len(document.id) <= _MAX_ID_CHARACTERS:
        return f"its id must have 1 to {_MAX_ID_CHARACTERS:,} characters"
    if any(unicodedata.category(character) == "Cc" for character in document.id):
        return "its id has a control character"
    if len(document.text.encode()) > _MAX_TEXT_BYTES:
        return f"it has over {_MAX_TEXT_BYTES >> 20} MiB of text; split it"
    return "" if document.text.strip() else "it has no text"


class Ingestion:
    def __init__(self, corpora: Corpora, wire: pb.AddRequest, caller: Caller) -> None:
        self._corpora, self._caller, self._documents = corpora, caller, wire.documents
        self._key = corpus_key(caller.tenant.name, wire.name)
        rule = f"must have 1 to {_MAX_DOCUMENTS:,} entries"
        require(1 <= len(wire.documents) <= _MAX_DOCUMENTS, "documents", rule)
        require(not (wire.prepare and wire.text_only), "text_only", "cannot be used with prepare")
        embedder = None if wire.text_only else corpora.embedder
        self._embedding_model = embedder.name if embedder else ""
        self._kinds = ["vectors"] if embedder else []
        if wire.prepare:  # computing KV gives the keys too
            self._kinds.append("kv" if corpora.model.has_rope else "keys")
        self._passages: Counter[str] = Counter()  # by document

    async def responses(self, owner: Owner | None = None) -> Responses:
        """Yields results as documents are done. A merge says which copy's `owner` gets them."""
        owners = self._corpora.owners
        owner = owner or await owners.when_reachable(partial(owners.find, self._key, creates=True))
        failed, sizes = await asyncio.to_thread(self._check)
        yield pb.AddResponse(results=failed, progress=not sizes)
        # A client sends again only what has no result, so a result waits for all that was asked.
        waiting: dict[str, pb.AddResult] = {}
        done, total = 0, sum(sizes.values())
        for group in _groups(sizes):
            results = await self._store(owner, group)
            done += sum(sizes[index] for index in group)
            if self._kinds and owner.is_current:
                waiting |= {result.id: result for result in results}
            else:
                yield pb.AddResponse(results=results, progress=done / total)
        if waiting:
            async with aclosing(self._prepare(owner, waiting)) as responses:
                async for response in responses:
                    yield response

    def _check(self) -> tuple[list[pb.AddResult], dict[int, int]]:
        """Returns the results of the documents that fail at once, and the others' lengths."""
        failed, sizes, seen = [], {}, set()
        for index, document in enumerate(self._documents):
            twice = "an earlier document has the same id" if document.id in seen else ""
            if problem := _problem_with(document) or twice:
                failed.append(self._result(index, "failed", problem))
            else:
                sizes[index] = len(document.text)
                seen.add(document.id)
        return failed, sizes

    def _split(self, group: list[int]) -> list[shelf_pb2.StoredDocument]:
        passages, documents = self._corpora.passages, []
        for index in group:
            documents.append(stored := shelf_pb2.StoredDocument(id=self._documents[index].id))
            for text in passages.split(self._documents[index].text):
                stored.passages.add(text=text, tokens=len(passages.tokens(text)))
            self._passages[stored.id] = len(stored.passages)
        return documents

    async def _store(self, owner: Owner, group: list[int]) -> list[pb.AddResult]:
        store, documents = owner.store, await asyncio.to_thread(self._split, group)
        if owner.is_current:
            request = shelf_pb2.ShelfPutRequest(
                corpus=self._key, documents=documents, embedding_model=self._embedding_model
            )
            put = await call_store(store, store.corpus_store.Put, request)
        else:
            put = await put_encoded(self._corpora, store, self._key, documents, self._caller)
        outcomes = dict.fromkeys(put.replaced, "replaced")
        outcomes |= dict.fromkeys(put.unchanged, "unchanged")
        return [
            self._result(index, outcomes.get(document.id, "added"))
            for index, document in zip(group, documents, strict=True)
        ]

    async def _prepare(self, owner: Owner, waiting: dict[str, pb.AddResult]) -> Responses:
        works, ids = await possible_work(self._corpora, self._caller, self._kinds), list(waiting)
        left = Counter({name: count * len(works) for name, count in self._passages.items()})
        done, total = 0, left.total()
        try:
            for work in works:
                run = self._corpora.preparation.run(work, self._key, owner.store, documents=ids)
                async with aclosing(run) as batches:
                    async for batch in batches:
                        left.subtract(names := [passage.document for passage in batch])
                        ended = [waiting.pop(n) for n in names if n in waiting and left[n] <= 0]
                        done += len(batch)
                        yield pb.AddResponse(results=ended, progress=done / max(total, done))
        except kvrelay.ServerError as error:
            raise kvrelay.ServerError(f"the text is stored, but {error}") from None
        yield pb.AddResponse(results=waiting.values(), progress=1)

    def _result(self, index: int, outcome: str, detail: str = "") -> pb.AddResult:
        name = self._documents[index].id[:_MAX_ID_CHARACTERS]
        return pb.AddResult(index=index, id=name, outcome=outcome, detail=detail)


def _groups(sizes: dict[int, int]) -> Iterator[list[int]]:
    group: list[int] = []
    characters = 0
    for index, size in sizes.items():
        group.append(index)
        if (characters := characters + size) >= _GROUP_CHARACTERS:
            yield group
            group, characters = [], 0
    if group:
        yield group
