"""Chooses a question's passages. The same corpus and question always give the same ones."""

import heapq
import math
from collections.abc import Sequence

import numpy as np

import kvrelay
from kvrelay.v1 import shelf_pb2 as pb
from kvrelay.v1.inference_pb2 import Source
from store_svc.corpora.database import CorpusFile
from store_svc.corpora.words import query_phrases

# A stock model's keys predict relevance much worse than BM25. More weight than this lowered recall.
_KEYS_WEIGHT = 0.25
# Pairs of neighbouring words tell a name, or a word of Chinese, from its scattered parts.
# More weight than this lowered recall on ordinary questions.
_PAIRS_WEIGHT = 0.5
_PASSAGES_AT_ONCE = 512


def select(corpus: CorpusFile, request: pb.ShelfSelectRequest) -> list[Source]:
    options = request.options
    if options.documents:
        return _named_documents(corpus, options.documents, request.most_tokens)
    numbers = corpus.numbers()
    if options.selector == "bm25":
        scores = _bm25(corpus, options.query, numbers)
        candidates = [at for at, score in enumerate(scores) if score > 0]
    else:
        candidates = list(range(len(numbers)))  # keys have no score that means "no match"
        scores = _cosines(corpus, request.keys, request.key_space, numbers)
        if options.selector == "fusion" and numbers:
            pairs = zip(
                _z_scores(_bm25(corpus, options.query, numbers)), _z_scores(scores), strict=True
            )
            scores = [by_words + _KEYS_WEIGHT * by_keys for by_words, by_keys in pairs]
    sources = []
    for at in heapq.nlargest(options.top, candidates, scores.__getitem__):
        document, text = corpus.passage(numbers[at])
        sources.append(Source(id=document, score=scores[at], text=text))
    return sources


def _named_documents(corpus: CorpusFile, ids: Sequence[str], most_tokens: int) -> list[Source]:
    if (tokens := sum(map(corpus.tokens_of, ids))) > most_tokens:
        raise kvrelay.ContextLengthError(
            f"corpus.documents have {tokens:,} tokens, and the context has room for "
            f"{most_tokens:,} beside the prompt and its reply; name fewer",
            "corpus",
        )
    return [Source(id=name, score=1, text=text) for name in ids for text in corpus.texts_of(name)]


def _bm25(corpus: CorpusFile, query: str, numbers: list[int]) -> list[float]:
    words, pairs = (corpus.bm25(query_phrases(query, length)) for length in (1, 2))
    return [words.get(number, 0.0) + _PAIRS_WEIGHT * pairs.get(number, 0.0) for number in numbers]


def _cosines(
    corpus: CorpusFile, query: pb.PooledKeys, space: str, numbers: list[int]
) -> list[float]:
    """For each passage, the best cosine between one of its chunks and one of the query's.

    A cosine is the mean over heads. Its sums are of integers, so they are exact in any order.
    """
    query_keys = np.frombuffer(query.data, np.int8).reshape(query.chunks, -1).astype(np.int32)
    scores: dict[int, float] = {}
    for rows in corpus.keys(space, _PASSAGES_AT_ONCE):
        batch_numbers, pooled = zip(*rows, strict=True)
        chunks = np.frombuffer(b"".join(pooled), np.int8).reshape(-1, query_keys.shape[1])
        firsts = np.cumsum([0, *map(len, pooled[:-1])]) // query_keys.shape[1]
        best = np.maximum.reduceat(np.einsum("cd,qd->cq", chunks, query_keys).max(1), firsts)
        scores.update(zip(batch_numbers, (best / (127**2 * query.heads)).tolist(), strict=True))
    if lacking := len(numbers) - len(scores):
        raise kvrelay.InvalidRequestError(
            f"corpus.selector needs this model's keys, which {lacking:,} passages lack; add their "
            "documents again, or use bm25",
            "corpus",
        )
    return [scores[number] for number in numbers]


def _z_scores(scores: list[float]) -> list[float]:
    mean = math.fsum(scores) / len(scores)
    spread = math.sqrt(math.fsum((score - mean) ** 2 for score in scores) / len(scores))
    return [(score - mean) / (spread or 1) for score in scores]
