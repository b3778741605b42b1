"""One Add call: from documents to passages, batches, keys, and at last the owner's disk."""

import asyncio
import hashlib
import time
import unicodedata
from array import array
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

import kvrelay
from common.kv.grafts import passage_salt
from kvrelay.v1 import corpus_pb2 as pb
from kvrelay.v1 import shelf_pb2
from kvrelay.v1.encoder_pb2 import EncodedPassage
from kvrelay.v1.store_pb2 import Handoff
from router_svc.checks import require
from router_svc.corpora.calls import ask
from router_svc.corpora.corpora import Corpora
from router_svc.corpora.encoders import Encoding
from router_svc.corpora.owners import corpus_key
from router_svc.entrance import Caller
from router_svc.interleaving import interleave
from router_svc.journey import Journey
from router_svc.member import Member

_MOST_DOCUMENTS, _MOST_ID_CHARACTERS, _MOST_TEXT_BYTES = 10_000, 1024, 16 << 20
# A prompt may have to wait behind a worker's batches, so they are small. Two keep it busy.
_BATCH_CHUNKS, _BATCHES_PER_WORKER = 16, 2

Responses = AsyncGenerator[pb.AddResponse, None]


@dataclass(eq=False)
class _Pending:
    index: int
    stored: shelf_pb2.StoredDocument
    passages_left: int
    problem: str = ""


@dataclass(frozen=True)
class _Passage:
    document: _Pending
    part: int
    tokens: Sequence[int]
    characters: int


def _problem_with(document: pb.Document) -> str:
    if not 1 <= len(document.id) <= _MOST_ID_CHARACTERS:
        return f"its id must have 1 to {_MOST_ID_CHARACTERS:,} characters"
    if any(unicodedata.category(character) == "Cc" for character in document.id):
        return "its id has a control character"
    if len(document.text.encode()) > _MOST_TEXT_BYTES:
        return f"it has over {_MOST_TEXT_BYTES >> 20} MiB of text; split it"
    return "" if document.text.strip() else "it has no text"


def _pack(passages: list[_Passage], chunk_tokens: int) -> Iterator[list[_Passage]]:
    batch: list[_Passage] = []
    chunks = 0
    for passage in passages:
        own = -(-len(passage.tokens) // chunk_tokens)
        if batch and chunks + own > _BATCH_CHUNKS:
            yield batch
            batch, chunks = [], 0
        batch.append(passage)
        chunks += own
    if batch:
        yield batch


class Adding:
    _owner: Member
    _encoding: Encoding

    def __init__(self, corpora: Corpora, given: pb.AddRequest, caller: Caller) -> None:
        self._corpora, self._caller, self._documents = corpora, caller, given.documents
        self._key = corpus_key(caller.tenant.name, given.name)
        rule = f"must have 1 to {_MOST_DOCUMENTS:,} entries"
        require(1 <= len(given.documents) <= _MOST_DOCUMENTS, "documents", rule)
        self._characters = self._characters_left = 0

    async def responses(self, owner: Member | None = None) -> Responses:
        """`owner` chooses among several copies."""
        corpora = self._corpora
        self._encoding = await corpora.encoders.choose()
        find = partial(corpora.owners.find, self._key, creates=True)
        self._owner = owner = owner or await corpora.owners.patiently(find)
        results, digests = await asyncio.to_thread(self._check)
        by_id = {self._documents[index].id: digest for index, digest in digests.items()}
        comparison = shelf_pb2.ShelfCompareRequest(corpus=self._key, digests=by_id)
        unchanged = set((await ask(owner, owner.shelf.Compare, comparison)).unchanged)
        passages: list[_Passage] = []
        for index, digest in digests.items():
            if self._documents[index].id in unchanged:
                results.append(self._result(index, "unchanged"))
            else:
                passages += await asyncio.to_thread(self._split, index, digest)
        self._characters_left = sum(passage.characters for passage in passages)
        yield self._response(results)

        head, batches = (
            await corpora.passages.head(),
            _pack(passages, corpora.encoders.chunk_tokens),
        )
        workers = len(corpora.encoders.workers(self._encoding.fingerprint))
        if parts := [partial(self._add_batch, head, batch) for batch in batches]:
            async with aclosing(interleave(parts, _BATCHES_PER_WORKER * workers or 1)) as responses:
                async for response in responses:
                    yield response

    def _check(self) -> tuple[list[pb.AddResult], dict[int, bytes]]:
        """The documents that fail at once, and the others' digests."""
        corpora, failed, digests, seen = self._corpora, [], {}, set()
        how = (
            self._encoding.key_space,
            corpora.encoders.chunk_tokens,
            corpora.passages.most_tokens,
        )
        for index, document in enumerate(self._documents):
            self._characters += len(document.text)
            twice = "an earlier document has the same id" if document.id in seen else ""
            if problem := _problem_with(document) or twice:
                failed.append(self._result(index, "failed", problem))
            else:
                digests[index] = hashlib.sha256(f"{how}{document.text}".encode()).digest()
                seen.add(document.id)
        return failed, digests

    def _split(self, index: int, digest: bytes) -> list[_Passage]:
        document, passages = self._documents[index], []
        stored = shelf_pb2.StoredDocument(
            id=document.id, digest=digest, key_space=self._encoding.key_space
        )
        texts = list(self._corpora.passages.split(document.text))
        pending = _Pending(index, stored, len(texts))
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
        results = [self._result(own.index, "failed", own.problem) for own in ended if own.problem]
        if good := [document for document in ended if not document.problem]:
            put = shelf_pb2.ShelfPutRequest(
                corpus=self._key, documents=[own.stored for own in good]
            )
            replaced = set((await ask(self._owner, self._owner.shelf.Put, put)).replaced)
            for own in good:
                outcome = "replaced" if own.stored.id in replaced else "added"
                results.append(self._result(own.index, outcome))
        self._characters_left -= sum(passage.characters for passage in batch)
        yield self._response(results)

    async def _encode(self, head: list[int], batch: list[_Passage]) -> Sequence[EncodedPassage]:
        corpora, caller = self._corpora, self._caller
        if not self._encoding.key_space:
            return [EncodedPassage()] * len(batch)
        handoff = Handoff(
            system_fingerprint=self._encoding.fingerprint,
            salt=passage_salt(caller.tenant.salted(b"")),
            store_address=self._owner.address if corpora.has_rope else "",
        )
        name = f"to add to {self._key.name}"
        journey = Journey(name, time.monotonic(), corpora.counters, caller.deadline)
        try:
            encoded = await corpora.encoders.encode(
                head, (p.tokens for p in batch), handoff, journey
            )
        except kvrelay.ServerError as error:
            return [EncodedPassage(problem=str(error))] * len(batch)
        for cause in {passage.fallback for passage in encoded} - {""}:
            journey.fall_back(cause)
        return encoded

    def _result(self, index: int, outcome: str, detail: str = "") -> pb.AddResult:
        name = self._documents[index].id[:_MOST_ID_CHARACTERS]
        return pb.AddResult(index=index, id=name, outcome=outcome, detail=detail)

    def _response(self, results: list[pb.AddResult]) -> pb.AddResponse:
        progress = 1 - self._characters_left / max(self._characters, 1)
        return pb.AddResponse(results=results, progress=progress)
