"""The calls that manage and search corpora, as gRPC and HTTP both make them."""

from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, aclosing

from kvrelay.v1 import corpus_pb2 as pb
from kvrelay.v1 import shelf_pb2
from kvrelay.v1.inference_pb2 import CorpusOptions
from router_svc.cluster.calls import call_store
from router_svc.corpora import pending
from router_svc.corpora.corpora import Corpora
from router_svc.corpora.ingestion import Ingestion
from router_svc.corpora.merging import merge
from router_svc.corpora.owners import Owners, corpus_key
from router_svc.corpora.searching import Search
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.checks import require
from router_svc.preprocess.tenant_limits import TenantBudget

# Gives corpora as the first model's current version reads them, and keeps that version meanwhile.
OpenCorpora = Callable[[], AbstractAsyncContextManager[Corpora]]

# These calls do not go through the queue of requests, so they have limits of their own.
_ADDS_PER_TENANT, _ADDS_AT_ONCE = 4, 16
_SEARCHES_PER_TENANT, _SEARCHES_AT_ONCE = 64, 256


def _budget(what: str, per_tenant: int, at_once: int) -> TenantBudget:
    refusal = (
        f"a router takes {at_once} {what} at once, and {per_tenant} from one tenant; "
        "try again later"
    )
    return TenantBudget(per_tenant, refusal, overall=at_once)


class CorpusCalls:
    def __init__(self, owners: Owners, open_corpora: OpenCorpora) -> None:
        self._owners, self._open = owners, open_corpora
        self._adds = _budget("adds", _ADDS_PER_TENANT, _ADDS_AT_ONCE)
        self._searches = _budget("searches", _SEARCHES_PER_TENANT, _SEARCHES_AT_ONCE)

    async def add(
        self, wire: pb.AddRequest, caller: Caller
    ) -> AsyncGenerator[pb.AddResponse, None]:
        with self._adds.holding(caller.tenant.name, 1):
            async with (
                self._open() as corpora,
                aclosing(Ingestion(corpora, wire, caller).responses()) as responses,
            ):
                async for response in responses:
                    yield response

    async def prepare(
        self, wire: pb.PrepareRequest, caller: Caller
    ) -> AsyncGenerator[pb.PrepareResponse, None]:
        key = corpus_key(caller.tenant.name, wire.name)
        with self._adds.holding(caller.tenant.name, 1):
            async with (
                self._open() as corpora,
                aclosing(pending.prepare(corpora, key, wire.only, caller)) as steps,
            ):
                async for step in steps:
                    yield step

    async def merge(self, wire: pb.MergeRequest, caller: Caller) -> pb.MergeResponse:
        key = corpus_key(caller.tenant.name, wire.name)
        with self._adds.holding(caller.tenant.name, 1):
            async with self._open() as corpora:
                return pb.MergeResponse(results=await merge(corpora, key, caller))

    async def search(self, wire: pb.SearchRequest, caller: Caller) -> pb.SearchResponse:
        options = CorpusOptions(**{field.name: value for field, value in wire.ListFields()})
        async with self._open() as corpora:
            search = Search(corpora, options, caller)
            require(wire.query.strip(), "query", "is empty")
            with self._searches.holding(caller.tenant.name, 1):
                found = await search.run(caller.tenant.salted(b""))
        return pb.SearchResponse(sources=found.passages.sources)

    async def inspect(self, wire: pb.InspectRequest, caller: Caller) -> pb.InspectResponse:
        key = corpus_key(caller.tenant.name, wire.name)
        with self._searches.holding(caller.tenant.name, 1):
            async with self._open() as corpora:
                return await pending.inspect(corpora, key, caller)

    async def list(self, caller: Caller) -> pb.ListResponse:
        owners = self._owners
        corpora = await owners.when_reachable(lambda: owners.corpora(caller.tenant.name))
        return pb.ListResponse(corpora=corpora)

    async def read(
        self, name: str, page_token: str, caller: Caller, *, with_text: bool
    ) -> tuple[shelf_pb2.ShelfReadResponse, str]:
        """A page of documents, and the next page's token."""
        key = corpus_key(caller.tenant.name, name)
        request = shelf_pb2.ShelfReadRequest(corpus=key, after=page_token, with_text=with_text)

        async def attempt() -> shelf_pb2.ShelfReadResponse:
            store = (await self._owners.find(key, any_copy=True)).store
            return await call_store(store, store.corpus_store.Read, request)

        page = await self._owners.when_reachable(attempt)
        return page, page.documents[-1].id if page.more else ""

    async def remove(self, wire: pb.RemoveRequest, caller: Caller) -> pb.RemoveResponse:
        require(bool(wire.ids) != wire.all, "ids", "or all must be set, and not both")
        require(wire.all or not wire.force, "force", "is only for a whole corpus")
        key, owners = corpus_key(caller.tenant.name, wire.name), self._owners
        if wire.all:
            await owners.remove(key, force=wire.force)
        else:
            store = (await owners.when_reachable(lambda: owners.find(key, any_copy=True))).store
            request = shelf_pb2.ShelfRemoveRequest(corpus=key, ids=wire.ids)
            await call_store(store, store.corpus_store.Remove, request)
        return pb.RemoveResponse()
