"""Drafting with a neural network, which is a draft model or a head.

The network has pages and a scheduler of its own. Each reply has a *shadow* sequence there, so the
network gets a prefix cache, windows and recurrent states just as the model does. Its KV never
leaves the worker, and is brought up to date only when a guess is wanted.
"""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import Sample, SamplingParams
from common.engine.core.scheduler import Limits
from common.engine.core.sequence import ScheduledSequence, Sequence, State, Step
from common.engine.goals import MOST_DRAFTS, Generation
from common.engine.runner.decoder import Capacity
from common.engine.runner.memory import paged_scheduler
from common.engine.speculation.drafter import Drafter, DraftToken
from common.kv.blocks import BLOCK_TOKENS
from common.model.spec import ModelSpec

# Chunks of shadows, each with the reply that it is for.
Pass = list[tuple[Sequence, ScheduledChunk]]


class Network(Protocol):
    spec: ModelSpec
    capacity: Capacity
    kv_dtype: str
    known_tokens: int  # how many of the model's token ids it can read
    skipped: int  # how many of a text's first tokens it leaves out
    keeps_guesses: bool  # the KV that it made of a right guess need not be made again

    def predict(self, chunks: Pass, params: list[SamplingParams], *, guessed: bool) -> list[Sample]:
        """Samples after each chunk that wants logits. With `guessed`, all are its last guesses."""


@dataclass
class _Shadow:
    sequence: Sequence
    # What the network has run since it last settled: tokens of the reply, and then guesses.
    count: int = 0
    guesses: tuple[int, ...] = ()


class NetworkDrafter(Drafter):
    def __init__(self, network: Network) -> None:
        self.network, capacity = network, network.capacity
        limits = Limits(capacity.step_tokens, capacity.sequences)
        self.scheduler = paged_scheduler(
            network.spec, network.kv_dtype, capacity, capacity.pages, limits
        )
        self._shadows: dict[Sequence, _Shadow] = {}

    def settle(self) -> None:
        for reply, shadow in list(self._shadows.items()):
            self._follow(reply, shadow)
            if reply.state is not State.RUNNING or self._is_too_long(reply):
                self.scheduler.remove(self._shadows.pop(reply).sequence)
        self.scheduler.pool.changes.clear()  # nobody else can use these blocks

    def _follow(self, reply: Sequence, shadow: _Shadow) -> None:
        sequence, right = shadow.sequence, 0
        new = self._readable(reply.tokens[self.network.skipped + len(sequence.tokens) :])
        for token in new:
            sequence.append(token)
        guesses = shadow.guesses[: len(new)] if self.network.keeps_guesses else ()
        while right < len(guesses) and guesses[right] == new[right]:
            right += 1
        if shadow.count:
            self.scheduler.advance(sequence, shadow.count + right)
        shadow.count, shadow.guesses = 0, ()

    def _is_too_long(self, reply: Sequence) -> bool:
        return len(reply.tokens) + MOST_DRAFTS > self.network.capacity.context

    def _readable(self, tokens: list[int]) -> list[int]:
        return [token if token < self.network.known_tokens else 0 for token in tokens]

    def lag(self, sequence: Sequence) -> float:
        if self._is_too_long(sequence):
            return math.inf
        if sequence not in self._shadows:
            self._add_shadow(sequence)
        if self.scheduler.waiting:
            for own in self.scheduler.reserve():
                self.scheduler.start(own, own.page_generation, own.computed // BLOCK_TOKENS)
        shadow = self._shadows[sequence].sequence
        return shadow.remaining if shadow.state is State.RUNNING else math.inf

    def _add_shadow(self, reply: Sequence) -> None:
        # A head's KV depends on the tokens that it leaves out too, and on the pictures.
        skipped, tiles = self.network.skipped, [tile.digest for tile in reply.tiles]
        root = reply.root + repr((reply.tokens[:skipped], tiles)).encode()
        tokens = self._readable(reply.tokens[skipped:])
        shadow = Sequence(tokens, root, reply.goal, prompt_blocks=reply.prompt_blocks)
        self._shadows[reply] = _Shadow(shadow)
        self.scheduler.add(shadow)

    def guess(self, asked: Step, most_tokens: int) -> list[DraftToken | None]:
        guessed = bool(asked[0].drafts)
        chunks = self._next_guesses(asked) if guessed else self._catch_up(asked, most_tokens)
        drafts = {own.sequence: own.drafts for own in asked}
        sampled = [reply for reply, chunk in chunks if chunk.logits]
        params = [self._sampling_params(reply, drafts[reply]) for reply in sampled]
        samples = self.network.predict(chunks, params, guessed=guessed) if chunks else []
        found = {
            reply: DraftToken(sample.token, math.exp(sample.logprob))
            for reply, sample in zip(sampled, samples, strict=True)
            if 0 <= sample.token < self.network.known_tokens
        }
        return [found.get(own.sequence) for own in asked]

    def _catch_up(self, asked: Step, most_tokens: int) -> Pass:
        scheduler, chunks = self.scheduler, Pass()
        replies = {self._shadows[own.sequence].sequence: own.sequence for own in asked}
        for sequence in scheduler.running:
            sequence.paused = sequence not in replies
        step_tokens = min(most_tokens, self.network.capacity.step_tokens)
        scheduler.limits = replace(scheduler.limits, step_tokens=step_tokens)
        for sequence, count in scheduler.plan():
            if count:
                self._shadows[replies[sequence]].count = count
                logits = int(count == sequence.remaining)
                (chunk,) = ScheduledSequence(sequence, count, logits=logits).chunks()
                chunks.append((replies[sequence], chunk))
        return chunks

    def _next_guesses(self, asked: Step) -> Pass:
        """Each chunk is the last row of a step that would check all the guesses so far."""
        chunks = Pass()
        for own in asked:
            shadow, count = self._shadows[own.sequence], len(own.drafts)
            if self.scheduler.make_room(shadow.sequence, count) == count:
                shadow.guesses = own.drafts
                (whole,) = ScheduledSequence(
                    shadow.sequence, shadow.count, own.drafts, (), 1
                ).chunks()
                chunks.append((own.sequence, replace(whole.tail(), states=whole.states[-2:])))
        return chunks

    def _sampling_params(self, reply: Sequence, drafts: tuple[int, ...]) -> SamplingParams:
        """The reply's own, random number included, so that like logits give the same token."""
        assert isinstance(reply.goal, Generation)
        params = reply.goal.policy.sampling_params([*reply.tokens, *drafts])
        return _within(params, self.network.spec.vocab_size)._replace(
            top_logprobs=0, processed=False
        )


def _within(params: SamplingParams, vocab_size: int) -> SamplingParams:
    """Leaves out the tokens that a smaller vocabulary lacks."""
    if adjustments := params.adjustments:
        bias = [entry for entry in adjustments.bias if entry[0] < vocab_size]
        # A mask must cover a larger vocabulary too.
        allowed = adjustments.allowed and adjustments.allowed.ljust(-(-vocab_size // 8), b"\0")
        adjustments = adjustments._replace(bias=bias, allowed=allowed)
        if (history := adjustments.history) is not None:
            known = history < vocab_size
            in_prompt = int(np.count_nonzero(known[: adjustments.prompt_tokens]))
            adjustments = adjustments._replace(history=history[known], prompt_tokens=in_prompt)
    suppress = [token for token in params.suppress if token < vocab_size]
    return params._replace(suppress=suppress, adjustments=adjustments)
