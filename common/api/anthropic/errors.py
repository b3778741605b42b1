"""Anthropic's error bodies. An error has the same HTTP status as on OpenAI's routes."""

from typing import Any

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def anthropic_error(status: int, body: dict[str, Any], request_id: str | None) -> dict[str, Any]:
    """`body` is the error in OpenAI's shape."""
    message, code = body["error"]["message"], body["error"]["code"]
    if code == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # the words by which clients know to compact
    error = {"type": _TYPES.get(status, "invalid_request_error"), "message": message}
    if code == "thread_not_found":  # at this, clients send the whole conversation
        error["details"] = {"error_code": code}
    return {"type": "error", "error": error, "request_id": request_id}
