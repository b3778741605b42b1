"""Opens gRPC channels that carry credentials."""

import ipaddress
import os
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

import grpc

C = TypeVar("C", grpc.Channel, grpc.aio.Channel)

_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # Finds a frozen router within about 15 seconds. Routers allow pings this often.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 5000),  # how long a connection attempt may take
    ("grpc.use_local_subchannel_pool", 1),
)
_CALL_KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")


def is_token(text: str) -> bool:
    """Whether the text can be a bearer token, which goes in a header unescaped."""
    return bool(text) and text.isascii() and text.isprintable() and " " not in text


def proxy_options(target: str) -> tuple[tuple[str, int], ...]:
    """Options that keep a loopback target away from `https_proxy`, which gRPC would obey."""
    address = target.rpartition("/")[2].removeprefix("dns:").partition(",")[0]
    host = ""
    try:
        host = urlsplit("//" + address.removeprefix("ipv4:").removeprefix("ipv6:")).hostname or ""
        number = ipaddress.ip_address(host)
        number = getattr(number, "ipv4_mapped", None) or number
        is_local = number.is_loopback or number.is_unspecified
    except ValueError:
        is_local = host.rstrip(".").rpartition(".")[2] == "localhost"
    return (("grpc.enable_http_proxy", 0),) if is_local else ()


class _BearerChannel:
    """Adds a bearer token to every call.

    gRPC's own call credentials need TLS, and its interceptors slow every message of a stream.
    """

    def __init__(self, channel: object, token: str) -> None:
        self._channel, self._metadata = channel, (("authorization", f"Bearer {token}"),)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._channel, name)
        if name not in _CALL_KINDS:
            return found
        return lambda *args, **kwargs: partial(found(*args, **kwargs), metadata=self._metadata)


def with_bearer(channel: C, token: str | None) -> C:
    return cast(C, _BearerChannel(channel, token)) if token else channel


class Dialer:
    def __init__(self, api_key: str | None, tls: bool | str | os.PathLike[str]) -> None:
        if api_key and not is_token(api_key):
            raise ValueError("an API key is printable ASCII with no spaces or line ends")
        self._api_key = api_key
        self._tls = None
        if tls is not False:
            authorities = None if tls is True else Path(tls).read_bytes()
            self._tls = grpc.ssl_channel_credentials(authorities)

    def blocking(self, address: str) -> grpc.Channel:
        options = _OPTIONS + proxy_options(address)
        if self._tls:
            return with_bearer(grpc.secure_channel(address, self._tls, options), self._api_key)
        return with_bearer(grpc.insecure_channel(address, options), self._api_key)

    def for_asyncio(self, address: str) -> grpc.aio.Channel:
        options = _OPTIONS + proxy_options(address)
        if self._tls:
            return with_bearer(grpc.aio.secure_channel(address, self._tls, options), self._api_key)
        return with_bearer(grpc.aio.insecure_channel(address, options), self._api_key)
