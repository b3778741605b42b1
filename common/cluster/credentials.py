"""Certificates, and how the services of one cluster know each other."""

import hmac
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

import kvrelay
from common.cluster.rpc import open_channel
from common.cluster.settings import ServiceSettings
from common.machine.errors import StartupError
from kvrelay.protocol.channels import is_token, with_bearer

# Services dial each other by address, so their certificates all carry this one name instead.
CERTIFICATE_NAME = "kvrelay"


def bearer_of(authorization: str) -> str:
    scheme, _, token = authorization.strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _read(path: str, flag: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {flag} {path}: {error.strerror}") from None


@dataclass(frozen=True, repr=False)
class Certificate:
    chain: bytes
    key: bytes

    @classmethod
    def read(cls, prefix: str, certfile: str | None, keyfile: str | None) -> "Certificate | None":
        """Checks the files too: given bad ones, gRPC would say only that it cannot listen."""
        flags = f"--{prefix}-certfile and --{prefix}-keyfile"
        if not (certfile or keyfile):
            return None
        if not (certfile and keyfile):
            raise StartupError(f"{flags} go together; give both")
        chain, key = _read(certfile, f"--{prefix}-certfile"), _read(keyfile, f"--{prefix}-keyfile")
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certfile, keyfile, password="")
        except OSError:
            raise StartupError(
                f"{flags} must be a PEM certificate and its own key, without a passphrase"
            ) from None
        return cls(chain, key)

    def for_server(self, authorities: bytes | None = None) -> grpc.ServerCredentials:
        """With `authorities`, callers need a certificate that one of them signed."""
        return grpc.ssl_server_credentials([(self.key, self.chain)], authorities, bool(authorities))


def _read_authorities(path: str) -> bytes:
    authorities = _read(path, "--cluster-ca-certs")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError:
        raise StartupError(f"--cluster-ca-certs {path} holds no PEM certificate") from None
    return authorities


def _mutual_tls(settings: ServiceSettings, *, server_side: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(settings.cluster_certfile or "", settings.cluster_keyfile)
    context.load_verify_locations(settings.cluster_ca_certs)
    return context


class ClusterCredentials:
    """What guards calls between services: a shared token, mutual TLS, both or neither."""

    def __init__(self, settings: ServiceSettings, role: str = "") -> None:
        self._role = role
        # A secret that was kept in a file tends to end in a newline.
        self._token = settings.cluster_token and settings.cluster_token.strip()
        if self._token is not None and not is_token(self._token):
            raise StartupError("--cluster-token must be printable ASCII with no spaces")
        certificate = Certificate.read(
            "cluster", settings.cluster_certfile, settings.cluster_keyfile
        )
        if bool(certificate) != bool(settings.cluster_ca_certs):
            raise StartupError(
                "mutual TLS needs all of --cluster-certfile, --cluster-keyfile and "
                "--cluster-ca-certs"
            )
        self.server_tls: grpc.ServerCredentials | None = None
        self._client_tls: grpc.ChannelCredentials | None = None
        self._socket_tls: dict[bool, ssl.SSLContext] = {}  # by whether it is the server's side
        if certificate and settings.cluster_ca_certs:
            authorities = _read_authorities(settings.cluster_ca_certs)
            self.server_tls = certificate.for_server(authorities)
            self._client_tls = grpc.ssl_channel_credentials(
                authorities, certificate.key, certificate.chain
            )
            self._socket_tls = {
                side: _mutual_tls(settings, server_side=side) for side in (False, True)
            }

    @property
    def are_set(self) -> bool:
        return bool(self._token or self.server_tls)

    def check(self, method: str, authorization: str) -> None:
        token = bearer_of(authorization).encode(errors="replace")
        if self._token and not hmac.compare_digest(token, self._token.encode()):
            raise kvrelay.AuthenticationError("it needs the cluster's --cluster-token")

    def secure(self, connection: socket.socket, *, server_side: bool) -> socket.socket:
        """Puts a plain connection under mutual TLS, if the cluster has that."""
        if not self._socket_tls:
            return connection
        name = None if server_side else CERTIFICATE_NAME
        return self._socket_tls[server_side].wrap_socket(
            connection, server_side, server_hostname=name
        )

    def dial(self, address: str) -> grpc.aio.Channel:
        channel = open_channel(address, self._client_tls, CERTIFICATE_NAME, self._role)
        return with_bearer(channel, self._token)
