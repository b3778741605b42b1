"""Channels, servers and handlers, with the gRPC options that both ends must agree on."""

import functools
import logging
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any, TypeVar, cast

import grpc

import kvrelay
from common.telemetry import scope, tracing
from kvrelay.protocol.rpc_errors import to_status

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
T = TypeVar("T")

MAX_MESSAGE_BYTES = 32 << 20

# A frozen peer is found within 2 + 4 seconds. gRPC answers pings without the GIL.
_SHARED_OPTIONS = (
    ("grpc.max_receive_message_length", 5 * MAX_MESSAGE_BYTES),  # for decoded images
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 4000),
    ("grpc.http2.ping_timeout_ms", 4000),
    ("grpc.http2.max_pings_without_data", 0),
)
_CHANNEL_OPTIONS = (
    *_SHARED_OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    ("grpc.min_reconnect_backoff_ms", 3000),  # how long a connection attempt may take
    ("grpc.client_idle_timeout_ms", 300_000),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
)
_SERVER_OPTIONS = (
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.so_reuseport", 0),  # or two servers would silently share a port
)
# Applications' connections cross slower networks, and their gRPC may not ping without the GIL.
_PUBLIC_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
)


# These need no credentials: health probes carry none, and the protos are no secret.
_OPEN_SERVICES = ("/grpc.health.", "/grpc.reflection.")

# Given a call's method and its authorization header, raises if the call may not be made.
Check = Callable[[str, str], object]


class _ScopedChannel:
    """Tells the peer which request each call is for. An interceptor would slow every message."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._channel = channel

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._channel, name)
        if not name.startswith(("unary_", "stream_")):
            return found
        return lambda *args, **kwargs: functools.partial(_call_in_scope, found(*args, **kwargs))


def _call_in_scope(method: Any, *args: Any, metadata: Any = (), **kwargs: Any) -> Any:
    return method(*args, metadata=(*metadata, *scope.current().metadata()), **kwargs)


def open_channel(
    address: str, tls: grpc.ChannelCredentials | None, certificate_name: str, role: str = ""
) -> grpc.aio.Channel:
    options = (*_CHANNEL_OPTIONS, ("grpc.primary_user_agent", f"kvrelay-{role}"))
    if tls is None:
        channel = grpc.aio.insecure_channel(address, options)
    else:
        named = ("grpc.ssl_target_name_override", certificate_name)
        channel = grpc.aio.secure_channel(address, tls, (*options, named))
    return cast(grpc.aio.Channel, _ScopedChannel(channel))


def caller_role(context: Context) -> str:
    """The role that the caller gave `open_channel`. It is unverified, so only for counters."""
    metadata: Any = context.invocation_metadata()
    agent: str = dict(metadata).get("user-agent", "")
    return agent.partition(" ")[0].removeprefix("kvrelay-")


def make_server(
    check: Check, *, public: bool, connection_seconds: int | None = None
) -> grpc.aio.Server:
    options = [*_SERVER_OPTIONS, *(_PUBLIC_OPTIONS if public else _SHARED_OPTIONS)]
    if connection_seconds:  # calls that are under way go on for as long as they need
        options.append(("grpc.max_connection_age_ms", min(connection_seconds * 1000, 1 << 30)))
    return grpc.aio.server(options=options, interceptors=[_AuthInterceptor(check)])


def authorization_in(metadata: Any) -> str:
    return next((str(value) for key, value in metadata or () if key == "authorization"), "")


class _AuthInterceptor(grpc.aio.ServerInterceptor):
    """Refuses a call before its message is read, whichever service it is for."""

    def __init__(self, check: Check) -> None:
        self._check = check

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        call = handler_call_details
        try:
            if not call.method.startswith(_OPEN_SERVICES):
                self._check(call.method, authorization_in(call.invocation_metadata))
        except kvrelay.Error as error:
            status = to_status(error)

            async def refuse(_: object, context: Context) -> None:
                await context.abort(status.code, status.details)

            return grpc.stream_stream_rpc_method_handler(refuse)
        scope.adopt(dict(call.invocation_metadata or ()), call.method.lstrip("/"))
        return await continuation(call)


def _is_for_grpc(error: Exception) -> bool:
    """Whether gRPC ends the call itself, as when its server has stopped. That class is private."""
    return isinstance(error, grpc.aio.BaseError) and not isinstance(error, grpc.aio.UsageError)


def handler(
    method: Callable[[Any, Any, Context], Awaitable[T]],
) -> Callable[[Any, Any, Context], Awaitable[T]]:
    """Wraps a gRPC method, so that an exception ends its call with the right status.

    Streaming handlers call `context.write` rather than yield, so that a cancelled call leaves its
    `with` blocks at once and not when a generator is collected.
    """

    @functools.wraps(method)
    async def handle(self: Any, request: Any, context: Context) -> T:
        request_scope = scope.current()
        try:
            with (
                tracing.span(request_scope.method) if request_scope.trace_headers else nullcontext()
            ):
                return await method(self, request, context)
        except kvrelay.Error as error:
            status = to_status(error)
        except grpc.aio.InternalError:  # a write to a caller that has left
            status = to_status(kvrelay.UnavailableError("the connection was lost"))
        except Exception as error:
            if _is_for_grpc(error):
                raise
            log.exception("%s failed", method.__qualname__)
            status = to_status(kvrelay.ServerError("internal error; see the server's log"))
        await context.abort(*status)

    return handle
