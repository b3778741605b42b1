"""Pins the time that a chat template reads, so that a resumed reply has the prompt it began with.

transformers gives templates a `strftime_now` that reads the live clock, and lets only plain data
into them, so no function can be passed in its place. Jinja's parser finds the formats that a
template asks for. They are filled in here, and a macro put before the template looks them up.
"""

from datetime import datetime
from functools import lru_cache

from jinja2 import Environment, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

_FUNCTION = "strftime_now"
# A format that the template computes is not known beforehand, and is left to the live clock. Jinja
# drops the last line break, after which the template starts a line as it would by itself.
_PRELUDE = (
    "{% set kvrelay_live_clock = strftime_now %}"
    "{% macro strftime_now(format) %}"
    "{{ clock_readings[format] if format in clock_readings else kvrelay_live_clock(format) }}"
    "{% endmacro %}\n"
)


class _GenerationTag(Extension):
    """Lets the parser read transformers' `{% generation %}` blocks."""

    tags = {"generation"}  # noqa: RUF012 (as Jinja declares it)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def parse_template(template: str) -> nodes.Template:
    return Environment(extensions=[loopcontrols, _GenerationTag]).parse(template)


@lru_cache(maxsize=8)
def _clock_formats(template: str) -> frozenset[str]:
    """The literal formats in the template's calls of `strftime_now`."""
    if _FUNCTION not in template:
        return frozenset()
    try:
        tree = parse_template(template)
    except TemplateSyntaxError:
        return frozenset()  # rendering it will say what is wrong
    return frozenset(
        constant.value
        for call in tree.find_all(nodes.Call)
        if isinstance(call.node, nodes.Name) and call.node.name == _FUNCTION
        for constant in call.find_all(nodes.Const)
        if isinstance(constant.value, str)
    )


def pin_clock(template: str, now: datetime) -> tuple[str, dict[str, dict[str, str]]]:
    """A template whose clock stands at `now`, and the variables that it must be given."""
    readings = {form: now.strftime(form) for form in _clock_formats(template)}
    return _PRELUDE + template if readings else template, {"clock_readings": readings}
