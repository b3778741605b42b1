"""Measures passage selection alone, by making the two internal calls that a router makes for it."""

import os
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
from kvrelay.v1.inference_pb2 import CorpusOptions
from kvrelay.v1.shelf_pb2 import CorpusKey, PooledKeys, ShelfSelectRequest
from kvrelay.v1.shelf_pb2_grpc import ShelfStub
from kvrelay.v1.store_pb2 import Handoff
from router_svc.dispatch.encoding import key_layers, key_space

CORPUS = "bench"
CHUNK_TOKENS = 64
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


def add(client: kvrelay.Client, documents: Sequence[kvrelay.Document]) -> None:
    began = time.perf_counter()
    assert {result.outcome for result in client.corpus.add(CORPUS, documents)} == {"added"}
    (corpus,), seconds = client.corpus.list(), time.perf_counter() - began
    print(f"added {corpus.documents:,} documents, {corpus.tokens:,} tokens, in {seconds:.0f} s")


class Selecting:
    def __init__(self, client: kvrelay.Client, layers: int) -> None:
        self._client, self._layers = client, key_layers("auto", layers)
        prefill = status_of(client, "prefill")
        self._encoder = EncoderStub(grpc.insecure_channel(prefill["address"]))
        self._shelf = ShelfStub(grpc.insecure_channel(status_of(client, "store")["address"]))
        self._space = key_space(prefill["weights"], self._layers)
        chatted = client.tokenize(chat("7"))
        self._head = chatted[: chatted.index(client.tokenize("7")[0])]
        self._fingerprint = prefill["system_fingerprint"]

    def encode(self, text: str, layers: Sequence[int], chunk_tokens: int) -> PooledKeys:
        # A fresh salt for each call, or the second selector would find the question cached.
        salt = passage_salt(os.urandom(16))
        request = EncodeRequest(
            handoff=Handoff(system_fingerprint=self._fingerprint, salt=salt),
            head=self._head,
            passages=[PassageTokens(token_ids=self._client.tokenize(text))],
            key_layers=layers,
            chunk_tokens=chunk_tokens,
        )
        return self._encoder.Encode(request).passages[0].keys

    def _select(self, question: str, selector: str) -> list[str]:
        options = CorpusOptions(top=max(_TOPS), selector=selector, query=question)
        request = ShelfSelectRequest(corpus=CorpusKey(name=CORPUS), options=options)
        if selector != "bm25":
            request.keys.CopyFrom(self.encode(question, self._layers, CHUNK_TOKENS))
            request.key_space = self._space
        return [source.id for source in self._shelf.Select(request).sources]

    def report(self, questions: Sequence[Question]) -> None:
        print("| selector |", *(f"recall at {top} |" for top in _TOPS), "median | slowest |")
        for selector in ("bm25", "keys", "fusion"):
            found, times = [], []
            for question in questions:
                began = time.perf_counter()
                ids = self._select(question.question, selector)
                times.append(1000 * (time.perf_counter() - began))
                found.append([question.document in ids[:top] for top in _TOPS])
            recalls = (f"{mean(column):.3f} |" for column in zip(*found, strict=True))
            speed = f"{median(times):.0f} ms | {max(times):.0f} ms |"
            print(f"| {selector} |", *recalls, speed, flush=True)
