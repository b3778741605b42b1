"""What every transport provides."""

from collections.abc import Sequence
from typing import Protocol

from common.kv.frames import Arrival, MalformedError
from common.kv.pieces import PieceSet, Sink, Source
from kvrelay.v1 import store_pb2 as pb


class TransportError(Exception):
    """A transport cannot be set up, or has stopped working. The message says why, for status."""


class Transport(Protocol):
    """A worker's way to one store."""

    name: str
    access: pb.Access | None  # set if it reads and writes the store's arena itself
    message_bytes: int  # the most KV that one message of a push stands for
    batch_bytes: int  # how much KV is worth a message of its own, near the end of a fill

    async def send(self, pieces: PieceSet, slots: Sequence[int], source: Source) -> bytes:
        """Takes pieces from `source`, and returns the serialised PushRequest that delivers them."""

    async def receive(self, pieces: PieceSet, arrival: Arrival, sink: Sink) -> list[int]:
        """Gives `sink` the pieces that a pull's message stands for. Returns the corrupt blocks."""


class Connector(Protocol):
    """A worker's side of one kind of transport, before it is tied to a store."""

    name: str

    async def connect(self, offer: pb.AttachResponse) -> Transport:
        """Raises TransportError if this store cannot be reached that way."""


def offsets_within(arena_bytes: int, pieces: PieceSet, slots: Sequence[int]) -> list[int]:
    """Where the pieces are in an arena. A store's word is checked before memory is touched."""
    offsets = pieces.in_slots(slots)
    if len(slots) != len(pieces.blocks) or min(slots) < 0:
        raise MalformedError
    if max(offsets) + pieces.run_bytes > arena_bytes:
        raise MalformedError
    return offsets
