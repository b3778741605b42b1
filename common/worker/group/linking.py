"""Connects a rank to the others, over the group's own sockets and, on GPUs, also over NCCL."""

import secrets
from collections.abc import Sequence

from common.cluster.addresses import (
    bind,
    interface_of,
    is_wildcard,
    join_address,
    local_host,
    split_address,
)
from common.cluster.service import Service
from common.engine.sharding.decoder import ShardDecoder
from common.engine.sharding.links import piece_routes, row_routes
from common.engine.sharding.nccl import NcclTransport
from common.engine.sharding.sockets import SocketTransport
from common.worker.group.handshake import SECRET_BYTES, Handshake, Route
from kvrelay.v1.group_pb2 import Meeting

_ROWS, _PIECES = range(2)


class Linker:
    """Sets up one rank's links. Its port is open from construction until `connect` returns."""

    def __init__(self, service: Service, decoder: ShardDecoder) -> None:
        self._service, self._host, self._links = service, service.settings.host, decoder.links
        self._nccl = None
        if decoder.ops.backend == "cuda":
            links = decoder.links
            self._nccl = NcclTransport(links.grid, links.rank, links.seconds, links.device)
        self._listener = bind(self._host, 0, "--host", listen=True)
        self.address = join_address(service.advertised_host, self._listener.getsockname()[1])

    def call_meeting(self, others: Sequence[str]) -> Meeting:
        """On rank 0, makes the Meeting for all ranks. `others` are their addresses, by rank."""
        secret = secrets.token_bytes(SECRET_BYTES)
        meeting = Meeting(secret=secret, addresses=[self.address, *others])
        if self._nccl:
            listener = bind(self._host, 0, "--host", listen=True)
            meeting.store_port = listener.getsockname()[1]
            self._nccl.host_store(listener, local_host(self._host))
        return meeting

    def join_meeting(self, meeting: Meeting, group_address: str) -> None:
        """On any other rank, prepares to connect to the ranks that `meeting` lists.

        Rank 0's host is taken from `group_address`, since that host is known to be reachable.
        """
        host, _ = split_address(group_address)
        meeting.addresses[0] = join_address(host, split_address(meeting.addresses[0])[1])
        if self._nccl:
            self._nccl.join_store(host, meeting.store_port)

    def connect(self, meeting: Meeting) -> None:
        """Every rank calls this at the same time."""
        links, rank = self._links, self._links.rank
        routes = [Route(_PIECES, *pair) for pair in piece_routes(links.grid) if rank in pair]
        if not self._nccl:
            routes += [Route(_ROWS, *pair) for pair in row_routes(links.grid) if rank in pair]
        handshake = Handshake(meeting, self._service.credentials, links.seconds)
        opened = handshake.open(rank, routes, self._listener)

        def transport(lane: int) -> SocketTransport:
            in_lane = [route for route in routes if route.lane == lane]
            return SocketTransport(
                outgoing={
                    route.receiver: opened[route] for route in in_lane if route.sender == rank
                },
                incoming={
                    route.sender: opened[route] for route in in_lane if route.receiver == rank
                },
            )

        if self._nccl:
            own_host = self._service.advertised_host if is_wildcard(self._host) else self._host
            self._nccl.connect(interface_of(own_host))
        links.connect(self._nccl or transport(_ROWS), transport(_PIECES))
