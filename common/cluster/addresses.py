"""Listening sockets, and the addresses that peers use to reach them.

Either wildcard, 0.0.0.0 or ::, means every address of both families, as it does to gRPC.
"""

import errno
import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

import psutil

from common.machine.errors import StartupError

Address = IPv4Address | IPv6Address


def join_address(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _ipv4_first(addresses: list[Address]) -> list[Address]:
    """Most clients take "localhost" to mean IPv4, and more peers can reach IPv4."""
    return sorted(addresses, key=lambda address: address.version)


def _look_up(host: str) -> list[Address]:
    found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    return _ipv4_first([ip_address(entry[4][0]) for entry in found])


def _resolve(host: str) -> Address:
    try:
        return _look_up(host)[0]
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--host {host} is not an address of this machine: {error}") from None


def _interfaces() -> dict[Address, str]:
    """This machine's addresses, each with the name of its interface."""
    return {
        ip_address(entry.address): name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }


def interface_of(host: str) -> str:
    """The name of the interface with this address, or "" if none has it, as behind NAT."""
    interfaces = _interfaces()
    return next((interfaces[address] for address in _look_up(host) if address in interfaces), "")


def is_loopback(host: str) -> bool:
    return _resolve(host).is_loopback


def is_wildcard(host: str) -> bool:
    return _resolve(host).is_unspecified


def local_host(host: str) -> str:
    """What this machine should dial to reach a server that listens on `host`."""
    return "127.0.0.1" if is_wildcard(host) else host.strip("[]")


def reachable_host(host: str) -> str:
    """What peers should dial to reach a server that listens on `host`."""
    if not is_wildcard(host):
        return host
    candidates = _ipv4_first(list(_interfaces()))
    with suppress(OSError, UnicodeError):  # a machine's name need not resolve
        candidates = _look_up(socket.gethostname()) + candidates
    routable = (
        address for address in candidates if not (address.is_loopback or address.is_link_local)
    )
    return str(next(routable, local_host(host)))


def bind(host: str, port: int, flag: str, *, listen: bool = False) -> socket.socket:
    """A bound socket, or an error that names `flag`. Until it listens, another may bind too."""
    address = _resolve(host)
    if address.is_unspecified:
        address = ip_address("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
    bound = socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if address.version == 6:
        bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    try:
        bound.bind((str(address), port))
        if listen:
            bound.listen()
    except OSError as error:
        bound.close()
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"port {port} is already in use; choose another {flag}") from None
        raise StartupError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return bound
