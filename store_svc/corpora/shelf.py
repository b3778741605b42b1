"""The gRPC face of a store's corpora: DATA_DIR/corpora/TENANT/NAME.sqlite, both names in hex."""

import asyncio
import errno
import logging
import os
import shutil
import sqlite3
from collections.abc import Callable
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
from store_svc.corpora import owners_file
from store_svc.corpora.database import CorpusFile, NoCorpusError, transaction
from store_svc.corpora.selection import select
from store_svc.spill import Spill

log = logging.getLogger(__name__)

T = TypeVar("T")

_LEAST_ROOM_BYTES, _MOST_ROOM_BYTES = 4 << 20, 1 << 44
_DISK_ERRORS = (sqlite3.Error, OSError)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Shelf:
    def __init__(self, service: Service) -> None:
        self.data_folder: Path | None = None  # a store that could not lock one owns no corpus
        self.spill: Spill | None = None
        self._readers, self._writer = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._recorder = ThreadPoolExecutor(1)  # of owners, which must not wait for a long write
        service.add(add_ShelfServicer_to_server, self, pb.DESCRIPTOR, "Shelf")

    def _folder(self, tenant: str) -> Path:
        if self.data_folder is None:
            raise NoCorpusError
        return self.data_folder / "corpora" / tenant_digest(tenant)

    def _path(self, key: pb.CorpusKey) -> Path:
        """In hex, since some file systems ignore case."""
        return self._folder(key.tenant) / f"{key.name.encode().hex()}.sqlite"

    async def _run(
        self, threads: ThreadPoolExecutor, key: pb.CorpusKey, work: Callable[[], T]
    ) -> T:
        try:
            return await self._making_room(threads, work)
        except NoCorpusError:
            raise kvrelay.NotFoundError(f"there is no corpus {key.name!r}") from None
        except _DISK_ERRORS as error:
            log.error("%s: %s", self._path(key), reason := self._reason(error))
            raise kvrelay.ServerError(f"corpus {key.name!r}: {reason}") from None

    async def _on_owners_file(self, work: Callable[[Path], T]) -> T:
        if self.data_folder is None:
            raise kvrelay.ServerError("this store keeps no corpora")
        folder = self.data_folder / "corpora"
        try:
            return await self._making_room(self._recorder, partial(work, folder))
        except _DISK_ERRORS as error:
            log.error("%s: %s", folder / owners_file.FILE_NAME, reason := self._reason(error))
            raise kvrelay.ServerError(f"the record of owners: {reason}") from None

    async def _making_room(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        """On a full disk, the cache gives way."""
        room = _LEAST_ROOM_BYTES
        while True:
            try:
                return await asyncio.get_running_loop().run_in_executor(threads, work)
            except _DISK_ERRORS as error:
                may_help = self._is_full(error) and room < _MOST_ROOM_BYTES
                if not (may_help and self.spill and await self.spill.give_way(room)):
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
        if code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN) and self.data_folder:
            return shutil.disk_usage(self.data_folder).free < _LEAST_ROOM_BYTES
        return code == sqlite3.SQLITE_FULL

    async def _read(self, key: pb.CorpusKey, read: Callable[[CorpusFile], T]) -> T:
        def work() -> T:
            with transaction(self._path(key)) as corpus:
                return read(corpus)

        return await self._run(self._readers, key, work)

    @handler
    async def Find(self, request: pb.ShelfFindRequest, context: Context) -> pb.ShelfFindResponse:
        try:
            return pb.ShelfFindResponse(
                created=await self._read(request.corpus, CorpusFile.created)
            )
        except kvrelay.NotFoundError:
            return pb.ShelfFindResponse()
        except kvrelay.ServerError:  # whatever is asked of it next will say what is wrong
            return pb.ShelfFindResponse(created=0)

    @handler
    async def List(self, request: pb.ShelfListRequest, context: Context) -> pb.ShelfListResponse:
        corpora, paths = [], list[Path]()
        if self.data_folder:
            paths = await asyncio.to_thread(list, self._folder(request.tenant).glob("*.sqlite"))
        for path in paths:
            with suppress(ValueError, kvrelay.NotFoundError):  # it is not ours, or not yet made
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
            unchanged = await self._read(request.corpus, lambda own: own.unchanged(request.digests))
        return pb.ShelfCompareResponse(unchanged=unchanged)

    @handler
    async def Put(self, request: pb.ShelfPutRequest, context: Context) -> pb.ShelfPutResponse:
        if self.data_folder is None:
            raise kvrelay.ServerError(
                "this store keeps no corpora; give it a --data-dir of its own"
            )

        def put() -> list[str]:
            path = self._path(request.corpus)
            for folder in (path.parent.parent, path.parent):
                if not folder.is_dir():
                    folder.mkdir(0o700, parents=True)
                    _sync(folder.parent)
            with transaction(path, writes=True, creates=True) as corpus:
                return [document.id for document in request.documents if corpus.put(document)]

        return pb.ShelfPutResponse(replaced=await self._run(self._writer, request.corpus, put))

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
                _sync(path.parent)

        await self._run(self._writer, request.corpus, remove)
        return pb.ShelfRemoveResponse()

    @handler
    async def Select(
        self, request: pb.ShelfSelectRequest, context: Context
    ) -> pb.ShelfSelectResponse:
        sources = await self._read(request.corpus, lambda own: select(own, request))
        return pb.ShelfSelectResponse(sources=sources)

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
