"""The routes of Anthropic's Messages API."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from starlette.routing import Route
from starlette.types import Scope

from common.api.anthropic.replies import MessageWriter
from common.api.anthropic.requests import CountBody, MessagesBody
from kvrelay.v1.inference_pb2 import GenerateRequest
from router_svc.api.http.counting import can_count, count_prompt
from router_svc.api.http.generation import Exchange, GenerationRoute
from router_svc.api.http.posts import JsonRoute
from router_svc.models.models import Models
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.chat.prompt import images_in
from router_svc.preprocess.tenant_limits import TenantBudget
from router_svc.preprocess.threads import offload_if_large
from router_svc.router import Router

# More tokens than any chat template adds of its own.
_TEMPLATE_TOKENS = 4096


class _Messages:
    def __init__(self, models: Models) -> None:
        self._models = models

    @asynccontextmanager
    async def exchange(
        self, body: MessagesBody, size: int, scope: Scope
    ) -> AsyncIterator[Exchange]:
        request, caller = await offload_if_large(size, body.to_request), scope["caller"]
        request.request_id = scope["request_id"]
        request.return_prompt_token_ids |= body.stream
        async with self._models.open(request, caller) as router:
            is_held = await _hold_to_context(router, request, size, caller)
            writer = MessageWriter(body, is_held_to_context=is_held)
            yield Exchange(partial(router.generate, request, caller, None), writer)

    async def count(self, body: CountBody, scope: Scope) -> object:
        with body.naming_errors():
            size, caller = scope["body_bytes"], scope["caller"]
            request = await offload_if_large(size, body.to_request)
            async with self._models.open(request, caller) as router:
                return {"input_tokens": await count_prompt(router, request, size, caller)}


async def _hold_to_context(
    router: Router, request: GenerateRequest, size: int, caller: Caller
) -> bool:
    """Lowers max_tokens to the room that the prompt leaves, and says whether it had to.

    This API requires max_tokens, so its clients send a large one whatever the model.
    """
    rooms = [worker.max_request_tokens for worker in router.pool.decode_workers()]
    context, asked = router.model.context, request.sampling.max_tokens
    room = min(context, max(rooms, default=context))
    # Counting tokenizes the prompt a second time, so it is left out where all must fit.
    must_fit = 2 * size + _TEMPLATE_TOKENS + asked <= room and not images_in(request.messages)
    if must_fit or not can_count(request):
        return False
    left = room - await count_prompt(router, request, size, caller)
    if not 0 < left < asked:
        return False
    request.sampling.max_tokens = left
    return True


def message_routes(models: Models, unsent: TenantBudget) -> list[Route]:
    messages = _Messages(models)
    create = GenerationRoute(MessagesBody, messages.exchange, unsent)
    return [
        Route("/v1/messages", create, methods=["POST"]),
        Route("/v1/messages/count_tokens", JsonRoute(CountBody, messages.count), methods=["POST"]),
    ]
