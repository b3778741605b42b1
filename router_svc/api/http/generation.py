"""The two routes that generate. They speak ASGI directly, which makes each token cheaper."""

from contextlib import aclosing, suppress

import orjson
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from common.api.openai.events import Events, event_bytes
from common.api.openai.gathering import MAX_BYTES, WAY_OUT
from common.api.openai.replies import Replies
from common.api.openai.requests import Body
from kvrelay.v1.inference_pb2 import GenerateResponse
from router_svc.api.http.bodies import read_json
from router_svc.api.http.connections import Chunks
from router_svc.api.http.posts import while_connected
from router_svc.api.http.prompt_lists import PromptList, Responses
from router_svc.preprocess.tenant_limits import TenantBudget
from router_svc.router import Router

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


class _EventOutlet:
    __slots__ = ("_write", "events", "is_ready")

    def __init__(self, events: Events, chunks: Chunks) -> None:
        self.events, self.is_ready, self._write = events, chunks.is_ready, chunks.write

    def send(self, message: GenerateResponse) -> None:
        self._write(self.events.of(message))


class GenerationRoute:
    def __init__(
        self, router: Router, body: type[Body], replies: type[Replies], unsent: TenantBudget
    ) -> None:
        self._router, self._unsent = router, unsent
        self.body_type, self._replies_type = body, replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            async with scope["read_body"](self._parse) as (body, size):
                with body.naming_errors():
                    await while_connected(self._answer(body, size, scope, send), receive)

    def _parse(self, data: bytearray) -> tuple[Body, int]:
        return self.body_type.parse(read_json(data)), len(data)

    async def _answer(self, body: Body, size: int, scope: Scope, send: Send) -> None:
        prompts = PromptList(self._router, body, size, scope["caller"], scope["request_id"])
        await prompts.check()
        replies = self._replies_type(body, self._router.model.vocabulary.special_tokens)
        outlet = _EventOutlet(Events(replies), scope["chunks"]) if body.stream else None
        async with aclosing(prompts.responses(outlet)) as responses:
            if outlet:
                return await _stream(responses, replies, outlet.events, body, send)
            with self._unsent.holding(scope["caller"].tenant.name) as resize:
                async for response in responses:
                    resize(replies.gather(response))
                await _send_whole(orjson.dumps(replies.whole()), send)


async def _send_whole(data: bytes, send: Send) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    # Sending in chunks waits for the client, so the reply counts as held until it has been read.
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk, more = data[start : start + _CHUNK_BYTES], start + _CHUNK_BYTES < len(data)
        await send({"type": "http.response.body", "body": chunk, "more_body": more})


async def _stream(
    responses: Responses, replies: Replies, events: Events, body: Body, send: Send
) -> None:
    # The headers wait for the first token, so that a refusal still gets its own status.
    replies.event(await anext(responses))
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    while True:
        if event := events.of(await anext(responses)):
            if replies.are_complete:
                break
            await send({"type": "http.response.body", "body": event, "more_body": True})
    if body.stream_options.include_usage:
        event += event_bytes(replies.usage_event())
    await send({"type": "http.response.body", "body": event + b"data: [DONE]\n\n"})
