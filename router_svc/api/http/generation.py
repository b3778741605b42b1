"""How every route that generates is served. It speaks ASGI directly, to make each token cheaper."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from common.api.openai.gathering import MAX_BYTES, WAY_OUT
from common.api.openai.requests import Body
from kvrelay.v1.inference_pb2 import GenerateResponse
from router_svc.api.http.bodies import read_json
from router_svc.api.http.connections import Chunks
from router_svc.api.http.posts import while_connected
from router_svc.api.http.prompt_lists import Responses
from router_svc.output.choice import Outlet
from router_svc.preprocess.tenant_limits import TenantBudget

BodyT = TypeVar("BodyT", bound=Body)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_CHUNK_BYTES = 1 << 20
_MAX_UNSENT_BYTES = 2 * MAX_BYTES  # for one tenant


def unsent_replies_budget() -> TenantBudget:
    """Limits the memory of replies that are not streamed, and so are held until they are whole."""
    refusal = f"over {_MAX_UNSENT_BYTES >> 20} MiB of replies are held at once; {WAY_OUT}"
    return TenantBudget(_MAX_UNSENT_BYTES, refusal)


class Writer(Protocol):
    """Writes one reply in a dialect: by `events` and `closing`, or by `gather` and `whole`."""

    @property
    def is_complete(self) -> bool: ...
    @property
    def events(self) -> Callable[[GenerateResponse], bytes]: ...
    def closing(self) -> bytes: ...
    def gather(self, response: GenerateResponse) -> int: ...
    def whole(self) -> bytes: ...


class Exchange(NamedTuple):
    """What a dialect makes of one body."""

    generate: Callable[[Outlet | None], Responses]
    writer: Writer
    # Runs when the reply is complete, before its client can know that.
    conclude: Callable[[], Awaitable[None]] | None = None
    # The events that end a stream that has failed, if they are not those of any other error.
    failure: Callable[[dict[str, Any]], bytes] | None = None


# A dialect is given a body, that body's size in bytes, and the request's scope.
Dialect = Callable[[BodyT, int, Scope], AbstractAsyncContextManager[Exchange]]


class _EventOutlet:
    __slots__ = ("_events", "_write", "is_ready")

    def __init__(self, writer: Writer, chunks: Chunks) -> None:
        self._events, self.is_ready, self._write = writer.events, chunks.is_ready, chunks.write

    def send(self, message: GenerateResponse) -> None:
        if events := self._events(message):  # an empty chunk would end the response
            self._write(events)


class GenerationRoute(Generic[BodyT]):
    def __init__(
        self, body_type: type[BodyT], dialect: Dialect[BodyT], unsent: TenantBudget
    ) -> None:
        self.body_type, self._dialect, self._unsent = body_type, dialect, unsent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            async with scope["read_body"](self._parse) as (body, size):
                with body.naming_errors():
                    await while_connected(self._answer(body, size, scope, send), receive)

    def _parse(self, data: bytearray) -> tuple[BodyT, int]:
        return self.body_type.parse(read_json(data)), len(data)

    async def _answer(self, body: BodyT, size: int, scope: Scope, send: Send) -> None:
        async with self._dialect(body, size, scope) as exchange:
            writer, scope["failure_events"] = exchange.writer, exchange.failure
            outlet = _EventOutlet(writer, scope["chunks"]) if body.stream else None
            async with aclosing(exchange.generate(outlet)) as responses:
                if outlet:
                    return await _stream(responses, exchange, send)
                with self._unsent.holding(scope["caller"].tenant.name) as resize:
                    async for response in responses:
                        resize(writer.gather(response))
                    if exchange.conclude:
                        await exchange.conclude()
                    await _send_whole(writer.whole(), send)


async def _send_whole(data: bytes, send: Send) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    # Sending in chunks waits for the client, so the reply counts as held until it has been read.
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk, more = data[start : start + _CHUNK_BYTES], start + _CHUNK_BYTES < len(data)
        await send({"type": "http.response.body", "body": chunk, "more_body": more})


async def _stream(responses: Responses, exchange: Exchange, send: Send) -> None:
    writer = exchange.writer
    # The headers wait for the first token, so that a refusal still gets its own status.
    events = writer.events(await anext(responses))
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    while not writer.is_complete:
        if events:
            await send({"type": "http.response.body", "body": events, "more_body": True})
        events = writer.events(await anext(responses))
    if exchange.conclude:
        await exchange.conclude()
    await send({"type": "http.response.body", "body": events + writer.closing()})
