"""Gathers the tokens of all of one router's replies, since gRPC's cost is for each message."""

import asyncio

from kvrelay.v1.decode_pb2 import FollowResponse

# A router takes several of these without a message to mean that the worker has frozen.
_HEARTBEAT_SECONDS = 0.1


class Feed:
    """No token waits for another. A step's tokens come together, and so leave together."""

    def __init__(self) -> None:
        self.open_streams = 0
        self.is_followed = asyncio.Event()
        self._streams: list[int] = []
        self._tokens: list[bytes] = []
        self._ended: list[int] = []
        self._is_due = asyncio.Event()

    @property
    def is_in_use(self) -> bool:
        return bool(self.open_streams or self._tokens or self._ended)

    def add(self, stream: int, token: bytes) -> None:
        if not self._tokens:
            self._is_due.set()
        self._streams.append(stream)
        self._tokens.append(token)

    def end(self, stream: int) -> None:
        self._ended.append(stream)
        self._is_due.set()

    async def next_message(self) -> FollowResponse:
        self.is_followed.set()
        heartbeat = asyncio.get_running_loop().call_later(_HEARTBEAT_SECONDS, self._is_due.set)
        await self._is_due.wait()
        heartbeat.cancel()
        self._is_due.clear()
        message = FollowResponse(streams=self._streams, tokens=self._tokens, ended=self._ended)
        self._streams, self._tokens, self._ended = [], [], []
        return message
