"""Keeps one process's entries in the Redis index, and writes them anew when Redis loses them."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from redis.exceptions import OutOfMemoryError

from common.cluster.index import EXPIRY_SECONDS, REDIS_ERRORS, Connection, Index
from kvrelay.v1.cluster_pb2 import WorkerStatus

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 2.0
_PAUSE_SECONDS = 0.01  # between writes, so that a burst of changes makes few of them
_RETRY_SECONDS = 0.5
_BLOCKS_PER_WRITE = 10_000
# After Redis was full it is sent no blocks for this long, which leaves room for addresses.
_FULL_BACKOFF_SECONDS = 5.0


class Announcer:
    def __init__(
        self,
        index: Index,
        describe: Callable[[], WorkerStatus],
        all_blocks: Callable[[], Iterable[bytes]],
    ) -> None:
        self._index, self._describe, self._all_blocks = index, describe, all_blocks
        self.problem = ""  # why Redis lacks some of this process's entries, if it does
        self._block_changes: dict[bytes, bool] = {}
        self._request_changes: dict[str, int | None] = {}
        self._changed = asyncio.Event()
        self._in_sync = False  # Redis has everything but the changes above
        self._listed_blocks = 0  # how many Redis should have, by which a loss is noticed
        self._lost_at = self._full_at = -math.inf

    def note_blocks(self, changes: dict[bytes, bool]) -> None:
        self._block_changes |= changes
        self._changed.set()

    def note_request(self, request_key: str, layers: int | None) -> None:
        """`layers` is None once the hold has ended. It goes out with the next write."""
        self._request_changes[request_key] = layers

    async def run(self) -> None:
        try:
            while True:
                self._changed.clear()
                await self._write()
                await asyncio.sleep(_PAUSE_SECONDS if self._in_sync else _RETRY_SECONDS)
                if self._in_sync and not self._block_changes:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_HEARTBEAT_SECONDS):
                            await self._changed.wait()
        finally:
            with suppress(*REDIS_ERRORS):
                index = await self._index.connect()
                await index.redis.unlink(*_keys(index, self._describe().id))

    async def _write(self) -> None:
        try:
            index = await self._index.connect()
            if self._in_sync and not await self._write_changes(index):
                self._note_loss()
            if not self._in_sync:
                await self._resync(index)
            elif self.problem and len(self._block_changes) < _BLOCKS_PER_WRITE:
                log.info("Redis is back")
                self.problem = ""
        except OutOfMemoryError:
            self._full_at = time.monotonic()
            self._fail("Redis is full; raise its maxmemory")
        except REDIS_ERRORS as error:
            self._fail(f"cannot write to Redis: {error}")
            # After a failover, open connections still lead to the old primary.
            with suppress(*REDIS_ERRORS):
                await self._index.disconnect()

    def _fail(self, problem: str) -> None:
        if not self.problem:
            log.warning("%s; serving goes on", problem)
        self.problem, self._in_sync = problem, False
        self._block_changes, self._request_changes = {}, {}

    def _note_loss(self) -> None:
        """One loss may be a flush or a restart. Two in a row mean that Redis is evicting them."""
        now, self._in_sync = time.monotonic(), False
        if self.problem or now - self._lost_at < _FULL_BACKOFF_SECONDS:
            self._full_at = now
            self._fail("Redis keeps evicting keys; raise its maxmemory")
        self._lost_at = now

    async def _resync(self, index: Connection) -> None:
        """Clears this process's entries, and queues all its blocks to be written again."""
        status, pipeline = self._describe(), index.redis.pipeline(transaction=False)
        # Not `pipeline.unlink`, which in a Redis Cluster does not queue the command.
        pipeline.execute_command("UNLINK", *_keys(index, status.id)[1:])
        await _send_with_heartbeat(index, pipeline, status)
        self._block_changes, self._listed_blocks = {}, 0
        if time.monotonic() - self._full_at > _FULL_BACKOFF_SECONDS:
            self._block_changes, self._in_sync = dict.fromkeys(self._all_blocks(), True), True
            self._changed.set()

    async def _write_changes(self, index: Connection) -> bool:
        """False if Redis had lost something that it was sent before."""
        status, pipeline = self._describe(), index.redis.pipeline(transaction=False)
        worker, blocks, requests = _keys(index, status.id)
        pipeline.exists(worker)
        changes = list(islice(self._block_changes.items(), _BLOCKS_PER_WRITE))
        for block_hash, _ in changes:
            del self._block_changes[block_hash]
        signs = []
        if added := [block_hash for block_hash, present in changes if present]:
            pipeline.sadd(blocks, *added)
            signs.append(1)
        if removed := [block_hash for block_hash, present in changes if not present]:
            pipeline.srem(blocks, *removed)
            signs.append(-1)
        pipeline.scard(blocks)
        request_changes, self._request_changes = self._request_changes, {}
        for request_key, layers in request_changes.items():
            if layers is None:
                pipeline.hdel(requests, request_key)
            else:
                pipeline.hset(requests, request_key, str(layers))
        was_known, *counts = await _send_with_heartbeat(index, pipeline, status)
        self._listed_blocks += sum(sign * count for sign, count in zip(signs, counts, strict=False))
        return bool(was_known and counts[len(signs)] == self._listed_blocks)


def _keys(index: Connection, worker_id: str) -> list[str]:
    return [index.key(kind, worker_id) for kind in ("worker", "blocks", "requests")]


async def _send_with_heartbeat(index: Connection, pipeline: Any, status: WorkerStatus) -> list[Any]:
    fields = ("role", "address", "state", "active_requests", "queued_tokens")
    entry = {name: getattr(status, name) for name in fields}
    if status.role == "router":
        entry["status"] = status.SerializeToString()
    pipeline.hset(index.key("worker", status.id), mapping=entry)
    pipeline.sadd(index.workers, status.id)
    for name in _keys(index, status.id):
        pipeline.expire(name, EXPIRY_SECONDS)
    # If the pipeline raised the error itself, its text would quote every block hash.
    replies: list[Any] = await pipeline.execute(raise_on_error=False)
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies
