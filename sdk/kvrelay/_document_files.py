"""Reads documents from files and folders, however they were saved."""

import codecs
import json
import os
import re
import string
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvrelay._errors import InvalidRequestError
from kvrelay._file_filter import FileFilter

MAX_TEXT_BYTES = 16 << 20

_LINES_SUFFIXES = (".jsonl", ".ndjson")
_SNIFFED_BYTES, _CONTEXT_BYTES = 8192, 256
_WIDE = ("utf-16", "utf-32")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Files that were joined have a byte-order mark in the middle, and DOS ends one with Ctrl-Z.
_PADDING = string.whitespace + "\ufeff\xa0\x1a"
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile(rb"[\x00-\x06\x0e-\x19]")
# A few accents or signs fit many code pages about as well, and Windows-1252 is the commonest.
_WESTERN, _WESTERN_BONUS = "Windows-1252", 0.02
_GUESSED = "it is not UTF-8, and was read as {}, which is a guess; if it is wrong, give --encoding"
_UNKNOWN = "it has bytes that cannot be read; give its --encoding, such as cp1251 or shift_jis"


@dataclass(frozen=True)
class Entry:
    """A document that was read. If `outcome` is set there is none, and `detail` says why."""

    id: str
    text: str = ""
    outcome: str = ""
    detail: str = ""


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise InvalidRequestError(f"there is no encoding {encoding!r}", "encoding") from None


def read_fields(fields: object, place: str, detail: str = "") -> Entry:
    """A document from a mapping. `place` names it in the result if it cannot be read."""
    if not isinstance(fields, Mapping):
        return Entry(place, "", "failed", 'it must be an object with "id" and "text"')
    name, text = fields.get("id"), fields.get("text")
    if isinstance(name, bool) or not isinstance(name, str | int) or name == "":
        return Entry(place, "", "failed", 'it needs an "id" that is a string or a whole number')
    if not isinstance(text, str):
        return Entry(place, "", "failed", 'it needs a "text" that is a string')
    if _SURROGATE.search(f"{name}{text}"):
        return Entry(place, "", "failed", "its id or its text is not valid Unicode")
    return Entry(str(name), text, "", detail)


def read_path(
    source: str | os.PathLike[str], encoding: str | None, wanted: FileFilter
) -> Iterator[Entry]:
    path = Path(source)
    if not os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name that is too long)
        if wanted.takes(_names(path, path)) or not os.path.lexists(path):
            yield from _read_file(path, encoding, if_not_text="failed")
        return
    errors: list[OSError] = []
    for folder, folders, names in os.walk(path, onerror=errors.append):
        inner, files = (
            [Path(folder, name) for name in sorted(listed) if not name.startswith(".")]
            for listed in (folders, names)
        )
        folders[:] = [own.name for own in inner if not wanted.excludes(_names(own, path))]
        for file in (file for file in files if wanted.takes(_names(file, path))):
            if os.path.isfile(file):  # noqa: PTH113
                yield from _read_file(file, encoding, if_not_text="skipped")
            else:
                yield Entry(_id_of(file), "", "skipped", "it is not a regular file")
        for link in (Path(folder, name) for name in folders):
            if link.is_symlink():
                yield Entry(_id_of(link), "", "skipped", "it is a link to a folder")
    for error in errors:
        yield Entry(_id_of(Path(error.filename)), "", "failed", str(error.strerror))


def _names(path: Path, given: Path) -> list[str]:
    """What a pattern may match, for the path and each folder above it up to the one that was given.

    That is its name, its path from the given folder, its path as given, and its id.
    """
    names = []
    for own in (path, *path.parents[: len(path.parts) - len(given.parts)]):
        names += [own.name, own.relative_to(given).as_posix(), own.as_posix(), _id_of(own)]
    return [name for name in names if name not in ("", ".")]


def _id_of(path: Path) -> str:
    """A file's id. It is the same however the path was spelled, so adding it again replaces it."""
    whole = Path(os.path.abspath(path))  # noqa: PTH100 (`resolve` would follow links)
    name = (whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole).as_posix()
    return name.encode(errors="backslashreplace").decode()


