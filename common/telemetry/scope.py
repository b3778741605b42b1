"""Which request the running task works for. Tasks inherit it, and calls carry it to peers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_REQUEST_ID = "x-request-id"
_TRACE_HEADERS = ("traceparent", "tracestate")


@dataclass(frozen=True)
class Scope:
    request_id: str = ""
    method: str = ""  # the gRPC method being served
    trace_headers: Mapping[str, str] = field(default_factory=dict)  # the next span's parent
    span: "Span | None" = None
    tenant: str = ""  # known only to a router

    @property
    def trace_id(self) -> str:
        return f"{self.span.get_span_context().trace_id:032x}" if self.span else ""

    def metadata(self) -> list[tuple[str, str]]:
        """gRPC metadata for a call to a peer. Trace headers go only if our own span made them."""
        named = [(_REQUEST_ID, self.request_id)] if self.request_id else []
        return [*named, *self.trace_headers.items()] if self.span else named


_NO_REQUEST = Scope()
_current = ContextVar("scope", default=_NO_REQUEST)
current = _current.get


def adopt(headers: Mapping[str, Any], method: str = "") -> None:
    """From here on, this task works for whoever sent these HTTP headers or gRPC metadata."""
    trace_headers = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
    _current.set(Scope(headers.get(_REQUEST_ID, ""), method, trace_headers))


@contextmanager
def changed(**changes: Any) -> Iterator[None]:
    # Not ContextVar.reset, which fails if a generator is closed by another task than began it.
    before = current()
    _current.set(replace(before, **changes))
    try:
        yield
    finally:
        _current.set(before)
