"""The embedding model's part in a corpus: a vector for each window of a passage, and a query's."""

import asyncio
from collections.abc import Sequence
from itertools import chain
from typing import Literal

import numpy as np
from numpy.typing import NDArray

import kvrelay
from kvrelay.v1 import shelf_pb2 as pb
from router_svc.cluster.member import Member
from router_svc.corpora import windows
from router_svc.corpora.preparation import Batch, prepared
from router_svc.dispatch.embedding import Embedder
from router_svc.preprocess.caller import Caller

_BATCH_PASSAGES = 64
# The store's index needs the model's mean vector. That of these sentences serves as well as the
# corpus's own, and never moves. To change them, raise windows.VERSION.
_ORDINARY_SENTENCES = (
    "The committee approved the budget on Tuesday.",
    "Stir the onions until they are soft.",
    "Returns an error if the file does not exist.",
    "She had never seen the mountains in winter.",
    "Enzymes lower the activation energy of a reaction.",
    "The tenant shall pay rent on the first day of each month.",
    "Revenue rose by 12% in the third quarter.",
    "The empire fell after a long civil war.",
    "Take one tablet twice a day with water.",
    "Our team scored in the last minute of the match.",
    "Thanks for your message, and sorry for the delay.",
    "Every prime greater than two is odd.",
    "The album was recorded in a small studio.",
    "Tighten the four bolts before you connect the cable.",
    "Heavy rain is expected along the coast tonight.",
    "Foxes hunt mostly at dusk.",
    "Students must register before the term begins.",
    "Is it ever right to break a promise?",
    "The train leaves from platform 9 at 14:05.",
    "Click Settings, and then choose a new password.",
    "The painter was born in a village near the border.",
    "Light from the galaxy took a billion years to reach us.",
    "This jacket is made of wool and comes in three sizes.",
    "Voters will choose a new mayor in May.",
)


def _quantize(vectors: NDArray[np.float32]) -> NDArray[np.int8]:
    """Scales each row so that its largest value is 127. Only its direction matters."""
    if not np.isfinite(vectors).all():
        raise kvrelay.ServerError("the embedding model's vectors are not finite")
    largest = np.maximum(np.abs(vectors).max(1, keepdims=True).astype(np.float64), 1e-30)
    quantized: NDArray[np.int8] = np.rint(127 * (vectors / largest)).astype(np.int8)
    return quantized


class VectorWork:
    batches_at_once = 2  # one is embedded while the other is cut or kept

    def __init__(self, embedder: Embedder, model_space: str, caller: Caller) -> None:
        self._embedder, self._model_space, self._caller = embedder, model_space, caller
        name = f"{model_space} {embedder.max_tokens} {windows.VERSION}"
        self.space = pb.Space(kind="vectors", name=name)
        self._centre = b""

    def batches(self, passages: Batch) -> list[Batch]:
        starts = range(0, len(passages), _BATCH_PASSAGES)
        return [passages[start : start + _BATCH_PASSAGES] for start in starts]

    async def compute(self, batch: Batch, owner: Member) -> list[pb.ShelfKeepRequest]:
        cut = await asyncio.to_thread(self._cut, batch)
        # Documents repeat their boilerplate, and a window's vector depends only on its text.
        rows = {text: row for row, text in enumerate(dict.fromkeys(chain(*cut)))}
        vectors = await self._embed(list(rows), "document")
        passages = [
            prepared(passage, vectors[[rows[text] for text in texts]].tobytes())
            for passage, texts in zip(batch, cut, strict=True)
        ]
        self._centre = self._centre or await self._find_centre()
        return [pb.ShelfKeepRequest(space=self.space, passages=passages, centre=self._centre)]

    async def _find_centre(self) -> bytes:
        vectors = (await self._embed(_ORDINARY_SENTENCES, "document")).astype(np.int64)
        units = vectors / np.sqrt(np.maximum((vectors * vectors).sum(1, keepdims=True), 1))
        mean = units.cumsum(0)[-1] / len(units)  # `sum` promises no order
        return bytes(mean.astype("<f4").tobytes())

    def _cut(self, batch: Batch) -> list[list[str]]:
        limit = self._embedder.max_tokens
        return [[own.strip() for own in windows.windows(passage.text, limit)] for passage in batch]

    async def describe_query(self, selection: pb.ShelfSelectRequest) -> None:
        query = windows.ending(selection.options.query, self._embedder.max_tokens)
        (vector,) = await self._embed([query], "query")
        selection.vector = vector.tobytes()

    async def _embed(
        self, texts: Sequence[str], kind: Literal["query", "document"]
    ) -> NDArray[np.int8]:
        vectors = await self._embedder.embed(texts, kind, self._caller)
        if await self._embedder.space() != self._model_space:
            raise kvrelay.UnavailableError("the embedding model's weights changed; try again")
        return _quantize(vectors)
