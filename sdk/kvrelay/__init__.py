"""The client for kvrelay.

with kvrelay.Client("localhost:50051") as client:
    print(client.generate("Once upon", max_tokens=8, seed=1).text)
"""

from kvrelay._async_client import AsyncClient
from kvrelay._client import Client
from kvrelay._embedding import Embeddings, EmbedOptions, RankedDocument, Ranking, RerankOptions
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
from kvrelay._types import (
    AddResult,
    Choice,
    Chunk,
    CorpusInfo,
    CorpusStatus,
    Difference,
    Document,
    DocumentInfo,
    GenerateOptions,
    Logprob,
    Prompt,
    Reply,
    Score,
    ScoreOptions,
    Source,
    ToolCall,
    Trace,
    UpdateResult,
    Usage,
    Verification,
)
from kvrelay._version import __version__

__all__ = [
    "AddResult",
    "AsyncClient",
    "AuthenticationError",
    "Choice",
    "Chunk",
    "Client",
    "ContextLengthError",
    "CorpusInfo",
    "CorpusStatus",
    "DeadlineExceededError",
    "Difference",
    "Document",
    "DocumentInfo",
    "EmbedOptions",
    "Embeddings",
    "Error",
    "GenerateOptions",
    "InvalidRequestError",
    "Logprob",
    "NotFoundError",
    "OverloadedError",
    "PermissionDeniedError",
    "Prompt",
    "RankedDocument",
    "Ranking",
    "Reply",
    "RerankOptions",
    "Score",
    "ScoreOptions",
    "ServerError",
    "Source",
    "ToolCall",
    "Trace",
    "UnavailableError",
    "UpdateResult",
    "Usage",
    "Verification",
    "__version__",
]
