"""The router's gRPC services."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from operator import methodcaller
from typing import Any, TypeVar, cast

import grpc
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

import kvrelay
from common.cluster.rpc import Context, authorization_in, handler
from kvrelay.v1 import cluster_pb2, inference_pb2
from kvrelay.v1.cluster_pb2_grpc import add_ClusterServicer_to_server
from router_svc.counting import check_message
from router_svc.entrance import Caller
from router_svc.records import logging_refusal
from router_svc.router import Router
from router_svc.tenants import Tenants

M = TypeVar("M", bound=Message)

_FOR_TENANTS = ("/kvrelay.v1.Inference/", "/kvrelay.v1.Corpus/")


def check_call(tenants: Tenants, method: str, authorization: str) -> None:
    with logging_refusal():
        tenants.identify(authorization, admin=not method.startswith(_FOR_TENANTS))


def _add_unparsed(service: Any, api: object, server: Any) -> None:
    """Its handlers get bytes, since gRPC would call a message that it cannot parse UNKNOWN."""
    handlers: dict[str, Any] = {}
    for method in service.methods:
        streams = method.server_streaming
        kind = (
            grpc.unary_stream_rpc_method_handler if streams else grpc.unary_unary_rpc_method_handler
        )
        handlers[method.name] = kind(
            getattr(api, method.name), None, methodcaller("SerializeToString")
        )
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(service.full_name, handlers)]
    )


async def parse(kind: type[M], data: bytes) -> M:
    with logging_refusal():
        await check_message(data, cast(Descriptor, kind.DESCRIPTOR))
        try:
            return kind.FromString(data)
        except DecodeError:
            problem = f"the request is not a valid {kind.__name__}; is its text all UTF-8?"
            raise kvrelay.InvalidRequestError(problem) from None


class PublicService:
    def __init__(self, router: Router) -> None:
        self._router = router

    def _add_service(self, file: Any, name: str) -> None:
        register = partial(_add_unparsed, file.services_by_name[name])
        self._router.service.add(register, self, file, name)

    @asynccontextmanager
    async def _enter(self, context: Context, *, resumes: bool = False) -> AsyncIterator[Caller]:
        authorization = authorization_in(context.invocation_metadata())
        call = self._router.entrance.enter(authorization, context.time_remaining(), resumes=resumes)
        with logging_refusal():
            async with call as caller:
                yield caller

    async def _write(self, context: Context, message: object) -> None:
        seconds = self._router.settings.client_timeout
        try:
            async with asyncio.timeout(seconds):
                await context.write(message)
        except TimeoutError:
            raise kvrelay.UnavailableError(f"the client read nothing for {seconds:g} s") from None


class GrpcApi(PublicService):
    def register(self) -> None:
        self._add_service(inference_pb2.DESCRIPTOR, "Inference")
        service = self._router.service
        service.add(add_ClusterServicer_to_server, self, cluster_pb2.DESCRIPTOR, "Cluster")

    @handler
    async def Generate(self, data: bytes, context: Context) -> None:
        request = await parse(inference_pb2.GenerateRequest, data)
        async with (
            self._enter(context, resumes=bool(request.resume.choices)) as caller,
            aclosing(self._router.generate(request, caller)) as responses,
        ):
            async for response in responses:
                await self._write(context, response)

    @handler
    async def Score(self, data: bytes, context: Context) -> inference_pb2.ScoreResponse:
        async with self._enter(context) as caller:
            return await self._router.score(await parse(inference_pb2.ScoreRequest, data), caller)

    @handler
    async def Tokenize(self, data: bytes, context: Context) -> inference_pb2.TokenizeResponse:
        async with self._enter(context) as caller:
            return await self._router.tokenize(
                await parse(inference_pb2.TokenizeRequest, data), caller
            )

    @handler
    async def Status(
        self, request: cluster_pb2.StatusRequest, context: Context
    ) -> cluster_pb2.StatusResponse:
        return await self._router.members.status()

    @handler
    async def Drain(
        self, request: cluster_pb2.DrainRequest, context: Context
    ) -> cluster_pb2.DrainResponse:
        return cluster_pb2.DrainResponse(worker_id=await self._router.members.drain(request.worker))
