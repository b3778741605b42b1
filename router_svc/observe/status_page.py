"""The status page: one response that has no data in it, and may load nothing from anywhere."""

import base64
import hashlib
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_SCRIPTS = ("dom", "api", "cluster", "models", "timeline", "requests", "prompt", "main")


def _read(name: str) -> str:
    return (files("router_svc.observe") / "page" / name).read_text(encoding="utf-8")


def _source(inline: str) -> str:
    """How a content security policy names one inline script or style that it allows."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"


def page_route() -> Route:
    style, script = _read("style.css"), "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    html = _read("index.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        "default-src 'none'",
        f"script-src {_source(script)}",
        f"style-src {_source(style)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        # The browser then refuses to turn any string into markup.
        "require-trusted-types-for 'script'",
    )
    headers = {"content-security-policy": "; ".join(policy), "cache-control": "no-cache"}

    async def page(_: Request) -> Response:
        return Response(html, headers=headers, media_type="text/html")

    return Route("/", page)
