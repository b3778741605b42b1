"""Counts what a request holds before it is parsed.

A parser holds the GIL, and a few bytes of input can become a hundred bytes of objects.
"""

import asyncio
from collections.abc import Iterator

from google.protobuf.descriptor import Descriptor

from common.api.errors import TooLargeError

MAX_VALUES = 1_200_000  # a context of 1,048,576 token ids fits
MAX_OBJECTS = 300_000  # a logit_bias for each of 262,144 tokens fits
# A resumed reply has the tokens of all its choices, and in protobuf a number costs little.
MAX_PACKED_NUMBERS = 1 << 22

_BYTES_PER_VALUE = 40
_FIELDS_PER_TURN = 2048  # the event loop is given to other requests after this many
_SCAN_BYTES = 1 << 20
_VARINT, _LENGTH = 0, 2  # protobuf's wire types
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_CONTINUING = bytes(range(0x80, 0x100))  # every byte of a varint but its last


def _check(count: int, limit: int, what: str, field: str = "") -> None:
    if count > limit:
        problem = f"{field or 'the request'} has over {limit:,} {what}; send fewer at a time"
        raise TooLargeError(problem, field)


class JsonCount:
    """Counts the values in JSON as its chunks arrive, and raises TooLargeError at too many.

    Text that is not valid JSON is left for the parser to refuse.
    """

    def __init__(self, field: str = "") -> None:
        self._bytes = self._values = self._quotes = self._containers = 0
        self._field, self._escape, self._is_ascii = field, b"", True

    @property
    def parsed_bytes(self) -> int:
        """About the most memory that it takes once parsed. One wide character widens a string."""
        return self._bytes * (1 if self._is_ascii else 4) + self._values * _BYTES_PER_VALUE

    def add(self, chunk: bytes) -> None:
        plain = (self._escape + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if plain.endswith(b"\\") else b""
        self._bytes += len(chunk)
        self._is_ascii = self._is_ascii and plain.isascii() and b"\\u" not in plain
        runs = plain.split(b'"')
        outside = b"".join(runs[self._quotes % 2 :: 2])
        containers = outside.count(b"[") + outside.count(b"{")
        self._quotes += len(runs) - 1
        self._containers += containers
        self._values += containers + outside.count(b",")
        objects = self._containers + self._quotes // 2
        _check(objects, MAX_OBJECTS, "strings, arrays and objects", self._field)
        _check(self._values, MAX_VALUES, "values", self._field)

    def add_whole(self, text: bytes) -> None:
        """Adds a separate JSON text, which does not continue a string that the last left open."""
        self._quotes, self._escape = self._quotes + self._quotes % 2, b""
        self.add(text)


async def check_message(data: bytes, kind: Descriptor) -> None:
    """Raises TooLargeError if a serialized protobuf message has too many fields or numbers."""
    if len(data) <= MAX_OBJECTS:
        return
    numbers = 0
    for fields, packed in enumerate(_fields(memoryview(data), kind), 1):
        for start in range(0, len(packed), _SCAN_BYTES):
            numbers += len(bytes(packed[start : start + _SCAN_BYTES]).translate(None, _CONTINUING))
            _check(numbers, MAX_PACKED_NUMBERS, "token ids")
        _check(fields, MAX_OBJECTS, "fields")
        if not fields % _FIELDS_PER_TURN:
            await asyncio.sleep(0)


def _fields(data: memoryview, kind: Descriptor) -> Iterator[memoryview | bytes]:
    """An item for each field at any depth: its bytes if they are packed numbers, or else none."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        packed: memoryview | bytes = b""
        if tag & 7 == _VARINT:
            _, at = _varint(data, at)
        elif tag & 7 == _LENGTH:
            size, start = _varint(data, at)
            at, field = start + size, kind.fields_by_number.get(tag >> 3 & 0x1FFFFFFF)
            if field and field.is_packed:
                packed = data[start:at]
            elif (
                size
                and field
                and (inner := field.message_type)
                and not inner.GetOptions().map_entry
            ):
                yield from _fields(data[start:at], inner)
        else:
            at += _FIXED_BYTES.get(tag & 7, 0)
        yield packed


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    return 0, len(data)  # the parser will refuse it
