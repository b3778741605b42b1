"""Chooses the transport to each store, and falls back to `grpc` where it must."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import TYPE_CHECKING, Any

import grpc

from common.kv.transports.grpc_frames import GrpcTransport
from common.kv.transports.interface import Connector, Transport, TransportError
from common.kv.transports.mooncake import MooncakeConnector
from common.kv.transports.shm import ShmConnector
from kvrelay.v1 import store_pb2 as pb
from kvrelay.v1.cluster_pb2 import WorkerStatus
from kvrelay.v1.store_pb2_grpc import StoreStub

if TYPE_CHECKING:
    from kvrelay.v1.store_pb2_grpc import StoreAsyncStub

log = logging.getLogger(__name__)

_MAX_LINKS = 256
_RETRY_SECONDS = 30.0
_SERVICE = pb.DESCRIPTOR.services_by_name["Store"].full_name


class StoreLink:
    """A worker's calls and its transport to one store. Without a connector that is `grpc`."""

    def __init__(self, channel: grpc.aio.Channel, connector: Connector | None = None) -> None:
        self.stub: StoreAsyncStub = StoreStub(channel)
        # common/kv/frames.py writes a push's messages and reads a pull's.
        self.push: Any = channel.stream_stream(
            f"/{_SERVICE}/Push", response_deserializer=pb.PushResponse.FromString
        )
        self.pull: Any = channel.unary_stream(f"/{_SERVICE}/Pull", pb.PullRequest.SerializeToString)
        self.grpc = GrpcTransport()
        self.in_use = ""  # the last transport chosen
        self.problem = ""  # why it was not a better one
        self._channel, self._connector = channel, connector
        self._chosen: asyncio.Future[Transport | None] | None = None
        self._attachment: asyncio.Task[None] | None = None
        self._retry_at = 0.0

    @property
    def is_connected(self) -> bool:
        return self._channel.get_state() is grpc.ChannelConnectivity.READY

    async def transport(self) -> Transport | None:
        """None if the store cannot be reached at all."""
        if self._connector is None or time.monotonic() < self._retry_at:
            return self.grpc
        if self._chosen is None:
            self._chosen = asyncio.get_running_loop().create_future()
            attaching = self._attach(self._connector, self._chosen)
            self._attachment = asyncio.create_task(attaching, context=Context())  # no request's
        return await asyncio.shield(self._chosen)

    def fall_back(self, problem: str) -> Transport:
        """Uses `grpc` for a while, and then asks the store again."""
        self.in_use, self.problem = self.grpc.name, problem
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        self.close()
        return self.grpc

    def close(self) -> None:
        self._chosen = None
        if self._attachment and self._attachment is not asyncio.current_task():
            self._attachment.cancel()

    async def _attach(self, connector: Connector, chosen: asyncio.Future[Transport | None]) -> None:
        """Keeps the transport for as long as the store's offer holds.

        A mapping would keep a dead store's memory in use, so it is dropped when the stream ends.
        """
        call = self.stub.Attach(pb.AttachRequest())
        try:
            with suppress(grpc.aio.AioRpcError):
                chosen.set_result(await self._choose(connector, call))
                if chosen.result() is not self.grpc:
                    await call.read()
        finally:
            call.cancel()
            if not chosen.done():
                chosen.set_result(None)
            if self._chosen is chosen:
                self._chosen = self._attachment = None
            # The error that ended the stream may keep this frame, which must not keep the mapping.
            del chosen

    async def _choose(self, connector: Connector, call: Any) -> Transport:
        try:
            offer = await call.read()
            if not isinstance(offer, pb.AttachResponse) or not offer.HasField(connector.name):  # type: ignore[arg-type]
                problems = getattr(offer, "problems", {})
                raise TransportError(problems.get(connector.name, "it does not offer that"))
            transport = await connector.connect(offer)
        except TransportError as error:
            return self.fall_back(str(error))
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.UNIMPLEMENTED:
                raise
            return self.fall_back("it runs an older kvrelay")
        self.in_use, self.problem = transport.name, ""
        return transport


class StoreLinks:
    """A worker's links, by the store's address."""

    def __init__(self, dial: Callable[[str], grpc.aio.Channel], wanted: str, host: str) -> None:
        """`wanted` is --kv-transport, and `host` is how others reach this process."""
        self._dial, self._links = dial, OrderedDict[str, StoreLink]()
        self._connector: Connector | None = None
        self._problem = ""
        try:
            if wanted != "grpc":
                self._connector = (
                    MooncakeConnector(host) if wanted == "mooncake" else ShmConnector()
                )
        except TransportError as error:
            self._problem = str(error)
            log.log(
                logging.INFO if wanted == "auto" else logging.WARNING, "KV goes by grpc: %s", error
            )

    def __call__(self, address: str) -> StoreLink:
        if address not in self._links:
            self._links[address] = StoreLink(self._dial(address), self._connector)
            if len(self._links) > _MAX_LINKS:
                self._links.popitem(last=False)[1].close()
        self._links.move_to_end(address)
        return self._links[address]

    def describe(self, status: WorkerStatus) -> None:
        """Names the transports to the stores that it is connected to, or the one it will try."""
        wanted = self._connector.name if self._connector else "grpc"
        live = sorted(
            (address, link)
            for address, link in self._links.items()
            if link.in_use and link.is_connected
        )
        status.kv_transport = ", ".join(sorted({link.in_use for _, link in live})) or wanted
        status.kv_transport_problem = self._problem or "; ".join(
            f"no {wanted} to the store at {address}: {link.problem}"
            for address, link in live
            if link.problem
        )
