"""Chooses a question's passages. The same corpus and question always give the same ones."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

import kvrelay
from kvrelay.v1 import shelf_pb2 as pb
from store_svc.corpora import sketches
from store_svc.corpora.database import CorpusFile
from store_svc.corpora.words import query_phrases

Numbers = NDArray[np.int64]
Scores = NDArray[np.float64]

# A stock model's keys predict relevance much worse than BM25. More weight than this lowered recall.
_KEYS_WEIGHT = 0.25
# Pairs of neighbouring words tell a name, or a word of Chinese, from its scattered parts.
# More weight than this lowered recall on ordinary questions.
_PAIRS_WEIGHT = 0.5
# How many passages have their vectors read: the nearest by signs, and for hybrid the best by words.
SHORTLIST, _SHORTLIST_BY_WORDS = 2048, 256
# Hybrid scales each kind of score so that the best is 1, and the one at this rank is 0.
_BASE_RANK = 64
# Below 0 a score counts for little, so that neither kind can veto what the other is sure of.
_SLOPE_BELOW_BASE = 0.1
# Words count in full only if the best passage leads by this share of what it would score if it
# alone had each of the query's words. Otherwise a stray "what" would outweigh a rewording.
_FULL_MATCH_SHARE = 0.5


class _PendingError(Exception):
    """Some passages lack what the selector compares."""


def select(corpus: CorpusFile, request: pb.ShelfSelectRequest) -> pb.ShelfSelectResponse:
    options, response = request.options, pb.ShelfSelectResponse()
    if options.documents:
        return _named_documents(corpus, options.documents, request.most_tokens)
    windows = None
    try:
        if options.selector == "bm25":
            numbers, scores = _bm25(corpus, options.query)
        elif options.selector in ("keys", "fusion"):
            numbers, scores = _by_keys(corpus, request)
        else:
            numbers, scores, windows = _by_vectors(corpus, request)
    except _PendingError:
        return pb.ShelfSelectResponse(is_pending=True)
    for at in _best(corpus, numbers, scores, options.top):
        response.numbers.append(number := int(numbers[at]))
        response.sources.append(corpus.source(number, float(scores[at])))
        if windows is not None:
            response.windows.append(int(windows[at]))
    return response


def _named_documents(
    corpus: CorpusFile, ids: Sequence[str], most_tokens: int
) -> pb.ShelfSelectResponse:
    if (tokens := sum(map(corpus.tokens_of, ids))) > most_tokens:
        raise kvrelay.ContextLengthError(
            f"corpus.documents have {tokens:,} tokens, and the context has room for "
            f"{most_tokens:,} beside the prompt and its reply; name fewer",
            "corpus",
        )
    numbers = [number for name in ids for number in corpus.numbers_of(name)]
    sources = [corpus.source(number, 1) for number in numbers]
    return pb.ShelfSelectResponse(sources=sources, numbers=numbers)


def _best(corpus: CorpusFile, numbers: Numbers, scores: Scores, count: int) -> NDArray[np.intp]:
    """The indices of the best scores, in order. Ties go by id. `numbers` must be sorted."""
    least = _at_rank(scores, count)
    above = corpus.in_order(numbers[scores > least].tolist(), count)
    tied = corpus.in_order(numbers[scores == least].tolist(), count - len(above))
    chosen = np.searchsorted(numbers, above + tied)
    return chosen[np.argsort(-scores[chosen], kind="stable")]


def _at_rank(scores: Scores, rank: int) -> float:
    """The best score has rank 1. If there are too few, it gives the worst."""
    index = max(len(scores) - rank, 0)
    return float(np.partition(scores, index)[index]) if len(scores) else 0.0


def _scores_of(wanted: Numbers, numbers: Numbers, scores: Scores) -> Scores:
    """The scores of the wanted passages, with 0 for those that are not among `numbers`."""
    places = np.searchsorted(numbers, wanted)
    is_found = np.append(numbers, -1)[places] == wanted
    return np.where(is_found, np.append(scores, 0)[places], 0)


def _bm25(corpus: CorpusFile, query: str) -> tuple[Numbers, Scores]:
    """Only the passages that share a word with the query."""
    numbers, by_words = corpus.bm25(query_phrases(query, 1))
    by_pairs = _scores_of(numbers, *corpus.bm25(query_phrases(query, 2)))
    return numbers, by_words + _PAIRS_WEIGHT * by_pairs


def _by_keys(corpus: CorpusFile, request: pb.ShelfSelectRequest) -> tuple[Numbers, Scores]:
    """Every passage, since keys have no score that means "no match"."""
    space = request.space if request.space.kind else pb.Space(key_space=request.key_space)
    numbers, scores = _key_cosines(corpus, request.keys, space)
    if lacking := corpus.passage_count() - len(numbers):
        if space.kind:
            raise _PendingError
        raise kvrelay.InvalidRequestError(  # a router of format 1 computes keys only in an add
            f"corpus.selector needs this model's keys, which {lacking:,} passages lack; add their "
            "documents again, or use bm25",
            "corpus",
        )
    if request.options.selector == "fusion" and len(numbers):
        by_words = _scores_of(numbers, *_bm25(corpus, request.options.query))
        scores = _z_scores(by_words) + _KEYS_WEIGHT * _z_scores(scores)
    return numbers, scores


def _key_cosines(
    corpus: CorpusFile, query: pb.PooledKeys, space: pb.Space
) -> tuple[Numbers, Scores]:
    """For each passage, the best cosine between one of its chunks and one of the query's.

    A cosine is the mean over heads. Its sums are of integers, so they are exact in any order.
    """
    query_keys = np.frombuffer(query.data, np.int8).reshape(query.chunks, -1).astype(np.int32)
    numbers: list[int] = []
    scores = [np.empty(0)]
    for rows in corpus.prepared.keys(space):
        batch_numbers, pooled = zip(*rows, strict=True)
        chunks, firsts = sketches.unpack(pooled, query_keys.shape[1])
        best = np.maximum.reduceat(np.einsum("cd,qd->cq", chunks, query_keys).max(1), firsts)
        numbers += batch_numbers
        scores.append(best / (127**2 * query.heads))
    order = np.argsort(numbers)
    return np.array(numbers, np.int64)[order], np.concatenate(scores)[order]


def _z_scores(scores: Scores) -> Scores:
    mean = math.fsum(scores) / len(scores)
    spread = math.sqrt(math.fsum((score - mean) ** 2 for score in map(float, scores)) / len(scores))
    return (scores - mean) / (spread or 1)


def _by_vectors(
    corpus: CorpusFile, request: pb.ShelfSelectRequest
) -> tuple[Numbers, Scores, list[int]]:
    """A shortlist of passages, their scores, and the nearest window of each."""
    query = np.frombuffer(request.vector, np.int8)
    centre = corpus.prepared.centre(request.space) or bytes(4 * len(query))
    everyone, distances = sketches.distances(corpus.prepared.sketches(request.space), query, centre)
    if len(everyone) < corpus.passage_count():
        raise _PendingError
    numbers = np.sort(everyone[_best(corpus, everyone, -distances.astype(float), SHORTLIST)])
    if request.options.selector == "embedding" or not len(numbers):
        return numbers, *vector_cosines(corpus, request.space, query, numbers)
    matching, by_words = _bm25(corpus, request.options.query)
    words = len(query_phrases(request.options.query, 1))
    # Logarithms may differ in their last bit from one machine to another, so they are rounded.
    by_words = by_words.astype(np.float32).astype(np.float64)
    full_match = _FULL_MATCH_SHARE * words * float(np.float32(math.log(1 + len(everyone))))
    numbers = np.union1d(numbers, matching[_best(corpus, matching, by_words, _SHORTLIST_BY_WORDS)])
    cosines, windows = vector_cosines(corpus, request.space, query, numbers)
    by_words = _scores_of(numbers, matching, by_words)
    return numbers, (_scaled(cosines) + _scaled(by_words, full_match)) / 2, windows


def vector_cosines(
    corpus: CorpusFile, space: pb.Space, query: NDArray[np.int8], numbers: Numbers
) -> tuple[Scores, list[int]]:
    """For each passage, the cosine of its nearest window, and which window that is.

    The sums are of integers, and IEEE 754 fixes the root and the quotient, so all CPUs agree.
    """
    wide_query = query.astype(np.int32)
    scores, windows = [], []
    for rows in corpus.prepared.vectors(space, numbers.tolist()):
        vectors, firsts = sketches.unpack([data for _, data in rows], len(query))
        wide = vectors.astype(np.int32)
        squares = np.einsum("wd,wd->w", wide, wide) * float(wide_query @ wide_query)
        cosines = np.einsum("wd,d->w", wide, wide_query) / np.sqrt(np.maximum(squares, 1))
        for own in np.split(cosines, firsts[1:]):
            windows.append(int(own.argmax()))
            scores.append(own[windows[-1]])
    return np.array(scores, np.float64), windows


def _scaled(scores: Scores, least_lead: float = 0) -> Scores:
    """Puts BM25 and any model's cosines on one scale, whatever the size of the corpus."""
    base = _at_rank(scores, _BASE_RANK)
    scaled = (scores - base) / (max(float(scores.max()) - base, least_lead) or 1)
    return np.where(scaled < 0, _SLOPE_BELOW_BASE * scaled, scaled)
