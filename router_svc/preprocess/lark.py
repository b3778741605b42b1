"""The pieces that grammars are written with, in llguidance's Lark."""

import json
import re
from collections.abc import Callable
from itertools import groupby
from typing import Any

from router_svc.preprocess.chat.formats import MARKER

# Whitespace for JSON on one line or indented. With no limit, a small model may write nothing else.
_JSON_SPACE = r" |\n[ \t]{0,40}"
_ANY_TEXT = "/(?s:.*)/"
# With forcing, llguidance picks the tokens of a fixed text itself, and then rejects its own pick
# wherever that text spells a special token, as the regex <think>.*</think> does.
OPTIONS = '%llguidance {"no_forcing": true}'

# JSON Schema keywords whose values are not schemas: plain data, and mappings of names to schemas.
_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")

AddedToken = Callable[[str], int | None]
# Given a grammar that has only one keyword of a schema, says whether to keep that keyword.
Keeps = Callable[[str], bool]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark  # imported late, so that routers start sooner

    return f"/{regex_to_lark(pattern, 'dw')}/"


def json_rule(schema: dict[str, Any], *, lenient: bool = False) -> str:
    options = {"whitespace_pattern": _JSON_SPACE, "lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)


def pruned(schema: Any, keeps: Keeps) -> Any:
    """The schema without the patterns that `keeps` rejects.

    Even when lenient, llguidance refuses a whole schema for one regex that it cannot use.
    """
    if isinstance(schema, list):
        return [pruned(item, keeps) for item in schema]
    if not isinstance(schema, dict):
        return schema

    def is_kept(alone: dict[str, Any]) -> bool:
        return keeps(f"{OPTIONS}\nstart: {json_rule(alone, lenient=True)}")

    dropped, pattern, names = [], schema.get("pattern"), schema.get("patternProperties")
    if isinstance(pattern, str) and not is_kept({"type": "string", "pattern": pattern}):
        dropped += ["pattern"]
    if isinstance(names, dict) and not is_kept({"patternProperties": dict.fromkeys(names, True)}):
        # If it stayed, additionalProperties would apply to the properties that the patterns named.
        dropped += ["patternProperties", "additionalProperties"]
    kept = {key: value for key, value in schema.items() if key not in dropped}
    for key, value in kept.items():
        if key in _BY_NAME and isinstance(value, dict):
            kept[key] = {name: pruned(inner, keeps) for name, inner in value.items()}
        elif key not in _DATA:
            kept[key] = pruned(value, keeps)
    return kept


def schema_rule(schema: dict[str, Any], keeps: Keeps, *, strict: bool) -> str:
    """OpenAI accepts any schema that is not strict, so there what cannot be enforced is ignored."""
    return json_rule(schema) if strict else json_rule(pruned(schema, keeps), lenient=True)


class Rules:
    """Collects a grammar's rules. Each method adds those it needs, and returns an expression."""

    def __init__(self, added_token: AddedToken) -> None:
        self.lines: list[str] = []
        self.characters = 0  # of the rules that were made from schemas
        self._added_token = added_token

    def is_token(self, marker: str) -> bool:
        return self._added_token(marker) is not None

    def text(self, text: str) -> str:
        """A format's fixed text, with each marker as its token if it has one."""
        pieces = []
        for are_tokens, run in groupby(filter(None, MARKER.split(text)), self.is_token):
            if are_tokens:
                pieces += [f"<[{self._added_token(marker)}]>" for marker in run]
            else:
                pieces.append(literal("".join(run)))
        return " ".join(pieces)

    def text_then(self, name: str, marker: str) -> str:
        """Defines `name` as text up to and including the marker. Returns text that lacks it."""
        without = f"{name.upper()}_TEXT"
        self.lines.append(f"{without}: {text_without(marker)}")
        if self.is_token(marker):
            self.lines.append(f"{name}: {without} {self.text(marker)}")
        else:
            self.lines.append(f"{name}[lazy]: {_ANY_TEXT} {literal(marker)}")
        return without


def text_without(marker: str) -> str:
    return f"{_ANY_TEXT} & ~{regex(f'(?s:.*{re.escape(marker)}.*)')}"
