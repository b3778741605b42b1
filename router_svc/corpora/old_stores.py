"""Adds documents to a store of format 1, which a rolling upgrade has not reached yet.

Such a store cannot keep anything later, so a document is encoded first and stored with its keys.
"""

import asyncio
import hashlib
from collections.abc import Sequence

from kvrelay.v1 import shelf_pb2 as pb
from router_svc.cluster.calls import call_store
from router_svc.cluster.member import Member
from router_svc.corpora.corpora import Corpora
from router_svc.corpora.keys_and_kv import EncodingWork
from router_svc.preprocess.caller import Caller


async def put_encoded(
    corpora: Corpora,
    store: Member,
    key: pb.CorpusKey,
    documents: Sequence[pb.StoredDocument],
    caller: Caller,
) -> pb.ShelfPutResponse:
    work = await EncodingWork.choose(corpora, caller, "kv" if corpora.model.has_rope else "keys")
    key_space = work.target.key_space
    settings = (key_space, corpora.encoder.chunk_tokens, corpora.passages.max_tokens)
    for document in documents:
        text = "".join(passage.text for passage in document.passages)
        document.digest = hashlib.sha256(f"{settings}{text}".encode()).digest()
        document.key_space = key_space
    digests = {document.id: document.digest for document in documents}
    comparison = pb.ShelfCompareRequest(corpus=key, digests=digests)
    unchanged = set((await call_store(store, store.corpus_store.Compare, comparison)).unchanged)
    changed = [document for document in documents if document.id not in unchanged]
    if key_space:
        await _encode(work, store, changed)
    request = pb.ShelfPutRequest(corpus=key, documents=changed)
    response = await call_store(store, store.corpus_store.Put, request)
    return pb.ShelfPutResponse(replaced=response.replaced, unchanged=unchanged)


async def _encode(work: EncodingWork, store: Member, documents: list[pb.StoredDocument]) -> None:
    passages = [(own.id, passage) for own in documents for passage in own.passages]
    pending = [
        pb.PendingPassage(number=number, document=name, text=passage.text)
        for number, (name, passage) in enumerate(passages)
    ]
    for batch in await asyncio.to_thread(work.batches, pending):
        for own, encoded in zip(batch, await work.encode(batch, store), strict=True):
            passages[own.number][1].keys.CopyFrom(encoded.keys)
