"""Joins the copies of a corpus. Documents are added anew, so nothing stale comes along."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from kvrelay.v1 import corpus_pb2 as pb
from kvrelay.v1.shelf_pb2 import CorpusKey, ShelfReadRequest
from router_svc.cluster.calls import call_store
from router_svc.cluster.member import Member
from router_svc.corpora.corpora import Corpora
from router_svc.corpora.ingestion import Ingestion
from router_svc.preprocess.caller import Caller


async def _pages(store: Member, key: CorpusKey) -> AsyncIterator[list[pb.Document]]:
    request = ShelfReadRequest(corpus=key, with_text=True)
    while (page := await call_store(store, store.corpus_store.Read, request)).documents:
        pairs = zip(page.documents, page.texts, strict=True)
        yield [pb.Document(id=info.id, text=text) for info, text in pairs]
        request.after = page.documents[-1].id


async def merge(corpora: Corpora, key: CorpusKey, caller: Caller) -> list[pb.AddResult]:
    """Adds the newer copies to the oldest. Each is removed once all its documents are durable."""
    owners = corpora.owners
    oldest, *newer = await owners.when_reachable(lambda: owners.copies(key))
    results: list[pb.AddResult] = []
    for store in (copy.store for copy in newer):
        async for documents in _pages(store, key):
            ingestion = Ingestion(
                corpora, pb.AddRequest(name=key.name, documents=documents), caller
            )
            async with aclosing(ingestion.responses(oldest)) as responses:
                async for response in responses:
                    results += response.results
        if any(result.outcome == "failed" for result in results):
            break
        await owners.remove_copy(key, store, keeps=oldest.store)
    return [
        pb.AddResult(id=result.id, outcome=result.outcome, detail=result.detail)
        for result in results
    ]
