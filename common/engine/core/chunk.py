"""A step as a back end sees it: a list of chunks, whose tokens are the rows of its buffers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from common.kv.tiles import TileSpan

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
    # The window group's page table, if it is not `pages`. Blocks before the window have page 0.
    window_pages: list[int] | None = None
    # The pages of the recurrent state, by position: where it is at `start`, and then each place at
    # which to leave it, up to the chunk's end. By default it stays in the page `pages[0]`.
    states: tuple[tuple[int, int], ...] = ()
    tiles: tuple[TileSpan, ...] = ()  # all of the sequence's, in this chunk or not
    adapter: Any = None  # the decoder's Adapter, which the core only hands on

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def state_pages(self) -> tuple[tuple[int, int], ...]:
        return self.states or ((self.start, self.pages[0]), (self.end, self.pages[0]))

    def in_window_group(self) -> "ScheduledChunk":
        return replace(self, pages=self.window_pages or self.pages)

    def tail(self) -> "ScheduledChunk":
        """Only the tokens that want logits, for attention to finish."""
        tokens, start = self.tokens[-self.logits :], self.end - self.logits
        return replace(self, tokens=tokens, start=start, features=(), states=())


class Attending(NamedTuple):
    """Consecutive tokens that all attend in one way."""

    start: int
    tokens: int
    pages: list[int]
    causal: bool  # or else each of them sees them all


def attending(chunks: Iterable[ScheduledChunk], causal: bool) -> Iterator[Attending]:
    """A step's rows in order, cut at both ends of each bidirectional tile."""
    for chunk in chunks:
        start, end = chunk.start, chunk.end
        for tile in chunk.tiles:
            if tile.bidirectional and tile.start < end and start < tile.end:
                if tile.end > end:
                    raise ValueError("a chunk ends inside a bidirectional tile")
                if start < tile.start:
                    yield Attending(start, tile.start - start, chunk.pages, causal)
                first, start = max(start, tile.start), tile.end
                yield Attending(first, start - first, chunk.pages, causal=False)
        if start < end:
            yield Attending(start, end - start, chunk.pages, causal)


def logit_rows(chunks: Iterable[ScheduledChunk]) -> list[int]:
    """Which of a step's rows want logits."""
    rows: list[int] = []
    end = 0
    for chunk in chunks:
        end += len(chunk.tokens)
        rows += range(end - chunk.logits, end)
    return rows
