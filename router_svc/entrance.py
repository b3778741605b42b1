"""Every call that makes the cluster work comes in here, over gRPC or HTTP."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import kvrelay
from common.cluster.service import Service
from common.telemetry import scope
from router_svc.admission import Admission
from router_svc.tenants import Tenant, Tenants


@dataclass(frozen=True)
class Caller:
    tenant: Tenant
    deadline: float | None = None  # on the monotonic clock


class Entrance:
    def __init__(self, service: Service, tenants: Tenants, admission: Admission) -> None:
        self._service, self._tenants, self._admission = service, tenants, admission
        self.calls: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def enter(
        self, authorization: str, timeout: float | None, *, resumes: bool = False
    ) -> AsyncIterator[Caller]:
        """Refuses before any work is done, so that refusing costs little."""
        tenant = self._tenants.identify(authorization)
        if not self._service.accepts_requests:
            raise kvrelay.UnavailableError("this router is stopping; try another")
        if not resumes:
            self._admission.check(tenant.name)
        call = asyncio.timeout(None)
        self.calls.add(call)
        try:
            async with call:
                with scope.changed(tenant=tenant.name):
                    yield Caller(tenant, None if timeout is None else time.monotonic() + timeout)
        except TimeoutError:
            if not call.expired():
                raise
            raise kvrelay.UnavailableError("this router stopped before the reply ended") from None
        finally:
            self.calls.discard(call)

    async def close(self) -> None:
        """Ends the calls that are left with an error, rather than with a broken connection."""
        for call in self.calls:
            call.reschedule(0)
        if self.calls:
            await asyncio.sleep(0.2)
