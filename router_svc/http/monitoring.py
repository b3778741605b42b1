"""The routes that operators read: metrics, and recent requests."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from common.telemetry.metrics import CONTENT_TYPE
from router_svc.checks import require
from router_svc.http.errors import json_response
from router_svc.records import Record
from router_svc.router import Router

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
    """Transfers are asked of the store only now, so that a request pays nothing for them."""
    fields = {**record.fields(), "started": record.started, "trace_id": record.trace_id}
    fields["record_id"] = record.record_id
    held = record.journey and record.journey.held
    transfers = await held.store.transfers(held.request_key) if held else []
    origin = held.opened_ms if held else 0.0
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


def monitoring_routes(router: Router) -> list[Route]:
    async def metrics(_: Request) -> Response:
        measured = router.service.measure()
        for report in await router.members.reports():
            measured.add(report.status, report.memory)
        return Response(await measured.text(), headers={"content-type": CONTENT_TYPE})

    async def requests(request: Request) -> Response:
        query = request.query_params
        order = query.get("order", "newest")
        require(order in _ORDERS, "order", "must be newest or slowest")
        records = [each for each in router.recorder.records() if _matches(each, query)]
        records.sort(key=_ORDERS[order], reverse=True)
        return json_response({"requests": await asyncio.gather(*map(_describe, records[:_LISTED]))})

    return [Route("/metrics", metrics), Route("/kvrelay/v1/requests", requests)]