def _read_file(path: Path, encoding: str | None, if_not_text: str) -> Iterator[Entry]:
    """`if_not_text` is the outcome for a binary or empty file: in a folder, those are normal."""
    name, suffix = _id_of(path), path.suffix.lower()
    has_lines = suffix in _LINES_SUFFIXES
    try:
        with path.open("rb") as file:
            data = file.read(_SNIFFED_BYTES)
            wide, wide_detail = _wide_encoding(data, encoding)
            if not (wide or encoding or has_lines) and _is_binary(data):
                yield Entry(name, "", if_not_text, "it is not text; convert it first")
                return
            # Four bytes to a character at most.
            data += file.read(-1 if has_lines or suffix == ".json" else 4 * MAX_TEXT_BYTES)
        text, detail = _decode(data, wide or encoding)
        detail = detail or wide_detail
    except OSError as error:
        yield Entry(name, "", "failed", str(error.strerror))
        return
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip(_PADDING):
        yield Entry(name, "", if_not_text, "it has no text")
    elif has_lines or (suffix == ".json" and _has_documents(text)):
        yield from _read_json(text, name, detail)
    elif "\0" in text:
        yield Entry(name, "", if_not_text, "it is not text; convert it first")
    elif _SURROGATE.search(text):
        yield Entry(name, "", "failed", _UNKNOWN)
    else:
        notes = detail, _broken_json_note(text) if suffix == ".json" else ""
        yield Entry(name, text.rstrip("\x1a"), "", "; ".join(filter(None, notes)))


def _is_binary(start: bytes) -> bool:
    return start.startswith((b"%PDF-", b"{\\rtf")) or bool(_CONTROL.search(start))


def _guess_encoding(data: bytes) -> str | None:
    import chardet  # here, since it is slow to import and few files need it

    guesses = chardet.detect_all(
        data,
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
    )
    best = max(
        guesses,
        key=lambda guess: guess["confidence"] + _WESTERN_BONUS * (guess["encoding"] == _WESTERN),
    )
    return best["encoding"]


def _wide_encoding(start: bytes, declared: str | None) -> tuple[str | None, str]:
    """Detects UTF-16 or UTF-32, which would pass for binary. Adds a note if it had to guess."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding, ""
    guess = _guess_encoding(start) if b"\0" in start else None
    if not guess or not guess.startswith(_WIDE):
        return None, ""
    if declared and codecs.lookup(declared).name.startswith(tuple(f"{name}-" for name in _WIDE)):
        return declared, ""
    return guess, _GUESSED.format(guess)


def _decode(data: bytes, encoding: str | None) -> tuple[str, str]:
    """The text, with a surrogate for each unreadable byte, and a note if it had to guess."""
    if encoding and not data.startswith(codecs.BOM_UTF8):
        return data.decode(encoding, "kvrelay.surrogate"), ""
    text = data.decode("utf-8", "surrogateescape")
    # UTF-8 with a few damaged bytes is still UTF-8. As anything else, all of it would be garbled.
    bad, high = len(_SURROGATE.findall(text)), len(data) - len(data.decode("ascii", "ignore"))
    if 2 * bad <= high:
        return text, ""
    # chardet reads only the start of what it is given, so skip any long run of ASCII.
    first = len(data) - len(data.lstrip(bytes(range(128))))
    if guess := _guess_encoding(data[max(0, first - _CONTEXT_BYTES) :]):
        return data.decode(guess, "kvrelay.surrogate"), _GUESSED.format(guess)
    return text, ""


codecs.register_error("kvrelay.surrogate", lambda error: ("\udcff", getattr(error, "end", 0)))


def _has_documents(text: str) -> bool:
    """Whether a .json file is a list of documents, or JSON Lines under another name."""
    for candidate in (text, text.lstrip(_PADDING).partition("\n")[0]):
        with suppress(ValueError, RecursionError):
            value = json.loads(candidate)
            entries = value if isinstance(value, list) else [value]
            return any(isinstance(own, dict) and {"id", "text"} <= own.keys() for own in entries)
    return False


def _broken_json_note(text: str) -> str:
    """For a .json file that was probably meant as a list of documents, but cannot be parsed."""
    if '"id"' in text and '"text"' in text:
        try:
            json.loads(text)
        except (ValueError, RecursionError) as error:
            reason = error if isinstance(error, ValueError) else "it is too deep"
            return f"it is not JSON ({reason}), so it was taken as one text, and not as documents"
    return ""


def _read_json(text: str, name: str, detail: str) -> Iterator[Entry]:
    whole = None
    with suppress(ValueError, RecursionError):
        whole = json.loads(text)
    if isinstance(whole, list) or (isinstance(whole, dict) and "\n" in text.strip()):
        for number, fields in enumerate(whole if isinstance(whole, list) else [whole], 1):
            yield read_fields(fields, f"{name}, entry {number}", detail)
        return
    for number, line in enumerate(text.split("\n"), 1):
        place = f"{name}, line {number}"
        if _SURROGATE.search(line):
            yield Entry(place, "", "failed", _UNKNOWN)
        elif line := line.strip(_PADDING):
            try:
                yield read_fields(json.loads(line, strict=False), place, detail)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "it is too large or too deep")
                yield Entry(place, "", "failed", f"it is not JSON ({reason}); put one on a line")
