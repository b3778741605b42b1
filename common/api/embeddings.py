"""OpenAI's embeddings, and the rerank format of Cohere and Jina, as vLLM serves it."""

from base64 import b64encode
from typing import Annotated, Any, Literal

import numpy as np
import orjson
from pydantic import Field

from common.api.bodies import JsonBody, Strict
from kvrelay.v1 import embedding_pb2 as pb

_Int32 = Annotated[int, Field(ge=-(1 << 31), lt=1 << 31)]
_Ids = Annotated[list[_Int32], Field(fail_fast=True)]
_Texts = Annotated[list[str], Field(fail_fast=True)]


def _envelope(report: pb.EncodingReport) -> dict[str, Any]:
    return {
        "id": report.request_id,
        "model": report.model,
        "system_fingerprint": report.system_fingerprint,
        "usage": {"prompt_tokens": report.prompt_tokens, "total_tokens": report.prompt_tokens},
        "kvrelay": {
            "reproducible": report.reproducible,
            "truncated": list(report.truncated),
            "resumes": report.resumes,
        },
    }


class _EncodingBody(JsonBody):
    model: str = ""
    truncate: bool | None = None
    truncate_prompt_tokens: _Int32 | None = None
    # None of these can change a result. vLLM's clients send the last two with their defaults.
    user: str | None = None
    priority: Literal[0] = 0
    add_special_tokens: Literal[True] = True


class EmbeddingsBody(_EncodingBody):
    """Makes a vector of each text."""

    input: str | _Texts | _Ids | Annotated[list[_Ids], Field(fail_fast=True)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Int32 | None = None
    input_type: str = ""

    def to_request(self) -> pb.EmbedRequest:
        request = pb.EmbedRequest(
            model=self.model,
            dimensions=self.dimensions,
            input_type=self.input_type,
            truncate=self.truncate,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
        )
        given: Any = self.input
        is_one = isinstance(given, str) or (given and isinstance(given[0], int))
        for own in [given] if is_one else given:
            if isinstance(own, str):
                request.input.append(own)
            else:
                request.input_token_ids.add(token_ids=own)
        return request

    def reply(self, response: pb.EmbedResponse) -> dict[str, Any]:
        data = [
            {"object": "embedding", "index": index, "embedding": self._written(vector)}
            for index, vector in enumerate(response.embeddings)
        ]
        return {"object": "list", "data": data} | _envelope(response.report)

    def _written(self, vector: bytes) -> object:
        if self.encoding_format == "base64":
            return b64encode(vector).decode()
        # As doubles, so that a client gets the same numbers from either format.
        values = np.frombuffer(vector, "<f4").astype(np.float64)
        return orjson.Fragment(orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY))


class _Document(Strict):
    text: str


class RerankBody(_EncodingBody):
    """Orders documents by how well they answer a query."""

    query: str
    documents: Annotated[list[str | _Document], Field(fail_fast=True)]
    top_n: _Int32 = 0
    return_documents: bool = True
    sigmoid: bool | None = None
    use_activation: bool = True  # vLLM's way to ask for logits
    max_tokens_per_doc: _Int32 | None = None

    def _text(self, index: int) -> str:
        document = self.documents[index]
        return document if isinstance(document, str) else document.text

    def to_request(self) -> pb.RerankRequest:
        return pb.RerankRequest(
            query=self.query,
            documents=map(self._text, range(len(self.documents))),
            model=self.model,
            top_n=self.top_n,
            sigmoid=self.sigmoid if self.use_activation else False,
            max_tokens_per_doc=self.max_tokens_per_doc,
            truncate=self.truncate,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
        )

    def reply(self, response: pb.RerankResponse) -> dict[str, Any]:
        results = [
            {"index": own.index, "relevance_score": own.relevance_score}
            | ({"document": {"text": self._text(own.index)}} if self.return_documents else {})
            for own in response.results
        ]
        return {"results": results} | _envelope(response.report)
