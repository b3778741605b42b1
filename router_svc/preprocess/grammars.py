"""Writes the grammar that holds a reply to its structured output and its tools."""

import json
import re
from collections.abc import Callable
from typing import Any

from kvrelay.v1.decode_pb2 import Grammar
from kvrelay.v1.inference_pb2 import StructuredOutputs
from router_svc.preprocess.chat.formats import CallFormat, Thinking
from router_svc.preprocess.chat.prompt import ReplyFormat
from router_svc.preprocess.chat.tools import Tool
from router_svc.preprocess.checks import check_size, read_object, require

_FIELD = "structured_outputs"
# Whitespace for JSON on one line or indented. With no limit, a small model may write nothing else.
_JSON_SPACE = r" |\n[ \t]{0,40}"
_ANY_TEXT = "/(?s:.*)/"
# With forcing, llguidance picks the tokens of a fixed text itself, and then rejects its own pick
# wherever that text spells a special token, as the regex <think>.*</think> does.
_OPTIONS = '%llguidance {"no_forcing": true}'

# JSON Schema keywords whose values are not schemas: plain data, and mappings of names to schemas.
_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")

AddedToken = Callable[[str], int | None]
# Given a grammar that has only one keyword of a schema, says whether to keep that keyword.
Keeps = Callable[[str], bool]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark  # imported late, so that routers start sooner

    return f"/{regex_to_lark(pattern, 'dw')}/"


def _json(schema: dict[str, Any], *, lenient: bool = False) -> str:
    options = {"whitespace_pattern": _JSON_SPACE, "lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)


def _pruned(schema: Any, keeps: Keeps) -> Any:
    """The schema without the patterns that `keeps` rejects.

    Even when lenient, llguidance refuses a whole schema for one regex that it cannot use.
    """
    if isinstance(schema, list):
        return [_pruned(item, keeps) for item in schema]
    if not isinstance(schema, dict):
        return schema

    def is_kept(alone: dict[str, Any]) -> bool:
        return keeps(f"{_OPTIONS}\nstart: {_json(alone, lenient=True)}")

    dropped, pattern, names = [], schema.get("pattern"), schema.get("patternProperties")
    if isinstance(pattern, str) and not is_kept({"type": "string", "pattern": pattern}):
        dropped += ["pattern"]
    if isinstance(names, dict) and not is_kept({"patternProperties": dict.fromkeys(names, True)}):
        # If it stayed, additionalProperties would apply to the properties that the patterns named.
        dropped += ["patternProperties", "additionalProperties"]
    pruned = {key: value for key, value in schema.items() if key not in dropped}
    for key, value in pruned.items():
        if key in _BY_NAME and isinstance(value, dict):
            pruned[key] = {name: _pruned(inner, keeps) for name, inner in value.items()}
        elif key not in _DATA:
            pruned[key] = _pruned(value, keeps)
    return pruned


def _schema(schema: dict[str, Any], keeps: Keeps, *, strict: bool) -> str:
    """OpenAI accepts any schema that is not strict, so there what cannot be enforced is ignored."""
    return _json(schema) if strict else _json(_pruned(schema, keeps), lenient=True)


def _answer_rules(outputs: StructuredOutputs, keeps: Keeps) -> list[str]:
    rule = "must have exactly one of json, json_object, regex and choice"
    require(len(outputs.ListFields()) - outputs.HasField("strict") == 1, _FIELD, rule)
    check_size(outputs.ByteSize(), _FIELD)
    if outputs.HasField("regex"):
        return [f"answer: {_regex(outputs.regex)}"]
    if outputs.choice:
        return ["answer: CHOICE", "CHOICE: " + " | ".join(map(_literal, outputs.choice))]
    schema = (
        {"type": "object"}
        if outputs.json_object
        else read_object(outputs.json, _FIELD, "the schema")
    )
    strict = outputs.strict or not outputs.HasField("strict")
    return [f"answer: {_schema(schema, keeps, strict=strict)}"]


def _arguments(tool: Tool, keeps: Keeps) -> str:
    if not tool.parameters:
        return '"{}"'
    return _schema({"type": "object"} | tool.parameters, keeps, strict=tool.strict)


class _Writer:
    """Collects Lark rules. Each method adds those that it needs, and returns an expression."""

    def __init__(self, added_token: AddedToken, keeps: Keeps) -> None:
        self.rules: list[str] = []
        self._added_token, self._keeps = added_token, keeps

    def marker(self, text: str) -> str:
        token = self._added_token(text)
        return _literal(text) if token is None else f"<[{token}]>"

    def text_then(self, name: str, marker: str) -> str:
        """Defines `name` as text up to and including the marker. Returns text that lacks it."""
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
        """The tool calls of a reply, from just after the first opening marker."""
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
    outputs: StructuredOutputs | None,
    reply_format: ReplyFormat,
    added_token: AddedToken,
    keeps: Keeps = lambda _: True,
) -> Grammar | None:
    """None if nothing constrains the reply. With both outputs and tools, it may answer or call."""
    use, calls, writer = reply_format.use, reply_format.calls, _Writer(added_token, keeps)
    if outputs is None and not use.is_required and not any(tool.strict for tool in use.callable):
        return None
    answer = [] if outputs is None else _answer_rules(outputs, keeps)
    alternatives = []
    if answer and not use.is_required:
        writer.rules += answer
        alternatives.append("answer")
    if calls:
        rest = writer.calls(calls, use.callable, use.is_parallel)
        if alternatives or use.is_required:
            alternatives.append(rest if calls.is_bare else f"{writer.marker(calls.opener)} {rest}")
        elif calls.is_bare:
            alternatives += [rest, r"/[^{\s](?s:.*)/"]
        else:
            alternatives += [writer.text_then("opening", calls.opener), f"opening {rest}"]
    thought = writer.thought(reply_format.thinking) if reply_format.thinking else ""
    lark = "\n".join([_OPTIONS, f"start: {thought} ({' | '.join(alternatives)})", *writer.rules])
    return Grammar(lark=lark, field=_FIELD if "answer" in alternatives else "tools")
