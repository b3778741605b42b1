"""A client's own grammar, in GBNF or in Lark."""

import re
from itertools import product

import pytest

from tests.chat_families import TURNS, Chat, family_template
from tests.chat_models import CLOCK
from tests.units.test_chat import refused

CHAT = Chat(TURNS)
JSON = r"""
root   ::= object
value  ::= object | array | string | number | ("true" | "false" | "null") ws
object ::=
  "{" ws (
            string ":" ws value
    ("," ws string ":" ws value)*
  )? "}" ws
array  ::= "[" ws (value ("," ws value)*)? "]" ws
string ::= "\"" ([^"\\\x7F\x00-\x1F] | "\\" (["\\bfnrt] | "u" [0-9a-fA-F]{4}))* "\"" ws  # escapes
number ::= "-"? ([0-9] | [1-9] [0-9]{0,15}) ("." [0-9]+)? ws
ws     ::= | " " | "\n" [ \t]{0,20}
"""


def language(grammar, texts):
    """Those of the texts that the grammar allows."""
    matcher = CHAT.matcher(structured_outputs={"grammar": grammar})

    def allows(text):
        own = matcher.deep_copy()
        return own.consume_tokens(CHAT.encode(text)) and own.is_accepting()

    return list(filter(allows, texts))


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (JSON, ["{}", '{"a": [1, {"é\\n": null}],\n "b":-2.5}'], ["{", '{"a":01}', '{"\n":1}']),
        ('root ::= "a"\n  | "b" # or not\n  |', ["a", "b", ""], ["ab"]),
        (r'root ::= "\u00e9\x41\U0001F600\"\\" "#" "::="', ['éA😀"\\#::='], ["é"]),
        (r"root ::= [-+^\]/&&~~[a-c-]+ [^\n-]", ["-+^]/&~[bx"], ["dx", ",x", "a\n", "a-"]),
        ("root ::= .{ 2 , }", ["\né", "abc"], ["a"]),
        (
            'root ::= my-rule My_rule start\nmy-rule ::= "1"\nMy_rule ::= "2"\nstart ::= "3"',
            ["123"],
            ["3"],
        ),
        ('root ::= root "+" "x" | "x"', ["x", "x+x+x"], ["x+"]),
        ('start: "(" start ")" | NAME\nNAME: /[a-z]{1,2}/', ["a", "((bc))"], ["(a", "abc"]),
        (
            """?query: 'say "}' word  // it's first\nword: "it's" | 'a\\'b'""",
            ["say \"}it's", "say \"}a'b"],
            ["it's"],
        ),
        ('start: "a" INT "::="\n%import common.INT\n%ignore " "', ["a 12 ::=", "a1::="], ["a ::="]),
        ('start: "x" %json {"type": "object", "maxProperties": 0}', ["x{}"], ["x"]),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_grammar_allows_its_language(grammar, good, bad):
    assert language(grammar, good + bad) == good


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= run end\nrun ::= [ab]+\nend ::= "a"', "[ab]+a"),
        ('root ::= "a" "bb" | "ab" "a" | ( | "b")', "abb|aba|b?"),
    ],
)
def test_gbnf_without_recursion_is_not_cut_greedily_into_words(grammar, pattern):
    texts = ["".join(letters) for length in range(5) for letters in product("ab", repeat=length)]
    assert language(grammar, texts) == [text for text in texts if re.fullmatch(pattern, text)]


def test_grammar_holds_only_the_answer():
    chat = Chat(family_template("<think> <tool_call>"))
    options = {"structured_outputs": {"grammar": 'start: call\ncall: "yes"'}, "tools": [CLOCK]}
    assert chat.allows("<think>Hm.</think>yes", **options)
    assert chat.allows(
        '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>', **options
    )
    assert not chat.allows("<think>Hm.</think>no", **options)


@pytest.mark.parametrize(
    ("grammar", "problem"),
    [
        ("", "no rule"),
        ('top ::= "a"', "no rule called root"),
        ('root ::= "a"\n\n  other', "no rule for other, which is used in line 3"),
        ('root ::= "a"\nroot ::= "b"', "a second rule called root in line 2"),
        ('root ::= "a', "unexpected '\"'"),
        ('root ::= ("a"', "never closed"),
        ('root ::= "a")', r"unexpected '\)'"),
        ("root ::= *", r"unexpected '\*'"),
        ("root ::= [z-a]", "backwards"),
        (r"root ::= [\d]", "unknown escape"),
        (r'root ::= "\ud800"', "unknown escape"),
        ('start: "a" } | %lark { start: "b"', "braces"),
    ],
)
def test_faulty_grammar_is_refused_with_its_fault(grammar, problem):
    with refused("structured_outputs", problem):
        CHAT.matcher(structured_outputs={"grammar": grammar})
