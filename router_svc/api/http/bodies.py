"""Reads request bodies, within limits for each and for all that a tenant is sending."""

from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import orjson
from starlette.requests import Request

from common.api.errors import TooLargeError
from common.cluster.rpc import MAX_MESSAGE_BYTES
from kvrelay import InvalidRequestError
from router_svc.preprocess.size_limits import JsonCount
from router_svc.preprocess.tenant_limits import TenantBudget
from router_svc.preprocess.threads import offload_if_large

T = TypeVar("T")

_MAX_ARRIVING_BYTES = 8 * MAX_MESSAGE_BYTES
_MAX_PARSED_BYTES = 512 << 20


def read_json(data: bytearray) -> dict[str, Any]:
    try:
        value = orjson.loads(memoryview(data)[len(BOM_UTF8) * data.startswith(BOM_UTF8) :])
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return value


class Bodies:
    def __init__(self) -> None:
        problem = f"over {_MAX_ARRIVING_BYTES >> 20} MiB of bodies are arriving at once"
        self._arriving = TenantBudget(_MAX_ARRIVING_BYTES, problem)
        problem = f"over {_MAX_PARSED_BYTES >> 20} MiB of parsed bodies are held at once"
        self._held = TenantBudget(_MAX_PARSED_BYTES, problem)

    @asynccontextmanager
    async def read(
        self, request: Request, tenant: str, parse: Callable[[bytearray], T]
    ) -> AsyncIterator[T]:
        """Its bytes count against the tenant until parsed, and the result until the block ends."""
        data, count = bytearray(), JsonCount()
        declared = int(request.headers.get("content-length", 0))
        with self._held.holding(tenant) as resize_held:
            with self._arriving.holding(tenant) as resize_arriving:
                async for chunk in request.stream():
                    data += chunk
                    if max(declared, len(data)) > MAX_MESSAGE_BYTES:
                        limit = MAX_MESSAGE_BYTES >> 20
                        raise TooLargeError(f"the body exceeds the limit of {limit} MiB")
                    resize_arriving(len(data))
                    count.add(chunk)
                request.scope["body_bytes"] = len(data)
                resize_held(count.parsed_bytes)
                parsed = await offload_if_large(len(data), lambda: parse(data))
            data.clear()
            yield parsed
