"""Starts a store: its blocks, its corpora, and the data folder that they share."""

import asyncio
import logging
import os
from contextlib import ExitStack
from pathlib import Path

from common.cluster.service import Service
from common.cluster.settings import ServiceSettings, StoreSettings
from common.machine.allocator import commit_memory, keep_freed_memory
from common.machine.errors import StartupError
from common.machine.folders import UnwritableFolderError, data_folder, lock_data_folder
from common.machine.limits import memory_budget
from common.machine.sizes import format_size, size_or_auto
from store_svc.corpora.corpus_store import CorpusStore
from store_svc.disk.offload import DiskOffload
from store_svc.kv_store import KVStore

log = logging.getLogger(__name__)

_MIN_SAVE_SECONDS = 4.0


def _open_data_folder(
    folder: Path, disk_bytes: int | None, blocks: KVStore, corpora: CorpusStore, locks: ExitStack
) -> None:
    """Locks the folder, and gives it to the disk tier and the corpora as far as it can be used."""
    try:
        locks.enter_context(lock_data_folder(folder))
    except UnwritableFolderError as error:
        if os.access(folder, os.R_OK):
            corpora.use_folder(folder)
        blocks.problem = f"{error}; KV is kept only in memory until it is restarted"
        log.warning("%s", blocks.problem)
    except StartupError as error:
        if disk_bytes != 0:
            raise
        log.warning("this store keeps no corpora: %s", error)
    else:
        if disk_bytes != 0:
            blocks.disk = DiskOffload(blocks.cache, folder, disk_bytes)
        corpora.use_folder(folder, blocks.disk.free_space if blocks.disk else None)


async def run(settings: ServiceSettings, store_settings: StoreSettings) -> None:
    keep_freed_memory()
    budget = memory_budget(store_settings.store_memory, "--store-memory")
    disk_bytes = size_or_auto(store_settings.store_disk, "--store-disk")
    service = Service("store", settings)
    blocks, corpora = KVStore(service, budget), CorpusStore(service)
    with ExitStack() as locks:  # outlives the service, since blocks are saved after it has stopped
        async with service:
            folder = data_folder(store_settings.data_dir)
            _open_data_folder(folder, disk_bytes, blocks, corpora, locks)
            await asyncio.to_thread(commit_memory, blocks.cache.arena.prefault_chunks())
            log.info("%s of memory for KV", format_size(budget))
            if blocks.disk:
                await blocks.disk.wait_for_scan()
            await service.serve(blocks)
            blocks.sharing.withdrawn.set()  # or the server would wait for workers' open streams
        if blocks.disk:
            await blocks.disk.save(max(settings.drain_seconds, _MIN_SAVE_SECONDS))
