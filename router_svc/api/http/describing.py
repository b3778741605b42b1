"""The routes by which the server describes itself: /version, and /openapi.json."""

import asyncio
import inspect
import re
from functools import cache
from typing import Any

import orjson
from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import kvrelay
from router_svc.api.http.errors import json_response

Json = dict[str, Any]

_SCHEMA = "#/components/schemas/{model}"
_TEXT = {"type": "string"}
# What the error bodies of all dialects have in common.
_ERROR_DETAILS = {"type": "object", "properties": {"message": _TEXT, "type": _TEXT}}
_ERROR = {"type": "object", "required": ["error"], "properties": {"error": _ERROR_DETAILS}}


def describing_routes(routes: list[Route]) -> list[Route]:
    """The document covers `routes` and these two. A POST's body is its endpoint's `body_type`."""

    @cache
    def document() -> bytes:
        return orjson.dumps(_document([*routes, *own]))

    async def version(_: Request) -> Response:
        """The router's version of kvrelay."""
        return json_response({"version": kvrelay.__version__})

    async def openapi(_: Request) -> Response:
        """This document."""
        return Response(await asyncio.to_thread(document), media_type="application/json")

    own = [Route("/version", version), Route("/openapi.json", openapi)]
    return own


def _document(routes: list[Route]) -> Json:
    body_types = dict.fromkeys(filter(None, map(_body_type, routes)))
    references, definitions = models_json_schema(
        [(kind, "validation") for kind in body_types], ref_template=_SCHEMA
    )
    schemas = definitions.get("$defs", {})
    bodies = {kind: reference for (kind, _), reference in references.items()}
    for reference in bodies.values():
        # A body may also have fields that cannot change a reply, such as `user`.
        schemas[reference["$ref"].rpartition("/")[2]].pop("additionalProperties", None)
    for schema in schemas.values():
        for field in schema.get("properties", {}).values():
            if field.get("default") is None:  # it stands for "left out", and may not fit the type
                field.pop("default", None)
    paths: dict[str, Json] = {}
    for route in routes:
        for method in sorted((route.methods or {"GET"}) - {"HEAD"}):
            operation = _operation(route, method, bodies.get(_body_type(route)))
            paths.setdefault(route.path_format, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvrelay", "version": kvrelay.__version__},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "responses": {"Error": _response("Why the request failed.", _ERROR)},
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"apiKey": []}, {}],  # a key is needed only where the server has keys
    }


def _body_type(route: Route) -> Any:
    return getattr(route.endpoint, "body_type", None)


def _operation(route: Route, method: str, body: Json | None) -> Json:
    kind = _body_type(route)
    answer: Json = {"description": "The answer."}
    operation: Json = {
        "operationId": "_".join([method.lower(), *re.findall(r"\w+", route.path_format)])
    }
    described = kind or (route.endpoint if inspect.isfunction(route.endpoint) else None)
    if described and described.__doc__:
        operation["summary"] = described.__doc__.strip().partition("\n")[0]
    if route.param_convertors:
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": _TEXT}
            for name in route.param_convertors
        ]
    if body:
        operation["requestBody"] = {"required": True, "content": _json(body)}
        answer = _response("The answer.", {"type": "object"})
        if getattr(kind, "answers_in_text", False):
            answer["content"] = {"text/plain": {"schema": _TEXT}}
        if "stream" in kind.model_fields:
            answer["content"]["text/event-stream"] = {"schema": _TEXT}
    operation["responses"] = {"200": answer, "default": {"$ref": "#/components/responses/Error"}}
    return operation


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _response(description: str, schema: Json) -> Json:
    return {"description": description, "content": _json(schema)}
