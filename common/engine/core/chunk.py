"""A step as a back end sees it: a list of chunks, whose tokens are the rows of its buffers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Array = Any  # a numpy array, which the core hands on and never looks into
# Rows that replace tokens' embeddings, each run with the position of its first token.
Features = tuple[tuple[int, Array], ...]


@dataclass(frozen=True, slots=True)
class ScheduledChunk:
    """Consecutive tokens of one sequence."""

    tokens: list[int]
    start: int  # the first token's position
    pages: list[int]  # the sequence's page table
    logits: int  # how many of the tokens, counted from the last, want their logits
    features: Features = ()

    def tail(self) -> "ScheduledChunk":
        """Only the tokens that want logits."""
        skipped = len(self.tokens) - self.logits
        return ScheduledChunk(self.tokens[skipped:], self.start + skipped, self.pages, self.logits)


def logit_rows(chunks: Iterable[ScheduledChunk]) -> list[int]:
    """Which of a step's rows want logits."""
    rows: list[int] = []
    end = 0
    for chunk in chunks:
        end += len(chunk.tokens)
        rows += range(end - chunk.logits, end)
    return rows
