"""Every call that makes the cluster work passes this gate, over gRPC or HTTP."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import kvrelay
from common.cluster.service import Service
from common.telemetry import scope
from router_svc.api.tenants import Tenants
from router_svc.models.models import Models
from router_svc.preprocess.caller import Caller


class RequestGate:
    def __init__(self, service: Service, tenants: Tenants, models: Models) -> None:
        self.tenants = tenants
        self._service, self._models = service, models
        # Each open call runs under a timeout that never expires, unless `close` makes it.
        self._timeouts: set[asyncio.Timeout] = set()

    @property
    def open_calls(self) -> int:
        return len(self._timeouts)

    @asynccontextmanager
    async def enter(
        self, authorization: str, timeout: float | None, *, resumes: bool = False
    ) -> AsyncIterator[Caller]:
        """Refuses a bad key, a stopping router or a full queue before any work is done.

        A call that `resumes` a reply is not refused for the queue. `timeout` is the client's own.
        """
        tenant = self.tenants.identify(authorization)
        if not self._service.accepts_requests:
            raise kvrelay.UnavailableError("this router is stopping; try another")
        if not resumes:
            self._models.check_queue(tenant.name)
        until_closed = asyncio.timeout(None)
        self._timeouts.add(until_closed)
        try:
            async with until_closed:
                with scope.changed(tenant=tenant.name):
                    yield Caller(tenant, None if timeout is None else time.monotonic() + timeout)
        except TimeoutError:
            if not until_closed.expired():
                raise
            raise kvrelay.UnavailableError("this router stopped before the reply ended") from None
        finally:
            self._timeouts.discard(until_closed)

    async def close(self) -> None:
        """Ends the calls that are left with an error, rather than with a broken connection."""
        for timeout in self._timeouts:
            timeout.reschedule(0)
        if self._timeouts:
            await asyncio.sleep(0.2)  # for the errors to be sent
