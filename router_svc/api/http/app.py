"""The HTTP routes."""

import time
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.routing import Router as Routes
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from common.api.openai.errors import error_body
from common.api.openai.replies import ChatReplies, CompletionReplies
from common.api.openai.requests import ChatBody, CompletionBody
from common.cluster.service import Service
from common.telemetry import scope as request_scope
from kvrelay.protocol.json_forms import read_status
from router_svc.api.gate import RequestGate
from router_svc.api.http.bodies import Bodies
from router_svc.api.http.errors import error_response, json_response
from router_svc.api.http.generation import GenerationRoute, unsent_replies_budget
from router_svc.api.http.monitoring import monitoring_routes
from router_svc.cluster.membership import Membership
from router_svc.observe.records import logging_refusal
from router_svc.observe.status_page import page_route
from router_svc.preprocess.validation import resolve_request_id
from router_svc.router import Router

# These need no key. A browser cannot send one for the status page itself, which has no data in it.
_OPEN_PATHS = ("/", "/health", "/ready")
_ADMIN_PREFIXES = ("/kvrelay/", "/metrics")


def _plain_path(path: str) -> str:
    """Without the doubled and trailing slashes that joining a base URL to a route leaves."""
    return "/" + "/".join(filter(None, path.split("/")))


def _routes(service: Service, router: Router, members: Membership) -> list[Route]:
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "kvrelay",
        "max_model_len": router.model.context,
    }

    cards = {name: {"id": name, **card} for name in router.model.names}
    # A model may be named after a folder, and a URL's path loses its extra slashes.
    names = {_plain_path(name)[1:]: name for name in cards}

    async def models(_: Request) -> Response:
        return json_response({"object": "list", "data": list(cards.values())})

    async def model(request: Request) -> Response:
        path_name = request.path_params["name"]
        router.model.check_name(name := names.get(path_name, path_name))
        return json_response(cards[name])

    async def health(_: Request) -> Response:
        return json_response({"alive": True})

    async def ready(_: Request) -> Response:
        is_ready = service.is_ready()
        return json_response({"ready": is_ready}, 200 if is_ready else 503)

    async def cluster(_: Request) -> Response:
        return json_response(read_status(await members.status()))

    unsent = unsent_replies_budget()
    completions = GenerationRoute(router, CompletionBody, CompletionReplies, unsent)
    chat = GenerationRoute(router, ChatBody, ChatReplies, unsent)
    return [
        Route("/v1/completions", completions, methods=["POST"]),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/ready", ready),
        Route("/kvrelay/v1/cluster", cluster),
        *monitoring_routes(service, members, router.recorder),
        page_route(),
    ]


def _no_such_route(request: Request, error: HTTPException) -> Response:
    message = f"kvrelay has no route {request.method} {request.scope['path']}"
    body = error_body(message, "invalid_request_error", "unknown_url")
    response = json_response(body, error.status_code)
    response.headers.update(error.headers or {})
    return response


class _ResponseWriter:
    """Sends one request's response. It adds our headers, and knows how far the response has got."""

    def __init__(self, service: Service, scope: Scope, send: Send) -> None:
        self._service, self._scope, self._send = service, scope, send
        self.has_begun = self.has_ended = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = list(message["headers"])
            if "request_id" in self._scope:
                headers.append((b"x-request-id", self._scope["request_id"].encode()))
            if self._service.state == "draining":
                headers.append((b"connection", b"close"))
            message, self.has_begun = {**message, "headers": headers}, True
        else:
            self.has_ended = not message.get("more_body")
        await self._send(message)

    async def fail(self, response: Response, receive: Receive) -> None:
        """Sends an error. In a stream that has already begun, the error is the last event."""
        if not self.has_begun:
            await response(self._scope, receive, self.send)
        elif not self.has_ended:
            ending = b"data: %b\n\ndata: [DONE]\n\n" % bytes(response.body)
            await self.send({"type": "http.response.body", "body": ending})


def make_app(
    service: Service, router: Router, gate: RequestGate, members: Membership, more: list[Route]
) -> ASGIApp:
    """`more` are the routes of features that plug in from above, such as corpora."""
    routes = Routes([*_routes(service, router, members), *more], redirect_slashes=False)
    bodies = Bodies()

    async def guarded(request: Request, send: Send) -> None:
        """Every route needs a key unless it is listed as open, and every POST passes the gate."""
        scope, authorization = request.scope, request.headers.get("authorization", "")
        if scope["path"] not in _OPEN_PATHS:
            gate.tenants.identify(authorization, admin=scope["path"].startswith(_ADMIN_PREFIXES))
        if request.method != "POST":
            return await routes(scope, request.receive, send)
        async with gate.enter(authorization, None) as scope["caller"]:
            scope["read_body"] = partial(bodies.read, request, scope["caller"].tenant.name)
            await routes(scope, request.receive, send)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        request, writer = Request(scope, receive), _ResponseWriter(service, scope, send)
        scope["app"] = app  # makes Starlette raise its 404s and 405s rather than send them
        scope["path"] = _plain_path(scope["path"])  # first, so the guard sees what the routes do
        try:
            scope["request_id"] = resolve_request_id(request.headers.get("x-request-id", ""))
            request_scope.adopt({**request.headers, "x-request-id": scope["request_id"]})
            with logging_refusal():
                return await guarded(request, writer.send)
        except HTTPException as error:
            response = _no_such_route(request, error)
        except Exception as error:
            response = error_response(error)
        await writer.fail(response, receive)

    return app
