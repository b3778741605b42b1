"""Splits a reply's text into reasoning, answer and tool calls as it arrives.

The parser is a generator that waits whenever it needs more text, so the parts are the same however
the text was cut. What turns out not to be a call of a known tool is part of the answer.
"""

import json
import re
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TypeVar

from kvrelay.v1.inference_pb2 import GenerateResponse
from router_svc.output.reply_text import possible_start
from router_svc.preprocess.chat.formats import CallFormat, Thinking
from router_svc.preprocess.chat.prompt import ReplyFormat

T = TypeVar("T")
Waiting = Generator[None, None, T]  # yields whenever it needs more text, and returns a T
Sink = Callable[[str], object]

_SPACE = " \t\r\n"
_ARGUMENTS_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("id", "type")
_WORD = re.compile(r"[\w.:+-]*")


class _Input:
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
        yield from self.skip(_SPACE)
        return (yield from self.starts_with(literal)) and bool(self.take(len(literal)))

    def word(self) -> Waiting[str]:
        while (match := _WORD.match(self.text)) and match[0] == self.text and not self.has_ended:
            yield
        return self.take(match.end() if match else 0)

    def until(self, marker: str, sink: Sink) -> Waiting[bool]:
        """Sends `sink` the text before the marker, without trailing space. False if none comes."""
        while (end := self.text.find(marker)) < 0:
            if self.has_ended:
                sink(self.take(len(self.text)))
                return False
            certain = len(self.text[: possible_start(self.text, marker)].rstrip(_SPACE))
            sink(self.text[:certain])
            self.text = self.text[certain:]
            yield
        before = self.text[:end].rstrip(_SPACE)
        sink(before)
        self.text, self.tentative = self.text[len(before) :], []
        self.take(end - len(before) + len(marker))
        return True

    def value(self, sink: Sink) -> Waiting[bool]:
        """Sends `sink` one JSON value, found by brackets and quotes. False if it is cut short."""
        yield from self.skip(_SPACE)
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
        yield from self.skip(_SPACE)
        return _unquoted((yield from self.whole_value())) if self.text.startswith('"') else None


def _unquoted(text: str) -> str | None:
    with suppress(ValueError):  # bad JSON, or half a surrogate pair that cannot be encoded
        return str(json.loads(text, strict=False)).encode().decode()
    return None


class ReplyParser:
    def __init__(self, reply_format: ReplyFormat, call_id: Callable[[int], str]) -> None:
        self.calls = self.whole_calls = 0
        self._reply_format, self._call_id = reply_format, call_id
        self._names = {tool.name for tool in reply_format.use.callable}
        self._input, self._out = _Input(), GenerateResponse()
        self._reading = self._read()

    @property
    def is_done(self) -> bool:
        """Whether the reply may have only one call, and has finished it."""
        return self.whole_calls > 0 and not self._reply_format.use.is_parallel

    def add(self, text: str, response: GenerateResponse, *, last: bool) -> None:
        """Puts the parts that are now certain in `response`."""
        self._input.text += text
        self._input.has_ended, self._out = last, response
        next(self._reading, None)

    def _emit_text(self, text: str) -> None:
        # Where a call is required, any other text is the start of one that was cut short.
        if not self._reply_format.use.is_required:
            self._out.text += text

    def _emit_reasoning(self, text: str) -> None:
        self._out.reasoning += text

    def _emit_arguments(self, text: str) -> None:
        if self._out.tool_calls:
            self._out.tool_calls[-1].arguments += text
        elif text:
            self._out.tool_calls.add(index=self.calls - 1, arguments=text)

    def _begin_call(self, name: str) -> None:
        self._out.tool_calls.add(index=self.calls, id=self._call_id(self.calls), name=name)
        self.calls += 1

    def _read(self) -> Waiting[None]:
        if thinking := self._reply_format.thinking:
            yield from self._read_reasoning(thinking)
        if call_format := self._reply_format.calls:
            yield from self._read_calls_and_answer(call_format)
            return
        while True:
            self._emit_text(self._input.text)
            self._input.text = ""
            yield

    def _read_reasoning(self, thinking: Thinking) -> Waiting[None]:
        source = self._input
        if not thinking.is_open and not (yield from source.accept(thinking.opener)):
            return source.unread()
        yield from source.skip(_SPACE)
        yield from source.until(thinking.closer, self._emit_reasoning)
        yield from source.skip("\n")
        source.tentative.clear()

    def _read_calls_and_answer(self, call_format: CallFormat) -> Waiting[None]:
        source = self._input
        if call_format.is_bare and not (yield from self._read_calls(call_format)):
            source.unread()
        while not self.is_done and (yield from source.until(call_format.opener, self._emit_text)):
            if not (yield from self._read_calls(call_format)):
                self._emit_text("".join(source.tentative))

    def _read_calls(self, call_format: CallFormat) -> Waiting[bool]:
        """Reads the calls that follow one opener. False if there were none."""
        source, before = self._input, self.calls
        if call_format.is_list:
            yield from source.accept("[")
        read = self._read_named_call if call_format.before_arguments else self._read_object
        while (yield from read(call_format)):
            self.whole_calls += 1
            source.tentative.clear()
            if self.is_done:
                return True
            if not ((yield from source.accept(",")) or (yield from source.accept(";"))):
                if closer := "]" if call_format.is_list else call_format.closer:
                    yield from source.accept(closer)
                yield from source.skip(_SPACE)
                return True
        if self.calls > before and self.calls == self.whole_calls:
            self._emit_text(
                "".join(source.tentative)
            )  # what followed the last call was not another
        return self.calls > before

    def _read_named_call(self, call_format: CallFormat) -> Waiting[bool]:
        source = self._input
        yield from source.skip(_SPACE)
        if (name := (yield from source.word())) not in self._names:
            return False
        if (yield from source.accept(call_format.before_id)):
            yield from source.word()
        yield from source.accept(call_format.before_arguments)
        yield from source.skip(_SPACE)
        if not source.text.startswith("{"):
            return False
        self._begin_call(name)
        return (yield from source.value(self._emit_arguments))

    def _read_object(self, call_format: CallFormat) -> Waiting[bool]:
        """Reads a call that is a JSON object. Its arguments stream if its name came first."""
        source, name, arguments, begun = self._input, None, "", False
        if not (yield from source.accept("{")):
            return False
        while not (yield from source.accept("}")):
            yield from source.accept(",")
            key = yield from source.string()
            if key is None or not (yield from source.accept(":")):
                return begun  # models sometimes leave out the last brace
            if not begun and key not in ("name", *_ARGUMENTS_KEYS, *_OTHER_KEYS):
                return False
            yield from source.skip(_SPACE)
            if begun or key in _OTHER_KEYS:
                yield from source.whole_value()
            elif key == "name":
                if (name := (yield from source.string())) not in self._names:
                    return False
            elif source.text.startswith('"'):
                arguments = (yield from source.string()) or ""
            elif name is None:
                arguments = yield from source.whole_value()
            else:
                self._begin_call(name)
                begun = True
                if not (yield from source.value(self._emit_arguments)):
                    return False
        if not begun:
            # With no opener, {"name": ...} alone is more likely an answer than a call.
            if name is None or (call_format.is_bare and not arguments):
                return False
            self._begin_call(name)
            self._emit_arguments(arguments or "{}")
        return True
