"""The list of served models, in OpenAI's shape and in Anthropic's."""

from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from router_svc.api.http.errors import is_anthropic, json_response
from router_svc.cluster.adapters import Adapters
from router_svc.preprocess.served_model import ServedModel


def plain_path(path: str) -> str:
    """Without the doubled and trailing slashes that joining a base URL to a route leaves."""
    return "/" + "/".join(filter(None, path.split("/")))


def model_routes(served: ServedModel, adapters: Adapters) -> list[Route]:
    """The language model comes first, since some clients take the first that is listed."""
    contexts = dict.fromkeys(served.names, served.context)
    contexts |= {name: own.spec.max_tokens for own in served.encoders for name in own.names}
    created = datetime.now(UTC).replace(microsecond=0)

    async def names() -> list[str]:
        await adapters.refresh()
        return [*contexts, *(entry.name for entry in adapters.served())]

    def card(name: str, request: Request) -> dict[str, object]:
        context = contexts.get(name, served.context)
        if is_anthropic(request.scope):
            limits = dict.fromkeys(("max_input_tokens", "max_tokens"), context)
            about = {"display_name": name, "created_at": created, "lifecycle": "active"}
            return {"id": name, "type": "model", **about, **limits}
        about = {"created": int(created.timestamp()), "owned_by": "kvrelay"}
        about |= {} if name in contexts else {"parent": served.name}
        return {"id": name, "object": "model", **about, "max_model_len": context}

    async def models(request: Request) -> Response:
        cards = [card(name, request) for name in await names()]
        if is_anthropic(request.scope):
            ends = {"first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
            return json_response({"data": cards, "has_more": False, **ends})
        return json_response({"object": "list", "data": cards})

    async def model(request: Request) -> Response:
        # A model may be named after a folder, and a URL's path loses its extra slashes.
        by_path = {plain_path(name)[1:]: name for name in await names()}
        if (path_name := request.path_params["name"]) not in by_path:
            served.check_name(path_name)
        return json_response(card(by_path[path_name], request))

    return [Route("/v1/models", models), Route("/v1/models/{name:path}", model)]
