"""The Redis index. It holds only what can be rebuilt: each process's keys expire with it.

kvrelay:v1:workers        set of process ids
kvrelay:v1:worker:ID      hash of its role, address and load; of a router, also its whole status
kvrelay:v1:blocks:ID      set of the block hashes that it has
kvrelay:v1:requests:ID    hash of a store's held requests to their layers committed

`kvrelay` is --redis-prefix. In a Redis Cluster it is in braces, which puts all keys in one slot.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError, ResponseError

from common.cluster.settings import DEFAULT_REDIS_PREFIX
from common.machine.errors import StartupError
from kvrelay.v1.cluster_pb2 import WorkerStatus

EXPIRY_SECONDS = 15
_SILENT_SECONDS = 6
REDIS_ERRORS = (RedisError, RedisClusterException, OSError)

# A process evicts a chain of blocks from its end, so a binary search finds the prefix that it has.
# The answer only guides placement: the process itself decides what a request reuses.
_PREFIX_LENGTHS = """
local size, lengths = tonumber(ARGV[2]), {}
for index, key in ipairs(KEYS) do
  local low, high, probe = 0, #ARGV[1] / size, 1
  while low < high do
    local hash = string.sub(ARGV[1], (probe - 1) * size + 1, probe * size)
    if redis.call('SISMEMBER', key, hash) == 1 then low = probe else high = probe - 1 end
    probe = math.ceil((low + high) / 2)
  end
  lengths[index] = low
end
return lengths
"""


@dataclass(frozen=True)
class Connection:
    """A client, and the names that the keys have in its Redis."""

    redis: Any  # a Redis or a RedisCluster, whose commands are the same
    prefix: str

    @property
    def workers(self) -> str:
        return f"{self.prefix}:v1:workers"

    def key(self, kind: str, worker_id: str) -> str:
        return f"{self.prefix}:v1:{kind}:{worker_id}"


def _client_options() -> dict[str, Any]:
    """No call waits long or retries, since every caller can do without the answer."""
    retry = Retry(NoBackoff(), 0)
    return {"socket_timeout": 1, "socket_connect_timeout": 1, "retry": retry, "protocol": 2}


class Index:
    def __init__(self, url: str, prefix: str = DEFAULT_REDIS_PREFIX) -> None:
        self._url, self._prefix = url, prefix
        self._connection: Connection | None = None
        try:
            self._server: Redis = Redis.from_url(url, **_client_options())
            # An unknown option in the URL would otherwise show only at the first call.
            self._server.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError):
            raise StartupError(
                "--redis-url should be redis://HOST:PORT, rediss://HOST:PORT, unix://PATH or none, "
                "with only redis-py's options after a `?`"
            ) from None

    async def connect(self) -> Connection:
        if self._connection is None:
            is_cluster = await self._is_cluster()
            # Another caller may have connected meanwhile.
            self._connection = self._connection or self._new_connection(is_cluster)
        return self._connection

    async def _is_cluster(self) -> bool:
        try:
            return bool((await self._server.info("cluster")).get("cluster_enabled"))
        except ResponseError:  # proxies and narrow ACLs have no INFO
            return False

    def _new_connection(self, is_cluster: bool) -> Connection:
        if not is_cluster:
            return Connection(self._server, self._prefix)
        options = _client_options() | {"require_full_coverage": False}  # we use only one slot
        try:
            cluster = RedisCluster.from_url(self._url, **options)
        except TypeError as error:
            raise RedisError(f"remove this option from --redis-url: {error}") from None
        return Connection(cluster, f"{{{self._prefix}}}")

    def reader(self) -> "IndexReader":
        return IndexReader(self)

    async def disconnect(self) -> None:
        """The next call dials the URL anew, and so reaches whichever server it now names."""
        connection, self._connection = self._connection, None
        await self._server.aclose()
        if connection and connection.redis is not self._server:
            await connection.redis.aclose()


class IndexReader:
    errors = REDIS_ERRORS  # so that a router without Redis need not import redis-py

    def __init__(self, index: Index) -> None:
        self._index = index
        # A burst of requests would otherwise use up the client's connections.
        self._lookups = asyncio.Semaphore(8)

    async def processes(self) -> tuple[set[str], list[WorkerStatus]]:
        """The addresses of workers and stores, and the statuses of routers.

        A router is not dialled, since its port takes only applications' credentials.
        """
        index = await self._index.connect()
        ids = [member.decode() for member in await index.redis.smembers(index.workers)]
        pipeline = index.redis.pipeline(transaction=False)
        for worker_id in ids:
            pipeline.hmget(index.key("worker", worker_id), ["address", "status"])
            pipeline.ttl(index.key("worker", worker_id))
        found = await pipeline.execute()
        addresses, routers, expired = set(), [], []
        for worker_id, (address, status), ttl in zip(ids, found[::2], found[1::2], strict=True):
            if status:
                routers.append(router := WorkerStatus.FromString(status))
                if 0 <= ttl < EXPIRY_SECONDS - _SILENT_SECONDS:
                    router.state, router.active_requests = "lost", 0
            elif address:
                addresses.add(address.decode())
            else:
                expired.append(worker_id)
        if expired:
            await index.redis.srem(index.workers, *expired)
        return addresses, routers

    async def prefix_lengths(self, worker_ids: Sequence[str], hashes: Sequence[bytes]) -> list[int]:
        arguments = [b"".join(hashes), len(hashes[0])]
        async with self._lookups:
            index = await self._index.connect()
            keys = [index.key("blocks", worker_id) for worker_id in worker_ids]
            lengths: list[int] = await index.redis.register_script(_PREFIX_LENGTHS)(keys, arguments)
        return lengths
