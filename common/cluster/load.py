"""How busy a worker or a store is: a router's account of it, and that as plain data."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from common.cluster.pace import UNMEASURED, Pace
from common.kv.blocks import BLOCK_TOKENS
from common.machine.step_time import StepTime

# A prompt that is overdue is still taken to have this share of its work left.
_LEAST_LEFT = 0.25
# A machine counts as crowded for this long after a prompt was helped because others were waiting.
_CROWDED_SECONDS = 10.0


@dataclass(slots=True)
class WorkerLoad:
    cached_tokens: int = 0  # of the prompt that is being placed
    active_requests: int = 0
    queued_seconds: float = 0.0  # the prompts that it has yet to compute
    streams: int = 0  # the requests whose replies it generates
    starting: int = 0  # those of them that have no token yet
    mean_context: float = 0.0  # of a stream, in tokens
    free_tokens: int = 1 << 30  # room for KV that is not pinned; 0 if it may run no more requests
    fullness: float = 0.0  # the share of its KV memory that is in use
    pace: Pace = UNMEASURED
    step_time: StepTime = UNMEASURED.speed.alone  # with the share of the cores that it has now
    is_crowded: bool = False  # it shares cores with prefill workers, and has lately had to help
    queued_beside: float = 0.0  # the seconds of prompts on the workers that share its cores


@dataclass(eq=False, slots=True)
class QueuedPrompt:
    tokens: int = 0
    seconds: float = 0.0  # with all of its worker's cores
    due: float = 0.0  # workers compute prompts in this order


class Ledger:
    """A router knows its own load on a worker at once. A status comes late, and gives the rest."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.pace = UNMEASURED
        self.neighbours: list[Ledger] = []  # the other workers that share its cores
        self.requests = self.streams = self.starting = self.tokens = 0  # this router's own
        self.other_requests = self.other_streams = self.other_tokens = 0
        self.most_requests = self.free_tokens = 1 << 30
        self.mean_context = self.fullness = 0.0
        self._clock = clock
        self._prompts: set[QueuedPrompt] = set()
        self._seconds = 0.0  # of them all
        self._working_since = 0.0  # when it is thought to have begun its present prompt
        self._is_helping, self._crowded_until = False, -math.inf

    @contextmanager
    def claim(self, requests: int = 0, streams: int = 0, starting: int = 0) -> Iterator[None]:
        self._count(requests, streams, starting)
        try:
            yield
        finally:
            self._count(-requests, -streams, -starting)

    def _count(self, requests: int, streams: int, starting: int) -> None:
        self.requests += requests
        self.streams += streams
        self.starting += starting

    @contextmanager
    def queue(self, start: int, end: int) -> Iterator[QueuedPrompt]:
        """Until the block ends, the worker has these positions of a prompt to compute."""
        self._prompts.add(prompt := QueuedPrompt())
        self.resize(prompt, start, end)
        try:
            yield prompt
        finally:
            self.resize(prompt, 0, 0)
            self._prompts.remove(prompt)

    def resize(self, prompt: QueuedPrompt, start: int, end: int) -> None:
        now, tokens = self._clock(), max(end - start, 0)
        if not self.has_prompts or prompt.tokens > max(tokens, BLOCK_TOKENS):
            self._working_since = now
        seconds = self.pace.speed.alone.of_prompt(start, end, self.pace.step_tokens)
        self.tokens += tokens - prompt.tokens
        self._seconds += seconds - prompt.seconds
        prompt.tokens, prompt.seconds, prompt.due = tokens, seconds, now + seconds
        self._is_helping &= self.has_prompts

    def note_help(self) -> None:
        """This decode worker is about to be given a prompt that was meant for prefill."""
        self._is_helping = True
        if self.has_prompts or any(other.has_prompts for other in self.neighbours):
            self._crowded_until = self._clock() + _CROWDED_SECONDS

    @property
    def has_prompts(self) -> bool:
        """The last block of a prompt that is filled elsewhere does not count."""
        return self.tokens > BLOCK_TOKENS * self.starting or self.other_tokens > 0

    @property
    def is_busy(self) -> bool:
        return self.streams > self.starting or self.other_streams > 0 or self.has_prompts

    def load(self, cached_blocks: int = 0) -> WorkerLoad:
        step_time, requests = self._step_time(), self.requests + self.other_requests
        with_prompts = (other for other in self.neighbours if other.has_prompts)
        return WorkerLoad(
            cached_blocks * BLOCK_TOKENS,
            requests,
            self._queued_seconds(step_time),
            self.streams + self.other_streams,
            self.starting,
            self.mean_context,
            self.free_tokens if requests < self.most_requests else 0,
            self.fullness,
            self.pace,
            step_time,
            bool(self.neighbours) and (self._is_helping or self._clock() < self._crowded_until),
            sum(other._queued_seconds(other._step_time()) for other in with_prompts),
        )

    def seconds_until_done(self, prompt: QueuedPrompt) -> float:
        ahead = sum(other.seconds for other in self._prompts if other.due <= prompt.due)
        return self._left_of(ahead, self._step_time())

    def _queued_seconds(self, step_time: StepTime) -> float:
        return self._left_of(self._seconds, step_time) + self.other_tokens * step_time.token

    def _step_time(self) -> StepTime:
        if not self.neighbours:
            return self.pace.speed.alone
        return self.pace.speed.among(1 + sum(other.is_busy for other in self.neighbours))

    def _left_of(self, seconds: float, step_time: StepTime) -> float:
        """How long that much of the front of the queue will take, less what has been done of it."""
        if not self.has_prompts:
            return 0.0
        slowdown = 1.0
        if self.neighbours:
            alone, tokens = self.pace.speed.alone, self.pace.step_tokens
            slowdown = step_time.of_prompt(0, tokens, tokens) / alone.of_prompt(0, tokens, tokens)
        first = max((prompt.seconds for prompt in self._prompts), default=0.0)
        most_done = (1 - _LEAST_LEFT) * min(first, seconds) * slowdown
        return seconds * slowdown - min(self._clock() - self._working_since, most_done)
