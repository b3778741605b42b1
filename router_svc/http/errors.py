"""Errors as OpenAI writes them."""

import logging
from typing import Any

import orjson
from starlette.responses import Response

import kvrelay
from router_svc.corpora.asking import CorpusNotFoundError
from router_svc.counting import TooLargeError

log = logging.getLogger(__name__)

# Status, type and code; subclasses first.
_KINDS: dict[type[kvrelay.Error], tuple[int, str, str | None]] = {
    TooLargeError: (413, "invalid_request_error", "request_too_large"),
    kvrelay.ContextLengthError: (400, "invalid_request_error", "context_length_exceeded"),
    kvrelay.InvalidRequestError: (400, "invalid_request_error", None),
    kvrelay.AuthenticationError: (401, "invalid_request_error", "invalid_api_key"),
    kvrelay.PermissionDeniedError: (403, "invalid_request_error", "permission_denied"),
    CorpusNotFoundError: (404, "invalid_request_error", "corpus_not_found"),
    kvrelay.NotFoundError: (404, "invalid_request_error", "model_not_found"),
    kvrelay.OverloadedError: (429, "rate_limit_error", "overloaded"),
    kvrelay.UnavailableError: (503, "server_error", "unavailable"),
    kvrelay.DeadlineExceededError: (504, "server_error", "timeout"),
    kvrelay.Error: (500, "server_error", None),
}


def json_response(body: object, status: int = 200) -> Response:
    return Response(orjson.dumps(body), status, media_type="application/json")


def error_body(message: str, kind: str, code: str | None, field: str = "") -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": field or None, "code": code}}


def error_response(error: Exception) -> Response:
    if not isinstance(error, kvrelay.Error):
        log.error("a request failed", exc_info=error)
        error = kvrelay.ServerError("internal error; see the server's log")
    status, kind, code = next(found for base, found in _KINDS.items() if isinstance(error, base))
    body = error_body(str(error), kind, code, getattr(error, "field", ""))
    response = json_response(body, status)
    # The openai package would otherwise retry every 500.
    response.headers.update(
        {"Retry-After": "1"} if error.retryable else {"X-Should-Retry": "false"}
    )
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
