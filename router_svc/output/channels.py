"""Reads the messages that gpt-oss's reply consists of: a header, then a body."""

import re
from typing import NamedTuple

from router_svc.output.scanning import Scanner, Waiting
from router_svc.preprocess.chat.formats import (
    CHANNEL,
    MESSAGE,
    NEXT_MESSAGE,
    TO_FUNCTION,
)

# A recipient comes before the channel or after it.
_FUNCTION = re.compile(re.escape(TO_FUNCTION.strip()) + r"([\w.:-]+)")
_ANALYSIS = re.compile(re.escape(CHANNEL) + r"\s*analysis")


class Header(NamedTuple):
    function: str  # empty if the message is to none
    is_reasoning: bool


def read_header(source: Scanner) -> Waiting[Header | None]:
    """None if no message comes next. A header that is cut short is no part of the answer."""
    source.tentative.clear()
    if (yield from source.accept(NEXT_MESSAGE.removesuffix("assistant"))):
        source.tentative.clear()
    elif not ((yield from source.starts_with(CHANNEL)) or (yield from source.starts_with("to="))):
        source.unread()
        return None
    pieces: list[str] = []
    if not (yield from source.verbatim_until(MESSAGE, pieces.append)):
        return None
    function = _FUNCTION.search(text := "".join(pieces))
    return Header(function[1] if function else "", bool(_ANALYSIS.search(text)))
