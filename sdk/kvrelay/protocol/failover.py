"""Which router a call tries next, and when it gives up. No I/O, so both clients share it."""

import time
from typing import Any

from google.protobuf.message import Message

from kvrelay._errors import (
    DeadlineExceededError,
    OverloadedError,
    UnavailableError,
)
from kvrelay.protocol.rpc_errors import from_rpc_error, is_servers_answer

# How long a broken reply waits for any router to come back.
_RESUME_SECONDS = 30.0
_PAUSE_SECONDS = 0.25
# How long a new call keeps trying. Behind a load balancer, a new connection may reach another
# router than the one that is stopping.
_RECONNECT_SECONDS = 0.6
_MAX_FRESH_STARTS = 3
# gRPC's default limit on a message. A request within it is too large for no router or proxy.
_DEFAULT_MESSAGE_BYTES = 4 << 20


class Attempts:
    """One call's tries. It goes round the routers, and pauses after each whole round."""

    def __init__(self, targets: list[str], turn: int, timeout: float | None) -> None:
        self._targets, self._turn = targets, turn
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._failures = self._fresh_starts = 0
        self._has_progressed = False
        self._first_failure_at = self._round_began_at = self._last_attempt_at = time.monotonic()

    @property
    def router(self) -> int:
        return self._turn % len(self._targets)

    @property
    def timeout(self) -> float | None:
        if self._deadline is None:
            return None
        if (left := self._deadline - time.monotonic()) <= 0:
            raise DeadlineExceededError("Deadline Exceeded")
        return left

    def progressed(self) -> None:
        """Part of the answer has come, so the call is worth waiting longer for."""
        self._has_progressed, self._failures = True, 0

    def failed(self, rpc_error: Any, request: Message) -> float:
        """Raises the typed error, or returns how long to pause before the next attempt."""
        is_large = request.ByteSize() > _DEFAULT_MESSAGE_BYTES
        error = from_rpc_error(rpc_error, may_be_too_large=is_large)
        if not (
            isinstance(error, UnavailableError)
            or (self._has_progressed and isinstance(error, OverloadedError))
        ):
            raise error from None
        now = time.monotonic()
        was_waiting = now - self._last_attempt_at > _RECONNECT_SECONDS and not self._has_progressed
        if (
            was_waiting
            and not is_servers_answer(rpc_error)
            and self._fresh_starts < _MAX_FRESH_STARTS
        ):
            # The call was queued at a router that was then lost. Start the round again, since
            # routers that were down before may be back by now.
            self._failures, self._round_began_at = 0, now
            self._fresh_starts += 1
        self._last_attempt_at = now
        if self._failures == 0:
            self._first_failure_at = now
        self._failures += 1
        self._turn += 1
        if self._failures % len(self._targets):
            return 0.0
        if self._has_progressed and now - self._first_failure_at < _RESUME_SECONDS:
            return _PAUSE_SECONDS
        if now - self._round_began_at < _RECONNECT_SECONDS:
            return _PAUSE_SECONDS
        raise UnavailableError(f"{', '.join(self._targets)}: {error}") from None
