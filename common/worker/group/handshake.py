"""Opens the sockets between a group's ranks, and lets nobody else in.

Only the ranks know the group's secret, which rank 0 hands out under the cluster's credentials.
"""

import hmac
import logging
import socket
import struct
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from common.cluster.addresses import split_address
from common.cluster.credentials import ClusterCredentials
from common.engine.core.events import EngineError
from kvrelay.v1.group_pb2 import Meeting

log = logging.getLogger(__name__)

SECRET_BYTES = 32
# A greeting is the group's secret, then the three fields of a Route.
_GREETING = struct.Struct(f"!{SECRET_BYTES}sIII")
_WELCOME = b"\1"
_GREETING_SECONDS = 10.0
_ACCEPT_POLL_SECONDS = 0.02


class Route(NamedTuple):
    """What one socket carries. The higher of its two ranks dials the lower."""

    lane: int
    sender: int
    receiver: int

    @property
    def dialled(self) -> int:
        return min(self.sender, self.receiver)


class Handshake:
    def __init__(self, meeting: Meeting, credentials: ClusterCredentials, seconds: float) -> None:
        self._meeting, self._credentials, self._seconds = meeting, credentials, seconds
        self._opened: dict[Route, socket.socket] = {}

    def open(
        self, rank: int, routes: Collection[Route], listener: socket.socket
    ) -> dict[Route, socket.socket]:
        """Opens a socket for each route. Every rank must call this at the same time.

        `listener` is closed afterwards, so that no port stays open.
        """
        with listener:
            for route in routes:
                if route.dialled != rank:
                    self._opened[route] = self._dial(route)
            self._accept(listener, set(routes))
        for connection in self._opened.values():
            connection.settimeout(self._seconds)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._opened

    def _dial(self, route: Route) -> socket.socket:
        address = self._meeting.addresses[route.dialled]
        try:
            connection = socket.create_connection(split_address(address), self._seconds)
            connection = self._credentials.secure(connection, server_side=False)
            connection.sendall(_GREETING.pack(self._meeting.secret, *route))
            if connection.recv(1) != _WELCOME:
                connection.close()
                raise ConnectionError("it refused this rank")
        except OSError as error:
            raise EngineError(
                f"cannot reach rank {route.dialled} at {address} ({error}); check its --host and "
                "--advertise-host, and that no firewall lies between the ranks"
            ) from None
        return connection

    def _accept(self, listener: socket.socket, routes: set[Route]) -> None:
        deadline = time.monotonic() + self._seconds
        listener.settimeout(_ACCEPT_POLL_SECONDS)
        while missing := routes.difference(self._opened.copy()):
            if time.monotonic() > deadline:
                late = min(max(route.sender, route.receiver) for route in missing)
                raise EngineError(f"rank {late} did not connect within {self._seconds:g} s")
            with suppress(TimeoutError, ConnectionError):
                connection, (host, *_) = listener.accept()
                # Each greeting is read on its own thread, so that a silent caller delays no rank.
                arguments = (connection, host, missing)
                threading.Thread(target=self._admit, args=arguments, daemon=True).start()

    def _admit(self, connection: socket.socket, host: str, awaited: set[Route]) -> None:
        connection.settimeout(_GREETING_SECONDS)
        with suppress(OSError, struct.error):
            connection = self._credentials.secure(connection, server_side=True)
            with connection.makefile("rb") as stream:
                secret, *numbers = _GREETING.unpack(stream.read(_GREETING.size))
            if hmac.compare_digest(secret, self._meeting.secret) and Route(*numbers) in awaited:
                connection.sendall(_WELCOME)
                self._opened[Route(*numbers)] = connection
                return
        log.warning("refused a connection from %s, which is not a rank of this worker", host)
        connection.close()
