"""Serves `Store` and `History`: holds, pushes and pulls of blocks."""

import asyncio
import logging
from collections import ChainMap
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import closing, contextmanager
from functools import partial, reduce
from itertools import groupby
from operator import methodcaller, or_
from typing import Any

import grpc

import kvrelay
from common.cluster.rpc import Context, caller_role, handler
from common.cluster.service import Service
from common.kv import frames
from common.kv.pieces import Grid
from common.machine.sizes import format_size
from common.telemetry import tracing
from kvrelay.v1 import cluster_pb2
from kvrelay.v1 import store_pb2 as pb
from kvrelay.v1.cluster_pb2_grpc import add_HistoryServicer_to_server
from store_svc import holds
from store_svc.blocks import BlockCache, StoreFullError, layer_bits
from store_svc.disk.offload import DiskOffload
from store_svc.sharing import ArenaSharing
from store_svc.tail_holds import TailHolds
from store_svc.transfers import TransferLog

log = logging.getLogger(__name__)

_MAX_LAYERS = 4096
_MAX_TAIL_GROUPS = 8

_serialize = methodcaller("SerializeToString")


def _add_store(store: "KVStore", server: grpc.aio.Server) -> None:
    """Serves `Store`, with common/kv/frames.py in protobuf's place for messages that carry KV."""
    two_way, streaming = grpc.stream_stream_rpc_method_handler, grpc.unary_stream_rpc_method_handler
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        "Hold": two_way(store.Hold, pb.HoldRequest.FromString, _serialize),
        "Attach": streaming(store.Attach, pb.AttachRequest.FromString, _serialize),
        "Push": two_way(store.Push, partial(frames.decode, pb.PushRequest), _serialize),
        "Pull": streaming(store.Pull, pb.PullRequest.FromString),
        "Discard": grpc.unary_unary_rpc_method_handler(
            store.Discard, pb.DiscardRequest.FromString, _serialize
        ),
    }
    name = pb.DESCRIPTOR.services_by_name["Store"].full_name
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])


def _frame_of(runs: list[holds.Run]) -> bytes:
    grids = frames.grids_of((run.position, run.layers) for run in runs)
    checksums = b"".join([run.checksums for run in runs])
    data = [run.block.pieces(run.layers) for run in runs]
    return frames.encode_frame(pb.PullResponse, grids, checksums, data)


def _slots_of(runs: list[holds.Run], loan: holds.Loan) -> bytes:
    response = pb.PullResponse()
    for layers, group in groupby(runs, lambda run: run.layers):
        alike = list(group)
        grid = Grid([run.position for run in alike], layers)
        slots = [loan.slot_of(run.position, run.block) for run in alike]
        checksums = b"".join([run.checksums for run in alike])
        response.placed.append(frames.describe_placed(grid, checksums, slots))
    return response.SerializeToString()


