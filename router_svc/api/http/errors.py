"""HTTP responses for JSON, and for errors in the shape that each client reads."""

import logging
from typing import Any, NamedTuple

import orjson
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

import kvrelay
from common.api.anthropic.errors import anthropic_error
from common.api.dialect.blocks import named_event
from common.api.openai.errors import error_body, status_and_body
from common.api.openai.events import event_bytes

log = logging.getLogger(__name__)


def json_response(body: object, status: int = 200) -> Response:
    return Response(orjson.dumps(body), status, media_type="application/json")


def is_anthropic(scope: Scope) -> bool:
    """Whether the client speaks Anthropic's API. On a route that both have, a header tells."""
    path = scope["path"]
    if path.startswith("/v1/models"):
        return any(name == b"anthropic-version" for name, _ in scope["headers"])
    return bool(f"{path}/".startswith("/v1/messages/"))


class Failure(NamedTuple):
    status: int
    body: dict[str, Any]  # in OpenAI's shape
    headers: dict[str, str]

    @classmethod
    def of(cls, error: Exception, scope: Scope) -> "Failure":
        if isinstance(error, HTTPException):
            message = f"kvrelay has no route {scope['method']} {scope['path']}"
            body = error_body(message, "invalid_request_error", "unknown_url")
            return cls(error.status_code, body, dict(error.headers or {}))
        if not isinstance(error, kvrelay.Error):
            log.error("a request failed", exc_info=error)
            error = kvrelay.ServerError("internal error; see the server's log")
        status, body = status_and_body(error)
        # The openai and anthropic packages would otherwise retry every 500.
        headers = {"Retry-After": "1"} if error.retryable else {"X-Should-Retry": "false"}
        if status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return cls(status, body, headers)

    def response(self, scope: Scope) -> Response:
        body = self._for_anthropic(scope) if is_anthropic(scope) else self.body
        response = json_response(body, self.status)
        response.headers.update(self.headers)
        return response

    def last_events(self, scope: Scope) -> bytes:
        """For a stream that has begun."""
        if write := scope.get("failure_events"):
            return bytes(write(self.body))
        if is_anthropic(scope):
            return named_event(self._for_anthropic(scope))
        return event_bytes(self.body) + b"data: [DONE]\n\n"

    def _for_anthropic(self, scope: Scope) -> dict[str, Any]:
        return anthropic_error(self.status, self.body, scope.get("request_id"))
