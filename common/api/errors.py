"""Errors that HTTP tells apart from their base classes. Over gRPC they are their base classes."""

from kvrelay import InvalidRequestError, NotFoundError


class TooLargeError(InvalidRequestError):
    """The request has too many bytes or values to be parsed."""


class CorpusNotFoundError(NotFoundError):
    """A corpus or one of its documents is missing, as opposed to the model."""

    field = "corpus"


class ResponseNotFoundError(NotFoundError):
    """The response that a URL names is not stored."""


class PreviousResponseNotFoundError(InvalidRequestError):
    """The response that a request goes on from is not stored."""


class ThreadNotFoundError(NotFoundError):
    """A request of Anthropic's API goes on from a conversation that is not held."""

    field = "thread"
