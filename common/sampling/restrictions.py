"""The tokens that a request's allowed_token_ids and bad words rule out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(slots=True)
class _Node:
    """Stands for the tokens on the way to it, which are a reply's last ones, read backwards."""

    barred: list[int] = field(default_factory=list)  # these would complete a word after them
    earlier: dict[int, "_Node"] = field(default_factory=dict)


class Restrictions:
    def __init__(
        self, allowed: Sequence[int], bad_words: Iterable[Sequence[int]], vocab_size: int
    ) -> None:
        self._mask = b""
        if allowed:
            bits = np.zeros(vocab_size, bool)
            bits[list(allowed)] = True
            self._mask = np.packbits(bits, bitorder="little").tobytes()
        self._words = _Node()
        for *start, last in bad_words:
            node = self._words
            for token in reversed(start):
                node = node.earlier.setdefault(token, _Node())
            node.barred.append(last)

    @property
    def has_mask(self) -> bool:
        return bool(self._mask)

    def mask(self, grammar_mask: bytes) -> bytes:
        """A bit for each token that both the request and its grammar allow. Empty allows all."""
        if not (self._mask and grammar_mask):
            return self._mask or grammar_mask
        own = np.frombuffer(self._mask, np.uint8)
        return (own & np.frombuffer(grammar_mask, np.uint8, len(own))).tobytes()

    def barred_after(self, tokens: list[int], prompt_tokens: int) -> list[int]:
        """The tokens that would complete a bad word. As in vLLM, none begins in the prompt."""
        node, barred = self._words, list(self._words.barred)
        for at in range(len(tokens) - 1, prompt_tokens - 1, -1):
            if (earlier := node.earlier.get(tokens[at])) is None:
                break
            node = earlier
            barred += node.barred
        return barred
