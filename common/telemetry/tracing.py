"""Spans. Until `exporting` is given an endpoint, OpenTelemetry is not even imported."""

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import kvrelay
from common.machine.errors import StartupError
from common.telemetry import scope
from kvrelay.protocol.channels import proxy_options

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

Attribute = str | int | float

_LAST_EXPORT_SECONDS = 2.0

_tracer: "Tracer | None" = None


def _check_endpoint(endpoint: str) -> None:
    try:
        url = urlsplit(endpoint)
        usable = url.scheme in ("http", "https") and url.hostname and url.port
    except ValueError:
        usable = False
    if not usable or url.path.strip("/"):
        raise StartupError(
            "--otlp-traces-endpoint should be a collector's OTLP gRPC port, as http://HOST:4317, "
            "or https://HOST:4317 for TLS"
        )


@asynccontextmanager
async def exporting(endpoint: str | None, role: str, worker_id: str) -> AsyncIterator[None]:
    """Exports spans. The OTEL_* variables choose the sampler, headers and certificates."""
    global _tracer
    if not endpoint:
        yield
        return
    _check_endpoint(endpoint)
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    identity = {
        "service.name": f"{os.environ.get('OTEL_SERVICE_NAME') or 'kvrelay'}-{role}",
        "service.instance.id": worker_id,
        "service.version": kvrelay.__version__,
    }
    provider = TracerProvider(resource=Resource.create(identity), shutdown_on_exit=False)
    options: Any = proxy_options(urlsplit(endpoint).netloc)
    exporter = OTLPSpanExporter(endpoint, channel_options=options)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    _tracer = provider.get_tracer("kvrelay", kvrelay.__version__)
    try:
        yield
    finally:
        # A collector that is down must not hold up the process's end.
        last_export = threading.Thread(target=provider.shutdown, daemon=True)
        last_export.start()
        await asyncio.to_thread(last_export.join, _LAST_EXPORT_SECONDS)


@contextmanager
def span(name: str) -> Iterator[None]:
    """A span under the current one, which is the parent of every call made within it."""
    if _tracer is None:
        yield
        return
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    propagator, outer = TraceContextTextMapPropagator(), scope.current()
    kind = trace.SpanKind.INTERNAL if outer.span else trace.SpanKind.SERVER
    current_span = _tracer.start_span(name, propagator.extract(outer.trace_headers), kind)
    if outer.request_id:
        current_span.set_attribute("kvrelay.request_id", outer.request_id)
    headers: dict[str, str] = {}
    propagator.inject(headers, trace.set_span_in_context(current_span))
    try:
        with scope.changed(span=current_span, trace_headers=headers):
            yield
    except Exception as error:
        # Record only the error's type, since its message may quote the request.
        current_span.set_attribute("error.type", type(error).__name__)
        current_span.set_status(trace.StatusCode.ERROR)
        raise
    finally:
        current_span.end()


def past_span(name: str, began: float, ended: float) -> None:
    """A child of the current span, between two readings of the monotonic clock."""
    if _tracer and (parent := scope.current().span) and parent.is_recording():
        from opentelemetry.trace import set_span_in_context

        epoch = time.time_ns() - time.monotonic_ns()
        start, end = (epoch + round(moment * 1e9) for moment in (began, ended))
        _tracer.start_span(name, set_span_in_context(parent), start_time=start).end(end)


def annotate(**attributes: Attribute) -> None:
    if current_span := scope.current().span:
        current_span.set_attributes(
            {f"kvrelay.{name}": value for name, value in attributes.items()}
        )


def event(name: str, **attributes: Attribute) -> None:
    if (current_span := scope.current().span) and current_span.is_recording():
        current_span.add_event(name, attributes)
