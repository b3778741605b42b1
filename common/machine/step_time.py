"""How long a worker's steps take, as a function of what is in them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple

# Steps are planned to take this share of the target for gaps, since no prediction is exact.
PLANNED_SHARE = 0.8
# However many streams there are, prompts get at least this share of a step.
PROMPT_SHARE = 0.25

# By default, a gap may be as long as this many steps of a lone stream. Prompts then come in chunks
# large enough that a twentieth of their time goes to reading the weights.
_DEFAULT_GAP_STEPS = 24
# It is kept within these bounds, the upper of which is about a reader's pace, unless the worker is
# so slow that fewer than `_LEAST_GAP_STEPS` would fit.
_LEAST_GAP_SECONDS, _MOST_GAP_SECONDS = 0.05, 0.2
_LEAST_GAP_STEPS = 4


class Work(NamedTuple):
    """The things in a step that take time."""

    steps: float  # each reads the weights
    tokens: float  # each is multiplied by them
    samples: float  # rows of logits
    pairs: float  # of a query and a key
    reads: float  # tokens whose KV is read

    @classmethod
    def of(cls, chunks: Iterable[tuple[int, int]], samples: int) -> "Work":
        """A step of these chunks, each given as its first position and its length."""
        tokens = pairs = reads = 0.0
        for start, count in chunks:
            tokens += count
            pairs += count * (start + count / 2)
            reads += start + count
        return cls(1, tokens, samples, pairs, reads)


class StepTime(NamedTuple):
    """The seconds that one of each of Work's things takes."""

    step: float
    token: float
    sample: float
    pair: float
    read: float

    def seconds(self, work: Work) -> float:
        seconds: float = sum(map(mul, self, work))
        return seconds

    def times(self, factor: float) -> "StepTime":
        return StepTime(*(factor * seconds for seconds in self))

    def of_streams(self, streams: float, context: float) -> float:
        """A step of streams alone, whose contexts add up to `context` tokens."""
        return self.step + streams * (self.token + self.sample) + context * (self.pair + self.read)

    def of_chunk(self, start: int, count: int) -> float:
        """What these tokens of a prompt add to a step."""
        return count * (self.token + self.pair * (start + count / 2)) + self.read * (start + count)

    def of_prompt(self, start: int, end: int, step_tokens: int) -> float:
        """The steps that compute a prompt from `start` to `end`, and nothing else."""
        if (count := end - start) <= 0:
            return 0.0
        further_steps = (count - 1) // step_tokens
        again = further_steps * (self.step + self.read * (start + count / 2))
        return self.step + self.of_chunk(start, count) + again

    def longest_chunk(self, start: int, seconds: float) -> float:
        """The inverse of `of_chunk`."""
        if (left := seconds - self.read * start) <= 0:
            return 0
        linear = self.token + self.pair * start + self.read
        divisor = linear + math.sqrt(linear**2 + 2 * self.pair * left)
        return 2 * left / divisor if divisor else math.inf


@dataclass(frozen=True)
class Speed:
    """A worker's step times. Those that `kvrelay serve` starts share one machine's cores."""

    alone: StepTime
    shared: StepTime  # divided by the number of workers that are busy

    def among(self, busy_workers: int) -> StepTime:
        return self.shared.times(busy_workers) if busy_workers > 1 else self.alone

    @property
    def default_gap_target(self) -> float:
        step = self.alone.of_streams(1, 0)
        bounded = min(max(_DEFAULT_GAP_STEPS * step, _LEAST_GAP_SECONDS), _MOST_GAP_SECONDS)
        return max(bounded, _LEAST_GAP_STEPS * step)


def seconds_for_prompts(streams_seconds: float, gap_target: float) -> float:
    """How much of a step may go to prompts, if its streams take `streams_seconds`."""
    kept = streams_seconds * PROMPT_SHARE / (1 - PROMPT_SHARE)
    return max(PLANNED_SHARE * gap_target - streams_seconds, kept)
