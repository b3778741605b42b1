"""What is kept of one response, and for how long."""

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kvrelay.v1 import inference_pb2 as pb

KEPT_SECONDS = 3600  # after its last use, or that of a response that goes on from it
OVERHEAD_BYTES = 512  # what each counts for beyond its contents

_VERSION = 1
_HEADER = struct.Struct("<BIII")  # the version, and the lengths of all but the last field


def tenant_share(router_bytes: int) -> int:
    """How much of --stored-responses-memory one tenant may have, in each router and in Redis."""
    return router_bytes // 4


@dataclass(frozen=True)
class StoredResponse:
    """It has only its own turn, so a conversation takes room in proportion to its length."""

    id: str
    previous: str  # empty for the first of a conversation
    input: bytes
    output: bytes
    reply: bytes  # the JSON that its client got

    @property
    def size(self) -> int:
        return len(self.input) + len(self.output) + len(self.reply) + OVERHEAD_BYTES

    def to_bytes(self) -> bytes:
        fields = (self.previous.encode(), self.input, self.output)
        return b"".join((_HEADER.pack(_VERSION, *map(len, fields)), *fields, self.reply))

    @classmethod
    def from_bytes(cls, response_id: str, data: bytes) -> "StoredResponse | None":
        """None if it is of another version, or is cut short."""
        if len(data) < _HEADER.size or data[0] != _VERSION:
            return None
        fields, start = [], _HEADER.size
        for length in _HEADER.unpack_from(data)[1:]:
            fields.append(data[start : start + length])
            start += length
        if start >= len(data):
            return None
        previous, own_input, output = fields
        return cls(response_id, previous.decode(errors="replace"), own_input, output, data[start:])


def pack(pieces: Iterable[pb.Message]) -> bytes:
    return pb.GenerateRequest(messages=pieces).SerializeToString()


def unpack(data: bytes) -> Sequence[pb.Message]:
    return pb.GenerateRequest.FromString(data).messages


def with_earlier(
    ids: Iterable[str], look_up: Callable[[str], StoredResponse | None]
) -> dict[str, StoredResponse]:
    """Those responses, each followed by the ones before it, as far back as they are found."""
    found: dict[str, StoredResponse] = {}
    for response_id in ids:
        while response_id and response_id not in found and (response := look_up(response_id)):
            found[response_id], response_id = response, response.previous
    return found
