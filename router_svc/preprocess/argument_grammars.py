"""Writes the grammar of a tool's arguments, in the syntax that the model writes them in.

llguidance knows only JSON. So the parts of a schema that are written in another way become rules
here, and it is given the rest.
"""

import json
import re
from collections.abc import Iterable

from router_svc.preprocess.chat.call_text import literal_text, tagged_text
from router_svc.preprocess.chat.formats import Literals, Tags
from router_svc.preprocess.chat.schemas import (
    Schema,
    alternatives,
    constants,
    declared_types,
    properties,
)
from router_svc.preprocess.chat.tools import Tool
from router_svc.preprocess.checks import MAX_FORM_CHARACTERS, require
from router_svc.preprocess.lark import (
    Keeps,
    Rules,
    json_rule,
    literal,
    pruned,
    regex,
    schema_rule,
    text_without,
)

# Keywords that restrict a value of each type, and that the rules written here do not follow.
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf", "not", "if")
_UNENFORCED = {
    "string": (),
    "array": ("prefixItems", "uniqueItems", "contains", "unevaluatedItems"),
    "object": (
        *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
        *("dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"),
    ),
}
_DATE = (
    r"\d{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    r"|(?:0[13578]|1[02])-31)|\d\d(?:0[48]|[2468][048]|[13579][26])-02-29"
)
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_CLOCK})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"(?:{_DATE})T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_PLAIN_STRING = {"type", "title", "description", "default"}
_SINGLE_QUOTED = r"/'([^'\\]|\\['\\nrt])*'/"
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
# A definition is repeated for each argument that refers to it, so a small schema can grow.
_MAX_CHARACTERS = 8 * MAX_FORM_CHARACTERS
_VALUE_CHARACTERS = 1000  # what the time to open one value's schema counts as


def arguments_rule(rules: Rules, tool: Tool, syntax: Tags | Literals | None, keeps: Keeps) -> str:
    if not tool.parameters:
        return '"{}"' if syntax is None else '""'
    schema = {"type": "object"} | tool.parameters
    if syntax is None:
        return schema_rule(schema, keeps, strict=tool.strict)
    return _Writer(rules, tool, schema if tool.strict else pruned(schema, keeps), syntax).write()


