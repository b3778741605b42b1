"""The flags by which a command reaches a router."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, TypeVar

import kvrelay
from common.cluster.settings import Flag
from common.machine.errors import StartupError
from kvrelay.protocol.routers import RouterPool

T = TypeVar("T")


@dataclass(frozen=True)
class Connection:
    target: Annotated[str, Flag("A router's HOST:GRPC_PORT, or several with commas.")] = (
        "localhost:50051"
    )
    api_key: Annotated[str | None, Flag("The API key, if the router has any set.")] = None
    tls: Annotated[bool, Flag("Connect over TLS.")] = False
    ssl_ca_certs: Annotated[str | None, Flag("Connect over TLS, trusting this PEM file.")] = None

    def client(self) -> kvrelay.Client:
        return self._open(kvrelay.Client)

    def routers(self) -> RouterPool:
        """For calls in protobuf's terms, below the client."""
        return self._open(RouterPool)

    def _open(self, kind: Callable[..., T]) -> T:
        targets = [address.strip() for address in self.target.split(",")]
        key = self.api_key and self.api_key.strip()
        try:
            return kind(targets, timeout=None, api_key=key, tls=self.ssl_ca_certs or self.tls)
        except OSError as error:
            raise StartupError(f"cannot read {self.ssl_ca_certs}: {error.strerror}") from None
        except ValueError as error:
            raise StartupError(str(error)) from None
