"""The ways in which models write tool calls and reasoning, told apart by their chat templates."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CallFormat:
    opener: str
    closer: str = ""  # after each call
    arguments_key: str = "arguments"
    is_list: bool = False  # one opener, then a JSON array of calls
    is_bare: bool = False  # a reply that begins with a call needs no opener
    before_arguments: str = ""  # if set, a call is NAME, this marker, then ARGUMENTS
    before_id: str = ""  # this marker and an id may follow the NAME

    @property
    def markers(self) -> list[str]:
        return [*filter(None, (self.opener, self.closer, self.before_arguments, self.before_id))]


HERMES = CallFormat("<tool_call>", "</tool_call>")
LLAMA = CallFormat("<|python_tag|>", arguments_key="parameters", is_bare=True)
MISTRAL = CallFormat("[TOOL_CALLS]", is_list=True)
MISTRAL_BY_NAME = CallFormat("[TOOL_CALLS]", before_arguments="[ARGS]", before_id="[CALL_ID]")
GRANITE = CallFormat("<|tool_call|>", is_list=True)


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    is_open: bool = False  # the prompt ends with the opener, so the reply starts by reasoning


_THINKING = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]"))


def call_format(template: str) -> CallFormat | None:
    """How this template writes calls, or None if kvrelay cannot read that format."""
    if MISTRAL.opener in template:
        return MISTRAL_BY_NAME if MISTRAL_BY_NAME.before_arguments in template else MISTRAL
    if GRANITE.opener in template and "<|start_of_role|>" in template:
        return GRANITE
    if HERMES.opener in template:
        # Some models put XML between the same tags.
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    return LLAMA if "<|start_header_id|>" in template and "ipython" in template else None


def thinking_after(prompt: str, template: str) -> Thinking | None:
    """How a reply to this prompt may reason. None if the model does not, or was told not to."""
    ending = prompt[-100:].rstrip()
    for marks in _THINKING:
        if (marks.opener in template or marks.closer in template) and not ending.endswith(
            marks.closer
        ):
            return Thinking(marks.opener, marks.closer, ending.endswith(marks.opener))
    return None