def _count(schema: Schema, keyword: str) -> int | None:
    value = schema.get(keyword)
    return int(value) if isinstance(value, int | float) and value >= 0 else None


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, unless it is anchored."""
    branches, depth = [""], 0
    for piece in re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append("")
        else:
            branches[-1] += "\0" if piece == "$" and not depth else piece
    return "|".join(
        (branch[1:] if branch.startswith("^") else f"(?s:.*){branch}").replace("\0", "")
        + ("" if branch.endswith("\0") else "(?s:.*)")
        for branch in branches
    )


class _Writer:
    def __init__(self, rules: Rules, tool: Tool, root: Schema, syntax: Tags | Literals) -> None:
        self._rules, self._tool, self._root, self._syntax = rules, tool, root, syntax
        self._quote = syntax.quote if isinstance(syntax, Literals) else ""
        self._is_python = isinstance(syntax, Literals) and syntax.is_python
        self._separator = literal(syntax.separator) if isinstance(syntax, Literals) else ""
        # The rule for each part of the schema, by the part's id, since one may refer to itself.
        self._names: dict[int, str] = {}
        self._waiting: list[tuple[str, object]] = []

    def write(self) -> str:
        start = " | ".join(map(self._pairs, alternatives(self._root, self._root)))
        while self._waiting:
            name, schema = self._waiting.pop()
            simple = alternatives(schema, self._root)
            options = [option for each in simple for option in self._options(each)]
            require(options, "tools", f"has {self._tool.name}, whose schema no value can fit")
            self._define(" | ".join(options), name)
        return start

    def _define(self, expression: str, name: str = "", *, prefix: str = "part") -> str:
        name = name or f"{prefix}_{len(self._rules.lines)}"
        self._rules.lines.append(f"{name}: {expression}")
        self._rules.characters += len(expression)
        rule = "are too large for a grammar of this model's calls; send fewer or simpler ones"
        require(self._rules.characters <= _MAX_CHARACTERS, "tools", rule)
        return name

    def _ignore(self, keywords: Iterable[str]) -> None:
        for keyword in keywords if self._tool.strict else ():
            rule = (
                f"has the strict tool {self._tool.name}, whose {keyword} cannot be enforced in "
                "this model's format of calls; remove it, or set strict to false"
            )
            require(False, "tools", rule)

    def _check(self, schema: Schema, kind: str) -> None:
        keywords = (*_COMBINING, *_UNENFORCED[kind])
        self._ignore(key for key in keywords if schema.get(key) not in (None, False))

    def _value(self, schema: object) -> str:
        """The rule for a value, and for the tag that closes it."""
        key = id(schema)
        if key not in self._names:
            self._names[key] = f"value_{self._tool.name.encode().hex()}_{len(self._names)}"
            self._waiting.append((self._names[key], schema))
            self._rules.characters += _VALUE_CHARACTERS
        return self._names[key]

    def _options(self, schema: Schema) -> list[str]:
        syntax = self._syntax
        after = self._rules.text(syntax.after_value) if isinstance(syntax, Tags) else ""
        if (values := constants(schema)) is not None:
            return [f"{self._constant(value)} {after}" for value in values]
        options = []
        for kind in declared_types(schema):
            if kind == "string" and (self._quote or isinstance(syntax, Tags)):
                options.append(self._string(schema))
            elif kind == "array" and self._quote:
                options.append(self._array(schema))
            elif kind == "object" and self._quote:
                options.append(f'"{{" ({self._pairs(schema)}) "}}"')
            elif kind in ("boolean", "null"):
                values = [True, False] if kind == "boolean" else [None]
                options += [f"{self._word(value)} {after}" for value in values]
            else:
                options.append(f"{self._json(schema | {'type': kind})} {after}")
                if kind == "string" and self._is_python and schema.keys() <= _PLAIN_STRING:
                    options.append(_SINGLE_QUOTED)
        return options

    def _word(self, value: bool | None) -> str:
        """Qwen's templates write True, and GLM's true."""
        if isinstance(self._syntax, Tags):
            return f"({literal(repr(value))} | {self._constant(value)})"
        return self._constant(value)

    def _constant(self, value: object) -> str:
        if isinstance(self._syntax, Tags):
            return literal(tagged_text(value))
        text = literal_text(value, self._syntax)
        pieces = map(literal, text.split(self._quote) if self._quote else [text])
        return f" {self._rules.text(self._quote)} ".join(pieces)

    def _json(self, schema: Schema) -> str:
        if '"$ref": "#' in json.dumps(schema):
            moved = json.dumps(schema | {"$defs": {"root": self._root}})
            schema = json.loads(moved.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._define(json_rule(schema, lenient=not self._tool.strict))

    def _string(self, schema: Schema) -> str:
        """A string has no escapes, so it cannot contain the marker that ends it."""
        self._check(schema, "string")
        syntax, text = self._syntax, self._rules.text
        closer = syntax.closer if isinstance(syntax, Tags) else self._quote
        padding = syntax.padding if isinstance(syntax, Tags) else ""
        conditions = [text_without(closer)]
        low, high = _count(schema, "minLength") or 0, _count(schema, "maxLength")
        if low or high is not None:
            conditions.append(f"/(?s:.{{{low},{'' if high is None else high}}})/")
        if isinstance(pattern := schema.get("pattern"), str):
            conditions.append(regex(_whole_match(pattern)))
        if (name := str(schema.get("format", ""))) in _FORMATS:
            conditions.append(regex(_FORMATS[name]))
        elif name:
            self._ignore([f"format {name[:100]}"])
        # The lexer never goes back, so whatever could be more of the string is in its lexeme.
        is_token = self._rules.is_token(closer)
        ending = literal(padding + ("" if is_token else closer))
        string = self._define(f"({' & '.join(conditions)}) {ending}", prefix="STRING")
        after = syntax.after_value.partition(closer)[2] if isinstance(syntax, Tags) else ""
        return f"{text(self._quote)} {string} {text((closer if is_token else '') + after)}"

    def _array(self, schema: Schema) -> str:
        self._check(schema, "array")
        low, high = _count(schema, "minItems") or 0, _count(schema, "maxItems")
        if high == 0 or schema.get("items") is False:
            return '"[" "]"'
        item = self._value(schema.get("items", True))
        more = f"{{{max(low - 1, 0)},{'' if high is None else high - 1}}}"
        some = item if high == 1 else f"{item} ({self._separator} {item}){more}"
        return f'"[" ({some}){"" if low else "?"} "]"'

    def _pair(self, key: str, schema: object) -> str:
        syntax, text = self._syntax, self._rules.text
        before = text(syntax.before_key) if isinstance(syntax, Tags) else ""
        return f"{before} {key} {text(syntax.before_value)} {self._value(schema)}"

    def _pairs(self, schema: Schema) -> str:
        """An object's keys and values. It has other keys only if its schema names none."""
        self._check(schema, "object")
        other, listed = schema.get("additionalProperties", True), schema.get("required")
        required = dict.fromkeys(map(str, listed if isinstance(listed, list) else ()))
        schemas = {key: each for key, each in properties(schema).items() if each is not False}
        schemas |= {key: other for key in required if key not in schemas}
        is_open = "properties" not in schema or "additionalProperties" in schema
        if not schemas and other is not False and is_open:
            pair = self._pair(_ANY_KEY, other)
            return f"({pair} ({self._separator} {pair})*)?"
        keys = sorted(schemas, key=str.lower) if self._quote else list(schemas)
        # Of the pairs from here on, `rest` follows some pair and `first` does not.
        first = rest = '""'
        for key in reversed(keys):
            pair = self._pair(literal(key), schemas[key])
            first = self._define(f"{pair} {rest}" + ("" if key in required else f" | {first}"))
            rest = self._define(
                f"({self._separator} {pair}){'' if key in required else '?'} {rest}"
            )
        return first
