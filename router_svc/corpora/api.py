"""The public Corpus service."""

from common.cluster.rpc import Context, handler
from kvrelay.v1 import corpus_pb2 as pb
from router_svc.api.gate import RequestGate
from router_svc.api.grpc.public_service import PublicService, parse
from router_svc.corpora.calls import CorpusCalls
from router_svc.preprocess.checks import refuse_unknown_fields


class CorpusApi(PublicService):
    proto_file, service_name = pb.DESCRIPTOR, "Corpus"

    def __init__(self, calls: CorpusCalls, gate: RequestGate, client_timeout: float) -> None:
        super().__init__(gate, client_timeout)
        self._calls = calls

    @handler
    async def Add(self, data: bytes, context: Context) -> None:
        async with self._enter(context) as caller:
            await self._stream(context, self._calls.add(await parse(pb.AddRequest, data), caller))

    @handler
    async def Prepare(self, data: bytes, context: Context) -> None:
        async with self._enter(context) as caller:
            wire = await parse(pb.PrepareRequest, data)
            await self._stream(context, self._calls.prepare(wire, caller))

    @handler
    async def Search(self, data: bytes, context: Context) -> pb.SearchResponse:
        async with self._enter(context) as caller:
            refuse_unknown_fields(wire := await parse(pb.SearchRequest, data), nested=False)
            return await self._calls.search(wire, caller)

    @handler
    async def Inspect(self, data: bytes, context: Context) -> pb.InspectResponse:
        async with self._enter(context) as caller:
            return await self._calls.inspect(await parse(pb.InspectRequest, data), caller)

    @handler
    async def List(self, data: bytes, context: Context) -> pb.ListResponse:
        async with self._enter(context) as caller:
            return await self._calls.list(caller)

    @handler
    async def ListDocuments(self, data: bytes, context: Context) -> pb.ListDocumentsResponse:
        wire = await parse(pb.ListDocumentsRequest, data)
        async with self._enter(context) as caller:
            page, token = await self._calls.read(
                wire.name, wire.page_token, caller, with_text=False
            )
        return pb.ListDocumentsResponse(documents=page.documents, next_page_token=token)

    @handler
    async def Export(self, data: bytes, context: Context) -> pb.ExportResponse:
        wire = await parse(pb.ExportRequest, data)
        async with self._enter(context) as caller:
            page, token = await self._calls.read(wire.name, wire.page_token, caller, with_text=True)
        pairs = zip(page.documents, page.texts, strict=True)
        documents = [pb.Document(id=info.id, text=text) for info, text in pairs]
        return pb.ExportResponse(documents=documents, next_page_token=token)

    @handler
    async def Remove(self, data: bytes, context: Context) -> pb.RemoveResponse:
        async with self._enter(context) as caller:
            return await self._calls.remove(await parse(pb.RemoveRequest, data), caller)

    @handler
    async def Merge(self, data: bytes, context: Context) -> pb.MergeResponse:
        async with self._enter(context) as caller:
            return await self._calls.merge(await parse(pb.MergeRequest, data), caller)
