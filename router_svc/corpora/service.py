"""The public Corpus service."""

from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing, contextmanager

import kvrelay
from common.cluster.rpc import Context, handler
from kvrelay.v1 import corpus_pb2 as pb
from kvrelay.v1 import shelf_pb2
from router_svc.checks import require
from router_svc.corpora.adding import Adding
from router_svc.corpora.calls import ask
from router_svc.corpora.merging import merge
from router_svc.corpora.owners import corpus_key
from router_svc.grpc_api import PublicService, parse

# An add lasts too long for the queue of requests, so adds have limits of their own.
_ADDS_PER_TENANT, _ADDS_AT_ONCE = 4, 16


class CorpusApi(PublicService):
    _adds: Counter[str]  # by tenant

    def register(self) -> None:
        self._adds = Counter()
        self._add_service(pb.DESCRIPTOR, "Corpus")

    @contextmanager
    def _counted(self, tenant: str) -> Iterator[None]:
        if self._adds[tenant] >= _ADDS_PER_TENANT or self._adds.total() >= _ADDS_AT_ONCE:
            raise kvrelay.OverloadedError(
                f"a router takes {_ADDS_AT_ONCE} adds at once, and {_ADDS_PER_TENANT} from one "
                "tenant; try again later"
            )
        self._adds[tenant] += 1
        try:
            yield
        finally:
            self._adds[tenant] -= 1

    @handler
    async def Add(self, data: bytes, context: Context) -> None:
        async with self._enter(context) as caller:
            with self._counted(caller.tenant.name):
                adding = Adding(self._router.corpora, await parse(pb.AddRequest, data), caller)
                async with aclosing(adding.responses()) as responses:
                    async for response in responses:
                        await self._write(context, response)

    @handler
    async def List(self, data: bytes, context: Context) -> pb.ListResponse:
        owners = self._router.corpora.owners
        async with self._enter(context) as caller:
            corpora = await owners.patiently(lambda: owners.corpora(caller.tenant.name))
            return pb.ListResponse(corpora=corpora)

    @handler
    async def ListDocuments(self, data: bytes, context: Context) -> pb.ListDocumentsResponse:
        page, token = await self._read(await parse(pb.ListDocumentsRequest, data), context)
        return pb.ListDocumentsResponse(documents=page.documents, next_page_token=token)

    @handler
    async def Export(self, data: bytes, context: Context) -> pb.ExportResponse:
        page, token = await self._read(await parse(pb.ExportRequest, data), context)
        pairs = zip(page.documents, page.texts, strict=True)
        documents = [pb.Document(id=info.id, text=text) for info, text in pairs]
        return pb.ExportResponse(documents=documents, next_page_token=token)

    async def _read(
        self, given: pb.ListDocumentsRequest | pb.ExportRequest, context: Context
    ) -> tuple[shelf_pb2.ShelfReadResponse, str]:
        owners = self._router.corpora.owners
        async with self._enter(context) as caller:
            request = shelf_pb2.ShelfReadRequest(
                corpus=corpus_key(caller.tenant.name, given.name),
                after=given.page_token,
                with_text=isinstance(given, pb.ExportRequest),
            )

            async def attempt() -> shelf_pb2.ShelfReadResponse:
                owner = await owners.find(request.corpus, any_copy=True)
                return await ask(owner, owner.shelf.Read, request)

            page = await owners.patiently(attempt)
        return page, page.documents[-1].id if page.more else ""

    @handler
    async def Remove(self, data: bytes, context: Context) -> pb.RemoveResponse:
        given, owners = await parse(pb.RemoveRequest, data), self._router.corpora.owners
        require(bool(given.ids) != given.all, "ids", "or all must be set, and not both")
        require(given.all or not given.force, "force", "is only for a whole corpus")
        async with self._enter(context) as caller:
            key = corpus_key(caller.tenant.name, given.name)
            if given.all:
                await owners.remove(key, force=given.force)
            else:
                owner = await owners.patiently(lambda: owners.find(key, any_copy=True))
                request = shelf_pb2.ShelfRemoveRequest(corpus=key, ids=given.ids)
                await ask(owner, owner.shelf.Remove, request)
        return pb.RemoveResponse()

    @handler
    async def Merge(self, data: bytes, context: Context) -> pb.MergeResponse:
        async with self._enter(context) as caller:
            given = await parse(pb.MergeRequest, data)
            key = corpus_key(caller.tenant.name, given.name)
            with self._counted(caller.tenant.name):
                return pb.MergeResponse(results=await merge(self._router.corpora, key, caller))
