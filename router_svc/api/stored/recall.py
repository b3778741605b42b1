"""Puts a request's conversation together from the stored responses that it names."""

from collections.abc import Sequence

from common.api.errors import PreviousResponseNotFoundError, TooLargeError
from common.api.limits import MAX_MESSAGES
from common.api.responses.ids import locate_item
from common.cluster.rpc import MAX_MESSAGE_BYTES
from kvrelay import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from router_svc.api.stored.record import KEPT_SECONDS, unpack, with_earlier
from router_svc.api.stored.store import Found

WHY_NOT_FOUND = (
    "it has expired, was deleted, or was never stored. A response is kept for "
    f"{KEPT_SECONDS // 60} minutes after its last use, if --stored-responses-memory has room"
)


class Recall:
    """What it recalls may have as many bytes as a request, however short the ids that name it."""

    def __init__(self, found: Found) -> None:
        self._found, self._bytes = found, 0
        self._outputs: dict[str, Sequence[pb.Message]] = {}

    def conversation(self, last_id: str | None) -> Sequence[pb.Message]:
        """The input and output of that response, after those of the responses before it."""
        if not last_id:
            return []
        turns = list(with_earlier([last_id], self._found.get).values())[::-1]
        if not turns or turns[0].previous:
            what = "goes on from a response that was" if turns else "was"
            problem = f"{last_id[:100]} {what} not found: {WHY_NOT_FOUND}"
            raise PreviousResponseNotFoundError(
                f"previous response {problem}; send the whole conversation as input",
                "previous_response_id",
            )
        self._count(sum(len(turn.input) + len(turn.output) for turn in turns))
        pieces = unpack(b"".join(data for turn in turns for data in (turn.input, turn.output)))
        if len(pieces) > MAX_MESSAGES:
            raise _too_large(f"{MAX_MESSAGES:,} items")
        return pieces

    def item(self, item_id: str) -> pb.Message:
        response_id, index = locate_item(item_id)
        if response_id not in self._outputs:
            response = self._found.get(response_id)
            self._outputs[response_id] = unpack(response.output) if response else []
        if index >= len(output := self._outputs[response_id]):
            problem = f"item {item_id[:100]} was not found: {WHY_NOT_FOUND}; send the item itself"
            raise InvalidRequestError(problem, "input")
        self._count(output[index].ByteSize())
        return output[index]

    def _count(self, more: int) -> None:
        self._bytes += more
        if self._bytes > MAX_MESSAGE_BYTES:
            raise _too_large(f"{MAX_MESSAGE_BYTES >> 20} MiB")


def _too_large(limit: str) -> TooLargeError:
    return TooLargeError(f"the stored conversation exceeds {limit}; begin another", "input")
