"""What is pending in a corpus: counts it, and computes it ahead of its first use."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from kvrelay.v1 import corpus_pb2 as pb
from kvrelay.v1 import shelf_pb2
from router_svc.cluster.calls import call_store
from router_svc.corpora.corpora import Corpora
from router_svc.corpora.keys_and_kv import EncodingWork
from router_svc.corpora.owners import Owner
from router_svc.corpora.preparation import Work
from router_svc.corpora.searching import default_selector
from router_svc.corpora.vectors import VectorWork
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.checks import require

# KV comes before keys, because computing it gives the keys too.
_KINDS = ("vectors", "kv", "keys")


async def possible_work(
    corpora: Corpora, caller: Caller, kinds: Sequence[str], *, insists: bool = False
) -> list[Work]:
    """The work of each kind that this cluster can do. With `insists`, any other is refused."""
    works: list[Work] = []
    for kind in (kind for kind in _KINDS if kind in kinds):
        if kind != "vectors":
            encoding = await EncodingWork.choose(corpora, caller, kind)
            if not (obstacle := encoding.obstacle):
                works.append(encoding)
        elif embedder := corpora.embedder:
            works.append(VectorWork(embedder, await embedder.space(), caller))
            obstacle = ""
        else:
            obstacle = "no --embedding-model is served"
        require(not (insists and obstacle), "only", f"cannot have {kind}: {obstacle}")
    return works


async def _find(corpora: Corpora, key: shelf_pb2.CorpusKey, use: str) -> Owner:
    owner = await corpora.owners.when_reachable(lambda: corpora.owners.find(key))
    owner.require_current(use)
    return owner


async def _count(
    key: shelf_pb2.CorpusKey, owner: Owner, works: Sequence[Work]
) -> shelf_pb2.ShelfCountPendingResponse:
    request = shelf_pb2.ShelfCountPendingRequest(corpus=key, spaces=[own.space for own in works])
    return await call_store(owner.store, owner.store.corpus_store.CountPending, request)


async def inspect(corpora: Corpora, key: shelf_pb2.CorpusKey, caller: Caller) -> pb.InspectResponse:
    owner = await _find(corpora, key, "a corpus's status")
    works = await possible_work(corpora, caller, _KINDS)
    counts = await _count(key, owner, works)
    pending = dict(zip((work.space.kind for work in works), counts.pending, strict=True))
    return pb.InspectResponse(
        passages=counts.passages,
        selector=default_selector(corpora, owner),
        pending_vectors=pending.get("vectors"),
        pending_keys=pending.get("keys"),
        pending_kv=pending.get("kv"),
    )


async def prepare(
    corpora: Corpora, key: shelf_pb2.CorpusKey, only: Sequence[str], caller: Caller
) -> AsyncGenerator[pb.PrepareResponse, None]:
    require(set(only) <= set(_KINDS), "only", "may have only vectors, keys and kv")
    owner = await _find(corpora, key, "preparing")
    works = await possible_work(corpora, caller, only or _KINDS, insists=bool(only))
    counts = (await _count(key, owner, works)).pending
    pending = dict(zip((work.space.kind for work in works), counts, strict=True))
    total = pending.get("vectors", 0) + max(pending.get("kv", 0), pending.get("keys", 0))
    done = 0
    for work in works:
        async with aclosing(corpora.preparation.run(work, key, owner.store)) as batches:
            async for batch in batches:
                done += len(batch)
                yield pb.PrepareResponse(progress=done / max(total, done))
        if work.space.kind == "vectors" and corpora.embedder:
            adopt = shelf_pb2.ShelfKeepRequest(corpus=key, embedding_model=corpora.embedder.name)
            await call_store(owner.store, owner.store.corpus_store.Keep, adopt)
    yield pb.PrepareResponse(progress=1)
