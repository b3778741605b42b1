"""Translates GBNF, the EBNF of llama.cpp and vLLM, into llguidance's Lark.

llguidance has a converter too. It refuses rules that go on in a line that begins with `|`, mangles
escapes such as \\u00e9, and leaves to its greedy lexer grammars that a regex could match exactly.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from kvrelay import InvalidRequestError
from router_svc.preprocess.lark import literal

Token = re.Match[str]

_NAME = r"[A-Za-z_][\w-]*+"
_FIRST_RULE = re.compile(rf"(?:\s|\#.*+)*+{_NAME}\s*+::=")
_TOKEN = re.compile(
    rf"""(?P<space>\s+|\#.*)
    | (?P<head>{_NAME})\s*+::=
    | (?P<name>{_NAME})
    | "(?P<text>(?:\\.|[^"\\])*+)"
    | \[(?P<set>(?:\\.|[^\]\\])++)\]
    | (?P<repeat>[*+?]|\{{\s*+\d++\s*+(?:,\s*+\d*+\s*+)?\}})
    | (?P<mark>[()|.])
    | (?P<other>.)""",
    re.VERBOSE,
)
_CHARACTER = re.compile(r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|.)|.", re.DOTALL)
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_SURROGATES, _CODE_POINTS = range(0xD800, 0xE000), range(0x110000)


def is_gbnf(text: str) -> bool:
    return bool(_FIRST_RULE.match(text))


def gbnf_as_lark(text: str) -> str:
    rules = _read_rules(text)
    # What is not recursive becomes one regex, which is matched exactly and much faster.
    regular = _without_recursion(rules)
    names = {name: f"{'R' if name in regular else 'r'}{at}" for at, name in enumerate(rules)}
    lines = (f"{names[name]}: {' '.join(_translated(body, names))}" for name, body in rules.items())
    return "\n".join([f"start: {names['root']}", *lines])


def _refusal(problem: str, token: Token | None = None) -> InvalidRequestError:
    if token:
        line = token.string.count("\n", 0, token.start()) + 1
        problem += f" in line {line}"
    field = "structured_outputs"
    return InvalidRequestError(f"{field} has a grammar with {problem}", field)


def _read_rules(text: str) -> dict[str, list[Token]]:
    """A rule goes on until the next begins, whatever the line breaks."""
    rules: dict[str, list[Token]] = {}
    body: list[Token] = []
    for token in _TOKEN.finditer(text):
        if token.lastgroup == "other":
            raise _refusal(f"an unexpected {token[0]!r}", token)
        if name := token["head"]:
            if name in rules:
                raise _refusal(f"a second rule called {name[:100]}", token)
            body = rules[name] = []
        elif token.lastgroup != "space":
            body.append(token)
    if "root" not in rules:
        raise _refusal("no rule called root")
    return rules


def _without_recursion(rules: dict[str, list[Token]]) -> set[str]:
    """The rules that are in no cycle and lead to none."""
    order, found = TopologicalSorter[str](), set[str]()
    for name, body in rules.items():
        used = [token for token in body if token["name"]]
        for token in used:
            if token[0] not in rules:
                raise _refusal(f"no rule for {token[0][:100]}, which is used", token)
        order.add(name, *(token[0] for token in used))
    with suppress(CycleError):  # the sorter still gives all that no cycle blocks
        order.prepare()
    while ready := order.get_ready():
        found.update(ready)
        order.done(*ready)
    return found


def _translated(body: list[Token], names: dict[str, str]) -> Iterator[str]:
    open_groups: list[Token] = []
    is_empty = True  # whether the present alternative has nothing in it yet
    for token in body:
        if token[0] == "(":
            open_groups.append(token)
        elif (token[0] == ")" and not (open_groups and open_groups.pop())) or (
            token["repeat"] and is_empty
        ):
            raise _refusal(f"an unexpected {token[0][:100]!r}", token)
        if is_empty and token[0] in "|)":
            yield '""'
        is_empty = token[0] in "(|"
        yield names[token[0]] if token["name"] else _lark_token(token)
    if open_groups:
        raise _refusal("a '(' that is never closed", open_groups[-1])
    if is_empty:
        yield '""'


def _lark_token(token: Token) -> str:
    if token.lastgroup == "text":
        return literal("".join(_read(each, token) for each in _CHARACTER.findall(token["text"])))
    if token.lastgroup == "set":
        return _character_set(token)
    return "/(?s:.)/" if token[0] == "." else "".join(token[0].split())


def _character_set(token: Token) -> str:
    """Each member is written as its code point, since a regex gives more characters a meaning."""
    negation = "^" * token["set"].startswith("^")
    written, members, at = _CHARACTER.findall(token["set"].removeprefix(negation)), [], 0
    while at < len(written):
        is_range = at + 2 < len(written) and written[at + 1] == "-"
        ends = [ord(_read(each, token)) for each in written[at : at + 1 + 2 * is_range : 2]]
        if ends[0] > ends[-1]:
            raise _refusal("a range that runs backwards", token)
        members.append("-".join(f"\\x{{{end:x}}}" for end in ends))
        at += 1 + 2 * is_range
    return f"/[{negation}{''.join(members)}]/" if members else "/(?s:.)/"


def _read(written: str, token: Token) -> str:
    """One character, which may be written as an escape."""
    if len(written) == 1:
        return written
    if len(written) == 2:
        if written[1] in _ESCAPES or not written[1].isalnum():
            return _ESCAPES.get(written[1], written[1])
    elif (code := int(written[2:], 16)) in _CODE_POINTS and code not in _SURROGATES:
        return chr(code)
    raise _refusal(f"the unknown escape {written}", token)
