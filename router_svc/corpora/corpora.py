"""What adding documents, searching and expanding prompts share."""

import time
from collections import Counter

from router_svc.cluster.membership import Membership
from router_svc.corpora.owners import Owners
from router_svc.corpora.passages import Passages
from router_svc.corpora.preparation import Preparation
from router_svc.dispatch.embedding import Embedder, Reranker
from router_svc.dispatch.encoding import PassageEncoder
from router_svc.observe.request_trace import RequestTrace
from router_svc.preprocess.served_model import ServedModel


class Corpora:
    def __init__(
        self,
        model: ServedModel,
        members: Membership,
        encoder: PassageEncoder,
        embedder: Embedder | None,
        reranker: Reranker | None,
        queue_timeout: float,
        counters: Counter[str],
    ) -> None:
        self.model, self.members, self.encoder = model, members, encoder
        self.embedder, self.reranker = embedder, reranker
        self.owners = Owners(members, queue_timeout)
        self.passages, self.preparation = Passages(model), Preparation()
        self._counters = counters

    def new_trace(self, name: str) -> RequestTrace:
        """Counts the fallbacks of one call to the encoder, and logs them under this name."""
        return RequestTrace(name, time.monotonic(), self._counters)
