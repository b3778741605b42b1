"""The two routes that generate. They speak ASGI directly, since a token should cost little."""

import asyncio
from contextlib import aclosing, suppress

import orjson
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from router_svc.http.gathering import Holdings
from router_svc.http.prompt_lists import Prompts, Responses
from router_svc.http.replies import Replies
from router_svc.http.requests import Body, read_json
from router_svc.router import Router

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_PIECE_BYTES = 1 << 20


def _event(body: object) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(body)


class GenerationRoute:
    def __init__(
        self, router: Router, body: type[Body], replies: type[Replies], holdings: Holdings
    ) -> None:
        self._router, self._body, self._replies, self._holdings = router, body, replies, holdings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            async with scope["read_body"](self._parse) as (body, size):
                answering = asyncio.create_task(self._answer(body, size, scope, send))
                # Once the body is read, all that can be received is the client's leaving.
                leaving = asyncio.ensure_future(receive())
                leaving.add_done_callback(lambda _: answering.cancel())
                try:
                    await asyncio.wait([answering])
                finally:
                    leaving.cancel()
                    answering.cancel()
            if not answering.cancelled():
                with body.naming_errors():
                    answering.result()

    def _parse(self, data: bytearray) -> tuple[Body, int]:
        return self._body.parse(read_json(data)), len(data)

    async def _answer(self, body: Body, size: int, scope: Scope, send: Send) -> None:
        prompts = Prompts(self._router, body, size, scope["caller"], scope["request_id"])
        await prompts.check()
        replies = self._replies(body, self._router.model.vocabulary.special_tokens)
        async with aclosing(prompts.responses()) as responses:
            if body.stream:
                return await _stream(responses, replies, body, send)
            with self._holdings.holding(scope["caller"].tenant.name) as resize:
                async for response in responses:
                    resize(replies.gather(response))
                await _send_whole(orjson.dumps(replies.whole()), send)


async def _send_whole(data: bytes, send: Send) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    # In pieces, so that it counts as held until its client has read it.
    for start in range(0, len(data), _PIECE_BYTES):
        piece, more = data[start : start + _PIECE_BYTES], start + _PIECE_BYTES < len(data)
        await send({"type": "http.response.body", "body": piece, "more_body": more})


async def _stream(responses: Responses, replies: Replies, body: Body, send: Send) -> None:
    # The headers wait for the first token, so that a refusal still gets its own status.
    replies.event(await anext(responses))
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    while True:
        if fields := replies.event(await anext(responses)):
            event = _event(fields)
            if replies.are_complete:
                break
            await send({"type": "http.response.body", "body": event, "more_body": True})
    if body.stream_options.include_usage:
        event += _event(replies.usage_event())
    await send({"type": "http.response.body", "body": event + b"data: [DONE]\n\n"})
