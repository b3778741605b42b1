"""One Add call: splits documents into passages, has them encoded, and stores them."""

import asyncio
import hashlib
import unicodedata
from array import array
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

import kvrelay
from common.corpora.passages import passage_salt
from kvrelay.v1 import corpus_pb2 as pb
from kvrelay.v1 import shelf_pb2
from kvrelay.v1.encoder_pb2 import EncodedPassage
from kvrelay.v1.store_pb2 import Handoff
from router_svc.cluster.calls import call_store
from router_svc.cluster.member import Member
from router_svc.corpora.corpora import Corpora
from router_svc.corpora.owners import corpus_key
from router_svc.dispatch.encoding import EncodingTarget
from router_svc.dispatch.interleaving import interleave
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.checks import require

_MAX_DOCUMENTS, _MAX_ID_CHARACTERS, _MAX_TEXT_BYTES = 10_000, 1024, 16 << 20
# Batches are small, since a prompt may have to wait behind them. Two at a time keep a worker busy.
_BATCH_CHUNKS, _BATCHES_PER_WORKER = 16, 2

Responses = AsyncGenerator[pb.AddResponse, None]


@dataclass(eq=False)
class _PendingDocument:
    """A document is stored once all its passages have been encoded."""

    index: int  # in the request
    stored: shelf_pb2.StoredDocument
    passages_left: int
    problem: str = ""


@dataclass(frozen=True)
class _Passage:
    document: _PendingDocument
    part: int  # its index in the document
    tokens: Sequence[int]
    characters: int


def _problem_with(document: pb.Document) -> str:
    if not 1 <= len(document.id) <= _MAX_ID_CHARACTERS:
        return f"its id must have 1 to {_MAX_ID_CHARACTERS:,} characters"
    if any(unicodedata.category(character) == "Cc" for character in document.id):
        return "its id has a control character"
    if len(document.text.encode()) > _MAX_TEXT_BYTES:
        return f"it has over {_MAX_TEXT_BYTES >> 20} MiB of text; split it"
    return "" if document.text.strip() else "it has no text"


