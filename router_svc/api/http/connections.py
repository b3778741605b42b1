"""HTTP/1.1 connections. A client that stalls, or whose headers never end, is dropped."""

import asyncio
from typing import Any, cast

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from router_svc.api.http.grouped_writes import GroupedTransport, WriteGroup

_MAX_HEAD_BYTES = 64 << 10


class _Parser(httptools.HttpRequestParser):
    """Keeps what follows an offer to upgrade, which uvicorn would throw away."""

    def __init__(self, protocol: Any) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own parser
        self.unread = memoryview(b"")

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self.unread = memoryview(data)[upgrade.args[0] :]


class _NeverUpgrading(HttpToolsProtocol):
    """httptools skips the body of a request that offers an upgrade, as Java's client does to h2c.

    So such a request is parsed again without its offer.
    """

    parser: _Parser

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.parser, self._plain_head = _Parser(self), b""

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        while self._plain_head and not self.transport.is_closing():
            head, unread = self._plain_head, self.parser.unread
            self.parser, self._plain_head = _Parser(self), b""
            super().data_received(head)
            super().data_received(unread)  # type: ignore[arg-type]

    def on_headers_complete(self) -> None:
        parser = self.parser
        kept = [header for header in self.headers if header[0] != b"upgrade"]
        if not parser.should_upgrade() or len(kept) == len(self.headers):
            return super().on_headers_complete()
        first = b"%b %b HTTP/%b" % (
            parser.get_method(),
            self.url,
            parser.get_http_version().encode(),
        )
        self._plain_head = b"\r\n".join([first, *map(b": ".join, kept), b"", b""])

    def on_message_complete(self) -> None:
        if not self._plain_head:
            super().on_message_complete()


class Chunks:
    """Adds to a response that has begun and has no content-length, without ASGI's coroutines."""

    __slots__ = ("_flow", "_transport", "_writes")

    def __init__(self, transport: asyncio.Transport, flow: FlowControl, writes: WriteGroup) -> None:
        self._transport, self._flow, self._writes = transport, flow, writes

    def is_ready(self) -> bool:
        """False while the client is behind with its reading."""
        return not self._flow.write_paused

    def write(self, data: bytes) -> None:
        self._writes.add(self._transport, b"%x\r\n%b\r\n" % (len(data), data))


def protocol_with_timeout(seconds: float) -> type[asyncio.Protocol]:
    """uvicorn's protocol, but a client has `seconds` to send a request or to read a response."""
    writes = WriteGroup()

    class Protocol(_NeverUpgrading):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(cast(asyncio.Transport, GroupedTransport(transport, writes)))
            self._chunks = Chunks(transport, self.flow, writes)
            self._timers: dict[str, asyncio.TimerHandle] = {}
            self._head_bytes: int | None = 0  # of the headers so far; None within a body
            self._start_timer("request")

        def data_received(self, data: bytes) -> None:
            if "request" not in self._timers:
                self._start_timer("request")
            if self._head_bytes is not None:
                self._head_bytes += len(data)
            super().data_received(data)
            if (self._head_bytes or 0) > _MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"the headers exceed {_MAX_HEAD_BYTES >> 10} KiB")

        def connection_lost(self, exc: Exception | None) -> None:
            for what in list(self._timers):
                self._stop_timer(what)
            super().connection_lost(exc)

        def on_headers_complete(self) -> None:
            self._head_bytes = None
            self.scope["chunks"] = self._chunks  # type: ignore[typeddict-unknown-key]
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            if not self._plain_head:
                self._head_bytes = 0
                self._stop_timer("request")
            super().on_message_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._start_timer("reading")

        def resume_writing(self) -> None:
            self._stop_timer("reading")
            super().resume_writing()

        def _start_timer(self, what: str) -> None:
            self._stop_timer(what)
            self._timers[what] = self.loop.call_later(seconds, self.transport.abort)

        def _stop_timer(self, what: str) -> None:
            if timer := self._timers.pop(what, None):
                timer.cancel()

    return Protocol
