"""A time limit that is cheap enough to put on every token."""

import asyncio
import math
import time
from collections.abc import Callable


class StallTimer:
    """Calls `on_stall` once, if `stop` ever fails to follow `start` within `seconds`.

    Those two only note the time. The event loop's timer is set once in `seconds`.
    """

    def __init__(self, seconds: float, on_stall: Callable[[], object]) -> None:
        self._seconds, self._on_stall = seconds, on_stall
        self._started = math.inf
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look)

    def start(self) -> None:
        self._started = time.monotonic()

    def stop(self) -> None:
        self._started = math.inf

    def close(self) -> None:
        self._timer.cancel()

    def _look(self) -> None:
        left = min(self._started + self._seconds - time.monotonic(), self._seconds)
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._look)
        else:
            self._on_stall()
