"""Serves `Shelf`, a store's corpora: DATA_DIR/corpora/TENANT/NAME.sqlite, both names in hex."""

import asyncio
import errno
import logging
import os
import shutil
import sqlite3
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import kvrelay
from common.cluster.rpc import Context, handler
from common.cluster.service import Service
from common.cluster.tenant_digest import tenant_digest
from kvrelay.v1 import shelf_pb2 as pb
from kvrelay.v1.corpus_pb2 import CorpusInfo
from kvrelay.v1.shelf_pb2_grpc import add_ShelfServicer_to_server
from store_svc.corpora import owners_file, schema
from store_svc.corpora.database import CorpusFile, NoCorpusError, transaction
from store_svc.corpora.selection import select

log = logging.getLogger(__name__)

T = TypeVar("T")
# Frees about this many bytes of the disk, and returns False if there was nothing left to free.
FreeSpace = Callable[[int], Awaitable[bool]]

_MIN_ROOM_BYTES, _MAX_ROOM_BYTES = 4 << 20, 1 << 44
_DISK_ERRORS = (sqlite3.Error, OSError)


def _fsync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class CorpusStore:
    """Keeps no corpus until it is given a folder. Each call opens its file anew, on a thread."""

    def __init__(self, service: Service) -> None:
        self._data_folder: Path | None = None
        self._free_space: FreeSpace | None = None
        self._readers, self._writer = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        # A search may read a whole large corpus, and finding another must not wait for that.
        self._scanners = ThreadPoolExecutor(2)
        # The record of owners has its own thread, so that it never waits for a long write.
        self._owners_thread = ThreadPoolExecutor(1)
        service.add(add_ShelfServicer_to_server, self, pb.DESCRIPTOR, "Shelf")

    def use_folder(self, data_folder: Path, free_space: FreeSpace | None = None) -> None:
        """When the disk is full, a call is tried again for as long as `free_space` can help."""
        self._data_folder, self._free_space = data_folder, free_space

    def _tenant_folder(self, tenant: str) -> Path:
        if self._data_folder is None:
            raise NoCorpusError
        return self._data_folder / "corpora" / tenant_digest(tenant)

    def _path(self, key: pb.CorpusKey) -> Path:
        """The name is in hex, since some file systems ignore case."""
        return self._tenant_folder(key.tenant) / f"{key.name.encode().hex()}.sqlite"

    async def _run(
        self, threads: ThreadPoolExecutor, key: pb.CorpusKey, work: Callable[[], T]
    ) -> T:
        try:
            return await self._run_freeing_space(threads, work)
        except NoCorpusError:
            raise kvrelay.NotFoundError(f"there is no corpus {key.name!r}") from None
        except _DISK_ERRORS as error:
            log.error("%s: %s", self._path(key), reason := self._reason(error))
            raise kvrelay.ServerError(f"corpus {key.name!r}: {reason}") from None

    async def _on_owners_file(self, work: Callable[[Path], T]) -> T:
        if self._data_folder is None:
            raise kvrelay.ServerError("this store keeps no corpora")
        folder = self._data_folder / "corpora"
        try:
            return await self._run_freeing_space(self._owners_thread, partial(work, folder))
        except _DISK_ERRORS as error:
            log.error("%s: %s", folder / owners_file.FILE_NAME, reason := self._reason(error))
            raise kvrelay.ServerError(f"the record of owners: {reason}") from None

    async def _run_freeing_space(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        """Runs `work`. On a full disk, frees twice as much before each new attempt."""
        room = _MIN_ROOM_BYTES
        while True:
            try:
                return await asyncio.get_running_loop().run_in_executor(threads, work)
            except _DISK_ERRORS as error:
                may_help = self._is_full(error) and room < _MAX_ROOM_BYTES
                if not (may_help and self._free_space and await self._free_space(room)):
                    raise
                room *= 2

    def _reason(self, error: Exception) -> str:
        if self._is_full(error):
            return "its store's disk is full, with no cache left to drop; make room"
        return getattr(error, "strerror", None) or str(error)

    def _is_full(self, error: Exception) -> bool:
        if isinstance(error, OSError):
            return error.errno in (errno.ENOSPC, errno.EDQUOT)
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN) and self._data_folder:
            return shutil.disk_usage(self._data_folder).free < _MIN_ROOM_BYTES
        return code == sqlite3.SQLITE_FULL

    async def _read(
        self, key: pb.CorpusKey, read: Callable[[CorpusFile], T], *, scans: bool = False
    ) -> T:
        def work() -> T:
            with transaction(self._path(key)) as corpus:
                return read(corpus)

        return await self._run(self._scanners if scans else self._readers, key, work)

    @handler
    async def Find(self, request: pb.ShelfFindRequest, context: Context) -> pb.ShelfFindResponse:
        found = pb.ShelfFindResponse(format=schema.VERSION)
        try:
            found.created, found.embedding_model = await self._read(
                request.corpus, lambda corpus: (corpus.created(), corpus.embedding_model())
            )
        except kvrelay.NotFoundError:
            pass
        except kvrelay.ServerError:  # it is damaged, and the next call for it will say how
            found.created = 0
        return found

    @handler
    async def List(self, request: pb.ShelfListRequest, context: Context) -> pb.ShelfListResponse:
        corpora, paths = [], list[Path]()
        if self._data_folder:
            paths = await asyncio.to_thread(
                list, self._tenant_folder(request.tenant).glob("*.sqlite")
            )
        for path in paths:
            with suppress(ValueError, kvrelay.NotFoundError):  # a stray or unfinished file
                key = pb.CorpusKey(tenant=request.tenant, name=bytes.fromhex(path.stem).decode())
                try:
                    documents, tokens = await self._read(key, CorpusFile.size)
                    corpora.append(CorpusInfo(name=key.name, documents=documents, tokens=tokens))
                except kvrelay.ServerError as error:
                    corpora.append(CorpusInfo(name=key.name, problem=str(error)))
        return pb.ShelfListResponse(corpora=corpora)

    @handler
    async def Compare(
        self, request: pb.ShelfCompareRequest, context: Context
    ) -> pb.ShelfCompareResponse:
        unchanged = []
        with suppress(kvrelay.NotFoundError):
            compare = partial(CorpusFile.unchanged, digests=request.digests)
            unchanged = await self._read(request.corpus, compare)
        return pb.ShelfCompareResponse(unchanged=unchanged)

    @handler
    async def Put(self, request: pb.ShelfPutRequest, context: Context) -> pb.ShelfPutResponse:
        if self._data_folder is None:
            raise kvrelay.ServerError(
                "this store keeps no corpora; give it a --data-dir of its own"
            )

        def put() -> pb.ShelfPutResponse:
            path = self._path(request.corpus)
            for folder in (path.parent.parent, path.parent):
                if not folder.is_dir():
                    folder.mkdir(0o700, parents=True)
                    _fsync_folder(folder.parent)
            with transaction(path, writes=True, creates=True) as corpus:
                model = request.embedding_model
                outcomes = {own.id: corpus.put(own, model) for own in request.documents}
            return pb.ShelfPutResponse(
                replaced=[name for name in outcomes if outcomes[name] == "replaced"],
                unchanged=[name for name in outcomes if outcomes[name] == "unchanged"],
            )

        return await self._run(self._writer, request.corpus, put)

    @handler
    async def Read(self, request: pb.ShelfReadRequest, context: Context) -> pb.ShelfReadResponse:
        read = partial(CorpusFile.read, after=request.after, with_text=request.with_text)
        return await self._read(request.corpus, read)

    @handler
    async def Remove(
        self, request: pb.ShelfRemoveRequest, context: Context
    ) -> pb.ShelfRemoveResponse:
        def remove() -> None:
            path = self._path(request.corpus)
            if request.ids:
                with transaction(path, writes=True) as corpus:
                    corpus.remove(request.ids)
            else:
                path.unlink(missing_ok=True)
                Path(f"{path}-journal").unlink(missing_ok=True)
                _fsync_folder(path.parent)

        await self._run(self._writer, request.corpus, remove)
        return pb.ShelfRemoveResponse()

    @handler
    async def Select(
        self, request: pb.ShelfSelectRequest, context: Context
    ) -> pb.ShelfSelectResponse:
        return await self._read(request.corpus, partial(select, request=request), scans=True)

    @handler
    async def ListPending(
        self, request: pb.ShelfListPendingRequest, context: Context
    ) -> pb.ShelfListPendingResponse:
        page = await self._read(request.corpus, lambda own: own.prepared.list_pending(request))
        return pb.ShelfListPendingResponse(passages=page)

    @handler
    async def CountPending(
        self, request: pb.ShelfCountPendingRequest, context: Context
    ) -> pb.ShelfCountPendingResponse:
        def count(corpus: CorpusFile) -> pb.ShelfCountPendingResponse:
            pending = map(corpus.prepared.count_pending, request.spaces)
            return pb.ShelfCountPendingResponse(passages=corpus.passage_count(), pending=pending)

        return await self._read(request.corpus, count, scans=True)

    @handler
    async def Keep(self, request: pb.ShelfKeepRequest, context: Context) -> pb.ShelfKeepResponse:
        def keep() -> None:
            with transaction(self._path(request.corpus), writes=True) as corpus:
                corpus.prepared.keep(request)
                if request.embedding_model:
                    corpus.set_embedding_model(request.embedding_model)

        await self._run(self._writer, request.corpus, keep)
        return pb.ShelfKeepResponse()

    @handler
    async def ListOwners(
        self, request: pb.ShelfListOwnersRequest, context: Context
    ) -> pb.ShelfListOwnersResponse:
        return await self._on_owners_file(lambda folder: owners_file.list_owners(folder, request))

    @handler
    async def RecordOwners(
        self, request: pb.ShelfRecordOwnersRequest, context: Context
    ) -> pb.ShelfRecordOwnersResponse:
        await self._on_owners_file(lambda folder: owners_file.record_owners(folder, request.owners))
        return pb.ShelfRecordOwnersResponse()
