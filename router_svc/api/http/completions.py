"""OpenAI's completions and chat completions."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import orjson
from starlette.routing import Route
from starlette.types import Scope

from common.api.openai.events import Events, event_bytes
from common.api.openai.replies import ChatReplies, CompletionReplies, Replies
from common.api.openai.requests import Body, ChatBody, CompletionBody
from kvrelay.v1.inference_pb2 import GenerateResponse
from router_svc.api.http.generation import Exchange, GenerationRoute
from router_svc.api.http.prompt_lists import PromptList
from router_svc.models.models import Models
from router_svc.preprocess.tenant_limits import TenantBudget


class _ChoicesWriter:
    def __init__(self, body: Body, replies: Replies) -> None:
        self._body, self._replies, self.events = body, replies, Events(replies).of

    @property
    def is_complete(self) -> bool:
        return self._replies.are_complete

    def closing(self) -> bytes:
        has_usage = self._body.stream_options.include_usage
        return (
            event_bytes(self._replies.usage_event()) if has_usage else b""
        ) + b"data: [DONE]\n\n"

    def gather(self, response: GenerateResponse) -> int:
        return self._replies.gather(response)

    def whole(self) -> bytes:
        return orjson.dumps(self._replies.whole())


def completion_routes(models: Models, unsent: TenantBudget) -> list[Route]:
    @asynccontextmanager
    async def exchange(
        replies_type: type[Replies], body: Body, size: int, scope: Scope
    ) -> AsyncIterator[Exchange]:
        async with models.open(body, scope["caller"]) as router:
            prompts = PromptList(router, body, size, scope["caller"], scope["request_id"])
            await prompts.check()
            replies = replies_type(body, router.model.vocabulary.special_tokens)
            yield Exchange(prompts.responses, _ChoicesWriter(body, replies))

    completions = GenerationRoute(CompletionBody, partial(exchange, CompletionReplies), unsent)
    chat = GenerationRoute(ChatBody, partial(exchange, ChatReplies), unsent)
    return [
        Route("/v1/completions", completions, methods=["POST"]),
        Route("/v1/chat/completions", chat, methods=["POST"]),
    ]
