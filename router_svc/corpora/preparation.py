"""Computes what a corpus's passages still lack, and has their store keep it.

An add, a first use and `prepare` all come here. Each passage's result is a function of its text,
and is kept as soon as its batch is done. So it never matters who computed it, or when.
"""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from functools import partial
from typing import Protocol
from weakref import WeakValueDictionary

from kvrelay.v1 import shelf_pb2 as pb
from router_svc.cluster.calls import call_store
from router_svc.cluster.member import Member
from router_svc.dispatch.interleaving import interleave
from router_svc.preprocess.tenant_limits import TenantSemaphore

Batch = Sequence[pb.PendingPassage]

# This work does not pass through the queue of requests, so it has a limit of its own.
_RUNS_PER_TENANT = 4


class Work(Protocol):
    """Computes one kind of thing for passages."""

    @property
    def space(self) -> pb.Space: ...

    @property
    def batches_at_once(self) -> int: ...

    def batches(self, passages: Batch) -> list[Batch]:
        """It may block."""

    async def compute(self, batch: Batch, owner: Member) -> list[pb.ShelfKeepRequest]:
        """What the store is to keep, in this order."""


def prepared(passage: pb.PendingPassage, data: bytes = b"") -> pb.PreparedPassage:
    digest = hashlib.sha256(passage.text.encode()).digest()
    return pb.PreparedPassage(number=passage.number, text_digest=digest, data=data)


class Preparation:
    def __init__(self) -> None:
        # A question's few passages have slots of their own, so they never wait for a whole corpus.
        self._long_runs, self._short_runs = (TenantSemaphore(_RUNS_PER_TENANT) for _ in range(2))
        self._turns: WeakValueDictionary[tuple[str, ...], asyncio.Lock] = WeakValueDictionary()

    async def run(
        self,
        work: Work,
        key: pb.CorpusKey,
        owner: Member,
        *,
        documents: Sequence[str] = (),
        numbers: Sequence[int] = (),
    ) -> AsyncGenerator[Batch, None]:
        """Yields each batch once it is kept. By default it is of all the corpus's passages."""
        request = pb.ShelfListPendingRequest(
            corpus=key, space=work.space, documents=documents, numbers=numbers
        )
        slot = (self._short_runs if numbers else self._long_runs).of(key.tenant)
        # Runs on one corpus take turns at its pages, or each would compute the same passages.
        turn: AbstractAsyncContextManager[object] = nullcontext()
        if not numbers:
            turn = self._turns.setdefault((key.tenant, key.name, work.space.kind), asyncio.Lock())
        while True:
            async with turn:
                page = (await call_store(owner, owner.corpus_store.ListPending, request)).passages
                if not page:
                    return
                async with slot, aclosing(_run_page(work, key, owner, page)) as batches:
                    async for batch in batches:
                        yield batch
            request.after = page[-1].number

    async def finish(
        self, work: Work, key: pb.CorpusKey, owner: Member, numbers: Sequence[int] = ()
    ) -> None:
        async with aclosing(self.run(work, key, owner, numbers=numbers)) as batches:
            async for _ in batches:
                pass


async def _run_page(
    work: Work, key: pb.CorpusKey, owner: Member, page: Batch
) -> AsyncGenerator[Batch, None]:
    async def run_batch(batch: Batch) -> AsyncGenerator[Batch, None]:
        for request in await work.compute(batch, owner):
            request.corpus.CopyFrom(key)
            await call_store(owner, owner.corpus_store.Keep, request)
        yield batch

    parts = [partial(run_batch, batch) for batch in await asyncio.to_thread(work.batches, page)]
    async with aclosing(interleave(parts, work.batches_at_once)) as batches:
        async for batch in batches:
            yield batch
