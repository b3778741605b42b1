"""Tokenizes a long text in segments, which join to exactly the tokens of the whole.

A tokenizer takes about a second and 200 MiB for each MB that it is given. In segments its memory is
bounded, requests take turns, and a text that cannot fit is given up early.
"""

import math
import re
from array import array
from functools import partial
from itertools import chain, count, takewhile

from tokenizers import Tokenizer

from kvrelay import ContextLengthError
from router_svc.turns import Turns

# Longer texts are tokenized on a thread, so that other replies keep streaming.
_INLINE_CHARACTERS = 1000
_SEGMENT_CHARACTERS = 1 << 15
# A segment grows where there is no place to cut it. Such ones are tokenized one at a time.
_USUAL_BYTES, _MOST_BYTES = 1 << 17, 1 << 20
# Each matches the last character of a word, a number or a run of signs.
_RUN_END = re.compile(r"\w(?=\W)|\S(?=\s)|[^\W\d](?=\d)")

_usual, _outsize = Turns(4), Turns(1)


class Segmenter:
    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        self._spellings = "\0".join(backend.get_vocab())
        # Enough text beside a cut to hold any added token that lies across it.
        added = backend.get_added_tokens_decoder().values()
        self._margin = 32 + max((len(token.content) for token in added), default=0)

    async def encode(self, text: str, *, special: bool, most: float = math.inf) -> list[int] | None:
        """None if it was given up, with over `most` tokens and more to come."""
        tokens, is_whole = await self._walk(text, special, most, 1)
        return tokens if is_whole else None

    async def tail(self, text: str, *, special: bool, length: int) -> list[int]:
        """The last `length` tokens, which takes no longer however much comes before them."""
        tokens, _ = await self._walk(text, special, length, -1)
        return tokens[-length:]

    async def _walk(
        self, text: str, special: bool, enough: float, way: int
    ) -> tuple[list[int], bool]:
        if len(text) <= _INLINE_CHARACTERS:
            return self._ids(text, special=special), True
        before, after = self._added_around() if special else ([], [])
        at, goal = (0, len(text))[::way]
        segments, total = [], 0
        while at != goal and total <= enough:
            cut = goal
            if abs(goal - at) > _SEGMENT_CHARACTERS:
                cut = await _usual.run(partial(self._next_cut, text, at, way))
            segments.append(await self._segment(text, min(at, cut), max(at, cut)))
            at, total = cut, total + len(segments[-1])
        return list(chain(before, *segments[::way], after)), at == goal

    async def _segment(self, text: str, start: int, end: int) -> "array[int]":
        lead = max(0, start - self._margin)
        size = len(text[start:end].encode())
        if size > _MOST_BYTES:
            raise ContextLengthError(
                f"prompt has a run of over {_MOST_BYTES >> 20} MiB with no break between words, "
                "which is too long to tokenize; shorten it",
                "prompt",
            )

        def encode() -> "array[int]":
            # After the text that leads to it, since a tokenizer treats the start of a text apart.
            return array("i", self._ids(text[lead:end])[len(self._ids(text[lead:start])) :])

        return await (_usual if size <= _USUAL_BYTES else _outsize).run(encode)

    def _next_cut(self, text: str, at: int, way: int) -> int:
        """About a segment from `at`. Looks grow sparser, so a text with no cut costs few."""
        place, steps = at + way * _SEGMENT_CHARACTERS, count(16)
        while 0 < place < len(text) and abs(place - at) <= _MOST_BYTES:
            step = next(steps)
            found = _RUN_END.search(text, place, place + step)
            if found and self._is_clean(text, found.end()):
                return found.end()
            place += way * step
        return min(max(place, 0), len(text))

    def _is_clean(self, text: str, cut: int) -> bool:
        """Whether neither side of `cut` can change the other's tokens."""
        lead = max(0, cut - self._margin)
        left, both = self._ids(text[lead:cut]), self._ids(text[lead : cut + self._margin])
        if not 0 < len(left) < len(both) or both[: len(left)] != left:
            return False
        last, first = (self._backend.id_to_token(both[len(left) + side]) or "" for side in (-1, 0))
        # No merge can join two characters that no token has side by side, whatever lies beyond.
        return last[-1:] + first[:1] not in self._spellings

    def _added_around(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before any text, and after it."""
        sample = self._backend.encode("a")
        ids, marks = sample.ids, sample.special_tokens_mask
        before = len(list(takewhile(bool, marks)))
        return ids[:before], ids[before + marks.count(0) :]

    def _ids(self, text: str, *, special: bool = False) -> list[int]:
        # The batch call releases the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=special)[0].ids)
