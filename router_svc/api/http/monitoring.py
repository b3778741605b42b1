"""The routes that operators read: metrics, and recent requests."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from common.cluster.service import Service
from common.telemetry.memory import memory_uses
from common.telemetry.metrics import CONTENT_TYPE, Metrics
from router_svc.api.http.errors import json_response
from router_svc.cluster.membership import Membership
from router_svc.observe.metrics import router_metrics
from router_svc.observe.records import Record, Recorder
from router_svc.preprocess.checks import require

_LISTED = 20
_ORDERS: dict[str, Callable[[Record], float]] = {
    "newest": lambda record: record.arrived,
    "slowest": lambda record: record.first_token_ms,
}


def _matches(record: Record, query: Mapping[str, str]) -> bool:
    return (
        query.get("id") in (None, record.request_id)
        and record.request_id.startswith(query.get("prefix", ""))
        # Clients choose ids, so several requests may have the same one.
        and query.get("record_id") in (None, record.record_id)
    )


async def _describe(record: Record) -> dict[str, Any]:
    """The store is asked for a record's transfers only here, so that serving pays nothing."""
    fields = {**record.fields(), "started": record.started, "trace_id": record.trace_id}
    fields["record_id"] = record.record_id
    hold = record.leading_trace and record.leading_trace.hold
    transfers = await hold.store.transfers(hold.request_key) if hold else []
    origin = hold.opened_ms if hold else 0.0
    fields["transfers"] = [
        {
            "direction": transfer.direction,
            "ms": round(origin + transfer.ms, 1),
            "bytes": int(transfer.bytes),
            "layers": list(transfer.layers),
        }
        for transfer in sorted(transfers, key=lambda transfer: transfer.ms)
    ]
    return fields


def monitoring_routes(service: Service, members: Membership, recorder: Recorder) -> list[Route]:
    async def metrics(_: Request) -> Response:
        measured = Metrics()
        own = router_metrics(members.snapshot(), recorder.usage, with_tenants=True)
        measured.add(service.describe(), memory_uses(), own)
        for report in await members.reports():
            measured.add(report.status, report.memory)
        return Response(await measured.text(), headers={"content-type": CONTENT_TYPE})

    async def requests(request: Request) -> Response:
        query = request.query_params
        order = query.get("order", "newest")
        require(order in _ORDERS, "order", "must be newest or slowest")
        records = [record for record in recorder.records() if _matches(record, query)]
        records.sort(key=_ORDERS[order], reverse=True)
        return json_response({"requests": await asyncio.gather(*map(_describe, records[:_LISTED]))})

    return [Route("/metrics", metrics), Route("/kvrelay/v1/requests", requests)]
