"""Ways to reshape a chat that a template refuses, or of which it leaves something out.

None looks at what a text says, so each does to a chat just what it does to that chat's outline.
"""

import hashlib
import re
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import groupby

from router_svc.preprocess.chat.adapting import (
    TemplateSupport,
    Turn,
    with_calls_as_text,
    with_results_as_text,
    with_text_apart_from_calls,
)
from router_svc.preprocess.chat.call_text import as_object
from router_svc.preprocess.chat.formats import HERMES

Repair = Callable[[list[Turn]], list[Turn]]

_SYSTEM_ROLES = ("system", "developer")
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")


def _joined(turns: list[Turn]) -> str:
    return "\n\n".join(filter(None, (turn["content"] for turn in turns)))


def _is_answer(turn: Turn) -> bool:
    return turn["role"] == "assistant" and "tool_calls" not in turn


def _with_short_ids(turns: list[Turn]) -> list[Turn]:
    """Mistral's templates want nine letters or digits. A result with no id is the next call's."""

    def short(id_: str) -> str:
        return id_ if _MISTRAL_ID.fullmatch(id_) else hashlib.sha256(id_.encode()).hexdigest()[:9]

    repaired, unanswered = [], deque[str]()
    for at, turn in enumerate(turns):
        if calls := turn.get("tool_calls"):
            calls = [c | {"id": short(c["id"] or f"{at}.{n}")} for n, c in enumerate(calls)]
            turn, unanswered = turn | {"tool_calls": calls}, deque(call["id"] for call in calls)
        elif turn["role"] == "tool":
            next_id = unanswered.popleft() if unanswered else ""
            turn = turn | {"tool_call_id": short(turn.get("tool_call_id", next_id))}
        repaired.append(turn)
    return repaired


def _with_arguments_as_objects(turns: list[Turn]) -> list[Turn]:
    def repaired(call: Turn) -> Turn:
        function = call["function"]
        return call | {"function": function | {"arguments": as_object(function["arguments"])}}

    return [
        turn | {"tool_calls": list(map(repaired, turn["tool_calls"]))}
        if "tool_calls" in turn
        else turn
        for turn in turns
    ]


def _with_one_system_turn(turns: list[Turn]) -> list[Turn]:
    if not (system := [turn for turn in turns if turn["role"] in _SYSTEM_ROLES]):
        return turns
    rest = (turn for turn in turns if turn["role"] not in _SYSTEM_ROLES)
    return [system[0] | {"role": "system", "content": _joined(system)}, *rest]


def _with_system_in_user_turn(turns: list[Turn], *, last: bool) -> list[Turn]:
    if turns[0]["role"] != "system":
        return turns
    system, *rest = turns
    if not (users := [at for at, turn in enumerate(rest) if turn["role"] == "user"]):
        return [system | {"role": "user"}, *rest]
    at = users[-1 if last else 0]
    rest[at] = rest[at] | {"content": _joined([system, rest[at]])}
    return rest


def _with_each_result_after_its_call(turns: list[Turn]) -> list[Turn]:
    """gpt-oss's template shows a turn's first call, and takes any result for the latest call's."""
    repaired: list[Turn] = []
    waiting: dict[int, Turn] = {}  # the calls that have no turn yet

    def give_turn(number: int) -> None:
        repaired.append({"role": "assistant", "content": "", "tool_calls": [waiting.pop(number)]})

    for at, turn in enumerate(turns):
        if turn["role"] != "tool":
            for number in list(waiting):
                give_turn(number)
        if len(calls := turn.get("tool_calls", ())) > 1:
            waiting = dict(enumerate(calls))
            numbers = {call["id"]: number for number, call in waiting.items()}
            answered = turns[at + 1].get("tool_call_id") if at + 1 < len(turns) else None
            turn = turn | {"tool_calls": [waiting.pop(numbers.get(answered, 0))]}
        elif turn["role"] == "tool" and waiting and repaired[-1]["role"] == "tool":
            number = numbers.get(turn.get("tool_call_id"), -1)
            give_turn(number if number in waiting else next(iter(waiting)))
        repaired.append(turn)
    for number in list(waiting):
        give_turn(number)
    return repaired


def _with_one_answer_per_question(turns: list[Turn]) -> list[Turn]:
    """Mistral's templates want questions and answers to alternate, whatever calls lie between."""
    repaired: list[Turn] = []
    for _, group in groupby(turns, lambda turn: turn["role"] == "user"):
        run = list(group)
        answers = list(filter(_is_answer, run))
        if len(answers) > 1 and any("tool_calls" in turn for turn in run):
            run = [
                turn | {"content": _joined(answers)} if turn is answers[-1] else turn
                for turn in run
                if turn is answers[-1] or not _is_answer(turn)
            ]
        repaired += run
    return repaired


def _with_answer_before_next_question(turns: list[Turn]) -> list[Turn]:
    """For the same templates, a blank answer parts a tool's result from the user's next turn."""
    repaired: list[Turn] = []
    is_answered = False
    for turn in turns:
        if turn["role"] == "user" and repaired and repaired[-1]["role"] == "tool":
            repaired += [] if is_answered else [{"role": "assistant", "content": " "}]
        is_answered = _is_answer(turn) or (is_answered and turn["role"] != "user")
        repaired.append(turn)
    return repaired


def repairs_for(support: TemplateSupport) -> list[Repair]:
    """In the order in which they are tried, which is from the least change to the most."""
    return [
        _with_short_ids,
        _with_arguments_as_objects,
        _with_one_system_turn,
        with_text_apart_from_calls,
        _with_each_result_after_its_call,
        _with_one_answer_per_question,
        _with_answer_before_next_question,
        # A template that has a system turn, but only at times, shows it with the last question.
        partial(_with_system_in_user_turn, last=support.system),
        with_results_as_text,
        partial(with_calls_as_text, call_format=support.call_format or HERMES),
    ]
