"""Sends a job's windows and snapshots to a store."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from common.engine.client import Job
from common.engine.core.tail_pages import TailGroup
from common.kv.client import StoreError
from common.kv.frames import MAX_PLACED_BYTES
from common.kv.tails import needed, tail_names
from common.worker.transfers import Route, tail_route
from common.worker.worker import Worker
from kvrelay.v1.store_pb2 import Handoff


async def push_last(
    worker: Worker, job: Job, page_generation: int, handoff: Handoff, first: int
) -> None:
    """Pushes what decode needs to go on from a finished fill, but no block before `first`."""

    @contextmanager
    def held(group: int) -> Iterator[Sequence[int]]:
        with job.locked_pages(page_generation):
            yield job.tails[group - 1].needed_pages()

    for group in worker.engine.scheduler.tails.groups:
        blocks = needed(len(job.hashes), group.reach)
        if lacking := range(max(first - blocks.start, 0), len(blocks)):
            route = tail_route(job, handoff, group.number, blocks)
            await worker.transfers.push_whole(route, lacking, partial(held, group.number))


async def push_kept(
    worker: Worker, job: Job, address: str, blocks: range, *, but_last: bool = False
) -> None:
    """Pushes those of these blocks that are worth keeping, and are still cached.

    It may outlive the job. `but_last` leaves out those that `push_last` sends.
    """
    engine = worker.engine
    for group, (layout, _) in zip(engine.scheduler.tails.groups, engine.decoder.tails, strict=True):
        sent = needed(len(job.hashes), group.reach) if but_last else ()
        kept = (block for block in blocks if block not in sent and group.keeps(job, block))
        names = tail_names(job.hashes, group.number, kept)
        # A push is all or nothing, and its pages are pinned meanwhile, so each is kept small.
        most = max(1, MAX_PLACED_BYTES // layout.block_bytes)
        for first in range(0, len(names), most):
            try:
                await _push_cached(worker, group, address, names[first : first + most])
            except StoreError:  # a later request will compute them again
                worker.service.counters["publish_failures"] += 1
                return


async def _push_cached(worker: Worker, group: TailGroup, address: str, names: list[bytes]) -> None:
    async with worker.engine.pinned_tail(group, names) as found:
        if found:
            route, held = Route(address, "", [*found], group.number), nullcontext([*found.values()])
            await worker.transfers.push_whole(route, range(len(found)), lambda: held)
