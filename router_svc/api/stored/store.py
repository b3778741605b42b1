"""Stores responses in this router and, if there is one, in Redis. Either copy will do."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from common.api.responses.ids import is_response_id
from kvrelay import UnavailableError
from router_svc.api.stored.memory import MemoryCopies
from router_svc.api.stored.record import StoredResponse, with_earlier
from router_svc.api.stored.redis_copies import RedisCopies

if TYPE_CHECKING:  # a router without Redis does not import redis-py
    from common.cluster.index import Index

_SWEEP_SECONDS = 60


class Found:
    """Some responses, and those that they go on from."""

    def __init__(
        self, responses: dict[str, StoredResponse], outage: UnavailableError | None = None
    ) -> None:
        self.responses, self._outage = responses, outage

    def get(self, response_id: str) -> StoredResponse | None:
        """Raises UnavailableError if it is not here, and Redis could not be asked for it."""
        response = self.responses.get(response_id)
        if response is None and self._outage and is_response_id(response_id):
            raise self._outage
        return response


class ResponseStore:
    def __init__(self, budget: int, index: "Index | None") -> None:
        """`budget` is --stored-responses-memory. With 0, nothing is stored or looked up."""
        self._memory = MemoryCopies(budget)
        self._redis = RedisCopies(index, self._memory.tenant_budget) if index and budget else None
        self._sweep: asyncio.TimerHandle | None = None

    async def load(self, tenant: str, ids: Sequence[str]) -> Found:
        """Loading a response counts as a use of it, and of those before it."""
        ids, outage = list(filter(is_response_id, dict.fromkeys(ids))), None
        own = partial(self._memory.get, tenant)
        found, fetched = with_earlier(ids, own), dict[str, StoredResponse]()
        gaps = {*ids, *(response.previous for response in found.values())} - {"", *found}
        # Redis is asked even if all are here, since another router may have deleted one.
        if ids and self._redis and (gaps or not self._redis.has_just_failed):
            try:
                listing = await self._redis.use(tenant, [*ids, *gaps])
                for response_id in listing.deleted:
                    self._memory.remove(tenant, response_id)
                if missing := [each for each in listing.kept if not own(each)]:
                    fetched = await self._redis.fetch(tenant, missing)
            except UnavailableError as error:
                outage = error
            found = with_earlier(ids, lambda each: fetched.get(each) or own(each))
        self._keep(tenant, found)
        return Found(found, outage)

    async def save(self, tenant: str, response: StoredResponse) -> None:
        """It never fails: a response that Redis did not take is still known to this router."""
        if response.size > self._memory.tenant_budget:
            return
        earlier = with_earlier([response.previous], partial(self._memory.get, tenant))
        self._keep(tenant, {response.id: response} | earlier)
        if self._redis and not self._redis.has_just_failed:
            with suppress(UnavailableError):
                listing = await self._redis.use(tenant, [response.id], [response])
                # Redis may have been down or emptied since the earlier turns.
                lost = [each for each in earlier.values() if each.id not in listing.kept]
                if lost and not listing.deleted:
                    await self._redis.use(tenant, [response.id], lost)

    async def delete(self, tenant: str, response_id: str) -> None:
        """Raises UnavailableError, and deletes nothing, if other routers cannot be told."""
        if self._redis:
            await self._redis.delete(tenant, response_id)
        self._memory.remove(tenant, response_id)

    def _keep(self, tenant: str, responses: dict[str, StoredResponse]) -> None:
        self._memory.use(tenant, responses.values())
        if self._sweep is None:
            self._sweep_later()

    def _sweep_later(self) -> None:
        """An idle router must forget too."""
        self._memory.remove_expired()
        later = asyncio.get_running_loop().call_later
        self._sweep = later(_SWEEP_SECONDS, self._sweep_later) if self._memory else None
