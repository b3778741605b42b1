"""Decides how many guesses a step checks. They change its cost, and never its tokens."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from common.engine.core.scheduler import Scheduler
from common.engine.core.seams import StepPlugin
from common.engine.core.sequence import Sequence, Step
from common.engine.goals import MOST_DRAFTS, Generation

# A guess is checked only if its expected gain is this many times its cost.
_MARGIN = 1.2
# How many observations a drafter's own estimate counts for, and how fast old ones fade.
_PRIOR_WEIGHT, _KEPT = 3.0, 0.95
_LONGEST_REST_STEPS = 64


class DraftToken(NamedTuple):
    token: int
    chance: float  # the drafter's estimate that it is right, if the guesses before it are


class Drafter(Protocol):
    cost: float  # of making a guess, in steps

    def guesses(self, sequence: Sequence) -> Iterator[DraftToken]:
        """The sequence has room in its pages for every guess that is taken, but the last."""


@dataclass
class _Record:
    """How one reply's guesses have fared, by the drafter's confidence in them."""

    hits: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    tries: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    guesses: list[DraftToken] = field(
        default_factory=list
    )  # this step's; the last may go unchecked
    length: int = 0  # of the sequence when they were made
    profit: float = 1.0  # steps saved lately
    rest: int = 0  # steps to sit out
    last_rest: int = 0

    def chance(self, guess: DraftToken) -> float:
        kind = int(guess.chance * 5)
        return (self.hits[kind] + _PRIOR_WEIGHT * guess.chance) / (self.tries[kind] + _PRIOR_WEIGHT)

    def observe(self, guess: DraftToken, was_right: bool) -> None:
        kind = int(guess.chance * 5)
        self.hits[kind] = _KEPT * self.hits[kind] + was_right
        self.tries[kind] = _KEPT * self.tries[kind] + 1


class Speculator(StepPlugin):
    def __init__(self, drafter: Drafter, row_cost: float) -> None:
        """`row_cost` is what one more row adds to a step of one row, as a share of that step."""
        self._drafter, self._row_cost = drafter, row_cost
        self._records = WeakKeyDictionary[Sequence, _Record]()
        self._guessed: Step = []  # the sequences of this step for which the drafter was asked

    def before_step(self, step: Step, scheduler: Scheduler) -> None:
        """Adds each guess that is expected to raise the step's tokens a second.

        The fuller the step, the less of its cost is fixed, so a large batch gets no guesses.
        """
        rows = sum(scheduled.count for scheduled in step)
        expected_tokens, self._guessed = float(rows), []

        def least_chance() -> float:
            return _MARGIN * self._row_cost * expected_tokens / (1 + self._row_cost * (rows - 1))

        for scheduled in step:
            if least_chance() > 0.8:
                break
            sequence = scheduled.sequence
            if not (most := self._most_drafts(sequence, scheduler, rows)):
                continue
            self._guessed.append(scheduled)
            record, chance = self._records[sequence], 1.0
            record.guesses, record.length = [], len(sequence.tokens)
            for guess in self._drafter.guesses(sequence):
                record.guesses.append(guess)
                if (chance := chance * record.chance(guess)) < least_chance():
                    break
                # Room is made a guess at a time, since a recurrent state needs a page for each.
                if scheduler.make_room(sequence, count := len(scheduled.drafts) + 1) < count:
                    break
                scheduled.drafts += (guess.token,)
                rows, expected_tokens = rows + 1, expected_tokens + chance
                if count == most:
                    break

    def _most_drafts(self, sequence: Sequence, scheduler: Scheduler, rows: int) -> int:
        """How many guesses the sequence may have in a step of `rows`."""
        goal = sequence.goal
        if not (
            isinstance(goal, Generation) and sequence.remaining == 1 and sequence.computed_here
        ):
            return 0
        record = self._records.get(sequence) or self._records.setdefault(sequence, _Record())
        if record.rest:
            record.rest -= 1
            return 0
        most = min(goal.policy.most_drafts(sequence.tokens), scheduler.limits.step_tokens - rows)
        return max(0, min(most, MOST_DRAFTS))  # a step may pass its budget to finish a tile

    def after_step(self, counters: Counter[str]) -> None:
        for scheduled in self._guessed:
            sequence, drafted = scheduled.sequence, len(scheduled.drafts)
            record = self._records[sequence]
            counters["speculation_drafted_tokens"] += drafted
            if accepted := sequence.computed - record.length:
                counters["speculation_accepted_tokens"] += accepted
            self._learn(record, drafted, sequence.tokens[record.length :])
        self._guessed = []

    def _learn(self, record: _Record, drafted: int, sampled: list[int]) -> None:
        """A sequence whose guesses have lately cost more than they saved rests from guessing."""
        for guess, token in zip(record.guesses, sampled, strict=False):
            record.observe(guess, guess.token == token)
        spent = drafted * self._row_cost + len(record.guesses) * self._drafter.cost
        record.profit = _KEPT * record.profit + len(sampled) - 1 - spent
        if record.profit > 0:
            record.last_rest = 0
        elif self._drafter.cost:  # guesses that cost nothing go on, since they keep the record true
            record.rest = record.last_rest = min(2 * record.last_rest + 4, _LONGEST_REST_STEPS)
            record.profit = 0.0
