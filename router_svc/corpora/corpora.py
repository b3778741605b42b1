"""What adding documents, searching and expanding prompts share."""

import time
from collections import Counter
from weakref import WeakValueDictionary

from router_svc.corpora.owners import Owners
from router_svc.corpora.passages import Passages
from router_svc.corpora.preparation import Preparation
from router_svc.dispatch.embedding import Embedder, Reranker
from router_svc.dispatch.encoding import PassageEncoder
from router_svc.observe.request_trace import RequestTrace
from router_svc.preprocess.served_model import ServedModel


class SharedCorpora:
    """The part that is the same for every model and version."""

    embedder: Embedder | None = None
    reranker: Reranker | None = None

    def __init__(self, owners: Owners, first_model: str, counters: Counter[str]) -> None:
        self.owners, self.first_model, self.counters = owners, first_model, counters
        self.preparation = Preparation()
        self._passages = WeakValueDictionary[tuple[str, str], Passages]()

    def passages_of(self, model: ServedModel) -> Passages:
        """Versions with one tokenizer share this, since it has a copy of that tokenizer."""
        key = model.name, model.text_digest
        return self._passages.get(key) or self._passages.setdefault(key, Passages(model))


class Corpora:
    """Corpora as one version of one model reads them."""

    def __init__(self, shared: SharedCorpora, model: ServedModel, encoder: PassageEncoder) -> None:
        self._shared, self.model, self.encoder = shared, model, encoder
        self.owners, self.preparation = shared.owners, shared.preparation
        self.passages = shared.passages_of(model)

    @property
    def embedder(self) -> Embedder | None:
        return self._shared.embedder

    @property
    def reranker(self) -> Reranker | None:
        return self._shared.reranker

    @property
    def obstacle(self) -> str:
        """Why it has neither keys nor KV. Several models' would keep displacing each other."""
        first = self._shared.first_model
        return "" if self.model.name == first else f"a corpus has keys and KV only for {first!r}"

    def new_trace(self, name: str) -> RequestTrace:
        """Counts the fallbacks of one call to the encoder, and logs them under this name."""
        return RequestTrace(name, time.monotonic(), self._shared.counters)
