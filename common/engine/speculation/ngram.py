"""Guesses that the text goes on as it did the last time that it ended this way."""

from collections.abc import Iterator
from itertools import count
from weakref import WeakKeyDictionary

from common.engine.core.sequence import Sequence
from common.engine.speculation.speculator import DraftToken

_LENGTHS = (6, 3, 2)
_LONGEST_MATCH = 48


class _Index:
    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}  # from an n-gram to where it last ended
        self._end = 0
        self._offset = 0  # how far back the last match was

    def match(self, tokens: list[int]) -> tuple[int, int]:
        """Where to copy from, and how many tokens before there are the same as the last ones."""
        end = len(tokens)
        for length in _LENGTHS:
            first = max(self._end - length, 0)
            runs = zip(*(tokens[first + at : end - 1] for at in range(length)), strict=False)
            self._after.update(zip(runs, count(first + length), strict=False))
        self._end = end
        # Try the last match's place first, so that a copy under way wins a tie.
        sources = [end - self._offset] if self._offset else []
        sources += filter(None, (self._after.get(tuple(tokens[-length:])) for length in _LENGTHS))
        found = ((source, _same_before(tokens, source)) for source in sources)
        source, length = max(found, key=lambda match: match[1], default=(end, 0))
        self._offset = end - source
        return source, length


def _same_before(tokens: list[int], source: int) -> int:
    most = min(source, _LONGEST_MATCH)
    return next((at for at in range(most) if tokens[source - 1 - at] != tokens[-1 - at]), most)


class NgramDrafter:
    cost = 0.0

    def __init__(self) -> None:
        self._indexes = WeakKeyDictionary[Sequence, _Index]()

    def guesses(self, sequence: Sequence) -> Iterator[DraftToken]:
        index = self._indexes.get(sequence) or self._indexes.setdefault(sequence, _Index())
        source, length = index.match(sequence.tokens)
        if length < _LENGTHS[-1]:
            return
        period = len(sequence.tokens) - source  # a copy that reaches the end repeats itself
        for at in count():
            yield DraftToken(
                sequence.tokens[source + at % period], (length + at - 1) / (length + at + 3)
            )
