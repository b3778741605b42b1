"""A worker whose scheduler and page pool are real, and whose steps only take time."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from common.cluster.load import Ledger, WorkerLoad
from common.cluster.pace import Pace
from common.engine.core.pacing import time_limit
from common.engine.core.page_pool import PagePool
from common.engine.core.sampling import Sample, SamplingParams
from common.engine.core.scheduler import Limits, Plan, Scheduler
from common.engine.core.sequence import ScheduledSequence, Sequence, Updates
from common.kv.blocks import BLOCK_TOKENS, reusable_blocks
from common.machine.step_time import Work
from kvrelay_cli.simulate.clock import Action, Clock, Machine
from kvrelay_cli.simulate.hardware import WorkerKind


@dataclass
class _Goal:
    """The scheduler asks only which kind of goal this is. Nothing is sampled."""

    generates: bool
    is_fill: bool

    def reusable_blocks(self, sequence: Sequence) -> int:
        return len(sequence.hashes) if self.is_fill else reusable_blocks(len(sequence.tokens))

    def sampling_params(self, scheduled: ScheduledSequence) -> list[SamplingParams]:
        return []

    def update(
        self, sequence: Sequence, samples: list[Sample], drafts: tuple[int, ...], updates: Updates
    ) -> None:
        pass


GENERATE, FILL = _Goal(generates=True, is_fill=False), _Goal(generates=False, is_fill=True)


@dataclass(frozen=True, slots=True)
class Owner:
    on_reserved: Action  # its sequence has pages, and waits for `start`
    on_step: Action  # its sequence has been in a step


class Worker:
    def __init__(
        self, clock: Clock, machine: Machine, kind: WorkerKind, pace: Pace, *, is_prefill: bool
    ) -> None:
        self.is_prefill, self.ledger = is_prefill, Ledger(lambda: clock.now)
        self.ledger.pace, self.ledger.most_requests = pace, kind.sequences
        self.ledger.free_tokens = kind.kv_tokens
        self._clock, self._machine, self._speed = clock, machine, pace.speed
        self._pool = PagePool(kind.kv_tokens // BLOCK_TOKENS)
        self._scheduler = Scheduler(self._pool, Limits(pace.step_tokens, kind.sequences))
        self._scheduler.time_limit = partial(time_limit, pace.speed, machine, pace.gap_target)
        self._owners: dict[Sequence, Owner] = {}
        self._commands: list[Action] = []  # as in a real worker, they wait for the step's end
        self._is_awake = False

    def cached_blocks(self, hashes: list[bytes]) -> int:
        return bisect_left(hashes, True, key=lambda name: name not in self._pool.cached)

    def load(self, cached_blocks: int = 0) -> WorkerLoad:
        return self.ledger.load(cached_blocks)

    def add(self, sequence: Sequence, owner: Owner) -> None:
        self._owners[sequence] = owner
        self._command(self._scheduler.add, sequence)

    def start(self, sequence: Sequence, page_generation: int, blocks: int) -> None:
        self._command(self._scheduler.start, sequence, page_generation, blocks)

    def remove(self, sequence: Sequence) -> None:
        del self._owners[sequence]
        self._command(self._scheduler.remove, sequence)

    def _command(self, function: Callable[..., object], *arguments: object) -> None:
        self._commands.append(partial(function, *arguments))
        if not self._is_awake:
            self._is_awake = True
            self._clock.after(0, self._begin_step)

    def _begin_step(self) -> None:
        commands, self._commands = self._commands, []
        for command in commands:
            command()
        for sequence in self._scheduler.reserve():
            if owner := self._owners.get(sequence):
                self._clock.after(0, owner.on_reserved)
        self._report()
        preemptions = self._scheduler.preemptions
        if plan := self._scheduler.plan():
            self._machine.run(self._speed, _work_of(plan), partial(self._end_step, plan))
        elif self._scheduler.preemptions > preemptions:
            self._clock.after(0, self._begin_step)
        else:
            self._is_awake = False

    def _end_step(self, plan: Plan) -> None:
        for sequence, count in plan:
            self._scheduler.advance(sequence, count)
        for sequence, _ in plan:
            if owner := self._owners.get(sequence):
                owner.on_step()
        self._begin_step()

    def _report(self) -> None:
        """Tells the ledger what a status would."""
        pinned = self._pool.pinned * BLOCK_TOKENS
        self.ledger.free_tokens = self._pool.size * BLOCK_TOKENS - pinned
        self.ledger.mean_context = pinned / (len(self._owners) or 1)
        self._pool.changes.clear()


def _work_of(plan: Plan) -> Work:
    samples = sum(own.goal.generates and own.remaining == count for own, count in plan)
    return Work.of([(own.computed, count) for own, count in plan], samples)
