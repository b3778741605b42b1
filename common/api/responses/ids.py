"""The ids of responses and their items. An item's id says which response has it, and where."""

import re
import secrets

_RESPONSE = re.compile(r"resp_[0-9a-f]{32}")
_ITEM = re.compile(r"(?:rs|msg|fc)_([0-9a-f]{32})([0-9]{1,8})")
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


def new_response_id() -> str:
    """It is not the request's id, since a client may choose that, and repeat it."""
    return f"resp_{secrets.token_hex(16)}"


def is_response_id(text: str) -> bool:
    return bool(_RESPONSE.fullmatch(text))


def item_id(response_id: str, kind: str, index: int) -> str:
    return f"{_PREFIXES[kind]}_{response_id.removeprefix('resp_')}{index}"


def locate_item(text: str) -> tuple[str, int]:
    """The item's response, and its index in the output. The first is "" if the id is not ours."""
    found = _ITEM.fullmatch(text)
    return (f"resp_{found[1]}", int(found[2])) if found else ("", 0)
