"""What a sequence can be computed for: to generate, to score, or to fill a cache.

Each kind tells the step loop which rows to sample, and makes events of the samples.
"""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from common.engine.core.events import NotFiniteError, NothingAllowedError, Progress, Sampled, Scored
from common.engine.core.sampling import NOT_FINITE, NOTHING_ALLOWED, Sample, SamplingParams
from common.engine.core.sequence import ScheduledSequence, Sequence, Updates
from common.kv.blocks import BLOCK_TOKENS, reusable_blocks

MOST_DRAFTS = 15


class Policy(Protocol):
    """A request's sampling rules. Each method is given all the tokens so far."""

    def sampling_params(self, tokens: list[int]) -> SamplingParams:
        """For the next token. `tokens` may end in up to MOST_DRAFTS that are later taken back."""

    def finish_reason(self, tokens: list[int]) -> str: ...
    def most_drafts(self, tokens: list[int]) -> int: ...

    def prepare(self, tokens: list[int]) -> Future[None] | None:
        """Starts whatever is slow about the next token. The sequence waits until it is done."""


@dataclass
class Generation:
    """Samples tokens until the policy says to stop. Each is a Sampled event."""

    policy: Policy
    generates = True
    is_fill = False

    def reusable_blocks(self, sequence: Sequence) -> int:
        return reusable_blocks(len(sequence.tokens))

    def sampling_params(self, scheduled: ScheduledSequence) -> list[SamplingParams]:
        tokens, drafts = scheduled.sequence.tokens, scheduled.drafts
        if scheduled.count < scheduled.sequence.remaining:
            return []
        params = [self.policy.sampling_params(tokens)]
        for count in range(1, len(drafts) + 1):
            params.append(self.policy.sampling_params([*tokens, *drafts[:count]]))
        return params

    def update(
        self, sequence: Sequence, samples: list[Sample], drafts: tuple[int, ...], updates: Updates
    ) -> None:
        """The row after a draft counts only if the sampler chose that very token."""
        for index, sample in enumerate(samples):
            goes_on = self._append(sequence, sample, updates)
            if not goes_on or index == len(drafts) or sample.token != drafts[index]:
                return
            updates.advance(sequence, 1)

    def _append(self, sequence: Sequence, sample: Sample, updates: Updates) -> bool:
        """Returns whether the sequence goes on."""
        if sample.token < 0:
            is_allowed = sample.token != NOTHING_ALLOWED
            updates.fail(sequence, NotFiniteError() if is_allowed else NothingAllowedError())
            return False
        sequence.append(sample.token)
        if finish_reason := self.policy.finish_reason(sequence.tokens):
            updates.finish(sequence)
        elif preparing := self.policy.prepare(sequence.tokens):
            updates.wait_for(sequence, preparing)
        whole_blocks = sequence.computed // BLOCK_TOKENS
        updates.emit(sequence, Sampled(sample, finish_reason, whole_blocks, sequence.computed_here))
        return not finish_reason


class ScoringRules(Protocol):
    """Says what to report of the known token at each position."""

    def sampling_params(self, position: int) -> SamplingParams: ...

    def prepare(self, position: int) -> Future[None] | None:
        """Starts whatever is slow about a step that begins there. The sequence waits for it."""


@dataclass
class GivenTokens:
    """The rules for plain scores: each token's logprob under the model itself."""

    tokens: list[int]
    top_logprobs: int

    def sampling_params(self, position: int) -> SamplingParams:
        return SamplingParams(top_logprobs=self.top_logprobs, forced_token=self.tokens[position])

    def prepare(self, position: int) -> None:
        pass


@dataclass
class Scoring:
    """Reports, in Scored events, a sample for the token after each position from `position`.

    The last such token follows the sequence's own, and needs no KV.
    """

    position: int  # moves on as samples are reported
    rules: ScoringRules
    generates = False
    is_fill = False

    def reusable_blocks(self, sequence: Sequence) -> int:
        return self.position // BLOCK_TOKENS

    def sampling_params(self, scheduled: ScheduledSequence) -> list[SamplingParams]:
        end = scheduled.sequence.computed + scheduled.count
        return list(map(self.rules.sampling_params, range(self.position + 1, end + 1)))

    def update(
        self, sequence: Sequence, samples: list[Sample], drafts: tuple[int, ...], updates: Updates
    ) -> None:
        if any(sample.token == NOT_FINITE for sample in samples):
            return updates.fail(sequence, NotFiniteError())
        self.position += len(samples)
        if sequence.remaining == 0:
            updates.finish(sequence)
        elif preparing := self.rules.prepare(self.position + 1):
            updates.wait_for(sequence, preparing)
        if samples:
            updates.emit(sequence, Scored(samples))


class Fill:
    """Computes only KV. Progress events say how much is ready, and the last that all of it is."""

    generates = False
    is_fill = True

    def reusable_blocks(self, sequence: Sequence) -> int:
        return len(sequence.hashes)

    def sampling_params(self, scheduled: ScheduledSequence) -> list[SamplingParams]:
        return []

    def update(
        self, sequence: Sequence, samples: list[Sample], drafts: tuple[int, ...], updates: Updates
    ) -> None:
        if sequence.remaining == 0:
            updates.finish(sequence)
            updates.emit(sequence, Progress(len(sequence.hashes), len(sequence.hashes), 0))
