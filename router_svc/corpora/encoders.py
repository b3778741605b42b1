"""What corpora need of an embedding model and of a rerank model."""

from collections.abc import Sequence
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from router_svc.preprocess.caller import Caller


class Embedder(Protocol):
    name: str
    max_tokens: int

    async def space(self) -> str: ...

    async def embed(
        self, texts: Sequence[str], kind: Literal["query", "document"], caller: Caller
    ) -> NDArray[np.float32]: ...


class Reranker(Protocol):
    max_tokens: int

    async def scores(
        self, query: str, texts: Sequence[str], caller: Caller
    ) -> NDArray[np.float32]: ...
