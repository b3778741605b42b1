"""A model's chat template, which is made to show the whole of a chat or else to refuse it."""

import re
from collections.abc import Sequence
from datetime import datetime
from enum import Enum
from functools import cached_property, lru_cache, partial
from typing import Any

from kvrelay import InvalidRequestError
from router_svc.preprocess.chat.adapting import Turn, adapt, probe_template
from router_svc.preprocess.chat.clock import pin_clock
from router_svc.preprocess.chat.families import family_of, thinking_of
from router_svc.preprocess.chat.outline import (
    Document,
    Outline,
    needed_repairs,
    repaired,
    shows_tools,
)
from router_svc.preprocess.chat.repairs import Repair, repairs_for
from router_svc.preprocess.chat.tools import Tool
from router_svc.preprocess.checks import require
from router_svc.preprocess.vocabulary import Vocabulary

# Stands for an image in a turn's text. No request can contain it, since UTF-8 cannot encode it.
IMAGE = "\ud800"

_PLAIN_ROLES, _CACHED_TURNS = ("system", "user", "assistant"), 64


class Ending(Enum):
    """What a prompt ends with. Each value is the variables that make a template end so."""

    NEW_TURN = ()
    CLOSED_TURN = (("add_generation_prompt", False),)
    OPEN_TURN = (*CLOSED_TURN, ("continue_final_message", True))


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary, source: str, in_parts: bool) -> None:
        self._vocabulary, self._source, self._in_parts = vocabulary, source, in_parts
        probe = partial(self._apply, source, {})
        self.support = probe_template(probe, family_of(source), thinking_of(source))
        self._repairs_by_roles = lru_cache(maxsize=256)(self._repairs_for_roles)

    @property
    def reads_effort(self) -> bool:
        return "reasoning_effort" in self._source

    @cached_property
    def takes_medium_effort(self) -> bool:
        """Some templates refuse every level but their own, such as "none" and "high"."""
        question = {"role": "user", "content": "Hi"}
        try:
            self._apply(self._source, {"reasoning_effort": "medium"}, [question], ())
        except InvalidRequestError:
            return False
        return self.reads_effort

    def render(
        self,
        turns: list[Turn],
        tools: Sequence[Tool],
        variables: dict[str, Any],
        now: datetime,
        ending: Ending,
    ) -> str:
        variables, last = variables | dict(ending.value), turns[-1]
        if not (tools or variables) and len(turns) <= _CACHED_TURNS and all(map(_is_plain, turns)):
            repairs = self._repairs_by_roles(tuple(turn["role"] for turn in turns))
        else:
            repairs = self._repairs(turns, tools, variables)
        source, clock = pin_clock(self._source, now)
        turns = repaired(adapt(turns, tools, self.support), repairs)
        if ending is Ending.OPEN_TURN:
            rule = "needs a last message that the model's chat template shows last"
            require(turns[-1]["content"].endswith(last["content"]), "continue_final_message", rule)
        text = self._apply(source, variables | clock, turns, tools if self.support.tools else ())
        rule = "would be left out of this chat by the model's chat template; change its messages"
        require(shows_tools(text, tools), "tools", rule)
        return text

    def _repairs(
        self, turns: list[Turn], tools: Sequence[Tool], variables: dict[str, Any]
    ) -> list[Repair]:
        def render(outlined: list[Turn], documents: list[Document]) -> str:
            own = variables | {"documents": documents or None}
            return self._apply(self._source, own, outlined, tools if self.support.tools else ())

        outline = Outline(turns, variables.get("documents") or [], tools)
        outline.turns = adapt(outline.turns, tools, self.support)
        return needed_repairs(outline, repairs_for(self.support), render)

    def _repairs_for_roles(self, roles: tuple[str, ...]) -> list[Repair]:
        """Most chats are only text, so their roles decide, and need not be checked each time."""
        return self._repairs([{"role": role, "content": "Hi"} for role in roles], (), {})

    def _apply(
        self, source: str, variables: dict[str, Any], turns: list[Turn], tools: Sequence[Tool]
    ) -> str:
        if self._in_parts:
            turns = [turn | {"content": _as_parts(turn["content"])} for turn in turns]
        described = [tool.for_template() for tool in tools] or None
        return self._vocabulary.apply_template(source, turns, described, variables)


load_template = lru_cache(maxsize=8)(ChatTemplate)


def _is_plain(turn: Turn) -> bool:
    return len(turn) == 2 and bool(turn["content"]) and turn["role"] in _PLAIN_ROLES


def _as_parts(content: str) -> list[dict[str, str]]:
    pieces = list(filter(None, re.split(f"({IMAGE})", content))) or [""]
    return [
        {"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces
    ]
