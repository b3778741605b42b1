"""Memory sizes as people write them."""

import re

from common.machine.errors import StartupError

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes in "512MiB", "4Gi", "1.5GB" or "1000". As in Kubernetes, an `i` means 1024."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 512MiB or 4GiB")
    number, unit, binary = match.groups(default="")
    return int(float(number) * (1024 if binary else 1000) ** _POWERS[unit.lower()])


def size_of(setting: str, flag: str) -> int:
    try:
        return parse_size(setting)
    except ValueError as error:
        raise StartupError(f"{flag}: {error}") from None


def size_or_auto(setting: str, flag: str) -> int | None:
    """None for `auto`."""
    return None if setting == "auto" else size_of(setting, flag)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"
