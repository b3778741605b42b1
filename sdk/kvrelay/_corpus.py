"""`client.corpus`, for both clients."""

import asyncio
import builtins
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence

import grpc

from kvrelay._adding import Addable, OnProgress, Upload
from kvrelay._errors import InvalidRequestError
from kvrelay._file_filter import FileFilter, Patterns
from kvrelay._messages import read_record
from kvrelay._types import AddResult, CorpusInfo, CorpusStatus, Document, DocumentInfo, Source
from kvrelay.protocol.json_forms import read_source
from kvrelay.protocol.routers import AsyncRouterPool, RouterPool
from kvrelay.v1 import corpus_pb2 as pb
from kvrelay.v1.corpus_pb2_grpc import CorpusStub


def _remove_request(name: str, ids: str | Sequence[str] | None, force: bool) -> pb.RemoveRequest:
    listed = [ids] if isinstance(ids, str) else ids
    return pb.RemoveRequest(name=name, ids=listed, all=ids is None, force=force)


def _merged(response: pb.MergeResponse) -> builtins.list[AddResult]:
    return [
        AddResult(id=result.id, outcome=result.outcome, detail=result.detail or None)
        for result in response.results
    ]


def _prepare_request(name: str, only: str | Sequence[str]) -> pb.PrepareRequest:
    return pb.PrepareRequest(name=name, only=[only] if isinstance(only, str) else only)


def _search_request(
    name: str, query: str, top: int | None, selector: str | None, rerank: bool | None
) -> pb.SearchRequest:
    try:
        return pb.SearchRequest(
            name=name, query=query, top=top, selector=selector or "", rerank=rerank
        )
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(
            f"a search's argument has the wrong type or size: {error}"
        ) from None


def _sources(response: pb.SearchResponse) -> builtins.list[Source]:
    return [Source(**read_source(source)) for source in response.sources]


def _ignore(*_: object) -> None:
    pass


