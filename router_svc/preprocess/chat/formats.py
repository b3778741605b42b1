"""The ways in which models write tool calls and reasoning.

A format is data. The reply's parser, its grammar and the text of earlier calls all follow from it.
"""

import re
from dataclasses import astuple, dataclass, replace

# What a tokenizer may have as one token, which then must be neither hidden nor spelled out.
MARKER = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")


def markers_in(*texts: object) -> list[str]:
    return [marker for text in texts if isinstance(text, str) for marker in MARKER.findall(text)]


@dataclass(frozen=True)
class Tags:
    """Each argument is between tags: a string as it is, and any other value as JSON."""

    before_key: str
    before_value: str
    after_value: str

    @property
    def closer(self) -> str:
        return self.after_value.strip()

    @property
    def padding(self) -> str:
        """The line break on each side of a value, which is no part of it."""
        return self.after_value.partition(self.closer)[0]


@dataclass(frozen=True)
class Literals:
    """Arguments as in a programming language, with bare keys."""

    before_value: str
    separator: str
    # If set, strings are between two of these with no escapes, and all keys are bare and sorted.
    quote: str = ""
    is_python: bool = False  # it has True, False and None


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opener start CALL (between CALL)... end`.

    A CALL is `before_name NAME after_name ARGUMENTS tail`.
    """

    opener: str
    start: str = ""
    before_name: str = ""
    after_name: str = ""
    arguments: Tags | Literals | None = None  # None for a JSON object
    tail: str = ""
    between: str = ""
    end: str = ""
    reopens: bool = False  # each call has its own opener, start and end
    is_object: bool = False  # a CALL is a JSON object, whose keys may come in any order
    is_bare: bool = False  # a reply that begins with a call needs no opener
    before_id: str = ""  # this marker and an id may follow the NAME
    handover: str = ""  # after its calls, a model writes this to wait for their results

    @property
    def markers(self) -> list[str]:
        return markers_in(*vars(self).values(), *astuple(self.arguments) if self.arguments else ())


def _objects(opener: str, key: str = "arguments") -> CallFormat:
    head, after = '{"name": "', f'", "{key}": '
    return CallFormat(opener, before_name=head, after_name=after, tail="}", is_object=True)


def _json_list(opener: str, closer: str = "") -> CallFormat:
    return replace(_objects(opener), start="[", between=", ", end=f"]{closer}")


def _deepseek(name: str) -> str:
    return f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")


HERMES = replace(
    _objects("<tool_call>"), start="\n", between="\n", end="\n</tool_call>", reopens=True
)
LLAMA = replace(_objects("<|python_tag|>", "parameters"), between="; ", is_bare=True)
MISTRAL = _json_list("[TOOL_CALLS]")
MISTRAL_BY_NAME = CallFormat(
    "[TOOL_CALLS]", after_name="[ARGS]", before_id="[CALL_ID]", reopens=True
)
GRANITE = _json_list("<|tool_call|>")
PHI = _json_list("<|tool_call|>", "<|/tool_call|>")
NEMOTRON = _json_list("<TOOLCALL>", "</TOOLCALL>")
DEEPSEEK_V3_1 = CallFormat(
    _deepseek("calls begin"),
    before_name=_deepseek("call begin"),
    after_name=_deepseek("sep"),
    tail=_deepseek("call end"),
    end=_deepseek("calls end"),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    before_name=f"{_deepseek('call begin')}function{_deepseek('sep')}",
    after_name="\n```json\n",
    tail=f"\n```{_deepseek('call end')}",
    between="\n",
)
QWEN_XML = replace(
    HERMES,
    before_name="<function=",
    after_name=">\n",
    arguments=Tags("<parameter=", ">\n", "\n</parameter>\n"),
    tail="</function>",
    is_object=False,
)
GLM_4_7 = CallFormat(
    "<tool_call>",
    arguments=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    tail="</tool_call>",
    reopens=True,
    handover="<|observation|>",
)
GLM_4_5 = replace(
    GLM_4_7,
    after_name="\n",
    arguments=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    between="\n",
)
MINIMAX = CallFormat(
    "<minimax:tool_call>",
    start="\n",
    before_name='<invoke name="',
    after_name='">\n',
    arguments=Tags('<parameter name="', '">', "</parameter>\n"),
    tail="</invoke>\n",
    end="</minimax:tool_call>",
)
GEMMA = CallFormat(
    "<|tool_call>",
    before_name="call:",
    after_name="{",
    arguments=Literals(":", ",", quote='<|"|>'),
    tail="}",
    end="<tool_call|>",
    reopens=True,
    handover="<|tool_response>",
)
LFM = CallFormat(
    "<|tool_call_start|>",
    start="[",
    after_name="(",
    arguments=Literals("=", ", ", is_python=True),
    tail=")",
    between=", ",
    end="]<|tool_call_end|>",
)
OLMO = CallFormat(
    "<function_calls>",
    after_name="(",
    arguments=Literals("=", ", "),
    tail=")",
    between="\n",
    end="</function_calls>",
)
# gpt-oss's reply is a series of messages, each on a channel. A call is a message to a function.
CHANNEL, MESSAGE, CONSTRAIN = "<|channel|>", "<|message|>", "<|constrain|>"
END_MESSAGE, NEXT_MESSAGE, TO_FUNCTION = "<|end|>", "<|start|>assistant", " to=functions."
HARMONY = CallFormat(
    CHANNEL,
    before_name=f"commentary{TO_FUNCTION}",
    after_name=f" {CONSTRAIN}json{MESSAGE}",
    between=END_MESSAGE + NEXT_MESSAGE,
    reopens=True,
)


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    is_open: bool = False  # the prompt ends with the opener, so the reply starts by reasoning
    is_begun: bool = False  # the prompt has some of the reasoning too, so a first space counts
    lead: str = ""  # the whitespace that a model writes before the opener
    gap: str = "\n"  # the whitespace that parts the closer from the answer
    around_answer: tuple[str, str] | None = None  # tags that an answer after reasoning may have
    is_on_request: bool = False  # the model reasons only if its prompt names the opener
    stays_in_chat: bool = False  # the model expects its earlier reasoning in its turns' text

    @property
    def markers(self) -> list[str]:
        return markers_in(self.opener, self.closer, *self.around_answer or ())


THINK = Thinking("<think>", "</think>")
GLM_THINK = replace(THINK, lead="\n")
MISTRAL_THINK = Thinking("[THINK]", "[/THINK]", stays_in_chat=True)
GEMMA_THINK = Thinking("<|channel>thought", "<channel|>")
GRANITE_3_2_THINK = Thinking(
    "Here is my thought process:", "Here is my response:", gap=" \n", is_on_request=True
)
GRANITE_3_3_THINK = replace(THINK, around_answer=("<response>", "</response>"))
