"""Turns a call's arguments into JSON as they arrive, whichever way the model writes them."""

import re
from contextlib import suppress

import orjson

from router_svc.output.scanning import SPACE, Scanner, Sink, Waiting
from router_svc.preprocess.chat.call_text import as_json
from router_svc.preprocess.chat.formats import MARKER, CallFormat, Literals, Tags
from router_svc.preprocess.chat.schemas import (
    Schema,
    argument_schemas,
    constants,
    possible_types,
    type_of,
)
from router_svc.preprocess.checks import MAX_JSON_DEPTH

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_BRACKETS = {"[": "]", "(": ")"}
_SCALAR = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^=:,(){}\[\]\n]*")
_QUOTE_AND_SPACE = re.compile(r"'\s*")
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{0,4}|x[0-9a-fA-F]{0,2}|.)?", re.DOTALL)
_JSON_ESCAPE = re.compile(r'\\(?:u.{4}|["\\/bfnrt])')


def arguments_are_next(source: Scanner, form: CallFormat) -> Waiting[bool]:
    """Reads what follows a tool's name. False if this proves to be no call."""
    has_marks = yield from source.accept_all(form.after_name)
    yield from source.skip(SPACE)
    if form.arguments is None:
        return source.text.startswith("{")
    if isinstance(form.arguments, Tags) and has_marks:
        has_some = yield from source.starts_with(form.arguments.before_key)
        return has_some or (yield from source.starts_with(form.tail.strip()))
    return has_marks


def read_arguments(source: Scanner, form: CallFormat, schema: Schema, emit: Sink) -> Waiting[bool]:
    """Reads to the end of a call. False if its arguments are cut short or malformed."""
    if isinstance(form.arguments, Tags):
        return (yield from _read_tagged(source, form.arguments, form.tail, schema, emit))
    if isinstance(form.arguments, Literals):
        return (yield from _LiteralReader(source, form.arguments, emit).pairs(form.tail, 0))
    if is_whole := (yield from source.value(emit)):
        yield from source.accept_all(form.tail)
    return is_whole


def _escaping(emit: Sink) -> Sink:
    return lambda text: emit(as_json(text)[1:-1])


def _read_string_until(source: Scanner, marker: str, emit: Sink, padding: str) -> Waiting[bool]:
    emit('"')
    if is_whole := (yield from source.verbatim_until(marker, _escaping(emit), padding)):
        emit('"')
    return is_whole


def _read_tagged(
    source: Scanner, tags: Tags, tail: str, schema: Schema, emit: Sink
) -> Waiting[bool]:
    after_key = next(filter(None, MARKER.split(tags.before_value))).strip()
    emit("{")
    comma = ""
    while (yield from source.accept(tags.before_key)):
        pieces: list[str] = []
        if not (yield from source.verbatim_until(after_key, pieces.append)):
            return False
        yield from source.accept_all(tags.before_value.removeprefix(after_key))
        if (yield from source.starts_with(tags.padding)):
            source.take(len(tags.padding))
        key = "".join(pieces).strip()
        emit(f"{comma}{as_json(key)}: ")
        comma = ", "
        if not (yield from _read_tagged_value(source, tags, argument_schemas(schema, key), emit)):
            return False
    if is_whole := (yield from source.accept_all(tail)):
        emit("}")
    return is_whole


def _read_tagged_value(
    source: Scanner, tags: Tags, schemas: list[Schema], emit: Sink
) -> Waiting[bool]:
    """Only the schema tells the string 12 from the number."""
    if (types := possible_types(schemas)) == {"string"}:
        return (yield from _read_string_until(source, tags.closer, emit, tags.padding))
    pieces: list[str] = []
    if not (yield from source.verbatim_until(tags.closer, pieces.append, tags.padding)):
        return False
    text = "".join(pieces)
    written, kind = _PYTHON_WORDS.get(text.strip(), text.strip()), "string"
    with suppress(orjson.JSONDecodeError):
        kind = type_of(orjson.loads(written))
    is_listed = any(text in (constants(schema) or ()) for schema in schemas)
    is_string = is_listed or kind == "string" or (kind not in types and "string" in types)
    emit(as_json(text) if is_string else written)
    return True


class _LiteralReader:
    """Reads Python's literals, JSON's and Gemma's. Each method is False if it finds none."""

    def __init__(self, source: Scanner, syntax: Literals, emit: Sink) -> None:
        self._source, self._quote, self._emit = source, syntax.quote, emit

    def pairs(self, closer: str, depth: int) -> Waiting[bool]:
        source, comma = self._source, ""
        self._emit("{")
        while not (yield from source.accept(closer)):
            self._emit(comma)
            if not (yield from self._key()):
                return False
            self._emit(": ")
            if not (yield from self._value(depth + 1)):
                return False
            comma = ", "
            yield from source.accept(",")
        self._emit("}")
        return True

    def _items(self, closer: str, depth: int) -> Waiting[bool]:
        source, comma = self._source, ""
        self._emit("[")
        while not (yield from source.accept(closer)):
            self._emit(comma)
            if not (yield from self._value(depth + 1)):
                return False
            comma = ", "
            yield from source.accept(",")
        self._emit("]")
        return True

    def _key(self) -> Waiting[bool]:
        source = self._source
        is_whole = yield from self._string()
        if is_whole is None and (key := (yield from source.word(_BARE_KEY)).strip()):
            self._emit(as_json(key))
        elif not is_whole:
            return False
        return (yield from source.accept(":")) or (yield from source.accept("="))

    def _value(self, depth: int) -> Waiting[bool]:
        source = self._source
        if depth > MAX_JSON_DEPTH:
            return False
        if (yield from source.accept("{")):
            return (yield from self.pairs("}", depth))
        if source.text[:1] in _BRACKETS:
            return (yield from self._items(_BRACKETS[source.take(1)], depth))
        if (is_whole := (yield from self._string())) is not None:
            return is_whole
        if word := (yield from source.word(_SCALAR)):
            word = _PYTHON_WORDS.get(word, word)
            try:
                orjson.loads(word)
            except orjson.JSONDecodeError:
                word = as_json(word)
            self._emit(word)
        return bool(word)

    def _string(self) -> Waiting[bool | None]:
        """None if no string comes next."""
        source = self._source
        if self._quote and (yield from source.accept(self._quote)):
            return (yield from _read_string_until(source, self._quote, self._emit, ""))
        if not source.text.startswith(("'", '"')):
            return None
        quote = source.take(1)
        self._emit('"')
        while True:
            plain = source.text.partition(quote)[0].partition("\\")[0]
            _escaping(self._emit)(source.take(len(plain)))
            if source.text.startswith("\\"):
                self._emit(_as_json_escape((yield from source.word(_ESCAPE))))
            elif source.text.startswith("'") and not (yield from self._quote_ends_string()):
                self._emit(source.take(1))
            elif source.text:
                source.take(1)
                self._emit('"')
                return True
            elif source.has_ended:
                return False
            else:
                yield

    def _quote_ends_string(self) -> Waiting[bool]:
        """LFM's template does not escape an apostrophe, so its models do not."""
        length = len((yield from self._source.peek(_QUOTE_AND_SPACE)))
        return self._source.text[length : length + 1] in ",:)]}"


def _as_json_escape(escape: str) -> str:
    if _JSON_ESCAPE.fullmatch(escape):
        return escape
    if escape.startswith("\\x") and len(escape) == 4:
        return f"\\u00{escape[2:]}"
    return "'" if escape == "\\'" else as_json(escape)[1:-1]
