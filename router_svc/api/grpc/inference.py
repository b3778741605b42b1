"""The Inference service, and the Cluster service for operators."""

from common.cluster.rpc import Context, handler
from common.cluster.service import Service
from kvrelay.v1 import cluster_pb2
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.cluster_pb2_grpc import add_ClusterServicer_to_server
from router_svc.api.gate import RequestGate
from router_svc.api.grpc.public_service import PublicService, parse
from router_svc.cluster.membership import Membership
from router_svc.models.models import Models


class InferenceApi(PublicService):
    proto_file, service_name = pb.DESCRIPTOR, "Inference"

    def __init__(self, models: Models, gate: RequestGate, client_timeout: float) -> None:
        super().__init__(gate, client_timeout)
        self._models = models

    @handler
    async def Generate(self, data: bytes, context: Context) -> None:
        wire = await parse(pb.GenerateRequest, data)
        async with (
            self._enter(context, resumes=bool(wire.resume.choices)) as caller,
            self._models.open(wire, caller, wire.resume.system_fingerprint) as router,
        ):
            await self._stream(context, router.generate(wire, caller))

    @handler
    async def Score(self, data: bytes, context: Context) -> pb.ScoreResponse:
        async with self._enter(context) as caller:
            wire = await parse(pb.ScoreRequest, data)
            async with self._models.open(wire, caller) as router:
                return await router.score(wire, caller)

    @handler
    async def Verify(self, data: bytes, context: Context) -> pb.VerifyResponse:
        async with self._enter(context) as caller:
            return await self._models.verify(await parse(pb.VerifyRequest, data), caller)

    @handler
    async def Tokenize(self, data: bytes, context: Context) -> pb.TokenizeResponse:
        async with self._enter(context) as caller:
            wire = await parse(pb.TokenizeRequest, data)
            async with self._models.open(wire, caller) as router:
                return await router.tokenize(wire, caller)

    @handler
    async def Detokenize(self, data: bytes, context: Context) -> pb.DetokenizeResponse:
        async with self._enter(context) as caller:
            wire = await parse(pb.DetokenizeRequest, data)
            async with self._models.open(wire, caller) as router:
                return await router.detokenize(wire, caller)


class ClusterApi:
    def __init__(self, members: Membership, models: Models) -> None:
        self._members, self._models = members, models

    def register(self, service: Service) -> None:
        service.add(add_ClusterServicer_to_server, self, cluster_pb2.DESCRIPTOR, "Cluster")

    @handler
    async def Status(
        self, request: cluster_pb2.StatusRequest, context: Context
    ) -> cluster_pb2.StatusResponse:
        return await self._members.status()

    @handler
    async def Drain(
        self, request: cluster_pb2.DrainRequest, context: Context
    ) -> cluster_pb2.DrainResponse:
        return cluster_pb2.DrainResponse(worker_id=await self._members.drain(request.worker))

    @handler
    async def LoadLoraAdapter(
        self, request: cluster_pb2.LoadLoraAdapterRequest, context: Context
    ) -> cluster_pb2.LoadLoraAdapterResponse:
        name, path = request.lora_name, request.lora_path
        adapter = await self._models.load_adapter(name, path, request.model, request.load_inplace)
        return cluster_pb2.LoadLoraAdapterResponse(adapter=adapter)

    @handler
    async def UnloadLoraAdapter(
        self, request: cluster_pb2.UnloadLoraAdapterRequest, context: Context
    ) -> cluster_pb2.UnloadLoraAdapterResponse:
        await self._models.unload_adapter(request.lora_name)
        return cluster_pb2.UnloadLoraAdapterResponse()

    @handler
    async def UpdateWeights(
        self, request: cluster_pb2.UpdateWeightsRequest, context: Context
    ) -> cluster_pb2.UpdateWeightsResponse:
        model = self._models.named(request.model, required=True)
        changed = await model.updater.update(request.path, request.revision)
        return cluster_pb2.UpdateWeightsResponse(model=model.describe(), changed=changed)
