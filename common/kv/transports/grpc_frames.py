"""The `grpc` transport: the bytes go in the stream's own messages. It works between any peers."""

from collections.abc import Sequence

from common.kv.frames import MAX_FRAME_BYTES, Arrival, MalformedError, encode_frame
from common.kv.pieces import PieceSet, Sink, Source
from kvrelay.v1 import store_pb2 as pb


class GrpcTransport:
    """It copies on the event loop, since a frame is too small to repay the trip to a thread."""

    name = "grpc"
    access: pb.Access | None = None
    message_bytes = MAX_FRAME_BYTES
    batch_bytes = 2 << 20

    def __init__(self) -> None:
        self._buffer = memoryview(bytearray())

    async def send(self, pieces: PieceSet, slots: Sequence[int], source: Source) -> bytes:
        if len(self._buffer) < pieces.size:
            self._buffer = memoryview(bytearray(pieces.size))
        data = self._buffer[: pieces.size]
        return encode_frame(
            pb.PushRequest, [pieces], source(pieces, data, pieces.end_to_end), [data]
        )

    async def receive(self, pieces: PieceSet, arrival: Arrival, sink: Sink) -> list[int]:
        if arrival.data is None:
            raise MalformedError
        return sink(pieces, arrival.data, pieces.end_to_end, arrival.checksums)
