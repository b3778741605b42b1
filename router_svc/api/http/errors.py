"""HTTP responses for JSON and for errors."""

import logging

import orjson
from starlette.responses import Response

import kvrelay
from common.api.openai.errors import status_and_body

log = logging.getLogger(__name__)


def json_response(body: object, status: int = 200) -> Response:
    return Response(orjson.dumps(body), status, media_type="application/json")


def error_response(error: Exception) -> Response:
    if not isinstance(error, kvrelay.Error):
        log.error("a request failed", exc_info=error)
        error = kvrelay.ServerError("internal error; see the server's log")
    status, body = status_and_body(error)
    response = json_response(body, status)
    # The openai package would otherwise retry every 500.
    response.headers.update(
        {"Retry-After": "1"} if error.retryable else {"X-Should-Retry": "false"}
    )
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
