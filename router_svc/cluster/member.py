"""Another process, as a router sees it."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context

import grpc

import kvrelay
from common.kv.blocks import BLOCK_TOKENS, blocks_covering
from kvrelay.protocol.rpc_errors import from_rpc_error
from kvrelay.v1 import cluster_pb2 as pb
from kvrelay.v1.cluster_pb2_grpc import HistoryStub, WorkerStub
from kvrelay.v1.decode_pb2_grpc import DecodeStub
from kvrelay.v1.encoder_pb2_grpc import EncoderStub
from kvrelay.v1.prefill_pb2_grpc import PrefillStub
from kvrelay.v1.scorer_pb2_grpc import ScorerStub
from kvrelay.v1.shelf_pb2_grpc import ShelfStub
from kvrelay.v1.store_pb2_grpc import StoreStub
from router_svc.cluster.load import WorkerLoad

log = logging.getLogger(__name__)

_ASK_SECONDS = 1.0
_SILENT_SECONDS = 8


class Member:
    """A worker or a store: its stubs, its last status, and the load that this router gives it."""

    def __init__(
        self, address: str, channel: grpc.aio.Channel, on_change: Callable[[], None]
    ) -> None:
        self.address = address
        self.status = pb.WorkerStatus(address=address, state="starting", problem="never reached")
        self.worker, self.store = WorkerStub(channel), StoreStub(channel)
        self.prefill, self.decode = PrefillStub(channel), DecodeStub(channel)
        self.scorer, self._history = ScorerStub(channel), HistoryStub(channel)
        self.encoder, self.corpus_store = EncoderStub(channel), ShelfStub(channel)
        self._channel, self._on_change = channel, on_change
        # This router's own load on it is known at once. A status comes late, so it is used only
        # for the load from other routers.
        self._own_requests = self._own_tokens = 0
        self._other_requests = self._other_tokens = 0
        self._quiet_seconds = 0
        self._silence_callbacks: list[Callable[[], object]] = []
        self._watch_task = asyncio.create_task(self._watch())

    @property
    def max_request_tokens(self) -> int:
        """The most tokens that one request may have on it, prompt and reply together."""
        return min(self.status.max_model_len, self.status.kv_tokens_total)

    @property
    def is_lost(self) -> bool:
        return self.status.state == "lost"

    @property
    def is_connected(self) -> bool:
        """Whether a call made at this moment would be sent.

        The Watch stream keeps the connection up for as long as the process can be reached. gRPC
        sees it close before the event loop hears of that and marks the member lost.
        """
        return self._channel.get_state() is grpc.ChannelConnectivity.READY

    async def _watch(self) -> None:
        while True:
            try:
                # Until the process has answered once, calls fail fast, so that status can say why.
                call = self.worker.Watch(pb.WatchRequest(), wait_for_ready=bool(self.status.id))
                async for response in call:
                    self._update(response.status)
            except grpc.aio.AioRpcError as error:
                reason = error.details() or error.code().name
                if self.status.id:
                    self._mark_lost(reason)
                if not self.status.id or error.code() is not grpc.StatusCode.UNAVAILABLE:
                    self.status.problem = f"cannot reach it: {reason}"
            await asyncio.sleep(0.1)

    def _update(self, status: pb.WorkerStatus) -> None:
        previous, self.status = self.status, status
        status.address, self._quiet_seconds = self.address, 0
        if status.state == "lost":  # the status that a process sends as it exits
            status.active_requests = status.pinned_blocks = 0
        self._other_requests = max(0, status.active_requests - self._own_requests)
        self._other_tokens = max(0, status.queued_tokens - self._own_tokens)
        if (status.id, status.state) != (previous.id, previous.state):
            log.info("%s at %s is %s", status.id, self.address, status.state)
            self._on_change()

    def _mark_lost(self, reason: str) -> None:
        if self.is_lost:
            return
        if self.status.state != "draining":
            log.warning("lost %s at %s: %s", self.status.id, self.address, reason)
        self.status.state = "lost"
        self.status.active_requests = self.status.pinned_blocks = 0
        self._on_change()

    def mark_suspect(self, reason: str) -> None:
        """After a failed call, the member counts as lost until it answers a new Watch."""
        self._mark_lost(reason)
        self._watch_task.cancel()
        # The watch outlives the request whose call failed, so it must not inherit its trace.
        self._watch_task = asyncio.create_task(self._watch(), context=Context())

    def tick(self) -> None:
        """Is called once a second, to find a process whose event loop hangs.

        gRPC still answers pings for such a process, but its Watch falls silent. Seconds are counted
        rather than read from a clock, which would also run while this router is suspended.
        """
        self._quiet_seconds += self.status.state in ("ready", "draining")
        if self._quiet_seconds > _SILENT_SECONDS:
            self._quiet_seconds = 0
            self.mark_suspect(f"it has said nothing for {_SILENT_SECONDS} s")
            for callback in list(self._silence_callbacks):
                callback()

    @contextmanager
    def on_silence(self, callback: Callable[[], object]) -> Iterator[None]:
        """Until the block ends, `callback` is called if the member is found to hang."""
        self._silence_callbacks.append(callback)
        try:
            yield
        finally:
            self._silence_callbacks.remove(callback)

    def try_reserve(self, tokens: int) -> bool:
        """Sets room aside for a reply of this many tokens, if the worker could begin it at once."""
        load, status = self.load(), self.status
        if status.queued_requests or load.free_tokens <= tokens:
            return False
        if load.active_requests >= status.max_num_seqs:
            return False
        # The reservation lasts until the next status, which will count the reply itself.
        status.pinned_blocks += blocks_covering(tokens) + 1
        self._other_requests += 1
        return True

    async def stop(self) -> None:
        """Asks the process to drain and exit."""
        try:
            await self.worker.Stop(pb.StopRequest(worker_id=self.status.id), timeout=5)
        except grpc.aio.AioRpcError as error:
            cause = from_rpc_error(error, may_be_too_large=False)
            raise kvrelay.ServerError(f"{self.status.id} cannot be drained: {cause}") from None

    def close(self) -> None:
        self._watch_task.cancel()

    @contextmanager
    def claim(self, requests: int = 0, tokens: int = 0) -> Iterator[None]:
        """Adds requests and queued tokens to the member's load, until the block ends."""
        self._own_requests += requests
        self._own_tokens += tokens
        try:
            yield
        finally:
            self._own_requests -= requests
            self._own_tokens -= tokens

    def load(self, cached_blocks: int = 0) -> WorkerLoad:
        status = self.status
        return WorkerLoad(
            cached_tokens=cached_blocks * BLOCK_TOKENS,
            active_requests=self._own_requests + self._other_requests,
            queued_tokens=self._own_tokens + self._other_tokens,
            tokens_per_second=status.prompt_tokens_per_second,
            free_tokens=status.kv_tokens_total - status.pinned_blocks * BLOCK_TOKENS,
            fullness=status.kv_bytes_used / (status.kv_bytes_total or 1),
        )

    async def match(self, hashes: list[bytes]) -> int:
        """How many of these blocks, from the first, it has; 0 if it does not answer."""
        try:
            request = pb.MatchRequest(block_hashes=hashes)
            return (await self.worker.Match(request, timeout=_ASK_SECONDS)).blocks
        except grpc.aio.AioRpcError:
            return 0

    async def transfers(self, request_key: str) -> list[pb.FrameBurst]:
        if self.is_lost:
            return []
        try:
            request = pb.TransfersRequest(request_key=request_key)
            return list((await self._history.Transfers(request, timeout=_ASK_SECONDS)).transfers)
        except grpc.aio.AioRpcError:
            return []

    async def report(self) -> pb.DescribeResponse:
        """Asks for its status and memory use. Without an answer, gives the last status heard."""
        if not self.is_lost:
            with suppress(grpc.aio.AioRpcError):
                request = pb.DescribeRequest(with_memory=True)
                return await self.worker.Describe(request, timeout=_ASK_SECONDS)
        return pb.DescribeResponse(status=self.status)

    async def fresh_status(self) -> pb.WorkerStatus:
        """Asks for its status. Without an answer, gives a copy of the last one heard."""
        status = pb.WorkerStatus()
        status.CopyFrom(self.status)
        if status.id and status.state != "lost":
            try:
                status = (
                    await self.worker.Describe(pb.DescribeRequest(), timeout=_ASK_SECONDS)
                ).status
                status.address = self.address
            except grpc.aio.AioRpcError:
                status.problem = "it did not answer within a second"
        return status
