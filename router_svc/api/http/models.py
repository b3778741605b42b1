"""The list of served models, in OpenAI's shape and in Anthropic's."""

import asyncio
from datetime import UTC, datetime
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from router_svc.api.http.errors import is_anthropic, json_response
from router_svc.models.models import Models


def plain_path(path: str) -> str:
    """Without the doubled and trailing slashes that joining a base URL to a route leaves."""
    return "/" + "/".join(filter(None, path.split("/")))


class _Listing(NamedTuple):
    context: int
    parent: str = ""  # an adapter's base


async def _listings(models: Models) -> dict[str, _Listing]:
    """The language models come first, since some clients take the first that is listed."""
    await asyncio.gather(*(model.adapters.refresh() for model in models))
    listings = {name: _Listing(model.served.context) for model in models for name in model.names}
    for encoder in models.first.served.encoders:
        listings |= dict.fromkeys(encoder.names, _Listing(encoder.spec.max_tokens))
    for model in models:
        names = (entry.name for entry in model.adapters.served())
        for name in names:  # if two models have one name, requests go to the first
            listings.setdefault(name, _Listing(model.served.context, model.name))
    return listings


def model_routes(served: Models) -> list[Route]:
    created = datetime.now(UTC).replace(microsecond=0)

    def card(name: str, listing: _Listing, request: Request) -> dict[str, object]:
        if is_anthropic(request.scope):
            limits = dict.fromkeys(("max_input_tokens", "max_tokens"), listing.context)
            about = {"display_name": name, "created_at": created, "lifecycle": "active"}
            return {"id": name, "type": "model", **about, **limits}
        about = {"created": int(created.timestamp()), "owned_by": "kvrelay"}
        about |= {"parent": listing.parent} if listing.parent else {}
        return {"id": name, "object": "model", **about, "max_model_len": listing.context}

    async def models(request: Request) -> Response:
        cards = [card(*listed, request) for listed in (await _listings(served)).items()]
        if is_anthropic(request.scope):
            ends = {"first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
            return json_response({"data": cards, "has_more": False, **ends})
        return json_response({"object": "list", "data": cards})

    async def model(request: Request) -> Response:
        # A model may be named after a folder, and a URL's path loses its extra slashes.
        by_path = {plain_path(own[0])[1:]: own for own in (await _listings(served)).items()}
        if (path_name := request.path_params["name"]) not in by_path:
            served.first.served.check_name(path_name)
        return json_response(card(*by_path[path_name], request))

    return [Route("/v1/models", models), Route("/v1/models/{name:path}", model)]
