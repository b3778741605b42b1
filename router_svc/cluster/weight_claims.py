"""Tells a model's workers which versions of its weights this router needs."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import grpc

from common.cluster.weight_updates import binds
from kvrelay.v1.cluster_pb2 import WeightsSource, WeightsUpdate
from kvrelay.v1.weights_pb2 import FollowWeightsRequest
from router_svc.cluster.member import Member
from router_svc.cluster.pool import Pool

_RETRY_SECONDS = 0.5


class WeightClaims:
    """The claims belong to one open call to each worker, so they end with this router.

    A worker that joins later learns of the last update in the same way.
    """

    def __init__(self, pool: Pool, router_id: str) -> None:
        self._pool, self._router_id = pool, router_id
        self._needs = FollowWeightsRequest(router=router_id)
        self._changed = asyncio.Event()  # is set, and replaced, when the needs change

    def set(self, update: WeightsUpdate | None, in_use: Sequence[WeightsSource]) -> None:
        needs = FollowWeightsRequest(router=self._router_id, update=update, in_use=in_use)
        if needs != self._needs:
            self._needs, changed, self._changed = needs, self._changed, asyncio.Event()
            changed.set()

    async def follow(self) -> None:
        """Keeps a call open to each worker that is alive, until it is cancelled."""
        calls: dict[Member, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                workers = {
                    worker
                    for worker in self._pool.workers()
                    if worker.status.HasField("weights_state") and not worker.is_lost
                }
                for worker, call in list(calls.items()):
                    if call.done() or worker not in workers:
                        calls.pop(worker).cancel()
                for worker in workers - calls.keys():
                    calls[worker] = tasks.create_task(self._tell(worker))
                await self._pool.cluster.wait_for_change(_RETRY_SECONDS)

    async def _tell(self, worker: Member) -> None:
        call, task = worker.weights.FollowWeights(), asyncio.current_task()

        def stop(_: object) -> None:
            assert task
            task.cancel()

        call.add_done_callback(stop)
        try:
            with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                while True:
                    changed = self._changed
                    await call.write(self._needs_of(worker))
                    await changed.wait()
        finally:
            call.cancel()

    def _needs_of(self, worker: Member) -> FollowWeightsRequest:
        """A worker that was deployed with other weights is not made to load ours."""
        needs = self._needs
        if not worker.started_on or binds(needs.update, worker.started_on):
            return needs
        update = needs.update if needs.HasField("update") else None
        return FollowWeightsRequest(router=needs.router, update=update)
