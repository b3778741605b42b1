"""Who is in the cluster, and who has which prefix."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from google.protobuf.message import DecodeError

import kvrelay
from common.cluster.load import Ledger
from common.cluster.service import Service
from kvrelay.v1 import cluster_pb2 as pb
from router_svc.cluster.member import Member
from router_svc.cluster.mismatches import ENGINE_ROLES, name_mismatches, why_outdated, why_unused

log = logging.getLogger(__name__)

_ROLES = ["router", "prefill", "decode", "store"]


class Membership:
    """Redis only supplies addresses and advice. Each member's state comes from the member."""

    def __init__(
        self, service: Service, model_status: pb.WorkerStatus, peers: Iterable[str]
    ) -> None:
        """`model_status` describes this router's model. `peers` are the addresses in --peers."""
        self._service, self._model_status = service, model_status
        self._reader = service.index.reader() if service.index else None
        self._read_problem = ""
        self.changed = asyncio.Event()  # is set, and replaced, when a member changes state
        self._peers = set(peers)
        self._ever_ready: set[tuple[str, str]] = set()  # (role, fingerprint)
        self.adapter_statuses: Callable[[], Iterable[pb.AdapterStatus]] = tuple
        self.listeners: list[Callable[[], None]] = []
        self._members = {address: self._connect(address) for address in self._peers}
        self._other_routers: list[pb.WorkerStatus] = []

    @property
    def index(self) -> str:
        """Where blocks are looked up, in the words of status."""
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

    def _connect(self, address: str) -> Member:
        return Member(address, self._service.credentials.dial(address), self._on_change)

    def _on_change(self) -> None:
        for member in self._members.values():
            if member.status.state == "ready":
                self._ever_ready.add((member.status.role, member.status.system_fingerprint))
        self._group_by_machine()
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()
        for listener in self.listeners:
            listener()

    def _group_by_machine(self) -> None:
        machines = defaultdict[str, list[Ledger]](list)
        for member in self._distinct():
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
                for member in self._members.values():
                    member.tick()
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

    def _serves(self, status: pb.WorkerStatus, role: str, fingerprint: str) -> bool:
        if status.role != role or role == "store":
            return status.role == role
        return fingerprint in ("", status.system_fingerprint) and not why_unused(
            status, self._model_status
        )

    def model_mismatch(self) -> str:
        """Says so if this router's chat template or sampling defaults are not its workers'."""
        workers = (member.status for role in ENGINE_ROLES for member in self.ready(role))
        return why_outdated(self._model_status, workers)

    def _distinct(self) -> Iterable[Member]:
        """Each process once, though --peers and Redis may know it by two addresses."""
        return {m.status.id or m.address: m for m in reversed(self._members.values())}.values()

    def ready(self, role: str, fingerprint: str = "", room: int = 0) -> list[Member]:
        """Those that can take a request of `room` tokens. An empty fingerprint matches any."""
        return self._in_state("ready", role, fingerprint, room)

    def decode_workers(self, fingerprint: str = "", room: int = 0) -> list[Member]:
        """The ready ones. With none, a reply pinned to a fingerprint may use draining ones."""
        ready = self.ready("decode", fingerprint, room)
        if ready or not fingerprint:
            return ready
        return self._in_state("draining", "decode", fingerprint, room)

    def possible_stores(self) -> list[Member]:
        """The stores in any state, and the members that have yet to say what they are."""
        return [member for member in self._distinct() if member.status.role in ("store", "")]

    def fingerprints(self) -> set[str]:
        """Those on which a reply that has begun could go on."""
        workers = self.ready("decode") + self._in_state("draining", "decode", "", 0)
        return {worker.status.system_fingerprint for worker in workers}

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

    def _in_state(self, state: str, role: str, fingerprint: str, room: int) -> list[Member]:
        return [
            member
            for member in self._distinct()
            if self._serves(member.status, role, fingerprint)
            and member.status.state == state
            and member.max_request_tokens >= room
        ]

    def has_lost_all(self, role: str, fingerprint: str) -> bool:
        """Whether the role had members and has none. Never having had one is no fault."""
        had = (role, "" if role == "store" else fingerprint) in self._ever_ready
        return had and not self.ready(role, fingerprint)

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
        return await asyncio.gather(*(m.report() for m in self._distinct() if m.status.id))

    async def status(self) -> pb.StatusResponse:
        workers = await asyncio.gather(*(member.fresh_status() for member in self._distinct()))
        workers += [self._service.describe(), *self._other_routers]
        workers.sort(key=lambda status: (_rank(status.role), status.address))
        name_mismatches(workers, self._model_status)
        return pb.StatusResponse(
            index=self.index,
            index_problem=self._index_problem(),
            workers=workers,
            adapters=self.adapter_statuses(),
        )


def _rank(role: str) -> int:
    return _ROLES.index(role) if role in _ROLES else len(_ROLES)
