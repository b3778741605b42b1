"""What all of a model's jobs share: the queue, the balancer, and the waits for a worker."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from copy import copy
from typing import Self, TypeVar

from common.cluster.pace import UNMEASURED_TOKENS_PER_SECOND
from common.cluster.settings import RouterSettings
from common.cluster.takeovers import Takeovers
from router_svc.cluster.member import Member
from router_svc.cluster.pool import Pool
from router_svc.dispatch.admission import Admission, Capacity
from router_svc.dispatch.balancer import Balancer
from router_svc.dispatch.feeds import Feeds
from router_svc.dispatch.hedging import Hedges
from router_svc.dispatch.prefixes import Prefixes
from router_svc.dispatch.retry import RetryBudget
from router_svc.preprocess.caller import Caller

T = TypeVar("T")


class Dispatcher:
    def __init__(self, members: Pool, settings: RouterSettings, counters: Counter[str]) -> None:
        self.members, self.counters = members, counters
        self.queue_timeout = settings.queue_timeout
        self.balancer = Balancer(members, settings)
        self.prefixes, self.takeovers = Prefixes(), Takeovers()
        self.feeds, self.hedges = Feeds(), Hedges(counters)
        self.admission = Admission(
            self._capacity, settings.max_queued_requests, settings.queue_timeout, counters
        )
        members.cluster.listeners.append(self.admission.workers_changed)

    def on(self, members: Pool) -> Self:
        """One for a version of the model. It shares this one's queue and all its other state."""
        other = copy(self)
        other.members, other.balancer = members, copy(self.balancer)
        other.balancer.members = members
        return other

    def _capacity(self) -> Capacity:
        decodes, prefills = self.members.ready("decode"), self.members.ready("prefill")
        computing = prefills + decodes if self.balancer.policy.is_adaptive else prefills or decodes
        rate = sum(
            worker.status.prompt_tokens_per_second or UNMEASURED_TOKENS_PER_SECOND
            for worker in computing
        )
        return Capacity(len(decodes), rate, self.members.fingerprints())

    def new_budget(self, began: float, caller: Caller) -> RetryBudget:
        return RetryBudget(began, self.queue_timeout, caller.deadline)

    async def wait_for_workers(
        self, find: Callable[[], list[Member]], deadline: float, fingerprint: str
    ) -> list[Member]:
        """Calls `find` at each change of membership, until it finds a worker.

        Past the deadline it raises a refusal, which names the fingerprint if there is one.
        """
        while not (workers := find()):
            try:
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self.members.changed.wait()
            except TimeoutError:
                raise self.admission.no_worker(fingerprint) from None
        return workers

    async def wait_for_room(self, first_event: Awaitable[T], seconds: float | None) -> T:
        """A worker sends a call's first event once it has pages for the request."""
        try:
            async with asyncio.timeout(seconds):
                return await first_event
        except TimeoutError:
            raise self.admission.no_room() from None
