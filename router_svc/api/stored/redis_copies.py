"""The copies of stored responses that routers share. Redis may lose any of them at any time.

kvrelay:v1:responses:TENANT      hash of ID to the id before it, of ID:data to its record, and of
                                 `bytes` to the size of them all
kvrelay:v1:response-uses:TENANT  sorted set of ids, by their last use in microseconds
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, NamedTuple

from kvrelay import UnavailableError
from router_svc.api.stored.record import KEPT_SECONDS, OVERHEAD_BYTES, StoredResponse

if TYPE_CHECKING:  # a router without Redis does not import redis-py
    from common.cluster.index import Connection, Index

log = logging.getLogger(__name__)

_WAIT_SECONDS = 2.0
_REST_SECONDS = 5.0

# Writes records, marks some conversations as used, and keeps the tenant within its limits. An empty
# record marks a response as deleted, so that no router goes on using its own copy.
_UPDATE = """
local data, uses = KEYS[1], KEYS[2]
local seconds, budget, overhead, starts = ARGV[1], tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4])
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]

local function remove(id)
  redis.call('HINCRBY', data, 'bytes', -redis.call('HSTRLEN', data, id .. ':data') - overhead)
  redis.call('HDEL', data, id, id .. ':data')
  redis.call('ZREM', uses, id)
end

-- A full Redis may have evicted one key without the other.
if redis.call('EXISTS', data, uses) == 1 then redis.call('UNLINK', data, uses) end
for _, id in ipairs(redis.call('ZRANGEBYSCORE', uses, '-inf', now - seconds * 1e6)) do
  remove(id)
end

for at = 5 + starts, #ARGV, 3 do
  local id, previous, record = ARGV[at], ARGV[at + 1], ARGV[at + 2]
  if record == '' and redis.call('HEXISTS', data, id) == 1 then remove(id) end
  if redis.call('HEXISTS', data, id) == 0 then
    redis.call('HSET', data, id, previous, id .. ':data', record)
    redis.call('HINCRBY', data, 'bytes', #record + overhead)
    redis.call('ZADD', uses, now, id)
  end
end

-- An earlier turn counts as used later, so it outlasts the turns that need it.
local seen, kept, deleted = {}, {}, {}
for at = 5, 4 + starts do
  local id = ARGV[at]
  while not seen[id] and redis.call('HEXISTS', data, id) == 1 do
    seen[id], now = true, now + 1
    redis.call('ZADD', uses, now, id)
    table.insert(redis.call('HSTRLEN', data, id .. ':data') > 0 and kept or deleted, id)
    id = redis.call('HGET', data, id)
  end
end

while tonumber(redis.call('HGET', data, 'bytes') or 0) > budget do
  remove(redis.call('ZRANGE', uses, 0, 0)[1])
end
redis.call('EXPIRE', data, seconds)
redis.call('EXPIRE', uses, seconds)
return {kept, deleted}
"""


class Listing(NamedTuple):
    """What Redis knows of some responses and of those before them."""

    kept: set[str]
    deleted: set[str]


class RedisCopies:
    """Each call raises UnavailableError if Redis fails, or is slow."""

    def __init__(self, index: "Index", tenant_budget: int) -> None:
        self._tenant_budget = tenant_budget
        self._index, self._errors = index, index.reader().errors
        # A burst of requests would otherwise use up the client's connections.
        self._calls = asyncio.Semaphore(8)
        self._failed_at = -math.inf

    @property
    def has_just_failed(self) -> bool:
        """If so, a request that can do without Redis should not wait for it."""
        return time.monotonic() - self._failed_at < _REST_SECONDS

    async def use(
        self, tenant: str, ids: Sequence[str], adding: Sequence[StoredResponse] = ()
    ) -> Listing:
        records: list[str | bytes] = []
        for response in adding:
            records += (response.id, response.previous, response.to_bytes())
        return await self._update(tenant, ids, records)

    async def delete(self, tenant: str, response_id: str) -> None:
        await self._update(tenant, (), (response_id, "", ""))

    async def fetch(self, tenant: str, ids: Sequence[str]) -> dict[str, StoredResponse]:
        async with self._connection() as index:
            fields = [f"{response_id}:data" for response_id in ids]
            records = await index.redis.hmget(index.key("responses", tenant), fields)
        found = map(StoredResponse.from_bytes, ids, (record or b"" for record in records))
        return {response.id: response for response in found if response}

    async def _update(
        self, tenant: str, ids: Sequence[str], records: Sequence[str | bytes]
    ) -> Listing:
        arguments = [KEPT_SECONDS, self._tenant_budget, OVERHEAD_BYTES, len(ids), *ids, *records]
        async with self._connection() as index:
            keys = [index.key(kind, tenant) for kind in ("responses", "response-uses")]
            lists = await index.redis.register_script(_UPDATE)(keys, arguments)
        return Listing(*({each.decode() for each in found} for found in lists))

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator["Connection"]:
        try:
            async with asyncio.timeout(_WAIT_SECONDS), self._calls:
                yield await self._index.connect()
        except self._errors as error:  # a TimeoutError is an OSError, which is among them
            if not self.has_just_failed:
                log.warning("cannot share stored responses through Redis: %r", error)
            self._failed_at = time.monotonic()
            problem = "Redis, through which routers share stored responses, is unusable; try again"
            raise UnavailableError(problem) from None
