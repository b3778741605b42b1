"""Reads text as it arrives. Each method is a generator that waits whenever it needs more."""

import json
import re
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TypeVar

from router_svc.output.reply_text import possible_start
from router_svc.preprocess.chat.formats import MARKER

T = TypeVar("T")
Waiting = Generator[None, None, T]  # yields whenever it needs more text, and returns a T
Sink = Callable[[str], object]

SPACE = " \t\r\n"
_WORD = re.compile(r"[\w.:+-]*")


class Scanner:
    """Text that has arrived and has not been read."""

    def __init__(self) -> None:
        self.text, self.has_ended = "", False
        self.tentative: list[str] = []  # read, but answer text if it proves to be no call

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        self.tentative.append(taken)
        return taken

    def unread(self) -> None:
        """Puts the tentative text back, to be read again."""
        self.text = "".join(self.tentative) + self.text
        self.tentative.clear()

    def starts_with(self, literal: str) -> Waiting[bool]:
        while len(self.text) < len(literal) and literal.startswith(self.text):
            if self.has_ended:
                return False
            yield
        return self.text.startswith(literal)

    def skip(self, characters: str) -> Waiting[None]:
        while True:
            self.take(len(self.text) - len(self.text.lstrip(characters)))
            if self.text or self.has_ended:
                return
            yield

    def accept(self, literal: str) -> Waiting[bool]:
        """Reads any whitespace, and then the literal. False if the literal is not next."""
        yield from self.skip(SPACE)
        return (yield from self.starts_with(literal)) and bool(self.take(len(literal)))

    def accept_all(self, text: str) -> Waiting[bool]:
        """Reads a format's fixed text, with any whitespace or none around its markers."""
        for piece in MARKER.sub(r" \1 ", text).split():
            if not (yield from self.accept(piece)):
                return False
        return True

    def peek(self, pattern: re.Pattern[str]) -> Waiting[str]:
        """The run of characters that comes next and that the pattern matches."""
        while (match := pattern.match(self.text)) and match[0] == self.text and not self.has_ended:
            yield
        return match[0] if match else ""

    def word(self, pattern: re.Pattern[str] = _WORD) -> Waiting[str]:
        return self.take(len((yield from self.peek(pattern))))

    def verbatim_until(self, marker: str, sink: Sink, padding: str = "") -> Waiting[bool]:
        """Sends `sink` the text before the marker, less one `padding`. False if none comes."""
        while (end := self.text.find(marker)) < 0:
            certain = self.text[: possible_start(self.text, marker)].removesuffix(padding)
            sink(self.take(len(certain)))
            if self.has_ended:
                sink(self.take(len(self.text)))
                return False
            yield
        sink(self.take(end).removesuffix(padding))
        self.take(len(marker))
        return True

    def until(self, marker: str, sink: Sink) -> Waiting[bool]:
        """Sends `sink` the text before the marker, without trailing space. False if none comes."""
        while (end := self.text.find(marker)) < 0:
            if self.has_ended:
                sink(self.take(len(self.text)))
                return False
            certain = len(self.text[: possible_start(self.text, marker)].rstrip(SPACE))
            sink(self.text[:certain])
            self.text = self.text[certain:]
            yield
        before = self.text[:end].rstrip(SPACE)
        sink(before)
        self.text, self.tentative = self.text[len(before) :], []
        self.take(end - len(before) + len(marker))
        return True

    def value(self, sink: Sink) -> Waiting[bool]:
        """Sends `sink` one JSON value, found by brackets and quotes. False if it is cut short."""
        yield from self.skip(SPACE)
        if not self.text.startswith(("{", "[", '"')):
            sink(word := (yield from self.word()))
            return bool(word)
        depth, quoted, escaped = 0, False, False
        while True:
            for count, character in enumerate(self.text, 1):
                if quoted:
                    quoted, escaped = escaped or character != '"', not escaped and character == "\\"
                else:
                    quoted = character == '"'
                    depth += (character in "{[") - (character in "}]")
                if depth == 0 and not quoted:
                    sink(self.take(count))
                    return True
            sink(self.take(len(self.text)))
            if self.has_ended:
                return False
            yield

    def whole_value(self) -> Waiting[str]:
        """One JSON value's text, or "" if it is cut short."""
        pieces: list[str] = []
        return "".join(pieces) if (yield from self.value(pieces.append)) else ""

    def string(self) -> Waiting[str | None]:
        yield from self.skip(SPACE)
        return _unquoted((yield from self.whole_value())) if self.text.startswith('"') else None


def _unquoted(text: str) -> str | None:
    with suppress(ValueError):  # bad JSON, or half a surrogate pair that cannot be encoded
        return str(json.loads(text, strict=False)).encode().decode()
    return None
