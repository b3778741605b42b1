"""Serves `Store` and `History`: holds, pushes and pulls of blocks."""

import asyncio
import logging
from collections import ChainMap
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import closing, contextmanager
from typing import Any

import kvrelay
from common.cluster.rpc import Context, caller_role, handler
from common.cluster.service import Service
from common.kv.frames import MAX_FRAME_BYTES, is_well_formed, split_pieces
from common.machine.sizes import format_size
from common.telemetry import tracing
from kvrelay.v1 import cluster_pb2
from kvrelay.v1 import store_pb2 as pb
from kvrelay.v1.cluster_pb2_grpc import add_HistoryServicer_to_server
from kvrelay.v1.store_pb2_grpc import add_StoreServicer_to_server
from store_svc import holds
from store_svc.blocks import Block, BlockCache, StoreFullError
from store_svc.disk.offload import DiskOffload
from store_svc.transfers import TransferLog

log = logging.getLogger(__name__)

_MAX_LAYERS = 4096


class KVStore:
    def __init__(self, service: Service, budget: int) -> None:
        self._service = service
        self.cache = BlockCache(budget, service.note_blocks)
        self.holds: dict[str, holds.Hold] = {}  # by request key
        self._shared_pushes: dict[str, holds.Push] = {}  # those that a worker's shards add to
        self.disk: DiskOffload | None = None
        self.problem = ""  # why it has no disk tier
        self._transfers = TransferLog()
        service.add(add_StoreServicer_to_server, self, pb.DESCRIPTOR, "Store")
        service.add(add_HistoryServicer_to_server, self, cluster_pb2.DESCRIPTOR, "History")

    @handler
    async def Hold(self, messages: AsyncIterator[pb.HoldRequest], context: Context) -> None:
        if (opening := await anext(messages, None)) is None:
            return
        key = opening.request_key
        if not key or key in self.holds:
            raise kvrelay.InvalidRequestError("request_key must be new", "request_key")
        hold = self.holds[key] = holds.Hold(self.cache, list(opening.block_hashes))
        try:
            if self.disk:
                await self.disk.restore(hold)
            self._count_hits(hold)
            self._transfers.open(key)
            self._service.note_request(key, hold.layers_committed())
            if opening.seal:
                hold.seal()
            await context.write(pb.HoldResponse(stored_blocks=hold.stored_blocks))
            async for message in messages:
                if message.seal:
                    hold.seal()
        finally:
            self.holds.pop(key).release()
            self._service.note_request(key, None)

    def _count_hits(self, hold: holds.Hold) -> None:
        counters, on_disk = self._service.counters, hold.restored_blocks
        counters["queried_blocks"] += len(hold.hashes)
        counters["hit_blocks.memory"] += hold.stored_blocks - on_disk
        counters["hit_blocks.disk"] += on_disk
        tracing.annotate(blocks=len(hold.hashes), stored=hold.stored_blocks, from_disk=on_disk)

    @handler
    async def Push(self, messages: AsyncIterator[pb.PushRequest], context: Context) -> None:
        if (opening := await anext(messages, None)) is None:
            return
        from_decode = caller_role(context) == "decode"
        with self._push_for(opening.header) as push:
            await context.write(pb.PushResponse(complete=push.complete))
            async for message in messages:
                if push.closed:
                    raise kvrelay.NotFoundError("the push that this adds to has ended")
                frame = message.frame
                data = frame.data
                if not is_well_formed(frame, data, push.indices, *push.shape):
                    raise kvrelay.InvalidRequestError("a frame does not fit its header", "frame")
                pieces = split_pieces(data, len(frame.layers))
                for piece in zip(frame.layers, frame.blocks, pieces, frame.checksums, strict=True):
                    push.put(*piece)
                self._service.counters["pushed_bytes"] += len(data)
                if from_decode:
                    self._service.counters["published_bytes"] += len(data)
                self._transfers.note(push.request_key, "push", frame.layers, len(data))
                if push.hold and not push.hold.released:
                    push.hold.notify(frame.blocks)
                    self._service.note_request(push.request_key, push.hold.layers_committed())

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
        hold, hashes = self.holds.get(header.request_key), list(header.block_hashes)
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
        if (hold := self.holds.get(request.request_key)) is None:
            raise kvrelay.NotFoundError("no such request is held")
        blocks = range(request.first_block, request.end_block)
        layers = range(request.first_layer, request.end_layer)
        if not (
            0 <= blocks.start <= blocks.stop <= len(hold.hashes)
            and 0 <= layers.start < layers.stop <= _MAX_LAYERS
        ):
            raise kvrelay.InvalidRequestError("no such blocks or layers in this request")
        changed, for_prefill = asyncio.Event(), caller_role(context) == "prefill"
        with closing(holds.Pull(hold, blocks, layers, changed.set)) as pull:
            while pull.unsent:
                changed.clear()
                if pieces := pull.take(MAX_FRAME_BYTES):
                    frame = self._frame_of(request.request_key, pieces, for_prefill=for_prefill)
                    await context.write(frame)
                elif hold.sealed:
                    return await context.write(pb.PullResponse(missing_blocks=sorted(pull.unsent)))
                else:
                    await changed.wait()

    def _frame_of(
        self, request_key: str, pieces: list[tuple[int, int, Block]], *, for_prefill: bool
    ) -> pb.PullResponse:
        response = pb.PullResponse()
        frame = response.frame
        frame.layers.extend([layer for layer, _, _ in pieces])
        frame.blocks.extend([index for _, index, _ in pieces])
        frame.checksums.extend([block.checksums[layer] for layer, _, block in pieces])
        frame.data = data = b"".join([block.piece(layer) for layer, _, block in pieces])
        self._service.counters["pulled_bytes"] += len(data)
        if for_prefill:
            self._service.counters["prefill_pulled_bytes"] += len(data)
        self._transfers.note(request_key, "pull", frame.layers, len(data))
        return response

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
        if self.disk:
            tier = self.disk.tier
            status.counters.update(
                dict(tier.counters), disk_bytes_used=tier.used_bytes, disk_bytes_total=tier.budget
            )

    def cached_blocks(self) -> Collection[bytes]:
        return ChainMap[bytes, Any](self.cache.visible, self.disk.tier.sizes if self.disk else {})
