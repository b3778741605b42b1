"""The one place that maps typed errors to gRPC statuses, and back."""

from typing import Any, NamedTuple

import grpc
from google.rpc import error_details_pb2, status_pb2

from kvrelay._errors import (
    AuthenticationError,
    ContextLengthError,
    DeadlineExceededError,
    Error,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    PermissionDeniedError,
    ServerError,
    UnavailableError,
)

_DETAILS_KEY = "grpc-status-details-bin"
_CONTEXT_LENGTH = "CONTEXT_LENGTH_EXCEEDED"
# A status travels in HTTP/2 trailers, which peers limit to 8 KiB.
_MAX_MESSAGE_BYTES = 1000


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
# A router that stops cancels its calls, and another router may serve them.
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


def is_servers_answer(error: Any) -> bool:
    """Whether a kvrelay server ended this call, rather than gRPC itself or a proxy."""
    return any(key == _DETAILS_KEY for key, _ in error.trailing_metadata() or ())


def from_rpc_error(error: Any, *, may_be_too_large: bool) -> Error:
    """`error` is a failed call, from grpc or grpc.aio.

    gRPC refuses a message over its size limit with the code that our servers use for overload, but
    without their details. A proxy may refuse for overload in just that way too, so the caller
    says whether its request could be too large.
    """
    kind, message = _KINDS.get(error.code(), ServerError), error.details() or error.code().name
    if kind is OverloadedError and may_be_too_large and not is_servers_answer(error):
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
