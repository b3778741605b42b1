"""Corpora over HTTP, under /v1/corpora."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Annotated, Any, TypeVar

from google.protobuf.message import Message
from pydantic import Field
from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

import kvrelay
from common.api.bodies import JsonBody, Strict
from common.api.errors import CorpusNotFoundError
from kvrelay.protocol.json_forms import read_source
from kvrelay.v1 import corpus_pb2 as pb
from router_svc.api.gate import RequestGate
from router_svc.api.http.errors import json_response
from router_svc.api.http.posts import JsonRoute, while_connected
from router_svc.corpora.calls import CorpusCalls
from router_svc.preprocess.checks import require

Json = dict[str, Any]
BodyT = TypeVar("BodyT", bound=JsonBody)


class DocumentBody(Strict):
    id: str
    text: str


class AddBody(JsonBody):
    """Adds documents to a corpus, creating it if need be."""

    documents: list[DocumentBody]
    prepare: bool = False
    text_only: bool = False


class SearchBody(JsonBody):
    """Finds the passages of a corpus that a question would be given."""

    query: str
    top: Annotated[int, Field(ge=-(1 << 31), lt=1 << 31)] | None = None
    selector: str = ""
    rerank: bool | None = None


class PrepareBody(JsonBody):
    """Computes what a corpus would otherwise have computed on first use."""

    only: list[str] = Field(default_factory=list)


def _json(message: Message) -> Json:
    """A message of plain fields. What is unset or empty is null."""
    values = {}
    for field in message.DESCRIPTOR.fields:
        is_unset = field.has_presence and not message.HasField(field.name)
        value = getattr(message, field.name)
        values[field.name] = None if is_unset or value == "" else value
    return values


def _name(scope: Scope) -> str:
    return str(scope["path_params"]["name"])


def _parameters(scope: Scope, *known: str) -> QueryParams:
    """Others are refused, or a misplaced ?id= would remove a whole corpus."""
    parameters = QueryParams(scope["query_string"])
    for name in parameters:
        require(name in known, name[:100], "is not a parameter of this route")
    return parameters


def _flag(parameters: QueryParams, name: str) -> bool:
    value = parameters.get(name, "false").lower()
    require(value in ("true", "false"), name, "must be true or false")
    return value == "true"


@contextmanager
def _of_a_corpus() -> Iterator[None]:
    """HTTP would otherwise take a missing corpus for a missing model."""
    try:
        yield
    except kvrelay.NotFoundError as error:
        raise CorpusNotFoundError(str(error)) from None


class _Answers:
    def __init__(self, calls: CorpusCalls) -> None:
        self._calls = calls

    async def list(self, scope: Scope) -> Json:
        _parameters(scope)
        return {"corpora": [*map(_json, (await self._calls.list(scope["caller"])).corpora)]}

    async def status(self, scope: Scope) -> Json:
        _parameters(scope)
        request = pb.InspectRequest(name=_name(scope))
        return _json(await self._calls.inspect(request, scope["caller"]))

    async def documents(self, scope: Scope) -> Json:
        parameters = _parameters(scope, "page_token", "text")
        token, with_text = parameters.get("page_token", ""), _flag(parameters, "text")
        page, token = await self._calls.read(
            _name(scope), token, scope["caller"], with_text=with_text
        )
        documents = [*map(_json, page.documents)]
        for document, text in zip(documents, page.texts, strict=False):
            document["text"] = text
        return {"documents": documents, "next_page_token": token or None}

    async def remove(self, scope: Scope) -> Json:
        force = _flag(_parameters(scope, "force"), "force")
        request = pb.RemoveRequest(name=_name(scope), all=True, force=force)
        await self._calls.remove(request, scope["caller"])
        return {"deleted": True}

    async def remove_documents(self, scope: Scope) -> Json:
        ids = _parameters(scope, "id").getlist("id")
        require(ids, "id", "must name a document, as in ?id=notes.txt")
        await self._calls.remove(pb.RemoveRequest(name=_name(scope), ids=ids), scope["caller"])
        return {"deleted": True}

    async def add(self, body: AddBody, scope: Scope) -> Json:
        request = pb.AddRequest(name=_name(scope), **body.model_dump())
        async with aclosing(self._calls.add(request, scope["caller"])) as responses:
            results = [result async for response in responses for result in response.results]
        return {"results": [*map(_json, sorted(results, key=lambda result: result.index))]}

    async def search(self, body: SearchBody, scope: Scope) -> Json:
        request = pb.SearchRequest(name=_name(scope), **body.model_dump())
        found = await self._calls.search(request, scope["caller"])
        return {"sources": [*map(read_source, found.sources)]}

    async def prepare(self, body: PrepareBody, scope: Scope) -> Json:
        request = pb.PrepareRequest(name=_name(scope), only=body.only)
        async with aclosing(self._calls.prepare(request, scope["caller"])) as steps:
            async for _ in steps:
                pass
        return await self.status(scope)


class _BodilessRoute:
    """A GET or a DELETE. It passes the gate, and ends if its client leaves, as a POST does."""

    def __init__(self, gate: RequestGate, answer: Callable[[Scope], Awaitable[Json]]) -> None:
        self._gate, self._answer = gate, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            with _of_a_corpus():
                await json_response(await self._answer(scope))(scope, receive, send)

        request = Request(scope, receive)
        async with self._gate.enter(scope["authorization"], None) as scope["caller"]:
            with suppress(ClientDisconnect):
                async for chunk in request.stream():
                    require(not chunk, "body", f"must be empty in a {request.method}")
                await while_connected(respond(), receive)


def _post(path: str, body_type: type[BodyT], answer: Callable[..., Awaitable[Json]]) -> Route:
    async def checked(body: BodyT, scope: Scope) -> Json:
        _parameters(scope)
        with _of_a_corpus():
            return await answer(body, scope)

    return Route(path, JsonRoute(body_type, checked), methods=["POST"])


def corpus_routes(calls: CorpusCalls, gate: RequestGate) -> list[Route]:
    answers, corpus = _Answers(calls), "/v1/corpora/{name}"
    bodiless = (
        ("GET", "/v1/corpora", answers.list),
        ("GET", corpus, answers.status),
        ("DELETE", corpus, answers.remove),
        ("GET", f"{corpus}/documents", answers.documents),
        ("DELETE", f"{corpus}/documents", answers.remove_documents),
    )
    return [
        *(Route(path, _BodilessRoute(gate, own), methods=[verb]) for verb, path, own in bodiless),
        _post(f"{corpus}/documents", AddBody, answers.add),
        _post(f"{corpus}/search", SearchBody, answers.search),
        _post(f"{corpus}/prepare", PrepareBody, answers.prepare),
    ]
