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
from router_svc.preprocess.threads import FairThreadPool

# Longer texts are tokenized on a thread, so that other replies keep streaming.
_INLINE_CHARACTERS = 1000
_SEGMENT_CHARACTERS = 1 << 15
# A segment grows where there is no place to cut it. Large ones are tokenized one at a time.
_LARGE_BYTES, _MAX_BYTES = 1 << 17, 1 << 20
# Where a cut is tried: after the last character of a word, a number or a run of punctuation.
_RUN_END = re.compile(r"\w(?=\W)|\S(?=\s)|[^\W\d](?=\d)")

_pool, _pool_for_large = FairThreadPool(4), FairThreadPool(1)


class Segmenter:
    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        self._spellings = "\0".join(backend.get_vocab())
        # The margin is enough text on each side of a cut to hold any added token across it.
        added = backend.get_added_tokens_decoder().values()
        self._margin = 32 + max((len(token.content) for token in added), default=0)

    async def encode(
        self, text: str, *, special: bool, limit: float = math.inf
    ) -> list[int] | None:
        """Returns None, without finishing, once there are over `limit` tokens and text is left."""
        tokens, is_whole = await self._walk(text, special, limit, 1)
        return tokens if is_whole else None

    async def tail(self, text: str, *, special: bool, length: int) -> list[int]:
        """The last `length` tokens, which takes no longer however much comes before them."""
        tokens, _ = await self._walk(text, special, length, -1)
        return tokens[-length:]

    async def _walk(
        self, text: str, special: bool, limit: float, direction: int
    ) -> tuple[list[int], bool]:
        """Tokenizes from the start (direction 1) or the end (-1), until it has over `limit`.

        Returns the tokens, and whether they are of the whole text.
        """
        if len(text) <= _INLINE_CHARACTERS:
            return self._ids(text, special=special), True
        before, after = self._added_around() if special else ([], [])
        at, goal = (0, len(text))[::direction]
        segments, total = [], 0
        while at != goal and total <= limit:
            cut = goal
            if abs(goal - at) > _SEGMENT_CHARACTERS:
                cut = await _pool.run(partial(self._next_cut, text, at, direction))
            segments.append(await self._segment(text, min(at, cut), max(at, cut)))
            at, total = cut, total + len(segments[-1])
        return list(chain(before, *segments[::direction], after)), at == goal

    async def _segment(self, text: str, start: int, end: int) -> "array[int]":
        lead = max(0, start - self._margin)
        size = len(text[start:end].encode())
        if size > _MAX_BYTES:
            raise ContextLengthError(
                f"prompt has a run of over {_MAX_BYTES >> 20} MiB with no break between words, "
                "which is too long to tokenize; shorten it",
                "prompt",
            )

        def encode() -> "array[int]":
            # A tokenizer treats the start of a text specially, so the segment is tokenized after
            # some of the text before it, whose tokens are then dropped.
            return array("i", self._ids(text[lead:end])[len(self._ids(text[lead:start])) :])

        return await (_pool if size <= _LARGE_BYTES else _pool_for_large).run(encode)

    def _next_cut(self, text: str, at: int, direction: int) -> int:
        """A clean cut about a segment from `at`. Tries grow sparser, in case the text has none."""
        position, steps = at + direction * _SEGMENT_CHARACTERS, count(16)
        while 0 < position < len(text) and abs(position - at) <= _MAX_BYTES:
            step = next(steps)
            found = _RUN_END.search(text, position, position + step)
            if found and self._is_clean(text, found.end()):
                return found.end()
            position += direction * step
        return min(max(position, 0), len(text))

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
