"""Makes the small socket writes of one turn of the event loop together.

A write runs the kernel's whole TCP path, and may switch to the reader's process. Between one
stream's Python and the next's, that empties the processor's caches and makes both much slower.
"""

import asyncio
from typing import Any

# These bound both a token's wait for others and the bytes that a transport has not been told of.
_MOST_WRITES, _SMALL_BYTES = 32, 4096


class WriteGroup:
    """No write waits for a timer, or for data that has yet to come."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Transport, bytes] = {}
        self._count = 0

    def add(self, transport: asyncio.Transport, data: bytes) -> None:
        waiting = self._waiting
        waiting[transport] = waiting[transport] + data if transport in waiting else data
        self._count += 1
        if self._count == _MOST_WRITES or len(data) > _SMALL_BYTES:
            self.flush()
        elif self._count == 1:
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        waiting, self._waiting, self._count = self._waiting, {}, 0
        for transport, data in waiting.items():
            if not transport.is_closing():
                transport.write(data)


class GroupedTransport:
    """Stands in for a connection's transport."""

    def __init__(self, transport: asyncio.Transport, group: WriteGroup) -> None:
        self._transport, self._group = transport, group

    def write(self, data: bytes) -> None:
        self._group.add(self._transport, data)

    def close(self) -> None:
        self._group.flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
