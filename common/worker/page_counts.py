"""What a worker's pages are being used for."""

from collections.abc import Iterable

from common.engine.client import Job
from common.engine.core.page_pool import Pool
from common.kv.blocks import BLOCK_TOKENS
from kvrelay.v1.cluster_pb2 import PageCounts


def count_pages(pool: Pool, jobs: Iterable[Job]) -> PageCounts:
    """The engine's thread goes on meanwhile, so each count is kept within those around it."""
    pinned = pool.pinned
    used = max(pool.used, pinned)
    awaited = (len(job.pages) - job.computed // BLOCK_TOKENS for job in jobs if not job.loaded)
    reserved = min(pinned, sum(max(0, pages) for pages in awaited))
    return PageCounts(
        total=pool.size,
        in_use=pinned - reserved,
        reserved=reserved,
        cached=used - pinned,
        free=pool.size - used,
        peak=max(pool.peak, pinned),
    )