class KVStore:
    def __init__(self, service: Service, budget: int) -> None:
        self._service = service
        self.sharing = ArenaSharing(service.settings.kv_transport, service.advertised_host, budget)
        self.cache = BlockCache(budget, service.note_blocks, self.sharing.memory)
        self.holds: dict[str, holds.Hold] = {}  # by request key
        self._tail_holds: dict[str, holds.Hold] = {}  # by tail_key
        self._all_holds = ChainMap(self.holds, self._tail_holds)
        self._shared_pushes: dict[str, holds.Push] = {}  # those that a worker's shards add to
        self.disk: DiskOffload | None = None
        self.problem = ""  # why it has no disk tier
        self._transfers = TransferLog()
        service.add(_add_store, self, pb.DESCRIPTOR, "Store")
        service.add(add_HistoryServicer_to_server, self, cluster_pb2.DESCRIPTOR, "History")

    @handler
    async def Hold(self, messages: AsyncIterator[pb.HoldRequest], context: Context) -> None:
        if (opening := await anext(messages, None)) is None:
            return
        key = opening.request_key
        if not key or key in self.holds:
            raise kvrelay.InvalidRequestError("request_key must be new", "request_key")
        if len(opening.reaches) > _MAX_TAIL_GROUPS or min(opening.reaches, default=0) < 0:
            raise kvrelay.InvalidRequestError("no model has these reaches", "reaches")
        hold = self.holds[key] = holds.Hold(self.cache, list(opening.block_hashes))
        tails = TailHolds(self.cache, self._tail_holds, key, opening.reaches)

        def seal() -> None:
            hold.seal()
            tails.seal()

        try:
            if self.disk:
                await self.disk.restore(hold)
            stored = await tails.open(hold, self.disk)
            self._count_hits(hold, stored)
            self._transfers.open(key)
            self._service.note_request(key, hold.layers_committed())
            if opening.seal:
                seal()
            shared = hold.stored_blocks if hold.stored_blocks > stored else 0
            await context.write(pb.HoldResponse(stored_blocks=stored, shared_blocks=shared))
            async for message in messages:
                if message.seal:
                    seal()
        finally:
            tails.close()
            self.holds.pop(key).release()
            self._service.note_request(key, None)

    def _count_hits(self, hold: holds.Hold, stored: int) -> None:
        counters, on_disk = self._service.counters, min(hold.restored_blocks, stored)
        counters["queried_blocks"] += len(hold.hashes)
        counters["hit_blocks.memory"] += stored - on_disk
        counters["hit_blocks.disk"] += on_disk
        tracing.annotate(blocks=len(hold.hashes), stored=stored, from_disk=on_disk)

    @handler
    async def Attach(self, request: pb.AttachRequest, context: Context) -> None:
        await context.write(self.sharing.offer)
        await self.sharing.withdrawn.wait()

    @handler
    async def Push(
        self, messages: AsyncIterator[tuple[pb.PushRequest, memoryview]], context: Context
    ) -> None:
        if (opening := await anext(messages, None)) is None:
            return
        header, from_decode = opening[0].header, caller_role(context) == "decode"
        with self._push_for(header) as push, closing(holds.Loan(self.cache)) as loan:
            slots = push.lend_slots(loan) if self.sharing.admits(header.access) else []
            await context.write(
                pb.PushResponse(complete=push.complete, slots=slots, first_block=push.indices.start)
            )
            expected = frames.Expected(push.indices, range(push.shape[0]), push.shape[1])
            async for message, data in messages:
                if push.closed:
                    raise kvrelay.NotFoundError("the push that this adds to has ended")
                is_placed = message.HasField("placed")
                try:
                    if not is_placed:
                        arrivals = frames.in_frame(message.frame, data, expected)
                    elif slots:
                        arrivals = [frames.in_arena(message.placed, expected)]
                    else:
                        raise frames.MalformedError
                except frames.MalformedError:
                    problem = "a frame does not fit its header"
                    raise kvrelay.InvalidRequestError(problem, "frame") from None
                size = self._put(push, arrivals, header.access.transport if is_placed else "grpc")
                if from_decode:
                    self._service.counters["published_bytes"] += size

    def _put(self, push: holds.Push, arrivals: list[frames.Arrival], transport: str) -> int:
        """Adds one message's pieces, and returns their size."""
        for arrival in arrivals:
            push.put(arrival)
        grids = [arrival.grid for arrival in arrivals]
        size = sum(map(len, grids)) * push.shape[1]
        self._count(push.request_key, "push", {grid.layers for grid in grids}, size, transport)
        if push.hold and not push.hold.released:
            push.hold.notify([block for grid in grids for block in grid.blocks])
            if push.request_key in self.holds:
                self._service.note_request(push.request_key, push.hold.layers_committed())
        return size

    def _count(
        self, request_key: str, direction: str, layers: set[range], size: int, transport: str
    ) -> None:
        self._service.counters[f"{direction}ed_bytes"] += size
        self._service.counters[f"transport_bytes.{transport}"] += size
        # A request's timeline counts its tail groups' bytes, but not their layers.
        own_key, _, tail = request_key.partition("/")
        bits = 0 if tail else reduce(or_, map(layer_bits, layers), 0)
        self._transfers.note(own_key, direction, bits, size)

    @contextmanager
    def _push_for(self, header: pb.PushHeader) -> Iterator[holds.Push]:
        """Opens a push, or for a header with only a `shared_key`, joins one that is open."""
        key = header.shared_key
        if key and not header.layers:
            if key not in self._shared_pushes:
                raise kvrelay.NotFoundError("no push with that shared_key is open")
            yield self._shared_pushes[key]
            return
        with closing(self._open_push(header)) as push:
            push.request_key = header.request_key
            if key:
                self._shared_pushes[key] = push
            try:
                yield push
            finally:
                self._shared_pushes.pop(key, None)

    def _open_push(self, header: pb.PushHeader) -> holds.Push:
        piece_bytes = sum(part.size for part in header.parts)
        if not (0 < header.layers <= _MAX_LAYERS and piece_bytes > 0 and header.first_block >= 0):
            raise kvrelay.InvalidRequestError("a push begins with a complete header", "header")
        hold, hashes = self._all_holds.get(header.request_key), list(header.block_hashes)
        try:
            return holds.Push(
                self.cache, hold, header.first_block, hashes, (header.layers, piece_bytes)
            )
        except StoreFullError:
            self._service.counters["refused_pushes"] += 1
            size = format_size(len(hashes) * header.layers * piece_bytes)
            room = format_size(self.cache.budget - self.cache.pinned_bytes)
            problem = f"{size} does not fit the {room} not held"
            log.warning("refused a push: %s", problem)
            raise kvrelay.OverloadedError(problem) from None

    @handler
    async def Pull(self, request: pb.PullRequest, context: Context) -> None:
        if (hold := self._all_holds.get(key := request.request_key)) is None:
            raise kvrelay.NotFoundError("no such request is held")
        blocks = range(request.first_block, request.end_block)
        layers = range(request.first_layer, request.end_layer)
        if not (
            0 <= blocks.start <= blocks.stop <= len(hold.hashes)
            and 0 <= layers.start < layers.stop <= _MAX_LAYERS
        ):
            raise kvrelay.InvalidRequestError("no such blocks or layers in this request")
        changed, for_prefill = asyncio.Event(), caller_role(context) == "prefill"
        access = request.access if self.sharing.admits(request.access) else None
        with (
            closing(holds.Pull(hold, blocks, layers, changed.set)) as pull,
            closing(holds.Loan(self.cache)) as loan,
        ):
            while pull.unsent:
                changed.clear()
                if runs := pull.take(frames.MAX_PLACED_BYTES if access else frames.MAX_FRAME_BYTES):
                    is_shared = access and all(run.block.offset is not None for run in runs)
                    size = sum(len(run.layers) * run.block.piece_bytes for run in runs)
                    transport = request.access.transport if is_shared else "grpc"
                    self._count(key, "pull", {run.layers for run in runs}, size, transport)
                    if for_prefill:
                        self._service.counters["prefill_pulled_bytes"] += size
                    await context.write(_slots_of(runs, loan) if is_shared else _frame_of(runs))
                elif hold.sealed:
                    missing = pb.PullResponse(missing_blocks=sorted(pull.unsent))
                    await context.write(missing.SerializeToString())
                    break
                else:
                    await changed.wait()
            if loan:  # the worker cancels the call when it has read the slots
                await self.sharing.withdrawn.wait()

    @handler
    async def Discard(self, request: pb.DiscardRequest, context: Context) -> pb.DiscardResponse:
        for block_hash in request.block_hashes:
            self.cache.discard(block_hash)
        self._service.counters["discarded_blocks"] += len(request.block_hashes)
        log.warning("dropped %d blocks that failed their checksums", len(request.block_hashes))
        return pb.DiscardResponse()

    @handler
    async def Transfers(
        self, request: cluster_pb2.TransfersRequest, context: Context
    ) -> cluster_pb2.TransfersResponse:
        return cluster_pb2.TransfersResponse(transfers=self._transfers.bursts(request.request_key))

    def describe(self, status: cluster_pb2.WorkerStatus) -> None:
        status.active_requests = len(self.holds)
        status.pinned_blocks = self.cache.pinned_blocks
        status.cached_blocks = self.cache.known_blocks
        status.kv_bytes_used, status.kv_bytes_total = self.cache.used_bytes, self.cache.budget
        status.counters["evictions"] = self.cache.evictions
        status.problem = self.disk.tier.problem if self.disk else self.problem
        self.sharing.describe(status)
        if self.disk:
            tier = self.disk.tier
            status.counters.update(
                dict(tier.counters), disk_bytes_used=tier.used_bytes, disk_bytes_total=tier.budget
            )

    def cached_blocks(self) -> Collection[bytes]:
        return ChainMap[bytes, Any](self.cache.visible, self.disk.tier.sizes if self.disk else {})
