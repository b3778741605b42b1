"""The requests and results of `embed` and `rerank`, for both clients."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from kvrelay._errors import InvalidRequestError
from kvrelay.v1 import embedding_pb2 as pb


class _CommonOptions(TypedDict, total=False):
    model: str
    request_id: str
    truncate: bool  # false refuses a text that is too long for the model, in place of cutting it
    truncate_prompt_tokens: int  # a lower limit than the model's


class EmbedOptions(_CommonOptions, total=False):
    input_type: str  # "query", "document", or another of the checkpoint's prompts
    dimensions: int


class RerankOptions(_CommonOptions, total=False):
    top_n: int
    max_tokens_per_doc: int
    sigmoid: bool  # scores from 0 to 1, or logits. Unset: as the checkpoint says


@dataclass(frozen=True, kw_only=True)
class _Encoded:
    request_id: str
    model: str
    system_fingerprint: str
    reproducible: bool
    prompt_tokens: int
    truncated: list[int]  # the places of the texts that were cut to fit the model
    resumes: int


@dataclass(frozen=True, kw_only=True)
class Embeddings(_Encoded):
    vectors: list[list[float]] = field(repr=False)  # one for each text, in order


@dataclass(frozen=True, kw_only=True)
class RankedDocument:
    index: int
    relevance_score: float
    text: str = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Ranking(_Encoded):
    results: list[RankedDocument]  # the best first


def _request(kind: Any, **fields: Any) -> Any:
    request = kind()
    for name, value in fields.items():
        if name not in kind.DESCRIPTOR.fields_by_name:
            raise TypeError(f"unexpected option {name!r}")
        try:
            request.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"{name} has a wrong value: {error}", name) from None
    return request


def embed_request(
    texts: str | Sequence[str] | Sequence[Sequence[int]], options: EmbedOptions
) -> pb.EmbedRequest:
    listed: list[Any] = [texts] if isinstance(texts, str) else list(texts)
    inputs: dict[str, Any] = {"input": listed}
    if not any(isinstance(own, str) for own in listed):
        inputs = {"input_token_ids": [{"token_ids": own} for own in listed]}
    request: pb.EmbedRequest = _request(pb.EmbedRequest, **inputs, **options)
    return request


def rerank_request(
    query: str, documents: Sequence[str], options: RerankOptions
) -> pb.RerankRequest:
    listed = [documents] if isinstance(documents, str) else list(documents)
    request: pb.RerankRequest = _request(pb.RerankRequest, query=query, documents=listed, **options)
    return request


def _read_report(report: pb.EncodingReport) -> dict[str, Any]:
    fields = {own.name: getattr(report, own.name) for own in report.DESCRIPTOR.fields}
    return fields | {"truncated": list(report.truncated)}


def read_embeddings(response: pb.EmbedResponse) -> Embeddings:
    vectors = [list(struct.unpack(f"<{len(data) // 4}f", data)) for data in response.embeddings]
    return Embeddings(vectors=vectors, **_read_report(response.report))


def read_ranking(request: pb.RerankRequest, response: pb.RerankResponse) -> Ranking:
    results = [
        RankedDocument(
            index=own.index, relevance_score=own.relevance_score, text=request.documents[own.index]
        )
        for own in response.results
    ]
    return Ranking(results=results, **_read_report(response.report))
