"""The seam for inputs that a job needs besides its prefix's KV: images, and reused passages."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Protocol

from common.engine.client import Job
from kvrelay.v1.store_pb2 import Handoff

# Called each time a job gets pages, with its page_generation and the first block that it still
# lacks. Returns False if it made the job give up those pages, to wait for others.
Load = Callable[[int, int], Awaitable[bool]]


class InputLoader(Protocol):
    def preloaded(self, handoff: Handoff, tokens: int) -> tuple[range, ...]:
        """The positions whose KV it will write itself. It refuses a request that it cannot load."""

    def begin(self, job: Job, handoff: Handoff, claims: AsyncExitStack) -> Load | None:
        """None if the job needs nothing from it. `claims` is closed once the job has started."""
