"""The Embedding service."""

from common.cluster.rpc import Context, handler
from kvrelay.v1 import embedding_pb2 as pb
from router_svc.api.gate import RequestGate
from router_svc.api.grpc.public_service import PublicService, parse
from router_svc.encoders import Encoders


class EmbeddingApi(PublicService):
    proto_file, service_name = pb.DESCRIPTOR, "Embedding"

    def __init__(self, encoders: Encoders, gate: RequestGate, client_timeout: float) -> None:
        super().__init__(gate, client_timeout)
        self._encoders = encoders

    @handler
    async def Embed(self, data: bytes, context: Context) -> pb.EmbedResponse:
        async with self._enter(context) as caller:
            return await self._encoders.embed(await parse(pb.EmbedRequest, data), caller)

    @handler
    async def Rerank(self, data: bytes, context: Context) -> pb.RerankResponse:
        async with self._enter(context) as caller:
            return await self._encoders.rerank(await parse(pb.RerankRequest, data), caller)
