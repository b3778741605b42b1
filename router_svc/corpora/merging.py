"""Joins the copies of a corpus. Documents are added anew, so their KV is on the right store."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from kvrelay.v1 import corpus_pb2 as pb
from kvrelay.v1.shelf_pb2 import CorpusKey, ShelfReadRequest
from router_svc.corpora.adding import Adding
from router_svc.corpora.calls import ask
from router_svc.corpora.corpora import Corpora
from router_svc.entrance import Caller
from router_svc.member import Member


async def _pages(store: Member, key: CorpusKey) -> AsyncIterator[list[pb.Document]]:
    request = ShelfReadRequest(corpus=key, with_text=True)
    while (page := await ask(store, store.shelf.Read, request)).documents:
        pairs = zip(page.documents, page.texts, strict=True)
        yield [pb.Document(id=info.id, text=text) for info, text in pairs]
        request.after = page.documents[-1].id


async def merge(corpora: Corpora, key: CorpusKey, caller: Caller) -> list[pb.AddResult]:
    """A copy is removed only once all its documents are durable in the oldest."""
    owners = corpora.owners
    oldest, *newer = await owners.patiently(lambda: owners.copies(key))
    results: list[pb.AddResult] = []
    for store in newer:
        async for documents in _pages(store, key):
            adding = Adding(corpora, pb.AddRequest(name=key.name, documents=documents), caller)
            async with aclosing(adding.responses(oldest)) as responses:
                async for response in responses:
                    results += response.results
        if any(result.outcome == "failed" for result in results):
            break
        await owners.remove_copy(key, store, keeps=oldest)
    return [pb.AddResult(id=own.id, outcome=own.outcome, detail=own.detail) for own in results]
