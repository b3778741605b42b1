"""Writes the grammar that holds a reply to its structured output and its tools."""

import json
import re
from collections.abc import Callable
from typing import Any

from kvrelay.v1.decode_pb2 import Grammar
from kvrelay.v1.inference_pb2 import StructuredOutputs
from router_svc.chat.formats import CallFormat, Thinking
from router_svc.chat.prompt import Dialect
from router_svc.chat.tools import Tool
from router_svc.checks import check_size, read_object, require

_FIELD = "structured_outputs"
# Enough for either usual layout. Given unlimited space, a small model may write nothing else.
_JSON_SPACE = r" |\n[ \t]{0,40}"
_ANY_TEXT = "/(?s:.*)/"
# Or llguidance would pick the tokens of a fixed text itself, and then reject its own pick wherever
# that text spells a special token, as the regex <think>.*</think> does.
_OPTIONS = '%llguidance {"no_forcing": true}'

# Keywords whose values are not schemas: data, and schemas by name.
_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")

AddedToken = Callable[[str], int | None]
# Given a grammar that has only one keyword of a schema, says whether to keep that keyword.
Keeps = Callable[[str], bool]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark  # only now, so that routers start sooner

    return f"/{regex_to_lark(pattern, 'dw')}/"


def _json(schema: dict[str, Any], *, lenient: bool = False) -> str:
    options = {"whitespace_pattern": _JSON_SPACE, "lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)


def _pruned(schema: Any, keeps: Keeps) -> Any:
    """Even when lenient, llguidance refuses a whole schema for a regex that it cannot use."""
    if isinstance(schema, list):
        return [_pruned(each, keeps) for each in schema]
    if not isinstance(schema, dict):
        return schema

    def is_kept(alone: dict[str, Any]) -> bool:
        return keeps(f"{_OPTIONS}\nstart: {_json(alone, lenient=True)}")

    dropped, pattern, names = [], schema.get("pattern"), schema.get("patternProperties")
    if isinstance(pattern, str) and not is_kept({"type": "string", "pattern": pattern}):
        dropped += ["pattern"]
    if isinstance(names, dict) and not is_kept({"patternProperties": dict.fromkeys(names, True)}):
        # Alone, additionalProperties would bind the properties that the patterns were for.
        dropped += ["patternProperties", "additionalProperties"]
    pruned = {key: value for key, value in schema.items() if key not in dropped}
    for key, value in pruned.items():
        if key in _BY_NAME and isinstance(value, dict):
            pruned[key] = {name: _pruned(each, keeps) for name, each in value.items()}
        elif key not in _DATA:
            pruned[key] = _pruned(value, keeps)
    return pruned


def _schema(schema: dict[str, Any], keeps: Keeps, *, strict: bool) -> str:
    """OpenAI takes any schema that is not strict, so what cannot be enforced is let pass."""
    return _json(schema) if strict else _json(_pruned(schema, keeps), lenient=True)


def _answer_rules(form: StructuredOutputs, keeps: Keeps) -> list[str]:
    rule = "must have exactly one of json, json_object, regex and choice"
    require(len(form.ListFields()) - form.HasField("strict") == 1, _FIELD, rule)
    check_size(form.ByteSize(), _FIELD)
    if form.HasField("regex"):
        return [f"answer: {_regex(form.regex)}"]
    if form.choice:
        return ["answer: CHOICE", "CHOICE: " + " | ".join(map(_literal, form.choice))]
    schema = (
        {"type": "object"} if form.json_object else read_object(form.json, _FIELD, "the schema")
    )
    strict = form.strict or not form.HasField("strict")
    return [f"answer: {_schema(schema, keeps, strict=strict)}"]


def _arguments(tool: Tool, keeps: Keeps) -> str:
    if not tool.parameters:
        return '"{}"'
    return _schema({"type": "object"} | tool.parameters, keeps, strict=tool.strict)


class _Writer:
    def __init__(self, added_token: AddedToken, keeps: Keeps) -> None:
        self.rules: list[str] = []
        self._added_token, self._keeps = added_token, keeps

    def marker(self, text: str) -> str:
        token = self._added_token(text)
        return _literal(text) if token is None else f"<[{token}]>"

    def text_then(self, name: str, marker: str) -> str:
        """Defines `name` as any text up to and with the marker. Returns text without it."""
        without = f"{name.upper()}_TEXT"
        self.rules.append(f"{without}: {_ANY_TEXT} & ~{_regex(f'(?s:.*{re.escape(marker)}.*)')}")
        if self._added_token(marker) is None:
            self.rules.append(f"{name}[lazy]: {_ANY_TEXT} {_literal(marker)}")
        else:
            self.rules.append(f"{name}: {without} {self.marker(marker)}")
        return without

    def thought(self, thinking: Thinking) -> str:
        self.text_then("reasoning", thinking.closer)
        rest = r"reasoning /\n{1,2}/?"
        return rest if thinking.is_open else f"({self.marker(thinking.opener)} {rest})?"

    def calls(self, form: CallFormat, tools: list[Tool], is_parallel: bool) -> str:
        """What follows the first opener."""
        for index, tool in enumerate(tools):
            if form.before_arguments:
                head, tail = f"{_literal(tool.name)} {self.marker(form.before_arguments)}", ""
            else:
                head, tail = _literal(f'{{"name": "{tool.name}", "{form.arguments_key}": '), '"}"'
            self.rules.append(f"call_{index}: {head} arguments_{index} {tail}")
            self.rules.append(f"arguments_{index}: {_arguments(tool, self._keeps)}")
        self.rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(tools))))
        if form.is_bare:  # Llama's templates refuse a turn with more than one
            return "call"
        one, between = "call", self.marker(form.opener)
        if form.closer:
            one, between = rf'"\n" call "\n" {self.marker(form.closer)}', rf'"\n" {between}'
        elif form.is_list:
            between = '", "'
        some = f"{one} ({between} {one})*" if is_parallel else one
        return f'/ ?\\[/ {some} "]"' if form.is_list else some


def write_grammar(
    form: StructuredOutputs | None,
    dialect: Dialect,
    added_token: AddedToken,
    keeps: Keeps = lambda _: True,
) -> Grammar | None:
    """None if the reply is free. A form and tools together allow an answer or calls."""
    use, calls, writer = dialect.use, dialect.calls, _Writer(added_token, keeps)
    if form is None and not use.is_required and not any(tool.strict for tool in use.callable):
        return None
    answer = [] if form is None else _answer_rules(form, keeps)
    ways = []
    if answer and not use.is_required:
        writer.rules += answer
        ways.append("answer")
    if calls:
        rest = writer.calls(calls, use.callable, use.is_parallel)
        if ways or use.is_required:
            ways.append(rest if calls.is_bare else f"{writer.marker(calls.opener)} {rest}")
        elif calls.is_bare:
            ways += [rest, r"/[^{\s](?s:.*)/"]
        else:
            ways += [writer.text_then("opening", calls.opener), f"opening {rest}"]
    thought = writer.thought(dialect.thinking) if dialect.thinking else ""
    lark = "\n".join([_OPTIONS, f"start: {thought} ({' | '.join(ways)})", *writer.rules])
    return Grammar(lark=lark, field=_FIELD if "answer" in ways else "tools")
