"""A request's sampling rules at each position of a reply that is already known."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future

from common.engine.core.sampling import SamplingParams
from common.grammar.matchers import Matcher
from common.sampling.policy import SamplingPolicy


class RecordedMasks:
    """A grammar's masks along a known reply, found a step ahead of the positions that need them.

    `mask` and `must_end` stand in for the matcher's own, at the position that `seek` was given.
    """

    mask: bytes
    must_end: bool

    def __init__(
        self,
        matcher: Matcher,
        threads: Executor,
        tokens: Sequence[int],
        first: int,
        end_tokens: Sequence[int],
        step_tokens: int,
    ) -> None:
        """`matcher` is at the start of the reply, which is at position `first` of the `tokens`."""
        self._matcher, self._threads, self._tokens = matcher, threads, tokens
        self._end_tokens, self._step_tokens = frozenset(end_tokens), step_tokens
        self._states: dict[int, tuple[bytes, bool]] = {}  # by position
        self._next = first  # the position that the matcher is at
        self._has_left_grammar = False

    def prepare(self, position: int) -> Future[None] | None:
        """Finds the masks for a step that begins at `position`, and forgets earlier ones."""
        end = min(position + self._step_tokens, len(self._tokens))
        if self._next >= end:
            return None
        self._states = {at: state for at, state in self._states.items() if at >= position}
        return self._threads.submit(self._record, position, end)

    def _record(self, start: int, end: int) -> None:
        matcher = self._matcher
        matcher.ready.result()
        nothing = bytes(len(matcher.mask)), False
        for position in range(self._next, end):
            state = nothing if self._has_left_grammar else (matcher.mask, matcher.must_end)
            if position >= start:
                self._states[position] = state
            token = self._tokens[position]
            if state[0][token // 8] >> token % 8 & 1 and token not in self._end_tokens:
                matcher.advance(token).result()
            else:
                self._has_left_grammar = True
        self._next = end

    def advance(self, token: int) -> None:
        """The tokens are known already."""

    def seek(self, position: int) -> None:
        self.mask, self.must_end = self._states[position]


class Replay:
    """Gives each position the very parameters that generation gave it, random number included."""

    def __init__(
        self,
        policy: SamplingPolicy,
        tokens: list[int],
        masks: RecordedMasks | None,
        *,
        draws: bool,
    ) -> None:
        """Unless it `draws`, each position reports the token that is there."""
        self._policy, self._tokens, self._masks, self._draws = policy, tokens, masks, draws
        self._before: list[int] = []  # grows, since a slice for each position would be quadratic

    def sampling_params(self, position: int) -> SamplingParams:
        before = self._before
        del before[position:]
        before += self._tokens[len(before) : position]
        if self._masks:
            self._masks.seek(position)
        params = self._policy.sampling_params(before)
        return params if self._draws else params._replace(forced_token=self._tokens[position])

    def prepare(self, position: int) -> Future[None] | None:
        return self._masks.prepare(position) if self._masks else None
