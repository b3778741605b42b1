"""The router's queue. Workers are sent only what they can soon begin, so the waiting is done here,
where it is bounded, is fair between tenants, and costs no prefill.
"""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import kvrelay

_MOST_QUEUED_TOKENS = 4_000_000
_MOST_QUEUED_BYTES = 256 << 20
# For each decode worker: requests that may wait there for pages, and that may be short of their
# first token however long their prompts are. The second lets a short prompt overtake a long one.
_UNPLACED_PER_WORKER = _PROMPTS_PER_WORKER = 4
# Beyond those, prompts are let in until they add up to this much work.
_BACKLOG_SECONDS = 5.0
# What a request weighs in its tenant's share, besides its prompt.
_REQUEST_TOKENS = 256


@dataclass(frozen=True)
class Capacity:
    decode_workers: int
    prompt_tokens_per_second: float
    fingerprints: Collection[str]  # on which a reply that has begun could go on


@dataclass(eq=False)
class Ticket:
    tenant: str
    verdict: asyncio.Future[kvrelay.Error | None]
    arrived: float
    size: int  # of the request as it came, which is kept however few its tokens
    tokens: int = 0  # until its prompt is known, it cannot be let in
    fingerprint: str = ""
    # A further choice of a request that was let in. It shares that one's prompt and its place, so
    # it counts against no limit of the queue: it pushes nobody out, and is not pushed out.
    is_sibling: bool = False

    @property
    def queued_tokens(self) -> int:
        return 0 if self.is_sibling else self.tokens


@dataclass
class _Line:
    """One tenant's waiting requests, and how fast they have lately been let in."""

    since: float
    tickets: deque[Ticket] = field(default_factory=deque)
    requests: int = 0  # its tickets but for siblings
    admissions: deque[float] = field(default_factory=deque)

    def expected_wait(self, now: float, horizon: float) -> float:
        """0 until the line has stood long enough to tell a burst from an overload."""
        while self.admissions and self.admissions[0] < now - horizon:
            self.admissions.popleft()
        watched = min(now - self.since, horizon)
        if watched < horizon / 3:
            return 0.0
        return len(self.tickets) * watched / (len(self.admissions) + 1)


