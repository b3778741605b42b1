"""A worker's LoRA adapters: it reads them off the step loop, and keeps a copy of the catalog."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import kvrelay
from common.cluster.adapter_paths import is_on_hub
from common.cluster.catalog import Catalog
from common.cluster.rpc import Context, handler
from common.cluster.service import Service
from common.engine.layers.adapters import Adapter
from common.model.adapters import AdapterError, open_adapter
from common.worker.adapter_cache import AdapterCache
from common.worker.adapter_files import find_adapter, too_large
from common.worker.loading import LoadedModel
from kvrelay.v1 import adapters_pb2 as pb
from kvrelay.v1.adapters_pb2_grpc import add_AdaptersServicer_to_server
from kvrelay.v1.cluster_pb2 import WorkerStatus

log = logging.getLogger(__name__)


class WorkerAdapters:
    def __init__(self, service: Service, budget: int, model: Callable[[], LoadedModel]) -> None:
        self._counters, self._model = service.counters, model
        self._cache = AdapterCache[Adapter](budget, service.counters)
        self._catalog = Catalog()
        self._reader = ThreadPoolExecutor(1, "adapters")
        service.add(add_AdaptersServicer_to_server, self, pb.DESCRIPTOR, "Adapters")

    @property
    def waiting(self) -> int:
        """How many requests have yet to get their adapter."""
        return self._cache.waiting

    @asynccontextmanager
    async def use(self, source: pb.AdapterSource) -> AsyncIterator[Adapter | None]:
        """None for the base model. Raises NotFoundError if this worker cannot get that content."""
        if not source.digest:
            yield None
            return
        async with self._cache.use(source.digest, partial(self._read_again, source)) as adapter:
            yield adapter

    async def _read_again(self, source: pb.AdapterSource) -> Adapter:
        try:
            return (await self._read(source))[1]
        except kvrelay.Error as error:
            log.warning("cannot load the adapter in %s: %s", source.path, error)
            raise kvrelay.NotFoundError(str(error)) from None

    async def _read(self, source: pb.AdapterSource) -> tuple[pb.AdapterSource, Adapter]:
        """Also returns the source, with its digest and commit."""
        if problem := self._problem():
            raise kvrelay.InvalidRequestError(problem, "lora_path")
        folder = await asyncio.to_thread(find_adapter, source, self._cache.budget)
        loop = asyncio.get_running_loop()
        digest, adapter = await loop.run_in_executor(
            self._reader, self._load, folder, source.digest
        )
        if adapter.nbytes > self._cache.budget:
            raise too_large(adapter.nbytes, self._cache.budget)
        self._counters["adapter_loads"] += 1
        commit = folder.name if is_on_hub(source) else ""
        found = pb.AdapterSource(
            path=source.path, revision=commit, within=source.within, digest=digest
        )
        return found, adapter

    def _load(self, folder: Path, digest: str) -> tuple[str, Adapter]:
        decoder = self._model().decoder
        no_memory: tuple[type[Exception], ...] = (MemoryError, *decoder.ops.out_of_memory)
        try:
            stored = open_adapter(folder)
            if digest not in ("", stored.digest):
                raise AdapterError("its files have changed since it was loaded; load it again")
            return stored.digest, decoder.adapters.load(stored)
        except AdapterError as error:
            raise kvrelay.InvalidRequestError(str(error), "lora_path") from None
        except no_memory:
            raise kvrelay.ServerError("out of memory; lower the memory for KV") from None

    def _problem(self) -> str:
        return self._model().decoder.adapters.problem

    @handler
    async def ReadAdapter(
        self, request: pb.ReadAdapterRequest, context: Context
    ) -> pb.ReadAdapterResponse:
        source, adapter = await self._read(request.source)
        self._cache.offer(source.digest, adapter)
        return pb.ReadAdapterResponse(source=source)

    @handler
    async def SyncCatalog(
        self, request: pb.SyncCatalogRequest, context: Context
    ) -> pb.SyncCatalogResponse:
        catalog = self._catalog
        if catalog.merge(request.entries):
            self._cache.retire(catalog.retired())
        is_equal = catalog.summary == request.summary
        return pb.SyncCatalogResponse(entries=() if is_equal else catalog.entries.values())

    def describe(self, status: WorkerStatus) -> None:
        own = status.adapter_cache
        own.problem, own.catalog = self._problem(), self._catalog.summary
        own.digests.extend(sorted(self._cache.residents))
        own.bytes_used, own.bytes_total = self._cache.used, self._cache.budget
