"""Which workers can serve one job's adapter."""

import kvrelay
from common.kv.handoff import with_adapter
from kvrelay.v1.store_pb2 import Handoff, Reuse
from router_svc.cluster.adapters import Adapter
from router_svc.cluster.member import Member
from router_svc.dispatch.retry import RestartError


class AdapterWorkers:
    """Without an adapter, that is all of them."""

    def __init__(self, adapter: Adapter | None) -> None:
        self._adapter = adapter
        self._failures: dict[str, str] = {}  # why a worker could not read it, by the worker's id

    def handoff(self, fingerprint: str, salt: bytes, reuse: Reuse | None = None) -> Handoff:
        source = self._adapter.source if self._adapter else None
        named = with_adapter(fingerprint, source)
        return Handoff(system_fingerprint=named, salt=salt, reuse=reuse, adapter=source)

    def among(self, workers: list[Member]) -> list[Member]:
        if not self._adapter:
            return workers
        return [own for own in workers if own.runs_adapters and own.status.id not in self._failures]

    def check(self, workers: list[Member]) -> None:
        """Raises if those that could have served it have all failed to read it."""
        causes = [cause for own in workers if (cause := self._failures.get(own.status.id))]
        if self._adapter and causes and not self.among(workers):
            name = self._adapter.name
            raise kvrelay.ServerError(f"no worker can load the adapter {name!r}: {causes[0]}")

    def pass_over(self, worker: Member, error: kvrelay.NotFoundError) -> kvrelay.Error:
        """What to raise now that this worker could not read it. Another may have it in memory."""
        if not self._adapter:
            return error
        self._failures[worker.status.id] = str(error)
        return RestartError(f"{worker.status.id} cannot load its adapter: {error}")
