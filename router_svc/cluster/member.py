"""Another process, as a router sees it."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import Context

import grpc

import kvrelay
from common.cluster.load import Ledger, WorkerLoad
from common.cluster.pace import Pace
from common.kv.blocks import BLOCK_TOKENS, blocks_covering
from kvrelay.protocol.rpc_errors import from_rpc_error
from kvrelay.v1 import cluster_pb2 as pb
from kvrelay.v1.adapters_pb2_grpc import AdaptersStub
from kvrelay.v1.cluster_pb2_grpc import HistoryStub, WorkerStub
from kvrelay.v1.decode_pb2_grpc import DecodeStub
from kvrelay.v1.encoder_pb2_grpc import EncoderStub
from kvrelay.v1.prefill_pb2_grpc import PrefillStub
from kvrelay.v1.scorer_pb2_grpc import ScorerStub
from kvrelay.v1.shelf_pb2_grpc import ShelfStub
from kvrelay.v1.store_pb2_grpc import StoreStub
from kvrelay.v1.weights_pb2_grpc import WeightsStub

log = logging.getLogger(__name__)

_ASK_SECONDS = 1.0
_SILENT_SECONDS = 8
# A step in which a worker froze lasted as long as the freeze. If the next were allowed as long, a
# second freeze would get no hedge before the worker is given up.
_MOST_LAST_GAP_SECONDS = 2.0
_UNTRIED = "never reached"


def _versions_of(status: pb.WorkerStatus) -> Sequence[pb.WeightsVersion]:
    if status.weights_state.versions or not status.system_fingerprint:
        return status.weights_state.versions
    # A worker that is too old for updates has only one.
    source, fingerprint = pb.WeightsSource(weights=status.weights), status.system_fingerprint
    return [pb.WeightsVersion(source=source, system_fingerprint=fingerprint, text=status.text)]


def _weights_of(status: pb.WorkerStatus) -> object:
    """All of a status that decides which versions the worker is used for."""
    state = status.weights_state
    versions = [(own.system_fingerprint, own.text.vocabulary) for own in state.versions]
    current = status.model, status.system_fingerprint
    return current, state.started_on, state.update.changed_at, versions


class Member:
    """A worker or a store: its stubs, its last status, and the load that this router gives it."""

    def __init__(
        self, address: str, channel: grpc.aio.Channel, on_change: Callable[[], None]
    ) -> None:
        self.address = address
        self.status = pb.WorkerStatus(address=address, state="starting", problem=_UNTRIED)
        self.worker, self.store = WorkerStub(channel), StoreStub(channel)
        self.prefill, self.decode = PrefillStub(channel), DecodeStub(channel)
        self.scorer, self._history = ScorerStub(channel), HistoryStub(channel)
        self.encoder, self.corpus_store = EncoderStub(channel), ShelfStub(channel)
        self.adapters, self.weights = AdaptersStub(channel), WeightsStub(channel)
        self.versions: dict[str, pb.WeightsVersion] = {}  # those that it can run, by fingerprint
        self.versions_by_weights: dict[str, pb.WeightsVersion] = {}
        self.channel, self._on_change = channel, on_change
        self.ledger = Ledger()
        # Whoever finds its streams stalled sets this. Until its next status, others are preferred.
        self.is_silent = False
        self._quiet_seconds = 0
        self._silence_callbacks: list[Callable[[], object]] = []
        self._watch_task = asyncio.create_task(self._watch())

    @property
    def max_request_tokens(self) -> int:
        """The most tokens that one request may have on it, prompt and reply together."""
        return min(self.status.max_model_len, self.status.kv_tokens_total)

    @property
    def is_prefill(self) -> bool:
        return self.status.role == "prefill"

    @property
    def started_on(self) -> str:
        """The digest of its first weights; empty until it has read them."""
        return self.status.weights_state.started_on or self.status.weights

    @property
    def current_version(self) -> pb.WeightsVersion | None:
        return self.versions.get(self.status.system_fingerprint)

    @property
    def runs_adapters(self) -> bool:
        return self.status.HasField("adapter_cache") and not self.status.adapter_cache.problem

    @property
    def sheds_streams(self) -> bool:
        """Whether its streams should move: it is draining, or is a prefill worker with fills."""
        has_fills = self.ledger.requests + self.ledger.other_requests > self.ledger.streams
        return self.status.state == "draining" or (has_fills and self.is_prefill)

    @property
    def step_seconds(self) -> float:
        """How long a step with a stream is expected to take at most."""
        load = self.load()
        pace, costs = load.pace, load.step_time
        streams = costs.of_streams(load.streams, load.streams * load.mean_context)
        limit = pace.gap_target
        if limit == math.inf:
            limit = streams + costs.of_chunk(int(load.mean_context), pace.step_tokens)
        last_gap = min(self.status.pace.last_gap_ms / 1000, _MOST_LAST_GAP_SECONDS)
        return max(limit, streams, last_gap)

    @property
    def is_untried(self) -> bool:
        """Whether the first call to it has neither been answered nor failed."""
        return self.status.problem == _UNTRIED

    @property
    def is_lost(self) -> bool:
        return self.status.state == "lost"

    @property
    def is_connected(self) -> bool:
        """Whether a call made at this moment would be sent.

        The Watch stream keeps the connection up for as long as the process can be reached. gRPC
        sees it close before the event loop hears of that and marks the member lost.
        """
        return self.channel.get_state() is grpc.ChannelConnectivity.READY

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
                    was_untried, self.status.problem = self.is_untried, f"cannot reach it: {reason}"
                    if was_untried:
                        self._on_change()
            await asyncio.sleep(0.1)

    def _update(self, status: pb.WorkerStatus) -> None:
        previous, self.status = self.status, status
        status.address, self._quiet_seconds, self.is_silent = self.address, 0, False
        if status.state == "lost":  # the status that a process sends as it exits
            status.active_requests = status.pinned_blocks = 0
        self._update_ledger()
        versions = _versions_of(status)
        self.versions = {own.system_fingerprint: own for own in versions}
        self.versions_by_weights = {own.source.weights: own for own in versions}
        if is_news := (status.id, status.state) != (previous.id, previous.state):
            log.info("%s at %s is %s", status.id, self.address, status.state)
        if is_news or _weights_of(status) != _weights_of(previous):
            self._on_change()

    def _update_ledger(self) -> None:
        ledger, status = self.ledger, self.status
        pinned_tokens = status.pinned_blocks * BLOCK_TOKENS
        ledger.pace, ledger.most_requests = Pace.of(status), status.max_num_seqs or 1 << 30
        ledger.other_requests = max(0, status.active_requests - ledger.requests)
        ledger.other_streams = 0 if self.is_prefill else ledger.other_requests
        ledger.other_tokens = max(0, status.queued_tokens - ledger.tokens)
        ledger.free_tokens = status.kv_tokens_total - pinned_tokens
        ledger.mean_context = pinned_tokens / (status.active_requests or 1)
        ledger.fullness = status.kv_bytes_used / (status.kv_bytes_total or 1)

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
        if self.status.queued_requests or self.load().free_tokens <= tokens:
            return False
        # The reservation lasts until the next status, which will count the reply itself.
        self.ledger.free_tokens -= (blocks_covering(tokens) + 1) * BLOCK_TOKENS
        self.ledger.other_requests += 1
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

    def load(self, cached_blocks: int = 0) -> WorkerLoad:
        return self.ledger.load(cached_blocks)

    async def match(self, hashes: list[bytes]) -> int:
        """How many of these blocks, from the first, it has; 0 if it does not answer."""
        if self.is_silent:
            return 0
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
