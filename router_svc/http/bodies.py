"""Reads request bodies, within limits for each and for all that a tenant is sending."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from starlette.requests import Request

from common.cluster.rpc import MAX_MESSAGE_BYTES
from router_svc.counting import JsonCount, TooLargeError
from router_svc.http.budgets import Budget
from router_svc.turns import aside_if_large

T = TypeVar("T")

_MOST_ARRIVING_BYTES = 8 * MAX_MESSAGE_BYTES
_MOST_PARSED_BYTES = 512 << 20


class Bodies:
    def __init__(self) -> None:
        problem = f"over {_MOST_ARRIVING_BYTES >> 20} MiB of bodies are arriving at once"
        self._arriving = Budget(_MOST_ARRIVING_BYTES, problem)
        problem = f"over {_MOST_PARSED_BYTES >> 20} MiB of parsed bodies are held at once"
        self._held = Budget(_MOST_PARSED_BYTES, problem)

    @asynccontextmanager
    async def read(
        self, request: Request, tenant: str, parse: Callable[[bytearray], T]
    ) -> AsyncIterator[T]:
        """Its bytes count until they are parsed, and what they become until the block ends."""
        data, count = bytearray(), JsonCount()
        declared = int(request.headers.get("content-length", 0))
        with self._held.holding(tenant) as hold:
            with self._arriving.holding(tenant) as arrive:
                async for chunk in request.stream():
                    data += chunk
                    if max(declared, len(data)) > MAX_MESSAGE_BYTES:
                        limit = MAX_MESSAGE_BYTES >> 20
                        raise TooLargeError(f"the body exceeds the limit of {limit} MiB")
                    arrive(len(data))
                    count.add(chunk)
                hold(count.parsed_bytes)
                parsed = await aside_if_large(len(data), lambda: parse(data))
            data.clear()
            yield parsed
