"""The HTTP routes."""

import time
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.routing import Router as Routes
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from common.telemetry import scope as request_scope
from kvrelay._messages import read_status
from router_svc.http.bodies import Bodies
from router_svc.http.errors import error_body, error_response, json_response
from router_svc.http.gathering import Holdings
from router_svc.http.generation import GenerationRoute
from router_svc.http.monitoring import monitoring_routes
from router_svc.http.page import page_route
from router_svc.http.replies import ChatReplies, CompletionReplies
from router_svc.http.requests import ChatBody, CompletionBody, plain_path
from router_svc.records import logging_refusal
from router_svc.router import Router
from router_svc.validation import request_id

# A browser cannot send a key for the page itself, which has no data in it.
_OPEN_PATHS = ("/", "/health", "/ready")
_ADMIN_PREFIXES = ("/kvrelay/", "/metrics")


def _routes(router: Router) -> list[Route]:
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "kvrelay",
        "max_model_len": router.model.context,
    }

    cards = {name: {"id": name, **card} for name in router.model.names}
    # A name may be a folder's, with slashes that a path loses.
    names = {plain_path(name)[1:]: name for name in cards}

    async def models(_: Request) -> Response:
        return json_response({"object": "list", "data": list(cards.values())})

    async def model(request: Request) -> Response:
        given = request.path_params["name"]
        router.model.check_name(name := names.get(given, given))
        return json_response(cards[name])

    async def health(_: Request) -> Response:
        return json_response({"alive": True})

    async def ready(_: Request) -> Response:
        is_ready = router.is_ready()
        return json_response({"ready": is_ready}, 200 if is_ready else 503)

    async def cluster(_: Request) -> Response:
        return json_response(read_status(await router.members.status()))

    holdings = Holdings()
    completions = GenerationRoute(router, CompletionBody, CompletionReplies, holdings)
    chat = GenerationRoute(router, ChatBody, ChatReplies, holdings)
    return [
        Route("/v1/completions", completions, methods=["POST"]),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/ready", ready),
        Route("/kvrelay/v1/cluster", cluster),
        *monitoring_routes(router),
        page_route(),
    ]


def _no_such_route(request: Request, error: HTTPException) -> Response:
    message = f"kvrelay has no route {request.method} {request.scope['path']}"
    body = error_body(message, "invalid_request_error", "unknown_url")
    response = json_response(body, error.status_code)
    response.headers.update(error.headers or {})
    return response


class _Exchange:
    """One request's way out, which adds our headers and knows how far the response has got."""

    def __init__(self, router: Router, scope: Scope, send: Send) -> None:
        self._router, self._scope, self._send = router, scope, send
        self.has_begun = self.has_ended = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = list(message["headers"])
            if "request_id" in self._scope:
                headers.append((b"x-request-id", self._scope["request_id"].encode()))
            if self._router.service.state == "draining":
                headers.append((b"connection", b"close"))
            message, self.has_begun = {**message, "headers": headers}, True
        else:
            self.has_ended = not message.get("more_body")
        await self._send(message)

    async def fail(self, response: Response, receive: Receive) -> None:
        """Only a stream can have begun and not ended. Its last event is then the error."""
        if not self.has_begun:
            await response(self._scope, receive, self.send)
        elif not self.has_ended:
            ending = b"data: %b\n\ndata: [DONE]\n\n" % bytes(response.body)
            await self.send({"type": "http.response.body", "body": ending})


def make_app(router: Router) -> ASGIApp:
    routes, bodies = Routes(_routes(router), redirect_slashes=False), Bodies()

    async def guarded(request: Request, send: Send) -> None:
        """A route is closed unless it is named here as open."""
        scope, authorization = request.scope, request.headers.get("authorization", "")
        if scope["path"] not in _OPEN_PATHS:
            router.tenants.identify(authorization, admin=scope["path"].startswith(_ADMIN_PREFIXES))
        if request.method != "POST":
            return await routes(scope, request.receive, send)
        async with router.entrance.enter(authorization, None) as scope["caller"]:
            scope["read_body"] = partial(bodies.read, request, scope["caller"].tenant.name)
            await routes(scope, request.receive, send)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        request, exchange = Request(scope, receive), _Exchange(router, scope, send)
        scope["app"] = app  # makes Starlette raise its 404s and 405s rather than send them
        scope["path"] = plain_path(scope["path"])  # first, so the guard sees what the routes do
        try:
            scope["request_id"] = request_id(request.headers.get("x-request-id", ""))
            request_scope.adopt({**request.headers, "x-request-id": scope["request_id"]})
            with logging_refusal():
                return await guarded(request, exchange.send)
        except HTTPException as error:
            response = _no_such_route(request, error)
        except Exception as error:
            response = error_response(error)
        await exchange.fail(response, receive)

    return app
