"""A sequence's state in the engine, and its share of a step."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

from common.engine.core.chunk import Array, Features, ScheduledChunk
from common.engine.core.events import Event
from common.engine.core.sampling import Sample, SamplingParams
from common.kv.blocks import BLOCK_TOKENS, extend_chain
from common.kv.tiles import Tile, tile_marks


class State(Enum):
    WAITING = auto()  # has no pages
    LOADING = auto()  # has a page for every token; its owner is pulling KV into them
    RUNNING = auto()
    FINISHED = auto()  # keeps its pages until it is removed
    REMOVED = auto()


class Tail(Protocol):
    """A sequence's pages in one tail group. tail_pages.py has the kinds, and describes these."""

    spare: list[int]

    def claim(self) -> bool: ...
    def pulled_blocks(self, cached: int, end: int) -> range: ...
    def start(self, cached: int, end: int) -> None: ...
    def adopt(self, end: int) -> None: ...
    def make_room(self, end: int) -> int: ...
    def placed(self, chunk: ScheduledChunk) -> ScheduledChunk: ...
    def advance(self, start: int) -> None: ...
    def trim(self) -> None: ...
    def changes_in_place(self) -> bool: ...
    def needed_pages(self) -> list[int]: ...
    def release(self) -> None: ...


@dataclass(eq=False)
class Sequence:
    """It belongs to the engine's thread.

    Its owner may set `abandoned` and `paused` at any time. Until the sequence is started, no step
    has it, so its owner may also load its pages and `features`, and add to `computed_here`.
    """

    tokens: list[int]
    root: bytes  # of its chain of block hashes
    goal: "Goal"
    tiles: tuple[Tile, ...] = ()
    # Runs of whole blocks inside the prompt whose KV its owner loads, so that steps skip them.
    preloaded: tuple[range, ...] = ()
    # Tail groups keep what is needed to go on from these two prefixes: one that another prompt was
    # seen to share, and the prompt's own.
    shared_blocks: int = 0
    prompt_blocks: int = 0
    tenant: str = ""
    priority: int = 0  # of one tenant's sequences, the lowest gets pages first and loses them last
    adapter: Any = None  # the decoder's Adapter. `root` must cover it.
    version: Any = None  # the Version of the weights, if not the engine's only one. So must it.

    features: dict[bytes, Array] = field(default_factory=dict)  # by their tile's digest
    hashes: list[bytes] = field(init=False)  # one for each full block of `tokens`
    on_event: Callable[[Event], None] = field(init=False)  # called on its owner's thread
    pages: list[int] = field(default_factory=list)
    tails: list[Tail] = field(default_factory=list)  # for each tail group, while it has pages
    computed: int = 0  # tokens whose KV is in `pages`
    computed_here: int = 0  # tokens that steps have computed, as opposed to cached or pulled
    state: State = State.WAITING
    arrival: int = 0  # its place in the queue for pages
    due: int = 0  # the scheduler's clock when it would be done, if it had the engine to itself
    paused: bool = False  # it is left out of steps, and keeps its pages
    abandoned: bool = False  # its owner has left, and its removal is on the way
    is_queued_ahead: bool = False  # the device is already computing its next token
    # Rises each time the sequence loses its pages. Another thread may use the pages while it
    # holds `lock`, if `page_generation` is still what its Reservation said.
    page_generation: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self.tile_spans = tuple(tile.span for tile in self.tiles)
        self._marks = tile_marks(self.tiles)
        self.hashes = extend_chain([], self.root, self.tokens, self._marks)

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reusable(self) -> int:
        """How many blocks, from the first, may come from a cache."""
        return self.goal.reusable_blocks(self)

    @property
    def loaded(self) -> bool:
        return self.state in (State.RUNNING, State.FINISHED)

    @property
    def preemptible(self) -> bool:
        """A fill that has started keeps its pages, because they are being sent to a store."""
        is_running = self.state is State.RUNNING
        return self.state is State.LOADING or (is_running and not self.goal.is_fill)

    def runs(self, most: int) -> list[range]:
        """The next `most` positions to compute, in runs that skip what is preloaded."""
        runs, start = [], self.computed
        for skipped in (*self.preloaded, range(len(self.tokens), len(self.tokens))):
            if run := range(start, min(skipped.start, start + most)):
                runs.append(run)
                most -= len(run)
            start = max(start, skipped.stop)
        return runs

    def runs_within(self, count: int) -> list[range]:
        """The positions to compute so as to get `count` tokens further."""
        end = self.computed + count
        return [range(run.start, min(run.stop, end)) for run in self.runs(count) if run.start < end]

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if len(self.tokens) % BLOCK_TOKENS == 0:
            extend_chain(self.hashes, self.root, self.tokens, self._marks)


@dataclass(eq=False, slots=True)
class ScheduledSequence:
    """One sequence's share of a step. Plugins may add drafts and features before it runs."""

    sequence: Sequence
    count: int  # how many tokens further the sequence gets
    drafts: tuple[int, ...] = ()  # guesses at the next tokens, for this step to check
    features: Features = ()
    logits: int = 0  # how many of its rows are sampled

    def chunks(self) -> list[ScheduledChunk]:
        """A layer stores all chunks' KV before any attends, so one step can take several runs."""
        sequence, adapter, chunks = self.sequence, self.sequence.adapter, []
        start, end = sequence.computed, sequence.computed + self.count
        if sequence.preloaded:
            *earlier, last = sequence.runs_within(self.count)
            start = last.start
            for run in earlier:
                tokens = sequence.tokens[run.start : run.stop]
                chunks.append(ScheduledChunk(tokens, run.start, sequence.pages, 0, adapter=adapter))
        tokens = [*sequence.tokens[start:end], *self.drafts]
        chunk = ScheduledChunk(
            tokens,
            start,
            sequence.pages,
            self.logits,
            self.features,
            tiles=sequence.tile_spans,
            adapter=adapter,
        )
        for tail in sequence.tails:
            chunk = tail.placed(chunk)
        return [*chunks, chunk]


Step = list[ScheduledSequence]


class Updates(Protocol):
    """What a goal may do to its sequence after a step."""

    def emit(self, sequence: Sequence, event: Event) -> None: ...

    def advance(self, sequence: Sequence, count: int) -> None:
        """Notes that `count` more of its tokens have their KV."""

    def finish(self, sequence: Sequence) -> None: ...
    def fail(self, sequence: Sequence, error: Exception) -> None: ...

    def wait_for(self, sequence: Sequence, future: Future[None]) -> None:
        """Leaves the sequence out of steps until the future is done."""


class Goal(Protocol):
    """What a sequence is computed for. goals.py has the kinds."""

    generates: bool  # its sequence grows by the tokens that it samples
    is_fill: bool  # only its KV is wanted, and no logits

    def reusable_blocks(self, sequence: Sequence) -> int:
        """A token whose logits are wanted must be computed, even if its KV is cached."""

    def sampling_params(self, scheduled: ScheduledSequence) -> list[SamplingParams]:
        """One for each of the step's last tokens that wants logits."""

    def update(
        self, sequence: Sequence, samples: list[Sample], drafts: tuple[int, ...], updates: Updates
    ) -> None:
        """Takes the step's results. The sequence has already been advanced past the step."""
