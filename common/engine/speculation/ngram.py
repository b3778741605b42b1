"""Guesses that the text goes on as it did the last time that it ended this way."""

from itertools import count
from weakref import WeakKeyDictionary

from common.engine.core.sequence import Sequence, Step
from common.engine.speculation.drafter import Drafter, DraftToken

_LENGTHS = (6, 3, 2)
_LONGEST_MATCH = 48


class _Index:
    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}  # from an n-gram to where it last ended
        self._end = 0
        self.offset = 0  # how far back to copy from
        self.length = 0  # how many tokens before there are the same as the last ones

    def match(self, tokens: list[int]) -> None:
        end = len(tokens)
        for length in _LENGTHS:
            first = max(self._end - length, 0)
            runs = zip(*(tokens[first + at : end - 1] for at in range(length)), strict=False)
            self._after.update(zip(runs, count(first + length), strict=False))
        self._end = end
        # Try the last match's place first, so that a copy under way wins a tie.
        sources = [end - self.offset] if self.offset else []
        sources += filter(None, (self._after.get(tuple(tokens[-length:])) for length in _LENGTHS))
        found = ((source, _same_before(tokens, source)) for source in sources)
        source, self.length = max(found, key=lambda match: match[1], default=(end, 0))
        self.offset = end - source


def _same_before(tokens: list[int], source: int) -> int:
    most = min(source, _LONGEST_MATCH)
    return next((at for at in range(most) if tokens[source - 1 - at] != tokens[-1 - at]), most)


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        self._indexes = WeakKeyDictionary[Sequence, _Index]()

    def guess(self, asked: Step, most_tokens: int) -> list[DraftToken | None]:
        return [self._guess(own.sequence, len(own.drafts)) for own in asked]

    def _guess(self, sequence: Sequence, drafted: int) -> DraftToken | None:
        index = self._indexes.get(sequence) or self._indexes.setdefault(sequence, _Index())
        if not drafted:
            index.match(sequence.tokens)
        if index.length < _LENGTHS[-1]:
            return None
        # A copy that reaches the end repeats itself.
        token, length = (
            sequence.tokens[drafted % index.offset - index.offset],
            index.length + drafted,
        )
        return DraftToken(token, (length - 1) / (length + 3))
