"""The router's one retry loop. Generating, filling, scoring and encoding are jobs that it runs."""

import logging
import time
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Protocol, TypeVar

import kvrelay
from router_svc.cluster.calls import MemberLostError
from router_svc.observe.request_trace import RequestTrace

log = logging.getLogger(__name__)

PlacementT = TypeVar("PlacementT")
EventT_co = TypeVar("EventT_co", covariant=True)

_MAX_DEATHS = 3
# Even with a --queue-timeout of 0, a worker needs a moment to say that it has room.
_MIN_WAIT_SECONDS = 1.0
_CALL_GRACE_SECONDS = 1.0


class RestartError(kvrelay.UnavailableError):
    """A job ends its own attempt, to be placed again although its worker was not lost."""


Interruption = MemberLostError | RestartError


class Job(Protocol[PlacementT, EventT_co]):
    """Work that any of several workers can do. It keeps its progress from attempt to attempt."""

    trace: RequestTrace

    @property
    def done(self) -> bool: ...

    def place(self) -> AbstractAsyncContextManager[PlacementT]:
        """Chooses where the next attempt runs, and holds its claims until the block ends."""

    def run_on(self, placement: PlacementT, /) -> AsyncGenerator[EventT_co, None]:
        """Makes one attempt at whatever is left of the work."""

    def record(self, interruption: Interruption) -> None:
        """Accounts for an attempt that ended early. Raises when the job has had its tries."""


async def run_with_retries(job: Job[PlacementT, EventT_co]) -> AsyncGenerator[EventT_co, None]:
    while not job.done:
        try:
            async with job.place() as placement, aclosing(job.run_on(placement)) as events:
                async for event in events:
                    yield event
        except (MemberLostError, RestartError) as interruption:
            job.record(interruption)
            if not job.done:
                log.info("request %s: trying again: %s", job.trace.request_id, interruption)


class RetryBudget:
    """Decides when a job has had its tries: it has waited too long, or it kills workers.

    Times are on the monotonic clock.
    """

    def __init__(self, began: float, queue_timeout: float, client_deadline: float | None) -> None:
        self.deadline = began + queue_timeout  # for finding a worker that has room
        self._queue_timeout, self._client_deadline = queue_timeout, client_deadline
        self._deaths = 0

    @property
    def queue_seconds(self) -> float:
        """How long the job may wait in a worker's own queue."""
        return max(self.deadline - time.monotonic(), _MIN_WAIT_SECONDS)

    @property
    def call_timeout(self) -> float | None:
        """A call to a worker outlasts the client's, whose end would otherwise look like a fault."""
        if self._client_deadline is None:
            return None
        return self._client_deadline - time.monotonic() + _CALL_GRACE_SECONDS

    def renew_deadline(self) -> None:
        self.deadline = time.monotonic() + max(self._queue_timeout, _MIN_WAIT_SECONDS)

    def check_deadline(self, interruption: Interruption) -> None:
        if time.monotonic() > self.deadline:
            raise kvrelay.UnavailableError(str(interruption)) from None

    def count_death(self) -> None:
        """A request that keeps killing workers must not get to all of them."""
        self._deaths += 1
        if self._deaths >= _MAX_DEATHS:
            raise kvrelay.ServerError(
                f"{_MAX_DEATHS} workers in a row died under this request; it is not retried"
            ) from None

    def note_progress(self) -> None:
        """Only deaths with no token between them count against a request."""
        self._deaths = 0