def _pack(passages: list[_Passage], chunk_tokens: int) -> Iterator[list[_Passage]]:
    batch: list[_Passage] = []
    chunks = 0
    for passage in passages:
        passage_chunks = -(-len(passage.tokens) // chunk_tokens)
        if batch and chunks + passage_chunks > _BATCH_CHUNKS:
            yield batch
            batch, chunks = [], 0
        batch.append(passage)
        chunks += passage_chunks
    if batch:
        yield batch


class Ingestion:
    _owner: Member
    _target: EncodingTarget

    def __init__(self, corpora: Corpora, wire: pb.AddRequest, caller: Caller) -> None:
        self._corpora, self._caller, self._documents = corpora, caller, wire.documents
        self._key = corpus_key(caller.tenant.name, wire.name)
        rule = f"must have 1 to {_MAX_DOCUMENTS:,} entries"
        require(1 <= len(wire.documents) <= _MAX_DOCUMENTS, "documents", rule)
        self._characters = self._characters_left = 0

    async def responses(self, owner: Member | None = None) -> Responses:
        """Yields results as documents are stored. A merge says which copy's `owner` gets them."""
        corpora = self._corpora
        self._target = await corpora.encoder.choose_target()
        find = partial(corpora.owners.find, self._key, creates=True)
        self._owner = owner = owner or await corpora.owners.when_reachable(find)
        results, digests = await asyncio.to_thread(self._check)
        by_id = {self._documents[index].id: digest for index, digest in digests.items()}
        comparison = shelf_pb2.ShelfCompareRequest(corpus=self._key, digests=by_id)
        unchanged = set((await call_store(owner, owner.corpus_store.Compare, comparison)).unchanged)
        passages: list[_Passage] = []
        for index, digest in digests.items():
            if self._documents[index].id in unchanged:
                results.append(self._result(index, "unchanged"))
            else:
                passages += await asyncio.to_thread(self._split, index, digest)
        self._characters_left = sum(passage.characters for passage in passages)
        yield self._response(results)

        head = await corpora.passages.head()
        batches = _pack(passages, corpora.encoder.chunk_tokens)
        workers = corpora.encoder.worker_count(self._target.fingerprint)
        if parts := [partial(self._add_batch, head, batch) for batch in batches]:
            async with aclosing(interleave(parts, _BATCHES_PER_WORKER * workers or 1)) as responses:
                async for response in responses:
                    yield response

    def _check(self) -> tuple[list[pb.AddResult], dict[int, bytes]]:
        """Returns the results of the documents that fail at once, and the others' digests.

        A digest covers the settings too, so a document is encoded again when they change.
        """
        corpora, failed, digests, seen = self._corpora, [], {}, set()
        settings = (
            self._target.key_space,
            corpora.encoder.chunk_tokens,
            corpora.passages.max_tokens,
        )
        for index, document in enumerate(self._documents):
            self._characters += len(document.text)
            twice = "an earlier document has the same id" if document.id in seen else ""
            if problem := _problem_with(document) or twice:
                failed.append(self._result(index, "failed", problem))
            else:
                digests[index] = hashlib.sha256(f"{settings}{document.text}".encode()).digest()
                seen.add(document.id)
        return failed, digests

    def _split(self, index: int, digest: bytes) -> list[_Passage]:
        document, passages = self._documents[index], []
        stored = shelf_pb2.StoredDocument(
            id=document.id, digest=digest, key_space=self._target.key_space
        )
        texts = list(self._corpora.passages.split(document.text))
        pending = _PendingDocument(index, stored, len(texts))
        for part, text in enumerate(texts):
            tokens = array("i", self._corpora.passages.tokens(text))
            stored.passages.add(text=text, tokens=len(tokens))
            passages.append(_Passage(pending, part, tokens, len(text)))
        return passages

    async def _add_batch(self, head: list[int], batch: list[_Passage]) -> Responses:
        ended = []
        for passage, encoded in zip(batch, await self._encode(head, batch), strict=True):
            document = passage.document
            document.stored.passages[passage.part].keys.CopyFrom(encoded.keys)
            document.problem = document.problem or encoded.problem
            document.passages_left -= 1
            if not document.passages_left:
                ended.append(document)
        results = [self._result(doc.index, "failed", doc.problem) for doc in ended if doc.problem]
        if encoded_whole := [document for document in ended if not document.problem]:
            results += await self._store(encoded_whole)
        self._characters_left -= sum(passage.characters for passage in batch)
        yield self._response(results)

    async def _store(self, documents: list[_PendingDocument]) -> list[pb.AddResult]:
        stored = [document.stored for document in documents]
        request = shelf_pb2.ShelfPutRequest(corpus=self._key, documents=stored)
        response = await call_store(self._owner, self._owner.corpus_store.Put, request)
        replaced = set(response.replaced)
        return [
            self._result(document.index, "replaced" if document.stored.id in replaced else "added")
            for document in documents
        ]

    async def _encode(self, head: list[int], batch: list[_Passage]) -> Sequence[EncodedPassage]:
        corpora, caller = self._corpora, self._caller
        if not self._target.key_space:  # no worker can encode, so only the text is stored
            return [EncodedPassage()] * len(batch)
        handoff = Handoff(
            system_fingerprint=self._target.fingerprint,
            salt=passage_salt(caller.tenant.salted(b"")),
            # Without rotary positions a passage's KV cannot be reused, so it is not kept.
            store_address=self._owner.address if corpora.model.has_rope else "",
        )
        trace = corpora.new_trace(f"to add to {self._key.name}")
        try:
            encoded = await corpora.encoder.encode(
                head, (passage.tokens for passage in batch), handoff, trace, caller
            )
        except kvrelay.ServerError as error:
            return [EncodedPassage(problem=str(error))] * len(batch)
        for cause in {passage.fallback for passage in encoded} - {""}:
            trace.fall_back(cause)
        return encoded

    def _result(self, index: int, outcome: str, detail: str = "") -> pb.AddResult:
        name = self._documents[index].id[:_MAX_ID_CHARACTERS]
        return pb.AddResult(index=index, id=name, outcome=outcome, detail=detail)

    def _response(self, results: list[pb.AddResult]) -> pb.AddResponse:
        progress = 1 - self._characters_left / max(self._characters, 1)
        return pb.AddResponse(results=results, progress=progress)