class Admission:
    def __init__(
        self,
        capacity: Callable[[], Capacity],
        most_queued: int,
        seconds: float,
        counters: Counter[str],
    ) -> None:
        self._capacity, self._counters = capacity, counters
        self._most_queued, self._seconds = most_queued, seconds
        self._lines: dict[str, _Line] = {}
        self.queued = self.queued_tokens = self._queued_bytes = 0
        self._shares: Counter[str] = Counter()  # of requests that were let in and have not ended
        self._unplaced: set[Ticket] = set()
        self._starting: dict[Ticket, int] = {}  # to the tokens between it and its first token

    def check(self, tenant: str) -> None:
        """Refuses at once a request that would only wait in vain."""
        if (line := self._lines.get(tenant)) is None:
            return
        if self.queued >= self._most_queued and line is self._longest_line():
            raise self._refusal("queue_full", f"{self.queued:,} requests are queued")
        wait = line.expected_wait(time.monotonic(), self._seconds)
        if wait > self._seconds and self._capacity().decode_workers:
            raise self._refusal("too_slow", f"the queue is about {wait:.0f} s long")

    @contextmanager
    def ticket(
        self, tenant: str, size: int = 0, *, resumes: bool = False, is_sibling: bool = False
    ) -> Iterator[Ticket]:
        """A place in the queue, and later a share of the workers, until the block ends."""
        ticket = Ticket(tenant, asyncio.get_running_loop().create_future(), time.monotonic(), size)
        ticket.is_sibling = is_sibling
        line = self._lines.setdefault(tenant, _Line(ticket.arrived))
        (line.tickets.appendleft if resumes or is_sibling else line.tickets.append)(ticket)
        line.requests += not is_sibling
        self.queued += not is_sibling
        self._queued_bytes += size
        try:
            self._shed()
            if ticket.verdict.done() and (refusal := ticket.verdict.result()):
                raise refusal
            yield ticket
        finally:
            if not ticket.verdict.done():
                self._leave_line(ticket)
            elif ticket.verdict.result() is None:
                self._shares[tenant] -= ticket.tokens + _REQUEST_TOKENS
                self.started(ticket)

    def grow(self, ticket: Ticket, size: int) -> None:
        """Its images have become pixels."""
        if not ticket.verdict.done():
            ticket.size += size
            self._queued_bytes += size
            self._shed()

    async def wait(self, ticket: Ticket, tokens: int, fingerprint: str) -> None:
        """Returns when the request may go to a worker."""
        if not ticket.verdict.done():
            ticket.tokens, ticket.fingerprint = tokens, fingerprint
            self.queued_tokens += ticket.queued_tokens
            self._admit()
            self._shed()
        if not ticket.verdict.done():
            left = ticket.arrived + self._seconds - time.monotonic()
            await asyncio.wait([ticket.verdict], timeout=left)
        # A reply that has begun is not ended by overload, for as long as its weights are served.
        while not ticket.verdict.done() and fingerprint in self._capacity().fingerprints:
            await asyncio.wait([ticket.verdict], timeout=max(self._seconds, 1))
        if not ticket.verdict.done():
            has_workers = not fingerprint and self._capacity().decode_workers
            raise self.no_room() if has_workers else self.no_worker(fingerprint)
        if refusal := ticket.verdict.result():
            raise refusal

    def starting(self, ticket: Ticket, tokens: int) -> None:
        """It needs pages. A reply that moves says so again, and thus goes before the queue."""
        self._unplaced.add(ticket)
        self._starting[ticket] = tokens

    def placed(self, ticket: Ticket, uncached_tokens: int) -> None:
        self._unplaced.discard(ticket)
        self._starting[ticket] = uncached_tokens
        self._admit()

    def started(self, ticket: Ticket) -> None:
        self._unplaced.discard(ticket)
        self._starting.pop(ticket, None)
        self._admit()

    def workers_changed(self) -> None:
        for line in self._lines.values():
            line.since = time.monotonic()
            line.admissions.clear()
        self._admit()

    def _admit(self) -> None:
        if not self._lines:
            return
        capacity = self._capacity()
        while ticket := self._next(capacity):
            self._lines[ticket.tenant].admissions.append(time.monotonic())
            self._leave_line(ticket)
            self._shares[ticket.tenant] += ticket.tokens + _REQUEST_TOKENS
            self.starting(ticket, ticket.tokens)
            ticket.verdict.set_result(None)

    def _longest_admissible(self, capacity: Capacity) -> float:
        """In tokens. A prompt that waits for pages does not hold up one of half its length."""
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

        firsts = (next(filter(can_go, line.tickets), None) for line in self._lines.values())
        return min(
            filter(None, firsts),
            key=lambda ticket: (self._shares[ticket.tenant], ticket.arrived),
            default=None,
        )

    def _shed(self) -> None:
        """Whoever has the most queued gives way, so one tenant cannot fill the queue for all."""
        while self.queued > self._most_queued:
            self._turn_away(self._longest_line(), f"{self._most_queued:,} requests are queued")
        while self.queued_tokens > _MOST_QUEUED_TOKENS and self.queued > 1:
            line = max(
                self._lines.values(), key=lambda line: sum(t.queued_tokens for t in line.tickets)
            )
            self._turn_away(line, f"{_MOST_QUEUED_TOKENS:,} prompt tokens are queued")
        while self._queued_bytes > _MOST_QUEUED_BYTES:
            line = max(self._lines.values(), key=lambda line: sum(t.size for t in line.tickets))
            self._turn_away(line, f"{_MOST_QUEUED_BYTES >> 20} MiB of requests are queued")

    def _turn_away(self, line: _Line, reason: str) -> None:
        ticket = next(each for each in reversed(line.tickets) if not each.is_sibling)
        self._leave_line(ticket)
        ticket.verdict.set_result(self._refusal("queue_full", reason))

    def _longest_line(self) -> _Line:
        return max(self._lines.values(), key=lambda line: line.requests)

    def _leave_line(self, ticket: Ticket) -> None:
        line = self._lines[ticket.tenant]
        line.tickets.remove(ticket)
        if not line.tickets:
            del self._lines[ticket.tenant]
        line.requests -= not ticket.is_sibling
        self.queued -= not ticket.is_sibling
        self.queued_tokens -= ticket.queued_tokens
        self._queued_bytes -= ticket.size

    def no_room(self) -> kvrelay.Error:
        return self._refusal("queue_timeout", f"no decode worker had room in {self._seconds:g} s")

    def no_worker(self, fingerprint: str) -> kvrelay.Error:
        self._counters["refusals.no_worker"] += 1
        which = f" with system_fingerprint {fingerprint}" if fingerprint else ""
        problem = f"no decode worker{which} was ready within {self._seconds:g} s"
        return kvrelay.UnavailableError(problem)

    def _refusal(self, cause: str, reason: str) -> kvrelay.Error:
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
