"""A client's channels to its routers, and calls that fail over between them."""

import asyncio
import os
import random
import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import Message

from kvrelay.protocol.channels import Dialer
from kvrelay.protocol.failover import Attempts

DEFAULT_TARGET = "localhost:50051"
# The deadline of a call that may download and load a whole model.
UPDATE_SECONDS = 24 * 3600.0

Tls: TypeAlias = bool | str | os.PathLike[str]


class _RoundRobin:
    def __init__(self, target: str | Sequence[str], timeout: float | None) -> None:
        self._targets = [target] if isinstance(target, str) else list(target)
        if not self._targets:
            raise ValueError("give at least one router's address")
        self._timeout = timeout
        self._turns = count(random.randrange(len(self._targets)))
        self._closed = False

    def attempts(self, timeout: float | None) -> Attempts:
        """For a new call, which starts at the next router in turn."""
        timeout = self._timeout if timeout is None else timeout
        return Attempts(self._targets, next(self._turns), timeout)

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this client is closed")


class RouterPool(_RoundRobin):
    """Threads may share it."""

    def __init__(
        self, target: str | Sequence[str], *, timeout: float | None, api_key: str | None, tls: Tls
    ) -> None:
        super().__init__(target, timeout)
        self._channels = list(map(Dialer(api_key, tls).blocking, self._targets))

    def channel(self, attempts: Attempts) -> grpc.Channel:
        self._check_open()
        return self._channels[attempts.router]

    def call(
        self, method: Callable[[grpc.Channel], Any], request: Message, timeout: float | None
    ) -> Any:
        """A unary call. `method` gives the stub's method on a channel."""
        attempts = self.attempts(timeout)
        while True:
            try:
                return method(self.channel(attempts))(request, timeout=attempts.timeout)
            except grpc.RpcError as error:
                time.sleep(attempts.failed(error, request))

    def close(self) -> None:
        """Cancels the calls that are under way."""
        self._closed = True
        for channel in self._channels:
            channel.close()


class AsyncRouterPool(_RoundRobin):
    """`RouterPool` for asyncio. A channel belongs to an event loop, so each opens at first use."""

    def __init__(
        self, target: str | Sequence[str], *, timeout: float | None, api_key: str | None, tls: Tls
    ) -> None:
        super().__init__(target, timeout)
        self._dialer = Dialer(api_key, tls)
        self._channels: dict[int, grpc.aio.Channel] = {}

    def channel(self, attempts: Attempts) -> grpc.aio.Channel:
        self._check_open()
        if (router := attempts.router) not in self._channels:
            self._channels[router] = self._dialer.for_asyncio(self._targets[router])
        return self._channels[router]

    async def call(
        self, method: Callable[[grpc.aio.Channel], Any], request: Message, timeout: float | None
    ) -> Any:
        attempts = self.attempts(timeout)
        while True:
            try:
                return await method(self.channel(attempts))(request, timeout=attempts.timeout)
            except grpc.RpcError as error:
                await asyncio.sleep(attempts.failed(error, request))

    async def close(self) -> None:
        self._closed = True
        for channel in self._channels.values():
            await channel.close()
