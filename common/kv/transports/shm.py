"""The `shm` transport: a worker maps the arena of a store on its host, and copies in and out."""

from collections.abc import Sequence
from functools import partial

from common.kv.frames import MAX_PLACED_BYTES, Arrival, describe_placed
from common.kv.pieces import MAX_SOURCE_BYTES, PieceSet, Sink, Source
from common.kv.transports.interface import Transport, TransportError, offsets_within
from common.kv.transports.threads import copy_aside
from common.machine.shared_memory import SharedMemory, SharingError, check_support
from kvrelay.v1 import store_pb2 as pb


def arena_name(arena_id: str) -> str:
    return f"kvrelay-arena-{arena_id}"


class ShmTransport:
    """The arena stays mapped for as long as this object lives."""

    name = "shm"
    message_bytes, batch_bytes = MAX_SOURCE_BYTES, MAX_PLACED_BYTES

    def __init__(self, arena_id: str, arena: memoryview) -> None:
        self.access: pb.Access | None = pb.Access(arena_id=arena_id, transport=self.name)
        self._arena = arena

    async def send(self, pieces: PieceSet, slots: Sequence[int], source: Source) -> bytes:
        offsets = offsets_within(len(self._arena), pieces, slots)
        checksums = await copy_aside(pieces.size, partial(source, pieces, self._arena, offsets))
        return pb.PushRequest(placed=describe_placed(pieces, checksums)).SerializeToString()

    async def receive(self, pieces: PieceSet, arrival: Arrival, sink: Sink) -> list[int]:
        offsets = offsets_within(len(self._arena), pieces, arrival.slots)
        copy = partial(sink, pieces, self._arena, offsets, arrival.checksums)
        return await copy_aside(pieces.size, copy)


class ShmConnector:
    name = "shm"

    def __init__(self) -> None:
        try:
            check_support()
        except SharingError as error:
            raise TransportError(str(error)) from None

    async def connect(self, offer: pb.AttachResponse) -> Transport:
        try:
            memory = SharedMemory.open(
                arena_name(offer.arena_id), offer.shm.pid, offer.shm.descriptor
            )
        except SharingError as error:
            raise TransportError(str(error)) from None
        return ShmTransport(offer.arena_id, memory.view)
