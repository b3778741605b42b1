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
# For so long a Redis that is full is sent no blocks, which leaves room for processes' addresses.
_FULL_SECONDS = 5.0


class Announcer:
    def __init__(
        self,
        index: Index,
        describe: Callable[[], WorkerStatus],
        all_blocks: Callable[[], Iterable[bytes]],
    ) -> None:
        self._index, self._describe, self._all_blocks = index, describe, all_blocks
        self.problem = ""  # why Redis lacks some of its entries, until it has them all again
        self._blocks: dict[bytes, bool] = {}
        self._requests: dict[str, int | None] = {}
        self._changed = asyncio.Event()
        self._in_step = False  # Redis has everything but the changes above
        self._listed_blocks = 0
        self._lost_at = self._full_at = -math.inf

    def note_blocks(self, changes: dict[bytes, bool]) -> None:
        self._blocks |= changes
        self._changed.set()

    def note_request(self, request_key: str, layers: int | None) -> None:
        """None when its hold has ended. Written with the next blocks or heartbeat."""
        self._requests[request_key] = layers

    async def run(self) -> None:
        try:
            while True:
                self._changed.clear()
                await self._write()
                await asyncio.sleep(_PAUSE_SECONDS if self._in_step else _RETRY_SECONDS)
                if self._in_step and not self._blocks:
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
            if self._in_step and not await self._write_changes(index):
                self._note_loss()
            if not self._in_step:
                await self._start_afresh(index)
            elif self.problem and len(self._blocks) < _BLOCKS_PER_WRITE:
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
        self.problem, self._in_step = problem, False
        self._blocks, self._requests = {}, {}

    def _note_loss(self) -> None:
        """Once may be a flush or a restart. Twice in a row, Redis has no room for the entries."""
        now, self._in_step = time.monotonic(), False
        if self.problem or now - self._lost_at < _FULL_SECONDS:
            self._full_at = now
            self._fail("Redis keeps evicting keys; raise its maxmemory")
        self._lost_at = now

    async def _start_afresh(self, index: Connection) -> None:
        status, pipeline = self._describe(), index.redis.pipeline(transaction=False)
        # By name, since a cluster pipeline's `unlink` does not queue the command.
        pipeline.execute_command("UNLINK", *_keys(index, status.id)[1:])
        await _send_with_heartbeat(index, pipeline, status)
        self._blocks, self._listed_blocks = {}, 0
        if time.monotonic() - self._full_at > _FULL_SECONDS:
            self._blocks, self._in_step = dict.fromkeys(self._all_blocks(), True), True
            self._changed.set()

    async def _write_changes(self, index: Connection) -> bool:
        """False if Redis had lost something that it was sent before."""
        status, pipeline = self._describe(), index.redis.pipeline(transaction=False)
        worker, blocks, requests = _keys(index, status.id)
        pipeline.exists(worker)
        changes = list(islice(self._blocks.items(), _BLOCKS_PER_WRITE))
        for block_hash, _ in changes:
            del self._blocks[block_hash]
        signs = []
        if added := [block_hash for block_hash, present in changes if present]:
            pipeline.sadd(blocks, *added)
            signs.append(1)
        if removed := [block_hash for block_hash, present in changes if not present]:
            pipeline.srem(blocks, *removed)
            signs.append(-1)
        pipeline.scard(blocks)
        held, self._requests = self._requests, {}
        for request_key, layers in held.items():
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
    # Raised by the pipeline, an error would quote the command, block hashes and all.
    replies: list[Any] = await pipeline.execute(raise_on_error=False)
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies
