"""A client's own grammar, in GBNF or in Lark, as a part of the reply's grammar."""

import re

from router_svc.preprocess.checks import require
from router_svc.preprocess.gbnf import gbnf_as_lark, is_gbnf

_FIELD = "structured_outputs"
# The parts of Lark in which a quote or a brace means nothing, and then those characters.
_PIECE = re.compile(
    r"""(?://|\#).*|"(?:\\.|[^"\\\n])*+"?|/(?:\\.|[^/\\\n])++/?|'(?P<quoted>(?:\\.|[^'\\\n])*+)'?|[{}]"""
)
_RULE = re.compile(r"^[ \t]*[?!]?([a-z_][\w-]*)(?:\[[^\]\n]*+\]|\.\d+)?[ \t]*:", re.MULTILINE)
_IN_DOUBLE_QUOTES = {"\\'": "'", '"': '\\"'}


def written_grammar_rule(text: str) -> str:
    """The grammar is nested, so its names and its %ignore have no effect on reasoning or calls."""
    lark = gbnf_as_lark(text) if is_gbnf(text) else _checked_lark(text)
    return f"%lark {{\n{lark}\n}}"


def _checked_lark(text: str) -> str:
    """As in vLLM, strings may be in single quotes, and without `start` the first rule starts."""
    depth, unpaired = 0, "has a grammar whose braces do not pair up"

    def rewritten(piece: re.Match[str]) -> str:
        nonlocal depth
        depth += (piece[0] == "{") - (piece[0] == "}")
        require(depth >= 0, _FIELD, unpaired)
        if (quoted := piece["quoted"]) is None or piece.end("quoted") == piece.end():
            return piece[0]
        inner = re.sub(r'\\.|"', lambda part: _IN_DOUBLE_QUOTES.get(part[0], part[0]), quoted)
        return f'"{inner}"'

    text = _PIECE.sub(rewritten, text)
    require(depth == 0, _FIELD, unpaired)
    rules = _RULE.findall(text)
    rule = 'has a grammar with no rule; write one as `root ::= "yes"` or as `start: "yes"`'
    require(rules, _FIELD, rule)
    return text if "start" in rules else f"start: {rules[0]}\n{text}"
