"""CORS: lets the pages of the origins in --allowed-origins call the HTTP routes."""

import re

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from common.machine.errors import StartupError

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([1-9][0-9]{0,4}))?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}
# A page can read no other header of ours unless it is named here.
_EXPOSED_HEADERS = ("X-Request-Id", "Request-Id", "Retry-After", "X-Should-Retry")


def _as_browsers_write(origin: str) -> str:
    """Origins are compared as text, so one in another form would never match."""
    if origin == "*":
        return origin
    match = _ORIGIN.fullmatch(origin.lower())
    if not match or int(match[3] or 0) >= 1 << 16:
        raise StartupError(
            f"--allowed-origins has {origin!r}, which is no origin; write * or "
            "SCHEME://HOST[:PORT] with no path, such as https://app.example.com"
        )
    scheme, host, port = match.groups()
    return f"{scheme}://{host}" if port == _DEFAULT_PORTS.get(scheme) else match[0]


def open_to_origins(app: ASGIApp, allowed_origins: str) -> ASGIApp:
    """Wraps the whole app, so that preflights need no key and errors have the headers too."""
    listed = filter(None, map(str.strip, allowed_origins.split(",")))
    if not (origins := [_as_browsers_write(origin) for origin in listed]):
        return app
    return CORSMiddleware(
        app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=_EXPOSED_HEADERS
    )
