"""The router's queue. Workers are sent only what they can soon begin, so the waiting is done here,
where it is bounded, is fair between tenants, and costs no prefill.

A request is *queued* until it is admitted. It is then *unplaced* until a worker has reserved pages
for it, *placed* until its first token, and *started* from there on. More are admitted while few
are unplaced and the prompts of those that have not started are little work.
"""

import asyncio
import math
import time
from bisect import bisect_right, insort_left, insort_right
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter

import kvrelay

_MAX_QUEUED_TOKENS = 4_000_000
_MAX_QUEUED_BYTES = 256 << 20
# How many requests may wait for pages, for each decode worker.
_UNPLACED_PER_WORKER = 4
# How many may wait for their first token however long their prompts are, for each decode worker.
# With more than one, a short prompt can overtake a long one.
_PROMPTS_PER_WORKER = 4
# Beyond that number, prompts are admitted until they add up to this much work.
_BACKLOG_SECONDS = 5.0
# Besides its prompt's tokens, a request counts for this many in its tenant's share.
_REQUEST_TOKENS = 256

_by_rank = attrgetter("rank")


@dataclass(frozen=True)
class Capacity:
    decode_workers: int
    prompt_tokens_per_second: float
    fingerprints: Collection[str]  # of the decode workers that could continue a pinned reply


@dataclass(eq=False)
class Ticket:
    """One request's place in the queue."""

    tenant: str
    verdict: asyncio.Future[kvrelay.Error | None]  # None once admitted, or else the refusal
    arrived: float
    size: int  # the request's bytes, which stay in memory however few tokens they make
    tokens: int = 0  # 0 during preprocessing, when it cannot be admitted yet
    fingerprint: str = ""  # of the weights that it is pinned to, if it is
    # A sibling is a further choice of a request that was admitted. It shares that request's prompt,
    # so it counts against no limit of the queue: it evicts nobody, and is never evicted.
    is_sibling: bool = False
    priority: int = 0  # orders only its own tenant's requests, so it takes nothing from another
    resumes: bool = False

    @property
    def rank(self) -> float:
        """The lowest is admitted first and evicted last. A reply that has begun leads them all."""
        return -math.inf if self.resumes else self.priority

    @property
    def queued_tokens(self) -> int:
        return 0 if self.is_sibling else self.tokens


@dataclass
class _TenantQueue:
    """One tenant's waiting requests, and how fast they have lately been admitted."""

    since: float
    tickets: deque[Ticket] = field(default_factory=deque)  # by rank, then by arrival
    requests: int = 0  # the tickets that are not siblings
    admissions: deque[float] = field(default_factory=deque)  # the times of the recent ones

    @property
    def ahead(self) -> int:
        """How many of the tickets a new request of the default priority would wait behind."""
        return bisect_right(self.tickets, 0, key=_by_rank)

    def expected_wait(self, now: float, horizon: float) -> float:
        """Seconds that such a request would wait, at the pace of the last `horizon` seconds.

        It is 0 until the queue has existed for long enough to tell a burst from an overload.
        """
        while self.admissions and self.admissions[0] < now - horizon:
            self.admissions.popleft()
        watched = min(now - self.since, horizon)
        if watched < horizon / 3:
            return 0.0
        return self.ahead * watched / (len(self.admissions) + 1)


