"""Who is in the cluster, and who has which prefix."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence

from google.protobuf.message import DecodeError

import kvrelay
from common.cluster.index import REDIS_ERRORS, IndexReader
from common.cluster.service import Service
from kvrelay.v1 import cluster_pb2 as pb
from router_svc.member import Member
from router_svc.mismatches import ENGINE_ROLES, name_mismatches, router_lag, why_unused

log = logging.getLogger(__name__)

_ROLES = ["router", "prefill", "decode", "store"]


class Members:
    """Redis only supplies addresses and advice. Each member's state comes from the member."""

    def __init__(self, service: Service, own: pb.WorkerStatus, addresses: Iterable[str]) -> None:
        """`own` is what this router's status says of its model."""
        self._service, self._own = service, own
        self._reader = IndexReader(service.index) if service.index else None
        self._read_problem = ""
        self.changed = asyncio.Event()  # replaced each time that it is set
        self._given = set(addresses)
        self._ever_ready: set[tuple[str, str]] = set()  # roles and fingerprints
        self.listeners: list[Callable[[], None]] = []
        self._members = {address: self._meet(address) for address in self._given}
        self._other_routers: list[pb.WorkerStatus] = []

    @property
    def index(self) -> str:
        if self._reader is None:
            return "embedded"
        return "degraded" if self._index_problem() else "redis"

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

    def _meet(self, address: str) -> Member:
        return Member(address, self._service.credentials.dial(address), self._on_change)

    def _on_change(self) -> None:
        for member in self._members.values():
            if member.status.state == "ready":
                self._ever_ready.add((member.status.role, member.status.system_fingerprint))
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()
        for listener in self.listeners:
            listener()

    async def follow(self) -> None:
        """Keeps the membership up to date until it is cancelled."""
        try:
            while True:
                await asyncio.gather(self._discover(), asyncio.sleep(1))
                for member in self._members.values():
                    member.count_second()
        finally:
            for member in self._members.values():
                member.forget()

    async def _discover(self) -> None:
        if self._reader is None:
            return
        try:
            listed, routers = await self._reader.processes()
        except (*REDIS_ERRORS, DecodeError, UnicodeError) as error:  # or an entry is not ours
            return self._degrade(error)
        self._read_problem = ""
        own = self._service.describe()
        # One that had this address before us is gone, though its entry has yet to expire.
        self._other_routers = [router for router in routers if router.address != own.address]
        for address in listed - self._members.keys():
            self._members[address] = self._meet(address)
        for address in self._members.keys() - listed - self._given:
            status = self._members[address].status
            if status.state == "lost" or not status.id:
                self._members.pop(address).forget()

    def _degrade(self, error: Exception) -> None:
        if not self._read_problem:
            log.warning("cannot read Redis (%s); asking known workers directly", error)
        self._read_problem, self._other_routers = f"cannot read Redis: {error}", []

    def _serves(self, status: pb.WorkerStatus, role: str, fingerprint: str) -> bool:
        if status.role != role or role == "store":
            return status.role == role
        return fingerprint in ("", status.system_fingerprint) and not why_unused(status, self._own)

    def lag(self) -> str:
        """Says so if this router's template or defaults are not its workers'."""
        workers = (member.status for role in ENGINE_ROLES for member in self.ready(role))
        return router_lag(self._own, workers)

    def _distinct(self) -> Iterable[Member]:
        """--peers and Redis may know one process by two addresses."""
        return {m.status.id or m.address: m for m in reversed(self._members.values())}.values()

    def ready(self, role: str, fingerprint: str = "", room: int = 0) -> list[Member]:
        return self._in_state("ready", role, fingerprint, room)

    def decoders(self, fingerprint: str, room: int = 0) -> list[Member]:
        """A reply that is tied to a fingerprint may, as a last resort, go to a draining worker."""
        ready = self.ready("decode", fingerprint, room)
        if ready or not fingerprint:
            return ready
        return self._in_state("draining", "decode", fingerprint, room)

    def possible_stores(self) -> list[Member]:
        """In any state, and with whoever has yet to say what it is."""
        return [member for member in self._distinct() if member.status.role in ("store", "")]

    def fingerprints(self) -> set[str]:
        workers = self.ready("decode") + self._in_state("draining", "decode", "", 0)
        return {worker.status.system_fingerprint for worker in workers}

    async def drain(self, name: str) -> str:
        """Returns the id of the process with this id or address."""
        own = self._service.describe()
        if name in (own.id, own.address):
            self._service.stop_requested.set()
            return own.id
        for member in self._members.values():
            if member.status.id and name in (member.status.id, member.address):
                await member.stop()
                return member.status.id
        for router in self._other_routers:
            if name in (router.id, router.address):
                problem = f"{router.id} is another router; ask it itself, at {router.address}"
                raise kvrelay.InvalidRequestError(problem, "worker")
        raise kvrelay.NotFoundError(f"no process has the id or address {name!r}; see the status")

    def _in_state(self, state: str, role: str, fingerprint: str, room: int) -> list[Member]:
        return [
            member
            for member in self._distinct()
            if self._serves(member.status, role, fingerprint)
            and member.status.state == state
            and member.room >= room
        ]

    def has_lost_all(self, role: str, fingerprint: str) -> bool:
        """As opposed to never having had any, which is a choice."""
        had = (role, "" if role == "store" else fingerprint) in self._ever_ready
        return had and not self.ready(role, fingerprint)

    def all_given_are_ready(self) -> bool:
        return all(self._members[address].status.state == "ready" for address in self._given)

    async def cached_blocks(self, members: Sequence[Member], hashes: list[bytes]) -> list[int]:
        """How many of these blocks, from the first, each member has."""
        if not members or not hashes:
            return [0] * len(members)
        if self._reader and self.index == "redis":
            try:
                ids = [member.status.id for member in members]
                return await self._reader.prefix_lengths(ids, hashes)
            except REDIS_ERRORS as error:
                self._degrade(error)
        return await asyncio.gather(*(member.match(hashes) for member in members))

    async def reports(self) -> list[pb.DescribeResponse]:
        """Of every worker and store that has ever answered."""
        return await asyncio.gather(*(m.report() for m in self._distinct() if m.status.id))

    async def status(self) -> pb.StatusResponse:
        workers = await asyncio.gather(*(member.fresh_status() for member in self._distinct()))
        workers += [self._service.describe(), *self._other_routers]
        workers.sort(key=lambda status: (_rank(status.role), status.address))
        name_mismatches(workers, self._own)
        return pb.StatusResponse(
            index=self.index, index_problem=self._index_problem(), workers=workers
        )


def _rank(role: str) -> int:
    return _ROLES.index(role) if role in _ROLES else len(_ROLES)
