"""Embeddings and reranking against sentence-transformers: python -m benchmarks.encoders [ROUNDS]

kvrelay is called over HTTP, as a whole cluster, and sentence-transformers in this process, at the
best of several batch sizes. The two take turns. The texts are from Python's language reference.
"""

import json
import random
import re
import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pydoc_data.topics import topics
from statistics import median
from typing import Any

from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.serving import free_port, serving

_EMBEDDERS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_BATCH_SIZES = (8, 32, 128)
_QUERY = "What happens when an exception is raised inside a finally clause?"


def _workloads() -> dict[str, list[list[str]]]:
    """Each is a list of requests, which are sent one after another."""
    chance, text = random.Random(0), " ".join(" ".join(topics.values()).split())
    sentences = re.findall(r"[A-Z][a-z ,]{30,200}\.", text)
    starts = chance.sample(range(len(text) - 1200), 64)
    return {
        "32 single sentences": [[own] for own in chance.sample(sentences, 32)],
        "256 sentences": [chance.sample(sentences, 256)],
        "64 passages": [[text[at : at + chance.randrange(400, 1200)] for at in starts]],
    }


def _seconds(call: Callable[[list[str]], object], requests: list[list[str]]) -> float:
    time.sleep(0.3)  # for the other's threads to stop spinning
    began = time.perf_counter()
    for texts in requests:
        call(texts)
    return time.perf_counter() - began


def _compare(
    model: str, ours: Callable[[list[str]], Any], theirs: Callable[..., Any], rounds: int
) -> None:
    for name, requests in _workloads().items():
        tokens = sum(ours(texts)["usage"]["prompt_tokens"] for texts in requests)
        sized = [partial(theirs, batch_size=size) for size in _BATCH_SIZES]
        best = min(sized, key=lambda call: _seconds(call, requests))
        times = [(_seconds(ours, requests), _seconds(best, requests)) for _ in range(rounds)]
        rates = [tokens / median(own) for own in zip(*times, strict=True)]
        ratio = median(their / our for our, their in times)
        print(f"| {model} | {name} | {rates[0]:,.0f} | {rates[1]:,.0f} | {ratio:.2f} |", flush=True)


def _post(connection: HTTPConnection, path: str, **body: object) -> Any:
    connection.request("POST", path, json.dumps(body))
    return json.load(connection.getresponse())


def _measure(model: str, rounds: int) -> None:
    flag, port = "--rerank-model" if model == _RERANKER else "--embedding-model", free_port()
    with serving(flag, model, port=port), closing(HTTPConnection("127.0.0.1", port)) as connection:
        if model == _RERANKER:
            rerank, cross = (
                partial(_post, connection, "/v1/rerank", query=_QUERY),
                CrossEncoder(model),
            )
            _compare(
                model, lambda texts: rerank(documents=texts), partial(cross.rank, _QUERY), rounds
            )
        else:
            embed = partial(_post, connection, "/v1/embeddings", encoding_format="base64")
            _compare(
                model, lambda texts: embed(input=texts), SentenceTransformer(model).encode, rounds
            )


def main(rounds: str = "5") -> None:
    print("| model | work | kvrelay, tokens a second | sentence-transformers | times as fast |")
    for model in (*_EMBEDDERS, _RERANKER):
        _measure(model, int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])