class Admission:
    def __init__(
        self,
        capacity: Callable[[], Capacity],
        max_queued: int,
        timeout: float,
        counters: Counter[str],
    ) -> None:
        self._capacity, self._counters = capacity, counters
        self._max_queued, self._timeout = max_queued, timeout
        self._queues: dict[str, _TenantQueue] = {}
        self.queued = self.queued_tokens = self._queued_bytes = 0
        # By tenant, the tokens of its requests that were admitted and have not ended.
        self._shares: Counter[str] = Counter()
        self._unplaced: set[Ticket] = set()
        # The unplaced and the placed, each with the tokens to compute before its first token.
        self._starting: dict[Ticket, int] = {}

    def check(self, tenant: str) -> None:
        """Refuses at once a request that would only wait in vain. Its priority is not known yet."""
        if (queue := self._queues.get(tenant)) is None:
            return
        is_last = queue.ahead == len(queue.tickets)  # or else it would evict the one that is
        if self.queued >= self._max_queued and is_last and queue is self._longest_queue():
            raise self.refusal("queue_full", f"{self.queued:,} requests are queued")
        wait = queue.expected_wait(time.monotonic(), self._timeout)
        if wait > self._timeout and self._capacity().decode_workers:
            raise self.refusal("too_slow", f"the queue is about {wait:.0f} s long")

    @contextmanager
    def ticket(
        self,
        tenant: str,
        size: int = 0,
        *,
        priority: int = 0,
        resumes: bool = False,
        is_sibling: bool = False,
    ) -> Iterator[Ticket]:
        """A place in the queue, and later a share of the workers, until the block ends.

        A request that `resumes` a reply goes to the front of its tenant's queue, and a sibling
        goes before the others of its priority.
        """
        ticket = Ticket(tenant, asyncio.get_running_loop().create_future(), time.monotonic(), size)
        ticket.priority, ticket.resumes, ticket.is_sibling = priority, resumes, is_sibling
        queue = self._queues.setdefault(tenant, _TenantQueue(ticket.arrived))
        insort = insort_left if resumes or is_sibling else insort_right
        insort(queue.tickets, ticket, key=_by_rank)
        queue.requests += not is_sibling
        self.queued += not is_sibling
        self._queued_bytes += size
        try:
            self._shed()
            if ticket.verdict.done() and (refusal := ticket.verdict.result()):
                raise refusal
            yield ticket
        finally:
            if not ticket.verdict.done():
                self._dequeue(ticket)
            elif ticket.verdict.result() is None:
                self._shares[tenant] -= ticket.tokens + _REQUEST_TOKENS
                self.mark_started(ticket)

    def grow(self, ticket: Ticket, size: int) -> None:
        """Adds to a queued request's bytes, as when its images have been decoded."""
        if not ticket.verdict.done():
            ticket.size += size
            self._queued_bytes += size
            self._shed()

    async def wait(self, ticket: Ticket, tokens: int, fingerprint: str) -> None:
        """Returns when the request is admitted, or raises its refusal."""
        if not ticket.verdict.done():
            ticket.tokens, ticket.fingerprint = tokens, fingerprint
            self.queued_tokens += ticket.queued_tokens
            self._admit()
            self._shed()
        if not ticket.verdict.done():
            left = ticket.arrived + self._timeout - time.monotonic()
            await asyncio.wait([ticket.verdict], timeout=left)
        # A reply that has begun is not ended by overload, for as long as its weights are served.
        while not ticket.verdict.done() and fingerprint in self._capacity().fingerprints:
            await asyncio.wait([ticket.verdict], timeout=max(self._timeout, 1))
        if not ticket.verdict.done():
            has_workers = not fingerprint and self._capacity().decode_workers
            raise self.no_room() if has_workers else self.no_worker(fingerprint)
        if refusal := ticket.verdict.result():
            raise refusal

    def mark_unplaced(self, ticket: Ticket, tokens: int) -> None:
        """The request needs pages. A reply that moves is marked again, and so skips the queue."""
        self._unplaced.add(ticket)
        self._starting[ticket] = tokens

    def mark_placed(self, ticket: Ticket, uncached_tokens: int) -> None:
        """A worker has reserved pages for the request."""
        self._unplaced.discard(ticket)
        self._starting[ticket] = uncached_tokens
        self._admit()

    def mark_started(self, ticket: Ticket) -> None:
        """The request has its first token, or for another reason no longer waits on a worker."""
        self._unplaced.discard(ticket)
        self._starting.pop(ticket, None)
        self._admit()

    def workers_changed(self) -> None:
        """The pace so far says nothing about the new set of workers, so it is measured anew."""
        for queue in self._queues.values():
            queue.since = time.monotonic()
            queue.admissions.clear()
        self._admit()

    def _admit(self) -> None:
        if not self._queues:
            return
        capacity = self._capacity()
        while ticket := self._next(capacity):
            self._queues[ticket.tenant].admissions.append(time.monotonic())
            self._dequeue(ticket)
            self._shares[ticket.tenant] += ticket.tokens + _REQUEST_TOKENS
            self.mark_unplaced(ticket, ticket.tokens)
            ticket.verdict.set_result(None)

    def _longest_admissible(self, capacity: Capacity) -> float:
        """The most tokens that the next prompt may have, or 0 if none may be admitted.

        A prompt that waits for pages does not hold up one of half its length or less.
        """
        longest, starting = math.inf, dict(self._starting)
        unplaced = sorted(self._unplaced, key=starting.__getitem__)
        while not _has_room(capacity, len(unplaced), starting.values()):
            if not unplaced:
                return 0
            longest = starting.pop(unplaced.pop()) // 2
        return longest

    def _next(self, capacity: Capacity) -> Ticket | None:
        """The first request that can be served, of the tenant that is being served least."""
        if not (longest := self._longest_admissible(capacity)):
            return None

        def can_go(ticket: Ticket) -> bool:
            return 0 < ticket.tokens <= longest and _serves(capacity, ticket)

        firsts = (next(filter(can_go, queue.tickets), None) for queue in self._queues.values())
        return min(
            filter(None, firsts),
            key=lambda ticket: (self._shares[ticket.tenant], ticket.arrived),
            default=None,
        )

    def _shed(self) -> None:
        """Enforces the limits on the tenant with the most queued, so none can fill the queue."""
        while self.queued > self._max_queued:
            self._evict_last(self._longest_queue(), f"{self._max_queued:,} requests are queued")
        while self.queued_tokens > _MAX_QUEUED_TOKENS and self.queued > 1:
            queue = max(
                self._queues.values(), key=lambda queue: sum(t.queued_tokens for t in queue.tickets)
            )
            self._evict_last(queue, f"{_MAX_QUEUED_TOKENS:,} prompt tokens are queued")
        while self._queued_bytes > _MAX_QUEUED_BYTES:
            queue = max(self._queues.values(), key=lambda queue: sum(t.size for t in queue.tickets))
            self._evict_last(queue, f"{_MAX_QUEUED_BYTES >> 20} MiB of requests are queued")

    def _evict_last(self, queue: _TenantQueue, reason: str) -> None:
        ticket = next(ticket for ticket in reversed(queue.tickets) if not ticket.is_sibling)
        self._dequeue(ticket)
        ticket.verdict.set_result(self.refusal("queue_full", reason))

    def _longest_queue(self) -> _TenantQueue:
        return max(self._queues.values(), key=lambda queue: queue.requests)

    def _dequeue(self, ticket: Ticket) -> None:
        queue = self._queues[ticket.tenant]
        queue.tickets.remove(ticket)
        if not queue.tickets:
            del self._queues[ticket.tenant]
        queue.requests -= not ticket.is_sibling
        self.queued -= not ticket.is_sibling
        self.queued_tokens -= ticket.queued_tokens
        self._queued_bytes -= ticket.size

    def no_room(self) -> kvrelay.Error:
        """Counts and returns the refusal of a request that found every worker busy."""
        return self.refusal("queue_timeout", f"no decode worker had room in {self._timeout:g} s")

    def no_worker(self, fingerprint: str) -> kvrelay.Error:
        """Counts and returns the refusal of a request that found no worker at all."""
        self._counters["refusals.no_worker"] += 1
        which = f" with system_fingerprint {fingerprint}" if fingerprint else ""
        problem = f"no decode worker{which} was ready within {self._timeout:g} s"
        return kvrelay.UnavailableError(problem)

    def refusal(self, cause: str, reason: str) -> kvrelay.Error:
        """Counts and returns a refusal for overload."""
        self._counters[f"refusals.{cause}"] += 1
        return kvrelay.OverloadedError(f"the server is overloaded: {reason}; try again later")


def _has_room(capacity: Capacity, unplaced: int, prompts: Collection[int]) -> bool:
    workers = max(capacity.decode_workers, 1)
    return unplaced < _UNPLACED_PER_WORKER * workers and (
        len(prompts) < _PROMPTS_PER_WORKER * workers
        or sum(prompts) < _BACKLOG_SECONDS * capacity.prompt_tokens_per_second
    )


def _serves(capacity: Capacity, ticket: Ticket) -> bool:
    if ticket.fingerprint:
        return ticket.fingerprint in capacity.fingerprints
    return capacity.decode_workers > 0
