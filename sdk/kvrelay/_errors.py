"""Typed errors, and the one place that maps them to and from gRPC statuses."""

from typing import Any, NamedTuple

import grpc
from google.rpc import error_details_pb2, status_pb2

_DETAILS_KEY = "grpc-status-details-bin"
_CONTEXT_LENGTH = "CONTEXT_LENGTH_EXCEEDED"
# A status travels in HTTP/2 trailers, which peers limit to 8 KiB.
_MAX_MESSAGE_BYTES = 1000


class Error(Exception):
    """Every error that kvrelay raises. If `retryable`, the same request may succeed later."""

    retryable = False


class InvalidRequestError(Error):
    """The request is wrong; `field` names where, if one field is to blame."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(InvalidRequestError):
    """The prompt and the reply do not fit the model's context."""


class AuthenticationError(Error):
    """The API key is missing or wrong."""


class PermissionDeniedError(Error):
    """The call needs an admin key."""


class NotFoundError(Error):
    """The server has no such model, or no such thing as was named."""


class OverloadedError(Error):
    """The server is too busy."""

    retryable = True


class UnavailableError(Error):
    """No router could be reached, or no worker could serve the request."""

    retryable = True


class DeadlineExceededError(Error):
    """The call's timeout passed."""

    retryable = True


class ServerError(Error):
    """The request failed on the server, and would fail again."""


_CODES: dict[type[Error], grpc.StatusCode] = {
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    PermissionDeniedError: grpc.StatusCode.PERMISSION_DENIED,
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    DeadlineExceededError: grpc.StatusCode.DEADLINE_EXCEEDED,
    ServerError: grpc.StatusCode.INTERNAL,
}
# A router that is stopped cancels its calls.
_KINDS = {code: kind for kind, code in _CODES.items()} | {
    grpc.StatusCode.CANCELLED: UnavailableError
}


class Status(NamedTuple):
    """The arguments with which a server aborts a call."""

    code: grpc.StatusCode
    details: str
    trailing_metadata: tuple[tuple[str, bytes], ...]


def to_status(error: Error) -> Status:
    code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
    message = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    status = status_pb2.Status(code=code.value[0], message=message)
    if isinstance(error, InvalidRequestError):
        details = error_details_pb2.BadRequest()
        reason = _CONTEXT_LENGTH if isinstance(error, ContextLengthError) else ""
        details.field_violations.add(field=error.field, reason=reason)
        status.details.add().Pack(details)
    return Status(code, message, ((_DETAILS_KEY, status.SerializeToString()),))


def is_routers_answer(error: Any) -> bool:
    """Whether a router ended this call, rather than the connection."""
    return any(key == _DETAILS_KEY for key, _ in error.trailing_metadata() or ())


def from_rpc_error(error: Any) -> Error:
    """`error` is a failed call, from grpc or grpc.aio."""
    kind, message = _KINDS.get(error.code(), ServerError), error.details() or error.code().name
    if kind is OverloadedError and "larger than max" in message:
        return InvalidRequestError(f"the request is too large: {message}")
    if kind is not InvalidRequestError:
        return kind(message)
    details = error_details_pb2.BadRequest()
    for key, value in error.trailing_metadata() or ():
        if key == _DETAILS_KEY:
            for packed in status_pb2.Status.FromString(value).details:
                packed.Unpack(details)
    for violation in details.field_violations:
        invalid = ContextLengthError if violation.reason == _CONTEXT_LENGTH else InvalidRequestError
        return invalid(message, violation.field)
    return InvalidRequestError(message)
