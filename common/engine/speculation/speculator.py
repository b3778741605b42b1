"""Decides how many guesses a step checks. They change its cost, and never its tokens."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from common.engine.core.scheduler import Scheduler
from common.engine.core.seams import StepPlugin
from common.engine.core.sequence import ScheduledSequence, Sequence, Step
from common.engine.goals import MOST_DRAFTS, Generation
from common.engine.speculation.costs import Costs
from common.engine.speculation.drafter import Drafter, DraftToken

# A guess is checked only if its expected gain is this many times its cost.
_MARGIN = 1.2
# How many observations a first estimate counts for, and how fast old ones fade.
_PRIOR_WEIGHT, _KEPT = 3.0, 0.95
# They also fade in each step without a guess, so that a drafter that failed is tried again.
_KEPT_WHILE_RESTING = 0.99
_HOPED_CHANCE = 0.8  # of a guess that is not yet made, until the reply has a record
_SURE_CHANCE = 0.8  # if a guess would need more than this to pay, none is made
_CATCH_UP_SHARE = 0.5  # that catching up may add to a step
_HOPED_SAVING = 0.3  # of a token's time, for each unit by which a sure guess clears the bar


@dataclass
class _Tally:
    hits: float = 0.0
    tries: float = 0.0

    def chance(self, prior: float) -> float:
        return (self.hits + _PRIOR_WEIGHT * prior) / (self.tries + _PRIOR_WEIGHT)

    def observe(self, was_right: bool) -> None:
        self.hits, self.tries = _KEPT * self.hits + was_right, _KEPT * self.tries + 1

    def fade(self) -> None:
        self.hits, self.tries = _KEPT_WHILE_RESTING * self.hits, _KEPT_WHILE_RESTING * self.tries


@dataclass
class _Record:
    """How one reply's guesses have fared."""

    overall: _Tally = field(default_factory=_Tally)
    by_confidence: defaultdict[int, _Tally] = field(default_factory=lambda: defaultdict(_Tally))

    def like(self, guess: DraftToken) -> _Tally:
        return self.by_confidence[int(guess.chance * 5)]


@dataclass
class _Draft:
    """One sequence's guesses in one step."""

    scheduled: ScheduledSequence
    record: _Record
    length: int  # of the sequence when they were made
    tokens_left: int  # that the reply may have after this step's first
    guesses: list[DraftToken] = field(default_factory=list)  # the last may go unchecked
    chance: float = 1.0  # that all of them are right


@dataclass
class _Forecast:
    """The step as it stands."""

    costs: Costs
    rows: int
    tokens: float  # that it is expected to give
    drafting: float = 0.0  # what its guesses have cost

    def least_chance(self, further_cost: float = 0.0) -> float:
        """What a guess needs to raise the step's tokens a second.

        The fuller the step, the less of its cost is fixed, so a large batch gets no guesses.
        """
        cost = _MARGIN * self.costs.of_next_row(self.rows) + further_cost
        return cost * self.tokens / (self.costs.of_step(self.rows) + self.drafting)


