"""Makes sure that a template leaves out no part of a chat.

A template may trim or escape a text, so looking for the text in the prompt would prove nothing. The
chat's *outline* is rendered instead, which has a number in the place of each text.
"""

import re
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from kvrelay import InvalidRequestError
from router_svc.preprocess.chat.adapting import Turn, reasoning_fields
from router_svc.preprocess.chat.repairs import Repair
from router_svc.preprocess.chat.tools import Tool

Document = dict[str, Any]
RenderOutline = Callable[[list[Turn], list[Document]], str]

_PREFIX = "90417"
_NUMBER = re.compile(_PREFIX + r"\d{7}")


def shows_tools(text: str, tools: Sequence[Tool]) -> bool:
    return not tools or tools[-1].name in text


class Outline:
    def __init__(self, turns: list[Turn], documents: list[Document], tools: Sequence[Tool]) -> None:
        self._tools = tools
        self._parts: dict[str, str] = {}  # what each number stands for
        self.turns = [self._turn(at, turn) for at, turn in enumerate(turns)]
        self.documents = [self._document(at, each) for at, each in enumerate(documents)]

    def left_out_of(self, text: str) -> str:
        """The first part of the chat that the outline's rendering lacks, or "" if it has all."""
        shown = set(_NUMBER.findall(text))
        missing = (part for number, part in self._parts.items() if number not in shown)
        return next(missing, "" if shows_tools(text, self._tools) else "tools")

    def _number_for(self, part: str) -> str:
        number = f"{_PREFIX}{len(self._parts):07}"
        self._parts[number] = part
        return number

    def _turn(self, at: int, turn: Turn) -> Turn:
        outlined = dict(turn)
        if turn["content"]:
            part = f"messages[{at}], whose role is {turn['role'][:100]!r}"
            outlined["content"] = self._number_for(part)
        if "reasoning" in turn:  # models are trained without most of their earlier reasoning
            outlined |= reasoning_fields("Hm.")
        if calls := turn.get("tool_calls"):
            outlined["tool_calls"] = [self._call(at, call) for call in calls]
        return outlined

    def _call(self, at: int, call: Turn) -> Turn:
        number, function = self._number_for(f"a call in messages[{at}]"), call["function"]
        arguments = number if isinstance(function["arguments"], str) else {"text": number}
        return call | {"function": function | {"arguments": arguments}}

    def _document(self, at: int, document: Document) -> Document:
        number = self._number_for(f"documents[{at}]")
        return document | dict.fromkeys(["text"] if "text" in document else document, number)


def repaired(turns: list[Turn], repairs: Sequence[Repair]) -> list[Turn]:
    return reduce(lambda so_far, repair: repair(so_far), repairs, turns)


def needed_repairs(
    outline: Outline, repairs: Sequence[Repair], render: RenderOutline
) -> list[Repair]:
    """The repairs with which the template shows all of the chat. Refuses a chat that it cannot.

    If the template raises whatever is done, there are none, so that the chat gets that error.
    """
    left_out = ""

    def is_whole(turns: list[Turn]) -> bool:
        nonlocal left_out
        try:
            left_out = outline.left_out_of(render(turns, outline.documents))
        except InvalidRequestError:
            return False
        return not left_out

    if is_whole(turns := outline.turns):
        return []
    used: list[Repair] = []
    for repair in repairs:
        before, turns = turns, repair(turns)
        if turns != before:
            used.append(repair)
            if is_whole(turns):
                break
    else:
        if not left_out:
            return []
        field = left_out.partition("[")[0].removeprefix("a call in ")
        problem = f"the model's chat template would leave out {left_out}; send it in another form"
        raise InvalidRequestError(problem, field)
    for repair in used[:-1]:
        others = [other for other in used if other is not repair]
        if is_whole(repaired(outline.turns, others)):
            used = others
    return used
