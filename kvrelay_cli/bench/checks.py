"""Checks on flag values, made before any load is sent."""

import math
import os
from pathlib import Path
from urllib.parse import urlsplit

from common.machine.errors import StartupError


def positive(flag: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise StartupError(f"{flag} is {value:g}; give a finite number above 0")
    return value


def within(flag: str, value: int, low: int, high: int) -> int:
    if not low <= value <= high:
        raise StartupError(f"{flag} is {value}; give a number from {low:,} to {high:,}")
    return value


def rates(flag: str, text: str | None) -> tuple[float, ...]:
    if text is None:
        return ()
    try:
        values = [float(part) for part in text.split(",")]
    except ValueError:
        raise StartupError(f"{flag} is {text!r}; give numbers such as 0.5,1,2") from None
    return tuple(positive(flag, value) for value in values)


def base_url(text: str) -> str:
    """The server's root. OpenAI's clients include /v1 in it and vLLM's bench does not."""
    try:
        url = urlsplit(text)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    # The value is not repeated, nor later saved, if it may hold a password.
    if not valid or "@" in url.netloc or url.query or url.fragment:
        raise StartupError(
            "--base-url is not of the form http://HOST:PORT[/PATH]; "
            "correct it, and pass any key with --api-key"
        )
    return url.geturl().rstrip("/").removesuffix("/v1")


def api_key(text: str | None) -> str | None:
    key = (text or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise StartupError("--api-key holds characters that no HTTP header can; check the key")
    return key or None


def output(flag: str, path: Path, others: list[Path]) -> None:
    if any(path.resolve() == other.resolve() for other in others):
        raise StartupError(f"{flag} would overwrite {path}, which is in use; choose another name")
    writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not writable:
        raise StartupError(f"cannot write {path}; give {flag} a file in a writable folder")


def plot(path: Path, others: list[Path]) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise StartupError(f"--plot is {path}; give a name that ends in .png or .svg")
    output("--plot", path, others)
