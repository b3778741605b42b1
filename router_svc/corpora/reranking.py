"""Has the rerank model order a selector's passages. A passage scores as its best excerpt does.

The model reads excerpts, since a whole passage takes it several times as long and may not fit.
"""

import asyncio
from itertools import chain

from kvrelay.v1.shelf_pb2 import ShelfSelectResponse
from router_svc.corpora import windows
from router_svc.dispatch.embedding import Embedder, Reranker
from router_svc.preprocess.caller import Caller

# The model chooses from this many more passages than are wanted.
EXTRA_CANDIDATES = 16
_RUN_WINDOWS = 3


def _excerpts(
    found: ShelfSelectResponse, embedder: Embedder | None, max_tokens: int
) -> list[list[str]]:
    """The window nearest to the query, alone and with its neighbours; or else all, in runs."""
    excerpts = []
    for at, source in enumerate(found.sources):
        if found.windows and embedder:
            cut, nearest = windows.windows(source.text, embedder.max_tokens), found.windows[at]
            runs = [cut[nearest : nearest + 1], cut[max(nearest - 1, 0) : nearest + 2]]
        else:
            cut = windows.windows(source.text, max_tokens // 2)
            runs = [cut[start : start + _RUN_WINDOWS] for start in range(0, len(cut), _RUN_WINDOWS)]
        room = windows.room_for(max_tokens)
        texts = (run if windows.size("".join(run)) > room else ["".join(run)] for run in runs)
        excerpts.append([text.strip() for text in chain(*texts)])
    return excerpts


async def rerank(
    reranker: Reranker,
    embedder: Embedder | None,
    query: str,
    found: ShelfSelectResponse,
    top: int,
    caller: Caller,
) -> ShelfSelectResponse:
    """Passages with equal scores keep the selector's order."""
    excerpts = await asyncio.to_thread(_excerpts, found, embedder, reranker.max_tokens)
    texts = list(dict.fromkeys(chain(*excerpts)))
    scores = await reranker.scores(windows.ending(query, reranker.max_tokens // 2), texts, caller)
    by_text = dict(zip(texts, scores.tolist(), strict=True))
    for source, own in zip(found.sources, excerpts, strict=True):
        source.score = max(by_text[text] for text in own)
    order = sorted(range(len(excerpts)), key=lambda at: -found.sources[at].score)[:top]
    return ShelfSelectResponse(
        sources=[found.sources[at] for at in order],
        numbers=[found.numbers[at] for at in order] if found.numbers else [],
    )
