"""What the corpus benchmarks share: adding documents, and measuring searches."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, median

import grpc

import kvrelay
from benchmarks.serving import status_of
from common.corpora.passages import passage_salt
from kvrelay.v1.encoder_pb2 import EncodeRequest, PassageTokens
from kvrelay.v1.encoder_pb2_grpc import EncoderStub
from kvrelay.v1.shelf_pb2 import PooledKeys
from kvrelay.v1.store_pb2 import Handoff

CORPUS = "bench"
CHUNK_TOKENS = 64
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RERANK_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
_TOPS = (1, 4, 16)


@dataclass(frozen=True)
class Question:
    question: str
    answers: list[str]
    document: str


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def first_token_ms(trace: kvrelay.Trace) -> float:
    assert not trace.fallbacks, trace
    return trace.queue_ms + trace.prefill_ms + trace.transfer_ms + trace.first_step_ms


def add(
    client: kvrelay.Client, documents: Sequence[kvrelay.Document], *, prepare: bool = True
) -> None:
    """With `prepare`, keys and KV are computed too. Without it, only the text is stored."""
    began = time.perf_counter()
    results = client.corpus.add(CORPUS, documents, prepare=prepare, text_only=not prepare)
    assert {result.outcome for result in results} == {"added"}
    (corpus,), seconds = client.corpus.list(), time.perf_counter() - began
    print(f"added {corpus.documents:,} documents, {corpus.tokens:,} tokens, in {seconds:.1f} s")


def prepare(client: kvrelay.Client, kind: str) -> None:
    began = time.perf_counter()
    client.corpus.prepare(CORPUS, only=kind)
    print(f"prepared {kind} in {time.perf_counter() - began:.0f} s", flush=True)


def report(
    client: kvrelay.Client,
    questions: Sequence[Question],
    selectors: Sequence[str],
    *,
    rerank: bool = False,
) -> None:
    """Prints a row for each selector. With `rerank` only 4 passages are asked for."""
    tops = _TOPS[:2] if rerank else _TOPS
    print("| selector |", *(f"recall at {top} |" for top in tops), "median | slowest |")
    for selector in selectors:
        found, times = [], []
        for question in questions:
            began = time.perf_counter()
            sources = client.corpus.search(
                CORPUS, question.question, top=max(tops), selector=selector, rerank=rerank
            )
            times.append(1000 * (time.perf_counter() - began))
            ids = [source.id for source in sources]
            found.append([question.document in ids[:top] for top in tops])
        recalls = (f"{mean(column):.3f} |" for column in zip(*found, strict=True))
        speed = f"{median(times):.0f} ms | {max(times):.0f} ms |"
        print(f"| {selector}{', reranked' * rerank} |", *recalls, speed, flush=True)


def report_by_meaning(client: kvrelay.Client, questions: Sequence[Question]) -> None:
    """Weights were chosen on the questions at even places, so only the others are asked."""
    prepare(client, "vectors")
    held_out = questions[1::2]
    print(f"{len(held_out)} held-out questions")
    report(client, held_out, ("bm25", "embedding", "hybrid"))
    report(client, held_out, ("hybrid",), rerank=True)


class Selecting:
    """The selectors that use the served model's keys."""

    def __init__(self, client: kvrelay.Client, layers: int) -> None:
        self._client, self._layers = client, range(layers)
        prefill = status_of(client, "prefill")
        self._encoder = EncoderStub(grpc.insecure_channel(prefill["address"]))
        chatted = client.tokenize(chat("7"))
        self._head = chatted[: chatted.index(client.tokenize("7")[0])]
        self._fingerprint = prefill["system_fingerprint"]

    def encode(self, text: str, layers: Sequence[int], chunk_tokens: int) -> PooledKeys:
        salt = passage_salt(b"")
        request = EncodeRequest(
            handoff=Handoff(system_fingerprint=self._fingerprint, salt=salt),
            head=self._head,
            passages=[PassageTokens(token_ids=self._client.tokenize(text))],
            key_layers=layers,
            chunk_tokens=chunk_tokens,
        )
        return self._encoder.Encode(request).passages[0].keys

    def report(self, questions: Sequence[Question]) -> None:
        report(self._client, questions, ("bm25", "keys", "fusion"))
