"""The routes of OpenAI's Responses API."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from common.api.errors import ResponseNotFoundError
from common.api.responses.ids import locate_item
from common.api.responses.replies import ResponseWriter
from common.api.responses.requests import ResponsesBody
from kvrelay.v1.inference_pb2 import GenerateRequest
from router_svc.api.http.counting import count_prompt
from router_svc.api.http.errors import json_response
from router_svc.api.http.generation import Exchange, GenerationRoute
from router_svc.api.http.posts import JsonRoute
from router_svc.api.stored.recall import WHY_NOT_FOUND, Recall
from router_svc.api.stored.record import StoredResponse, pack
from router_svc.api.stored.store import Found, ResponseStore
from router_svc.models.models import Models
from router_svc.preprocess.checks import require
from router_svc.preprocess.tenant_limits import TenantBudget
from router_svc.preprocess.threads import offload_if_large

_MAX_RECALLED_BYTES = 512 << 20  # for one tenant


class _Turn(NamedTuple):
    request: GenerateRequest
    input: bytes  # to be stored
    size: int  # about that of the whole conversation


def _read_turn(body: ResponsesBody, found: Found) -> _Turn:
    recall = Recall(found)
    earlier, own = recall.conversation(body.previous_response_id), body.input_pieces(recall.item)
    request = body.request_for([*earlier, *own])
    return _Turn(request, pack(own) if body.store else b"", request.ByteSize())


class _Responses:
    def __init__(self, models: Models, store: ResponseStore, unsent: TenantBudget) -> None:
        self._models, self._store, self._unsent = models, store, unsent
        refusal = f"over {_MAX_RECALLED_BYTES >> 20} MiB of conversations are in use at once"
        self._recalled = TenantBudget(_MAX_RECALLED_BYTES, refusal)

    @asynccontextmanager
    async def exchange(
        self, body: ResponsesBody, size: int, scope: Scope
    ) -> AsyncIterator[Exchange]:
        caller, tenant = scope["caller"], scope["caller"].tenant.name
        async with (
            self._turn(body, size, tenant) as turn,
            self._models.open(turn.request, caller) as router,
        ):
            turn.request.request_id = scope["request_id"]

            async def save() -> None:
                previous, output = body.previous_response_id or "", pack(writer.pieces())
                stored = StoredResponse(writer.id, previous, turn.input, output, writer.whole())
                await self._store.save(tenant, stored)

            with self._unsent.holding(tenant) as resize:
                writer = await offload_if_large(size, partial(ResponseWriter, body, resize))
                generate = partial(router.generate, turn.request, caller, None)
                yield Exchange(generate, writer, save if body.store else None, writer.failure)

    async def count(self, body: ResponsesBody, scope: Scope) -> object:
        caller = scope["caller"]
        with body.naming_errors():
            async with (
                self._turn(body, scope["body_bytes"], caller.tenant.name) as turn,
                self._models.open(turn.request, caller) as router,
            ):
                tokens = await count_prompt(router, turn.request, turn.size, caller)
        return {"object": "response.input_tokens", "input_tokens": tokens}

    async def stored(self, request: Request) -> Response:
        """Gets or deletes a stored response."""
        tenant, response_id = request.scope["caller"].tenant.name, request.path_params["id"]
        is_replay = request.query_params.get("stream", "false") != "false"
        require(not is_replay, "stream", "is not supported for a stored response")
        if not (response := (await self._store.load(tenant, [response_id])).get(response_id)):
            problem = f"response {response_id[:100]} was not found: {WHY_NOT_FOUND}"
            raise ResponseNotFoundError(problem)
        if request.method != "DELETE":
            return Response(response.reply, media_type="application/json")
        await self._store.delete(tenant, response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @asynccontextmanager
    async def _turn(self, body: ResponsesBody, size: int, tenant: str) -> AsyncIterator[_Turn]:
        """A short body may name a long conversation, which counts against its tenant."""
        referenced = (locate_item(item_id)[0] for item_id in body.referenced_items())
        found = await self._store.load(tenant, [body.previous_response_id or "", *referenced])
        stored_bytes = sum(len(each.input) + len(each.output) for each in found.responses.values())
        with self._recalled.holding(tenant, stored_bytes) as resize:
            # Each reference may repeat the longest of the stored items.
            work = size + stored_bytes * (1 + len(body.referenced_items()))
            turn = await offload_if_large(work, partial(_read_turn, body, found))
            resize(stored_bytes + turn.size)
            yield turn


def response_routes(models: Models, store: ResponseStore, unsent: TenantBudget) -> list[Route]:
    responses = _Responses(models, store, unsent)
    create = GenerationRoute(ResponsesBody, responses.exchange, unsent)
    count = JsonRoute(ResponsesBody, responses.count)
    return [
        Route("/v1/responses", create, methods=["POST"]),
        Route("/v1/responses/input_tokens", count, methods=["POST"]),
        Route("/v1/responses/{id}", responses.stored, methods=["GET", "DELETE"]),
    ]