class Speculator(StepPlugin):
    def __init__(self, drafter: Drafter, costs: Costs) -> None:
        self._drafter, self._costs = drafter, costs
        self._records = WeakKeyDictionary[Sequence, _Record]()
        self._drafts: list[_Draft] = []

    def before_step(self, step: Step, scheduler: Scheduler) -> None:
        """Goes in rounds. Each adds one guess to every sequence for which that should pay."""
        self._drafter.settle()
        rows = sum(scheduled.count for scheduled in step)
        forecast, self._drafts = _Forecast(self._costs, rows, rows), []
        if not rows or forecast.least_chance() > _SURE_CHANCE:
            return
        self._drafts = [draft for scheduled in step if (draft := self._begin(scheduled))]
        drafts = self._worth_catching_up(self._worth_asking(self._drafts, forecast), scheduler)
        spare = _CATCH_UP_SHARE * self._costs.of_step(rows)
        catch_up = (
            int(spare / self._costs.read) if self._costs.read else scheduler.limits.step_tokens
        )
        while drafts and forecast.rows < scheduler.limits.step_tokens:
            asked = [draft.scheduled for draft in drafts]
            guesses = self._drafter.guess(asked, 2 * len(asked) + catch_up)
            forecast.drafting += self._costs.of_guesses(len(asked))
            going_on = [
                draft
                for draft, guess in zip(drafts, guesses, strict=True)
                if guess and self._add(draft, guess, forecast, scheduler)
            ]
            drafts = self._worth_asking(going_on, forecast)

    def _begin(self, scheduled: ScheduledSequence) -> _Draft | None:
        sequence, goal = scheduled.sequence, scheduled.sequence.goal
        if not (
            isinstance(goal, Generation) and sequence.remaining == 1 and sequence.computed_here
        ):
            return None
        if (tokens_left := goal.policy.most_drafts(sequence.tokens)) < 1:
            return None
        record = self._records.get(sequence) or self._records.setdefault(sequence, _Record())
        return _Draft(scheduled, record, len(sequence.tokens), tokens_left)

    def _worth_asking(self, drafts: list[_Draft], forecast: _Forecast) -> list[_Draft]:
        """The most sequences that can each pay for an equal share of the drafter's pass."""
        if not self._costs.guess:  # free guesses go on, since they keep the record true
            return drafts

        def hope(draft: _Draft) -> float:
            return draft.chance * draft.record.overall.chance(_HOPED_CHANCE)

        drafts = sorted(drafts, key=hope, reverse=True)
        while count := len(drafts):
            if hope(drafts[-1]) >= forecast.least_chance(self._costs.of_guesses(count) / count):
                break
            drafts.pop()
        return drafts

    def _worth_catching_up(self, drafts: list[_Draft], scheduler: Scheduler) -> list[_Draft]:
        """Those whose longest reply would repay it, once all the worker's sequences are streams."""
        rows = len(scheduler.running) + len(scheduler.loading) + len(scheduler.waiting)
        room = max(_SURE_CHANCE - _Forecast(self._costs, rows, rows).least_chance(), 0)
        saving = _HOPED_SAVING * room * self._costs.of_step(rows) / rows
        lags = (self._drafter.lag(draft.scheduled.sequence) for draft in drafts)
        return [
            draft
            for draft, lag in zip(drafts, lags, strict=True)
            if lag * self._costs.read <= saving * draft.tokens_left
        ]

    def _add(
        self, draft: _Draft, guess: DraftToken, forecast: _Forecast, scheduler: Scheduler
    ) -> bool:
        """Has the step check the guess, if that pays. Returns whether another may follow it."""
        scheduled, count = draft.scheduled, len(draft.scheduled.drafts) + 1
        draft.guesses.append(guess)
        draft.chance *= draft.record.like(guess).chance(guess.chance)
        if draft.chance < forecast.least_chance() or forecast.rows >= scheduler.limits.step_tokens:
            return False
        # Room is made a guess at a time, since a recurrent state needs a page for each.
        if scheduler.make_room(scheduled.sequence, count) < count:
            return False
        scheduled.drafts += (guess.token,)
        forecast.rows, forecast.tokens = forecast.rows + 1, forecast.tokens + draft.chance
        return count < min(draft.tokens_left, MOST_DRAFTS)

    def after_step(self, counters: Counter[str]) -> None:
        for draft in self._drafts:
            sequence, record = draft.scheduled.sequence, draft.record
            counters["speculation_drafted_tokens"] += len(draft.scheduled.drafts)
            if accepted := sequence.computed - draft.length:
                counters["speculation_accepted_tokens"] += accepted
            if not draft.guesses:
                record.overall.fade()
            for guess, token in zip(draft.guesses, sequence.tokens[draft.length :], strict=False):
                record.overall.observe(guess.token == token)
                record.like(guess).observe(guess.token == token)
        self._drafts = []
