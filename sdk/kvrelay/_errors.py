"""The errors that clients raise, and that servers raise to refuse a request."""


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
    """The call needs an admin key, or names a path that the operator has not allowed."""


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
