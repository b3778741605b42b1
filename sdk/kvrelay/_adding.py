"""The part of adding documents that needs no network, shared by both clients."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from kvrelay._document_files import MAX_TEXT_BYTES, Entry, check_encoding, read_fields, read_path
from kvrelay._file_filter import FileFilter
from kvrelay._types import AddResult, Document
from kvrelay.v1 import corpus_pb2 as pb

Addable: TypeAlias = str | os.PathLike[str] | Document | Mapping[str, Any]
OnProgress: TypeAlias = Callable[[float, list[AddResult]], object]

_CALL_DOCUMENTS, _CALL_CHARACTERS = 1000, 1 << 20
_MAX_ID_CHARACTERS = 1 << 16  # only to bound a request; the router's limit is lower


def _entries(
    documents: Addable | Iterable[Addable], encoding: str | None, wanted: FileFilter
) -> Iterator[Entry]:
    is_one = isinstance(documents, str | os.PathLike | Document | Mapping)
    for number, document in enumerate([documents] if is_one else documents, 1):  # type: ignore[arg-type]
        if isinstance(document, str | os.PathLike):
            yield from read_path(document, encoding, wanted)
        else:
            fields = vars(document) if isinstance(document, Document) else document
            yield read_fields(fields, f"document {number}")


class Upload:
    """Cuts documents into requests, and collects their results.

    A request has only documents without a result, so after a broken call the next one goes on.
    """

    def __init__(
        self,
        options: pb.AddRequest,
        documents: Addable | Iterable[Addable],
        encoding: str | None,
        wanted: FileFilter,
    ) -> None:
        """`options` has all that each request has besides its documents."""
        check_encoding(encoding)
        self._options, self._entries = options, list(_entries(documents, encoding, wanted))
        self._results: dict[int, AddResult] = {}
        self._waiting: dict[int, None] = {}  # an ordered set of indices
        self._sent: list[int] = []
        seen: dict[str, Entry] = {}
        for index, entry in enumerate(self._entries):
            if entry.outcome:
                self._set_result(index, entry.outcome, entry.detail)
            elif len(entry.text.encode()) > MAX_TEXT_BYTES or len(entry.id) > _MAX_ID_CHARACTERS:
                self._set_result(
                    index, "failed", f"it is too long; the most is {MAX_TEXT_BYTES >> 20} MiB"
                )
            elif (first := seen.setdefault(entry.id, entry)) is entry:
                self._waiting[index] = None
            elif first.text == entry.text:
                self._set_result(index, "skipped", "it was given twice")
            else:
                self._set_result(index, "failed", "an earlier document has the same id")
        self._size_total = self._size(self._waiting)
        self._size_done = self._size_sent = 0

    @property
    def results(self) -> list[AddResult]:
        return [self._results[index] for index in sorted(self._results)]

    def next_request(self) -> pb.AddRequest | None:
        self._sent, self._size_sent = [], 0
        for index in self._waiting:
            size = self._size([index])
            is_full = (
                len(self._sent) == _CALL_DOCUMENTS or self._size_sent + size > _CALL_CHARACTERS
            )
            if self._sent and is_full:
                break
            self._sent.append(index)
            self._size_sent += size
        self._size_done = self._size_total - self._size(self._waiting)
        entries = (self._entries[index] for index in self._sent)
        documents = [pb.Document(id=entry.id, text=entry.text) for entry in entries]
        request = pb.AddRequest(documents=documents)
        request.MergeFrom(self._options)
        return request if documents else None

    def receive(self, response: pb.AddResponse) -> tuple[float, list[AddResult]]:
        """The fraction of all documents that is done, and this response's results."""
        results = []
        for result in response.results:
            del self._waiting[index := self._sent[result.index]]
            detail = result.detail or self._entries[index].detail
            results.append(self._set_result(index, result.outcome, detail))
        return (self._size_done + response.progress * self._size_sent) / self._size_total, results

    def _set_result(self, index: int, outcome: str, detail: str) -> AddResult:
        result = AddResult(id=self._entries[index].id, outcome=outcome, detail=detail or None)
        self._results[index] = result
        return result

    def _size(self, indices: Iterable[int]) -> int:
        return sum(
            len(self._entries[index].id) + len(self._entries[index].text) for index in indices
        )
