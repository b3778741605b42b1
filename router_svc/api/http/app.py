"""The HTTP routes."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.routing import Router as Routes
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from common.cluster.credentials import bearer_of
from common.cluster.service import Service
from common.cluster.settings import RouterSettings
from common.telemetry import scope as request_scope
from kvrelay.protocol.json_forms import read_status
from router_svc.api.gate import RequestGate
from router_svc.api.http.adapters import LOAD_PATH, UNLOAD_PATH, adapter_routes
from router_svc.api.http.bodies import Bodies
from router_svc.api.http.completions import completion_routes
from router_svc.api.http.describing import describing_routes
from router_svc.api.http.errors import Failure, is_anthropic, json_response
from router_svc.api.http.generation import unsent_replies_budget
from router_svc.api.http.messages import message_routes
from router_svc.api.http.models import model_routes, plain_path
from router_svc.api.http.responses import response_routes
from router_svc.api.http.tokenizing import tokenizing_routes
from router_svc.api.http.verifying import verify_route
from router_svc.api.stored.store import ResponseStore
from router_svc.cluster.membership import Membership
from router_svc.models.models import Models
from router_svc.observe.records import logging_refusal
from router_svc.observe.status_page import page_route
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.validation import resolve_request_id

# These need no key. A browser cannot send one for the status page itself, which has no data in it.
_OPEN_PATHS = ("/", "/health", "/ready")
_ADMIN_PREFIXES = ("/kvrelay/", "/metrics", LOAD_PATH, UNLOAD_PATH)


def _routes(
    service: Service, models: Models, members: Membership, settings: RouterSettings
) -> list[Route]:
    async def health(_: Request) -> Response:
        return json_response({"alive": True})

    async def ready(_: Request) -> Response:
        is_ready = service.is_ready()
        return json_response({"ready": is_ready}, 200 if is_ready else 503)

    async def cluster(_: Request) -> Response:
        return json_response(read_status(await members.status()))

    unsent = unsent_replies_budget()
    store = ResponseStore(settings.stored_response_bytes, service.index)
    return [
        *completion_routes(models, unsent),
        *response_routes(models, store, unsent),
        *message_routes(models, unsent),
        *tokenizing_routes(models),
        verify_route(models),
        *model_routes(models),
        *adapter_routes(models),
        Route("/health", health),
        Route("/ready", ready),
        Route("/kvrelay/v1/cluster", cluster),
        page_route(),
    ]


def _authorization(request: Request) -> str:
    """Anthropic's clients send their key in a header of its own."""
    authorization = request.headers.get("authorization", "")
    if bearer_of(authorization) or "x-api-key" not in request.headers:
        return authorization
    return f"Bearer {request.headers['x-api-key']}"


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
                if is_anthropic(self._scope):
                    headers.append((b"request-id", self._scope["request_id"].encode()))
            if self._service.state == "draining":
                headers.append((b"connection", b"close"))
            message, self.has_begun = {**message, "headers": headers}, True
        else:
            self.has_ended = not message.get("more_body")
        await self._send(message)

    async def fail(self, failure: Failure, receive: Receive) -> None:
        """Sends an error. In a stream that has already begun, the error is the last event."""
        if not self.has_begun:
            await failure.response(self._scope)(self._scope, receive, self.send)
        elif not self.has_ended:
            ending = failure.last_events(self._scope)
            await self.send({"type": "http.response.body", "body": ending})


def make_app(
    service: Service,
    models: Models,
    gate: RequestGate,
    members: Membership,
    settings: RouterSettings,
    more: list[Route],
) -> ASGIApp:
    """`more` are the routes that need more than `models`, such as those of corpora."""
    served = [*_routes(service, models, members, settings), *more]
    routes = Routes([*served, *describing_routes(served)], redirect_slashes=False)
    bodies = Bodies()

    async def guarded(request: Request, send: Send) -> None:
        """Every route needs a key unless it is listed as open, and every POST passes the gate."""
        scope = request.scope
        scope["authorization"] = authorization = _authorization(request)
        if scope["path"] not in _OPEN_PATHS:
            needs_admin = scope["path"].startswith(_ADMIN_PREFIXES)
            scope["caller"] = Caller(gate.tenants.identify(authorization, admin=needs_admin))
        if request.method != "POST":
            return await routes(scope, request.receive, send)
        async with gate.enter(authorization, None) as scope["caller"]:
            scope["read_body"] = partial(bodies.read, request, scope["caller"].tenant.name)
            await routes(scope, request.receive, send)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        request, writer = Request(scope, receive), _ResponseWriter(service, scope, send)
        scope["app"] = app  # makes Starlette raise its 404s and 405s rather than send them
        scope["path"] = plain_path(scope["path"])  # first, so the guard sees what the routes do
        try:
            scope["request_id"] = resolve_request_id(request.headers.get("x-request-id", ""))
            request_scope.adopt({**request.headers, "x-request-id": scope["request_id"]})
            with logging_refusal():
                return await guarded(request, writer.send)
        except Exception as error:
            failure = Failure.of(error, scope)
        await writer.fail(failure, receive)

    return app
