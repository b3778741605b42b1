"""Reads the requests in a batch file, however it was saved."""

import codecs
import hashlib
import io
import json
import shutil
import string
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import orjson

from common.api.openai.replies import ChatReplies, CompletionReplies, Replies
from common.api.openai.requests import Body, ChatBody, CompletionBody
from common.machine.errors import StartupError
from kvrelay import InvalidRequestError

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_ROUTES: dict[str, tuple[type[Body], type[Replies]]] = {
    _CHAT: (ChatBody, ChatReplies),
    _COMPLETIONS: (CompletionBody, CompletionReplies),
}
ID_PREFIX = "batch_req_"
_ID_KEYS = ("custom_id", "id")
# Files that were joined have a byte-order mark in the middle, and DOS ends one with Ctrl-Z.
_PADDING = string.whitespace + "\ufeff\xa0\x1a"
_UNDECODABLE = "\udcff"
codecs.register_error("kvrelay.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


@dataclass(frozen=True)
class Entry:
    line: int
    id: str  # a digest of its request, by which an earlier run's result is known
    custom_id: bytes  # JSON
    request: dict[str, Any] | InvalidRequestError
    defaults: dict[str, Any]

    def parse(self, model: str | None) -> tuple[Body, type[Replies]]:
        if isinstance(self.request, InvalidRequestError):
            raise self.request
        fields = {key: value for key, value in self.request.items() if key not in _ID_KEYS}
        is_plain = not fields.keys() & {"body", "url"}
        url, body_fields = _from_plain_line(fields) if is_plain else _from_openai_line(fields)
        body_fields = {key: value for key, value in body_fields.items() if value is not None}
        kind, replies = _ROUTES[url]
        body = kind.parse(self.defaults | body_fields | ({"model": model} if model else {}))
        if is_plain and "max_tokens" not in self.defaults | body_fields:
            body.max_tokens = None  # as `kvrelay generate` has it, not OpenAI's 16
        return body, replies


def _from_plain_line(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if fields.get("messages") is None and fields.get("prompt") is None:
        raise InvalidRequestError("a line needs prompt, messages, or url and body")
    return _COMPLETIONS if fields.get("messages") is None else _CHAT, fields


def _from_openai_line(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    url, body = fields.get("url"), fields.get("body")
    if others := fields.keys() - {"method", "url", "body"}:
        raise InvalidRequestError(f"{min(others)} is not supported beside body", min(others))
    if str(fields.get("method", "POST")).upper() != "POST":
        raise InvalidRequestError("method must be POST", "method")
    if not isinstance(url, str) or url not in _ROUTES:
        raise InvalidRequestError(f"url must be {' or '.join(_ROUTES)}", "url")
    if not isinstance(body, dict):
        raise InvalidRequestError("body must be a JSON object", "body")
    return url, body


def _read_request(text: str) -> dict[str, Any] | InvalidRequestError:
    if _UNDECODABLE in text:
        return InvalidRequestError("it has bytes that are not UTF-8; save the file as UTF-8")
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        return InvalidRequestError(
            f"it is not valid JSON ({error.msg}, column {error.colno}); put one request on a line"
        )
    if isinstance(value, str):
        return {"prompt": value}
    if isinstance(value, dict):
        try:
            orjson.dumps(value)
        except orjson.JSONEncodeError:
            return InvalidRequestError("it is nested too deeply")
        return value
    return InvalidRequestError("it must be a JSON object or string; put one request on a line")


def _custom_id(text: str, request: object, position: int) -> bytes:
    fields = request if isinstance(request, dict) else {}
    for key in _ID_KEYS:
        if isinstance(value := fields.get(key), float):  # which may have lost digits
            as_written = json.loads(text, parse_int=str, parse_float=str)[key]
            return str(as_written).encode()
        if value is not None:
            return json.dumps(value, ensure_ascii=False).encode()
    return b'"request-%d"' % position


def _is_json(text: str) -> bool:
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return True


class BatchFile:
    def __init__(self, text: IO[str], defaults: dict[str, Any]) -> None:
        self._text, self._defaults = text, defaults
        self.count, self._first, self._last = 0, "", ""
        for _, line in self._lines():
            self.count, self._first, self._last = self.count + 1, self._first or line, line

    def problem(self) -> str:
        """What is wrong with the file as a whole, or ""."""
        first, last, fix = self._first, self._last, "put one request on a line, as this does: jq -c"
        if not self.count:
            return "has no requests"
        if first[0] + last[-1] == "[]" and (self.count == 1 or not _is_json(first)):
            return f"is a JSON array, not JSON Lines; {fix} '.[]'"
        if first == "{" and last == "}":
            return f"has objects that span lines, so it is not JSON Lines; {fix} ."
        return ""

    def _lines(self) -> Iterator[tuple[int, str]]:
        self._text.seek(0)
        for number, line in enumerate(self._text, 1):
            if text := line.strip(_PADDING):
                yield number, text

    def entries(self) -> Iterator[Entry]:
        repeats: Counter[bytes] = Counter()
        first_lines: dict[bytes, int] = {}
        for position, (number, text) in enumerate(self._lines(), 1):
            request = _read_request(text)
            custom_id = _custom_id(text, request, position)
            if (first := first_lines.setdefault(custom_id, number)) != number:
                problem = f"custom_id {custom_id.decode()[:100]} is also that of line {first}"
                request = InvalidRequestError(f"{problem}; give each its own", "custom_id")
            # The id covers the request's content, and not its line number or its spacing, so that
            # editing the file keeps earlier results.
            content = text if isinstance(request, InvalidRequestError) else request
            digest = hashlib.sha256(json.dumps([content, self._defaults]).encode()).digest()[:16]
            repeats[digest] += 1
            name = ID_PREFIX + hashlib.sha256(b"%b%d" % (digest, repeats[digest])).hexdigest()[:24]
            yield Entry(number, name, custom_id, request, self._defaults)


@contextmanager
def open_batch(name: str, defaults: dict[str, Any]) -> Iterator[BatchFile]:
    with ExitStack() as files:
        source: IO[bytes] = sys.stdin.buffer
        if name != "-":
            source = files.enter_context(Path(name).open("rb"))
        if not source.seekable():  # it is read twice, to count and to answer
            copy = files.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source, copy)
            source = copy
        source.seek(0)
        encoding = json.detect_encoding(source.read(4))
        batch = BatchFile(io.TextIOWrapper(source, encoding, "kvrelay.mark"), defaults)
        if problem := batch.problem():
            raise StartupError(f"{'standard input' if name == '-' else name} {problem}")
        yield batch
