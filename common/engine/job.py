"""A sequence as its owner sees it: what to sample, and the events that the engine sends."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from common.engine.ops.interface import Draw, Floats, Sample
from common.engine.scheduler import Sequence
from common.kv.blocks import BLOCK_TOKENS

MOST_DRAFTS = 15


class EngineError(Exception):
    """The engine has died or frozen. Another worker could serve the request."""


class NotFiniteError(Exception):
    """The model's logits were NaN or infinite, as they would be on any worker."""


class NothingAllowedError(Exception):
    """The request's own settings ruled out every token."""


class Policy(Protocol):
    """Called on the engine's thread with all the tokens so far.

    For a draw, those may end in drafts, which are then taken back.
    """

    def draw(self, tokens: list[int]) -> Draw: ...
    def finish_reason(self, tokens: list[int]) -> str: ...
    def most_drafts(self, tokens: list[int]) -> int: ...

    def prepare(self, tokens: list[int]) -> Future[None] | None:
        """Starts whatever is slow about the next draw. The job sits out steps until it is done."""


@dataclass
class Scoring:
    """Asks for the logprob of the token that follows each position from `position` on."""

    position: int  # moves on as they are reported
    last_token: int  # follows the job's own, and needs no KV
    top_logprobs: int

    def draws(self, tokens: list[int], end: int) -> list[Draw]:
        """For the positions before `end` that are still to be reported."""
        following = tokens[self.position + 1 : end + 1]
        if end == len(tokens):
            following.append(self.last_token)
        return [Draw(top_logprobs=self.top_logprobs, given=token) for token in following]


@dataclass(frozen=True, slots=True)
class Reservation:
    lease: int
    cached_blocks: int


@dataclass(frozen=True, slots=True)
class Progress:
    """All layers of the first `whole` blocks are computed, and `layers` layers up to `end`."""

    whole: int
    end: int
    layers: int


@dataclass(frozen=True, slots=True)
class Sampled:
    sample: Sample
    finish_reason: str
    whole_blocks: int
    computed_here: int


@dataclass(frozen=True, slots=True)
class Scored:
    samples: list[Sample]


Event = Reservation | Progress | Sampled | Scored | Exception


@dataclass(eq=False)
class Job(Sequence):
    """Gets a Reservation, then Sampled, Scored or Progress events, by what it asks for.

    After each preemption it gets another Reservation, and must be started again.
    """

    policy: Policy | None = None
    scoring: Scoring | None = None
    events: asyncio.Queue[Event] = field(default_factory=asyncio.Queue)
    abandoned: bool = False
    computed_here: int = 0  # tokens of steps, as opposed to those cached or pulled
    features: dict[bytes, Floats] = field(default_factory=dict)  # by their tile's digest
    encoded_tiles: int = 0  # as opposed to those whose features were pulled
    recomputed_passages: int = 0  # as opposed to those whose KV was pulled, to be grafted

    @property
    def reusable(self) -> int:
        """A token whose logits are wanted must be computed, even if its KV is cached."""
        return self.scoring.position // BLOCK_TOKENS if self.scoring else super().reusable

    @property
    def is_fill(self) -> bool:
        return not (self.samples or self.scoring)

    @contextmanager
    def leased_pages(self, lease: int) -> Iterator[list[int]]:
        """Its pages, which stay its own until the block ends. The engine may be waiting."""
        with self.lock:
            if self.lease != lease:
                raise EngineError("a request lost its pages while they were being read")
            yield self.pages

    async def next_event(self) -> Reservation | Progress | Sampled | Scored:
        event = await self.events.get()
        if isinstance(event, Exception):
            raise event
        return event
