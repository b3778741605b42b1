"""Who is in the cluster, and who has which prefix."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from google.protobuf.message import DecodeError

import kvrelay
from common.cluster.load import Ledger
from common.cluster.service import Service
from kvrelay.v1 import cluster_pb2 as pb
from router_svc.cluster.member import Member

log = logging.getLogger(__name__)

_ROLES = ["router", "prefill", "decode", "store"]
# Workers drop the connections of a router that has been frozen for somewhat longer than this.
_SUSPENDED_SECONDS = 4.0


class Membership:
    """Redis only supplies addresses and advice. Each member's state comes from the member."""

    def __init__(self, service: Service, peers: Iterable[str]) -> None:
        """`peers` are the addresses in --peers."""
        self._service = service
        self._reader = service.index.reader() if service.index else None
        self._read_problem = ""
        self.changed = asyncio.Event()  # is set, and replaced, when a member changes state
        self._peers = set(peers)
        self.ever_ready: set[tuple[str, str]] = set()  # (role, fingerprint)
        # Whether the processes that were there at its start have answered, or had time to.
        self.has_settled = False
        self._ticked_at, self._woke_at = time.monotonic(), -math.inf
        self.describe_models: Callable[[pb.StatusResponse], None] = lambda _: None
        self.listeners: list[Callable[[], None]] = []
        self._members = {address: self._connect(address) for address in self._peers}
        self._other_routers: list[pb.WorkerStatus] = []

    @property
    def index(self) -> str:
        """Where blocks are looked up, in the words of status."""
        if self._reader is None:
            return "embedded"
        return "degraded" if self._index_problem() else "redis"

    @property
    def was_suspended(self) -> bool:
        """Whether this router stood still so lately that its members' statuses may be stale."""
        now = time.monotonic()
        is_waking = now - self._ticked_at > _SUSPENDED_SECONDS
        return is_waking or now - self._woke_at < _SUSPENDED_SECONDS

    def _index_problem(self) -> str:
        """Why Redis may lack a process, or some of a process's blocks."""
        if self._reader is None:
            return ""
        statuses = (member.status for member in self._members.values())
        others = (
            f"{status.id}: {status.index_problem}"
            for status in statuses
            if status.index_problem and status.state != "lost"
        )
        return self._service.index_problem or self._read_problem or next(others, "")

    def _connect(self, address: str) -> Member:
        return Member(address, self._service.credentials.dial(address), self.announce_change)

    def announce_change(self) -> None:
        self.has_settled = self.has_settled or self.has_tried_all()
        for member in self._members.values():
            if member.status.state == "ready":
                self.ever_ready.add((member.status.role, member.status.system_fingerprint))
        self._group_by_machine()
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()
        for listener in self.listeners:
            listener()

    async def wait_for_change(self, seconds: float) -> None:
        """Returns at the next change, or after so many seconds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.changed.wait()

    def _group_by_machine(self) -> None:
        machines = defaultdict[str, list[Ledger]](list)
        for member in self.distinct():
            if member.ledger.pace.machine and not member.is_lost:
                machines[member.ledger.pace.machine].append(member.ledger)
        for ledgers in machines.values():
            for ledger in ledgers:
                ledger.neighbours = [other for other in ledgers if other is not ledger]

    async def follow(self) -> None:
        """Keeps the membership up to date until it is cancelled."""
        try:
            while True:
                await asyncio.gather(self._discover(), asyncio.sleep(1))
                if (now := time.monotonic()) - self._ticked_at > _SUSPENDED_SECONDS:
                    self._woke_at = now
                self._ticked_at = now
                for member in self._members.values():
                    member.tick()
                if self._members and not self.has_settled:
                    self.has_settled = True
                    self.announce_change()
        finally:
            for member in self._members.values():
                member.close()

    async def _discover(self) -> None:
        if self._reader is None:
            return
        try:
            listed, routers = await self._reader.processes()
        except (*self._reader.errors, DecodeError, UnicodeError) as error:  # or a foreign entry
            return self._degrade(error)
        self._read_problem = ""
        this_router = self._service.describe()
        # An earlier router at this address is gone, though its entry may have yet to expire.
        self._other_routers = [
            router for router in routers if router.address != this_router.address
        ]
        for address in listed - self._members.keys():
            self._members[address] = self._connect(address)
        for address in self._members.keys() - listed - self._peers:
            status = self._members[address].status
            if status.state == "lost" or not status.id:
                self._members.pop(address).close()

    def _degrade(self, error: Exception) -> None:
        if not self._read_problem:
            log.warning("cannot read Redis (%s); asking known workers directly", error)
        self._read_problem, self._other_routers = f"cannot read Redis: {error}", []

    def distinct(self) -> Iterable[Member]:
        """Each process once, though --peers and Redis may know it by two addresses."""
        return {m.status.id or m.address: m for m in reversed(self._members.values())}.values()

    def stores(self) -> list[Member]:
        """The ready ones."""
        return [own for own in self.possible_stores() if own.status.state == "ready"]

    def possible_stores(self) -> list[Member]:
        """The stores in any state, and the members that have yet to say what they are."""
        return [member for member in self.distinct() if member.status.role in ("store", "")]

    async def drain(self, name: str) -> str:
        """Drains the process with this id or address, and returns its id."""
        this_router = self._service.describe()
        if name in (this_router.id, this_router.address):
            self._service.stop_requested.set()
            return this_router.id
        for member in self._members.values():
            if member.status.id and name in (member.status.id, member.address):
                await member.stop()
                return member.status.id
        for router in self._other_routers:
            if name in (router.id, router.address):
                problem = f"{router.id} is another router; ask it itself, at {router.address}"
                raise kvrelay.InvalidRequestError(problem, "worker")
        raise kvrelay.NotFoundError(f"no process has the id or address {name!r}; see the status")

    def has_tried_all(self) -> bool:
        return not any(member.is_untried for member in self._members.values())

    def all_peers_are_ready(self) -> bool:
        return all(self._members[address].status.state == "ready" for address in self._peers)

    async def cached_blocks(self, members: Sequence[Member], hashes: list[bytes]) -> list[int]:
        """How many of these blocks, from the first, each member has."""
        if not members or not hashes:
            return [0] * len(members)
        if self._reader and self.index == "redis":
            try:
                ids = [member.status.id for member in members]
                return await self._reader.prefix_lengths(ids, hashes)
            except self._reader.errors as error:
                self._degrade(error)
        return await asyncio.gather(*(member.match(hashes) for member in members))

    async def reports(self) -> list[pb.DescribeResponse]:
        """The status and memory use of every worker and store that has ever answered."""
        return await asyncio.gather(*(m.report() for m in self.distinct() if m.status.id))

    async def status(self) -> pb.StatusResponse:
        asked = (member.fresh_status() for member in self.distinct())
        return self._status_of(await asyncio.gather(*asked))

    def snapshot(self) -> pb.StatusResponse:
        """As `status`, from what each member last said."""
        return self._status_of(member.status for member in self.distinct())

    def _status_of(self, members: Iterable[pb.WorkerStatus]) -> pb.StatusResponse:
        workers = [*members, self._service.describe(), *self._other_routers]
        workers.sort(key=lambda status: (_rank(status.role), status.address))
        status = pb.StatusResponse(
            index=self.index, index_problem=self._index_problem(), workers=workers
        )
        self.describe_models(status)
        return status


def _rank(role: str) -> int:
    return _ROLES.index(role) if role in _ROLES else len(_ROLES)
