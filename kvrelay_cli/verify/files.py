"""Reads the replies in a file, however it was saved."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common.machine.errors import StartupError
from kvrelay import InvalidRequestError
from kvrelay_cli.verify.streams import join_events

# Files that were joined have a byte-order mark in the middle, and DOS ends one with Ctrl-Z.
_PADDING = re.compile(r"[\s\ufeff\x1a]*")
_EVENT_DATA = re.compile(r"^data:(.*)", re.MULTILINE)
_DECODER = json.JSONDecoder()


class SavedReply(NamedTuple):
    name: str  # its place in the file, or its custom_id
    reply: Any  # or the InvalidRequestError that says why there is none


def read_replies(name: str) -> Iterator[SavedReply]:
    """The file has JSON values one after another, a list of them, or one reply's events."""
    text = _read_text(name)
    start = _skip_padding(text, 0)
    if start == len(text):
        raise StartupError(f"{name} is empty")
    if text.startswith(("data:", "event:"), start):
        yield SavedReply("the stream", _read_stream(text[start:]))
        return
    line, counted = 1, 0
    while start < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            yield SavedReply(f"line {line}", InvalidRequestError(f"it is not valid JSON ({error})"))
            # In JSON Lines, the next value begins a line.
            end = text.find("\n{", start) + 1 or len(text)
        else:
            if isinstance(value, list):
                yield from (_named(own, f"entry {at}") for at, own in enumerate(value))
            else:
                yield _named(value, f"line {line}")
        start = _skip_padding(text, end)


def _skip_padding(text: str, start: int) -> int:
    padding = _PADDING.match(text, start)
    assert padding
    return padding.end()


def _read_text(name: str) -> str:
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartupError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise StartupError(f"{name} is not UTF-8 ({error.reason}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _named(value: Any, place: str) -> SavedReply:
    """A batch's result is known by its custom_id, and has the reply inside it."""
    if not (isinstance(value, dict) and "custom_id" in value):
        return SavedReply(place, value)
    name, response = json.dumps(value["custom_id"], ensure_ascii=False), value.get("response")
    if value.get("error") or not isinstance(response, dict):
        return SavedReply(name, InvalidRequestError("it has no reply"))
    return SavedReply(name, response.get("body"))


def _read_stream(text: str) -> Any:
    lines = (data.strip(" \t\x1a") for data in _EVENT_DATA.findall(text))
    try:
        return join_events([json.loads(data) for data in lines if data != "[DONE]"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        return InvalidRequestError(f"its events are damaged ({type(error).__name__}: {error})")
