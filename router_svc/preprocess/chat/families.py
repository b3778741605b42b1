"""What each family of models was trained on, told apart by what their chat templates contain."""

from dataclasses import dataclass, replace
from functools import lru_cache

from router_svc.preprocess.chat import formats
from router_svc.preprocess.chat.formats import CallFormat, Thinking


@dataclass(frozen=True)
class Family:
    calls: CallFormat | None  # None if kvrelay cannot read its calls
    tools_key: str = ""  # the template takes the tools as JSON, under this key of a system turn
    result_role: str = "tool"
    # The template describes no tools, and misplaces the markers of earlier calls.
    needs_calls_as_text: bool = False


# The first row whose every sign is in the template applies.
_FAMILIES: list[tuple[tuple[str, ...], Family]] = [
    (("[TOOL_CALLS]", "[ARGS]"), Family(formats.MISTRAL_BY_NAME)),
    (("[TOOL_CALLS]",), Family(formats.MISTRAL)),
    (("<|tool_call|>", "<|start_of_role|>"), Family(formats.GRANITE)),
    (("<tool_call>", "<function="), Family(formats.QWEN_XML)),
    (("<tool_call>", "</arg_key><arg_value>"), Family(formats.GLM_4_7)),
    (("<tool_call>", "<arg_key>"), Family(formats.GLM_4_5)),
    (("<tool_call>",), Family(formats.HERMES)),
    (("<|start_header_id|>", "ipython"), Family(formats.LLAMA)),
    ((formats.CHANNEL, formats.MESSAGE, "analysis"), Family(formats.HARMONY)),
    (
        (formats.DEEPSEEK_V3.opener, "```json"),
        Family(formats.DEEPSEEK_V3, needs_calls_as_text=True),
    ),
    ((formats.DEEPSEEK_V3_1.opener,), Family(formats.DEEPSEEK_V3_1, needs_calls_as_text=True)),
    (("<minimax:tool_call>",), Family(formats.MINIMAX)),
    (("<|tool_call>", '<|"|>'), Family(formats.GEMMA)),
    (("<TOOLCALL>",), Family(formats.NEMOTRON)),
    (("<|tool_call_start|>",), Family(formats.LFM)),
    (("List of tools: ", "<|im_start|>"), Family(formats.LFM)),
    (("<|tool|>", "<|/tool|>"), Family(formats.PHI, "tools", "tool_response")),
    (("<function_calls>", "<functions>"), Family(formats.OLMO, "functions", "environment")),
]
_THINKING: list[tuple[tuple[str, ...], Thinking]] = [
    (("</think>", "<response></response>"), formats.GRANITE_3_3_THINK),
    (("</think>", "[gMASK]"), formats.GLM_THINK),
    (("<think>",), formats.THINK),
    (("</think>",), formats.THINK),
    (("[THINK]",), formats.MISTRAL_THINK),
    (("[/THINK]",), formats.MISTRAL_THINK),
    (("<|channel>", "<channel|>"), formats.GEMMA_THINK),
    ((formats.GRANITE_3_2_THINK.opener,), formats.GRANITE_3_2_THINK),
]


@lru_cache(maxsize=8)
def family_of(template: str) -> Family:
    found = (family for signs, family in _FAMILIES if all(sign in template for sign in signs))
    return next(found, Family(None))


@lru_cache(maxsize=8)
def thinking_of(template: str) -> Thinking | None:
    found = (marks for signs, marks in _THINKING if all(sign in template for sign in signs))
    return next(found, None)


def thinking_after(prompt: str, marks: Thinking | None) -> Thinking | None:
    """How a reply to this prompt may reason. None if the model does not, or was told not to."""
    ending = prompt[-100:].rstrip()
    if marks is None or ending.endswith(marks.closer):
        return None
    if marks.is_on_request and marks.opener not in prompt:
        return None
    return replace(marks, is_open=ending.endswith(marks.opener))


def thinking_within(begun: str, marks: Thinking | None) -> Thinking | None:
    """How a reply that goes on from `begun` reasons. None unless that text ends in mid-thought."""
    if marks is None or begun.rfind(marks.opener) <= begun.rfind(marks.closer):
        return None
    return replace(marks, is_open=True, is_begun=not begun.rstrip().endswith(marks.opener))
