"""vLLM's routes for loading and unloading LoRA adapters. They answer in plain text, as its do."""

from typing import ClassVar, Literal

from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.types import Scope

from common.api.bodies import JsonBody
from router_svc.api.http.posts import JsonRoute
from router_svc.models.models import Models

LOAD_PATH, UNLOAD_PATH = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


class _AdapterBody(JsonBody):
    answers_in_text: ClassVar[bool] = True
    lora_name: str


class LoadAdapterBody(_AdapterBody):
    """Serves a LoRA adapter under a name. It needs an admin key."""

    lora_path: str
    load_inplace: bool = False
    model: str = ""  # the served model that it adapts; the first, unless it is being replaced
    is_3d_lora_weight: Literal[False] = False


class UnloadAdapterBody(_AdapterBody):
    """Stops serving a LoRA adapter to new requests. It needs an admin key."""

    lora_int_id: int | None = None  # the name alone decides


def adapter_routes(models: Models) -> list[Route]:
    async def load(body: LoadAdapterBody, _: Scope) -> object:
        await models.load_adapter(body.lora_name, body.lora_path, body.model, body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload(body: UnloadAdapterBody, _: Scope) -> object:
        await models.unload_adapter(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    return [
        Route(LOAD_PATH, JsonRoute(LoadAdapterBody, load), methods=["POST"]),
        Route(UNLOAD_PATH, JsonRoute(UnloadAdapterBody, unload), methods=["POST"]),
    ]
