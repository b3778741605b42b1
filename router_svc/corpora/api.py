"""The public Corpus service."""

from common.cluster.rpc import Context, handler
from kvrelay.v1 import corpus_pb2 as pb
from kvrelay.v1 import shelf_pb2
from router_svc.api.gate import RequestGate
from router_svc.api.grpc.public_service import PublicService, parse
from router_svc.cluster.calls import call_store
from router_svc.corpora.corpora import Corpora
from router_svc.corpora.ingestion import Ingestion
from router_svc.corpora.merging import merge
from router_svc.corpora.owners import corpus_key
from router_svc.preprocess.checks import require
from router_svc.preprocess.tenant_limits import TenantBudget

# An add lasts too long to go through the queue of requests, so adds have limits of their own.
_ADDS_PER_TENANT, _ADDS_AT_ONCE = 4, 16


class CorpusApi(PublicService):
    proto_file, service_name = pb.DESCRIPTOR, "Corpus"

    def __init__(self, corpora: Corpora, gate: RequestGate, client_timeout: float) -> None:
        super().__init__(gate, client_timeout)
        self._corpora = corpora
        refusal = (
            f"a router takes {_ADDS_AT_ONCE} adds at once, and {_ADDS_PER_TENANT} from one "
            "tenant; try again later"
        )
        self._adds = TenantBudget(_ADDS_PER_TENANT, refusal, overall=_ADDS_AT_ONCE)

    @handler
    async def Add(self, data: bytes, context: Context) -> None:
        async with self._enter(context) as caller:
            with self._adds.holding(caller.tenant.name, 1):
                ingestion = Ingestion(self._corpora, await parse(pb.AddRequest, data), caller)
                await self._stream(context, ingestion.responses())

    @handler
    async def List(self, data: bytes, context: Context) -> pb.ListResponse:
        owners = self._corpora.owners
        async with self._enter(context) as caller:
            corpora = await owners.when_reachable(lambda: owners.corpora(caller.tenant.name))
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
        self, wire: pb.ListDocumentsRequest | pb.ExportRequest, context: Context
    ) -> tuple[shelf_pb2.ShelfReadResponse, str]:
        owners = self._corpora.owners
        async with self._enter(context) as caller:
            request = shelf_pb2.ShelfReadRequest(
                corpus=corpus_key(caller.tenant.name, wire.name),
                after=wire.page_token,
                with_text=isinstance(wire, pb.ExportRequest),
            )

            async def attempt() -> shelf_pb2.ShelfReadResponse:
                owner = await owners.find(request.corpus, any_copy=True)
                return await call_store(owner, owner.corpus_store.Read, request)

            page = await owners.when_reachable(attempt)
        return page, page.documents[-1].id if page.more else ""

    @handler
    async def Remove(self, data: bytes, context: Context) -> pb.RemoveResponse:
        wire, owners = await parse(pb.RemoveRequest, data), self._corpora.owners
        require(bool(wire.ids) != wire.all, "ids", "or all must be set, and not both")
        require(wire.all or not wire.force, "force", "is only for a whole corpus")
        async with self._enter(context) as caller:
            key = corpus_key(caller.tenant.name, wire.name)
            if wire.all:
                await owners.remove(key, force=wire.force)
            else:
                owner = await owners.when_reachable(lambda: owners.find(key, any_copy=True))
                request = shelf_pb2.ShelfRemoveRequest(corpus=key, ids=wire.ids)
                await call_store(owner, owner.corpus_store.Remove, request)
        return pb.RemoveResponse()

    @handler
    async def Merge(self, data: bytes, context: Context) -> pb.MergeResponse:
        async with self._enter(context) as caller:
            wire = await parse(pb.MergeRequest, data)
            key = corpus_key(caller.tenant.name, wire.name)
            with self._adds.holding(caller.tenant.name, 1):
                return pb.MergeResponse(results=await merge(self._corpora, key, caller))
