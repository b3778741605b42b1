"""How a POST is served: its body is read within limits, and its work ends if the client leaves."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from common.api.bodies import JsonBody
from router_svc.api.http.bodies import read_json
from router_svc.api.http.errors import json_response

BodyT = TypeVar("BodyT", bound=JsonBody)


async def while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Cancels the work if the client disconnects. The request's body must have been read."""
    working = asyncio.create_task(work)
    # Once the body is read, `receive` returns only when the client disconnects.
    disconnected = asyncio.ensure_future(receive())
    disconnected.add_done_callback(lambda _: working.cancel())
    try:
        await asyncio.wait([working])
    finally:
        disconnected.cancel()
        working.cancel()
    if not working.cancelled():
        working.result()


class JsonRoute(Generic[BodyT]):
    """A POST that is answered with one JSON value, unless `answer` gives a whole Response.

    `answer` finds the `caller`, the `request_id`, `body_bytes` and any `path_params` in its scope.
    """

    def __init__(
        self, body_type: type[BodyT], answer: Callable[[BodyT, Scope], Awaitable[object]]
    ) -> None:
        self.body_type, self.answer = body_type, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond(body: BodyT) -> None:
            answer = await self.answer(body, scope)
            response = answer if isinstance(answer, Response) else json_response(answer)
            await response(scope, receive, send)

        with suppress(ClientDisconnect):
            async with scope["read_body"](self._parse) as body:
                await while_connected(respond(body), receive)

    def _parse(self, data: bytearray) -> BodyT:
        return self.body_type.parse(read_json(data))
