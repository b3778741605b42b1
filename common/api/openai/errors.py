"""The one place that maps typed errors to HTTP statuses and OpenAI's error bodies."""

from typing import Any

import kvrelay
from common.api.errors import (
    CorpusNotFoundError,
    PreviousResponseNotFoundError,
    ResponseNotFoundError,
    ThreadNotFoundError,
    TooLargeError,
)

# Each error's HTTP status, and its `type` and `code`. Subclasses come before their bases.
_KINDS: dict[type[kvrelay.Error], tuple[int, str, str | None]] = {
    TooLargeError: (413, "invalid_request_error", "request_too_large"),
    kvrelay.ContextLengthError: (400, "invalid_request_error", "context_length_exceeded"),
    PreviousResponseNotFoundError: (400, "invalid_request_error", "previous_response_not_found"),
    kvrelay.InvalidRequestError: (400, "invalid_request_error", None),
    kvrelay.AuthenticationError: (401, "invalid_request_error", "invalid_api_key"),
    kvrelay.PermissionDeniedError: (403, "invalid_request_error", "permission_denied"),
    CorpusNotFoundError: (404, "invalid_request_error", "corpus_not_found"),
    ResponseNotFoundError: (404, "invalid_request_error", "response_not_found"),
    ThreadNotFoundError: (404, "invalid_request_error", "thread_not_found"),
    kvrelay.NotFoundError: (404, "invalid_request_error", "model_not_found"),
    kvrelay.OverloadedError: (429, "rate_limit_error", "overloaded"),
    kvrelay.UnavailableError: (503, "server_error", "unavailable"),
    kvrelay.DeadlineExceededError: (504, "server_error", "timeout"),
    kvrelay.Error: (500, "server_error", None),
}


def error_body(message: str, kind: str, code: str | None, field: str = "") -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": field or None, "code": code}}


def status_and_body(error: kvrelay.Error) -> tuple[int, dict[str, Any]]:
    status, kind, code = next(found for base, found in _KINDS.items() if isinstance(error, base))
    return status, error_body(str(error), kind, code, getattr(error, "field", ""))
