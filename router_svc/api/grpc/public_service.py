"""What the gRPC services that tenants call have in common: keys, parsing, and slow readers."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing
from functools import partial
from operator import methodcaller
from typing import Any, ClassVar, TypeVar, cast

import grpc
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

import kvrelay
from common.cluster.rpc import Context, authorization_in
from common.cluster.service import Service
from router_svc.api.gate import RequestGate
from router_svc.api.tenants import Tenants
from router_svc.dispatch.stall_timer import StallTimer
from router_svc.observe.records import logging_refusal
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.size_limits import check_message

M = TypeVar("M", bound=Message)

# Every other service needs an admin key.
_FOR_TENANTS = ("/kvrelay.v1.Inference/", "/kvrelay.v1.Embedding/", "/kvrelay.v1.Corpus/")


def check_call(tenants: Tenants, method: str, authorization: str) -> None:
    """Refuses a call whose key may not make it, before its message is read."""
    with logging_refusal():
        tenants.identify(authorization, admin=not method.startswith(_FOR_TENANTS))


async def parse(kind: type[M], data: bytes) -> M:
    with logging_refusal():
        await check_message(data, cast(Descriptor, kind.DESCRIPTOR))
        try:
            return kind.FromString(data)
        except DecodeError:
            problem = f"the request is not a valid {kind.__name__}; is its text all UTF-8?"
            raise kvrelay.InvalidRequestError(problem) from None


class PublicService:
    """A subclass has a handler for each method of its service, which gets bytes to `parse`.

    If gRPC did the parsing, it would answer UNKNOWN to a message that it cannot parse.
    """

    proto_file: ClassVar[Any]
    service_name: ClassVar[str]

    def __init__(self, gate: RequestGate, client_timeout: float) -> None:
        self._gate, self._client_timeout = gate, client_timeout

    def register(self, service: Service) -> None:
        descriptor = self.proto_file.services_by_name[self.service_name]
        service.add(partial(_add_unparsed, descriptor), self, self.proto_file, self.service_name)

    @asynccontextmanager
    async def _enter(self, context: Context, *, resumes: bool = False) -> AsyncIterator[Caller]:
        authorization = authorization_in(context.invocation_metadata())
        call = self._gate.enter(authorization, context.time_remaining(), resumes=resumes)
        with logging_refusal():
            async with call as caller:
                yield caller

    async def _stream(self, context: Context, messages: AsyncGenerator[M, None]) -> None:
        """Writes the messages, and gives up on a client that does not read."""
        seconds, limit = self._client_timeout, asyncio.timeout(None)
        try:
            async with aclosing(messages), limit:
                with closing(StallTimer(seconds, partial(limit.reschedule, 0))) as timer:
                    async for message in messages:
                        timer.start()
                        await context.write(message)
                        timer.stop()
        except TimeoutError:
            if not limit.expired():
                raise
            raise kvrelay.UnavailableError(f"the client read nothing for {seconds:g} s") from None


def _add_unparsed(descriptor: Any, servicer: object, server: Any) -> None:
    handlers: dict[str, Any] = {}
    for method in descriptor.methods:
        streams = method.server_streaming
        kind = (
            grpc.unary_stream_rpc_method_handler if streams else grpc.unary_unary_rpc_method_handler
        )
        handlers[method.name] = kind(
            getattr(servicer, method.name), None, methodcaller("SerializeToString")
        )
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(descriptor.full_name, handlers)]
    )