class Corpora:
    """The caller's corpora. `timeout` is for each call to a router, of which there may be many."""

    def __init__(self, routers: RouterPool) -> None:
        self._routers = routers

    def add(
        self,
        name: str,
        documents: Addable | Iterable[Addable],
        *,
        encoding: str | None = None,
        include: Patterns = (),
        exclude: Patterns = (),
        prepare: bool = False,
        text_only: bool = False,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> builtins.list[AddResult]:
        """Adds or replaces documents, and returns what became of each, in order.

        Each is a `Document`, a mapping with "id" and "text", or the path of a file or a folder.
        Files are read if they match a pattern in `include`, if it has any, and none in `exclude`.
        `prepare` computes keys and KV now rather than on first use. `text_only` embeds nothing.
        `on_progress` is called with the fraction that is done, and the results since its last call.
        """
        options = pb.AddRequest(name=name, prepare=prepare, text_only=text_only)
        upload = Upload(options, documents, encoding, FileFilter(include, exclude))
        report = on_progress or _ignore
        report(0.0, upload.results)
        attempts = self._routers.attempts(timeout)
        while request := upload.next_request():
            call = CorpusStub(self._routers.channel(attempts)).Add(
                request, timeout=attempts.timeout
            )
            try:
                for response in call:
                    if response.results or response.progress:
                        attempts.progressed()
                    report(*upload.receive(response))
                attempts = self._routers.attempts(timeout)
                attempts.progressed()
            except grpc.RpcError as error:
                time.sleep(attempts.failed(error, request))
            finally:
                call.cancel()
        return upload.results

    def search(
        self,
        name: str,
        query: str,
        *,
        top: int | None = None,
        selector: str | None = None,
        rerank: bool | None = None,
        timeout: float | None = None,
    ) -> builtins.list[Source]:
        """The passages that a question would be given, the best first."""
        request = _search_request(name, query, top, selector, rerank)
        return _sources(self._routers.call(lambda on: CorpusStub(on).Search, request, timeout))

    def prepare(
        self,
        name: str,
        *,
        only: str | Sequence[str] = (),
        on_progress: Callable[[float], object] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Computes what would otherwise be computed on first use.

        `only` names some of "vectors", "keys" and "kv". `on_progress` is called with the fraction
        that is done. If a router is lost, the next goes on, and counts from what was then left.
        """
        request, attempts = _prepare_request(name, only), self._routers.attempts(timeout)
        while True:
            stub = CorpusStub(self._routers.channel(attempts))
            call = stub.Prepare(request, timeout=attempts.timeout)
            try:
                for response in call:
                    attempts.progressed()
                    (on_progress or _ignore)(response.progress)
                return
            except grpc.RpcError as error:
                time.sleep(attempts.failed(error, request))
            finally:
                call.cancel()

    def status(self, name: str, *, timeout: float | None = None) -> CorpusStatus:
        """The corpus's default selector, and what is still pending."""
        request = pb.InspectRequest(name=name)
        response = self._routers.call(lambda on: CorpusStub(on).Inspect, request, timeout)
        return read_record(CorpusStatus, response)

    def list(self, *, timeout: float | None = None) -> builtins.list[CorpusInfo]:
        response = self._routers.call(lambda on: CorpusStub(on).List, pb.ListRequest(), timeout)
        return [read_record(CorpusInfo, corpus) for corpus in response.corpora]

    def documents(self, name: str, *, timeout: float | None = None) -> Iterator[DocumentInfo]:
        """Each document's id and size, in order of id."""
        request = pb.ListDocumentsRequest(name=name)
        while True:
            page = self._routers.call(lambda on: CorpusStub(on).ListDocuments, request, timeout)
            yield from (read_record(DocumentInfo, document) for document in page.documents)
            request.page_token = page.next_page_token
            if not request.page_token:
                return

    def export(self, name: str, *, timeout: float | None = None) -> Iterator[Document]:
        """Each document as it was added, in order of id."""
        request = pb.ExportRequest(name=name)
        while True:
            page = self._routers.call(lambda on: CorpusStub(on).Export, request, timeout)
            yield from (read_record(Document, document) for document in page.documents)
            request.page_token = page.next_page_token
            if not request.page_token:
                return

    def remove(
        self,
        name: str,
        ids: str | Sequence[str] | None = None,
        *,
        force: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Removes the documents with these `ids`, or without `ids` the whole corpus.

        `force` forgets a corpus whose store is gone, so that its name can be used again.
        """
        request = _remove_request(name, ids, force)
        self._routers.call(lambda on: CorpusStub(on).Remove, request, timeout)

    def merge(self, name: str, *, timeout: float | None = None) -> builtins.list[AddResult]:
        """Adds any newer copy of a corpus to the oldest. Returns what became of its documents."""
        request = pb.MergeRequest(name=name)
        return _merged(self._routers.call(lambda on: CorpusStub(on).Merge, request, timeout))


class AsyncCorpora:
    """`Corpora` for asyncio."""

    def __init__(self, routers: AsyncRouterPool) -> None:
        self._routers = routers

    async def add(
        self,
        name: str,
        documents: Addable | Iterable[Addable],
        *,
        encoding: str | None = None,
        include: Patterns = (),
        exclude: Patterns = (),
        prepare: bool = False,
        text_only: bool = False,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> builtins.list[AddResult]:
        options = pb.AddRequest(name=name, prepare=prepare, text_only=text_only)
        wanted = FileFilter(include, exclude)
        upload = await asyncio.to_thread(Upload, options, documents, encoding, wanted)
        report = on_progress or _ignore
        report(0.0, upload.results)
        attempts = self._routers.attempts(timeout)
        while request := upload.next_request():
            call = CorpusStub(self._routers.channel(attempts)).Add(
                request, timeout=attempts.timeout
            )
            try:
                async for response in call:
                    if response.results or response.progress:
                        attempts.progressed()
                    report(*upload.receive(response))
                attempts = self._routers.attempts(timeout)
                attempts.progressed()
            except grpc.RpcError as error:
                await asyncio.sleep(attempts.failed(error, request))
            finally:
                call.cancel()
        return upload.results

    async def search(
        self,
        name: str,
        query: str,
        *,
        top: int | None = None,
        selector: str | None = None,
        rerank: bool | None = None,
        timeout: float | None = None,
    ) -> builtins.list[Source]:
        request = _search_request(name, query, top, selector, rerank)
        return _sources(
            await self._routers.call(lambda on: CorpusStub(on).Search, request, timeout)
        )

    async def prepare(
        self,
        name: str,
        *,
        only: str | Sequence[str] = (),
        on_progress: Callable[[float], object] | None = None,
        timeout: float | None = None,
    ) -> None:
        request, attempts = _prepare_request(name, only), self._routers.attempts(timeout)
        while True:
            stub = CorpusStub(self._routers.channel(attempts))
            call = stub.Prepare(request, timeout=attempts.timeout)
            try:
                async for response in call:
                    attempts.progressed()
                    (on_progress or _ignore)(response.progress)
                return
            except grpc.RpcError as error:
                await asyncio.sleep(attempts.failed(error, request))
            finally:
                call.cancel()

    async def status(self, name: str, *, timeout: float | None = None) -> CorpusStatus:
        request = pb.InspectRequest(name=name)
        response = await self._routers.call(lambda on: CorpusStub(on).Inspect, request, timeout)
        return read_record(CorpusStatus, response)

    async def list(self, *, timeout: float | None = None) -> builtins.list[CorpusInfo]:
        found = await self._routers.call(lambda on: CorpusStub(on).List, pb.ListRequest(), timeout)
        return [read_record(CorpusInfo, corpus) for corpus in found.corpora]

    async def documents(
        self, name: str, *, timeout: float | None = None
    ) -> AsyncIterator[DocumentInfo]:
        request = pb.ListDocumentsRequest(name=name)
        while True:
            page = await self._routers.call(
                lambda on: CorpusStub(on).ListDocuments, request, timeout
            )
            for document in page.documents:
                yield read_record(DocumentInfo, document)
            request.page_token = page.next_page_token
            if not request.page_token:
                return

    async def export(self, name: str, *, timeout: float | None = None) -> AsyncIterator[Document]:
        request = pb.ExportRequest(name=name)
        while True:
            page = await self._routers.call(lambda on: CorpusStub(on).Export, request, timeout)
            for document in page.documents:
                yield read_record(Document, document)
            request.page_token = page.next_page_token
            if not request.page_token:
                return

    async def remove(
        self,
        name: str,
        ids: str | Sequence[str] | None = None,
        *,
        force: bool = False,
        timeout: float | None = None,
    ) -> None:
        request = _remove_request(name, ids, force)
        await self._routers.call(lambda on: CorpusStub(on).Remove, request, timeout)

    async def merge(self, name: str, *, timeout: float | None = None) -> builtins.list[AddResult]:
        request = pb.MergeRequest(name=name)
        return _merged(await self._routers.call(lambda on: CorpusStub(on).Merge, request, timeout))
