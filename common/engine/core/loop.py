"""The step loop: schedule, run, update. All of it runs on the engine's thread."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import takewhile

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.events import EngineError, Event, Progress, Reservation
from common.engine.core.mailbox import Mailbox
from common.engine.core.pacing import Pacing
from common.engine.core.pauses import Pauses
from common.engine.core.pressure import MemoryPressure
from common.engine.core.sampling import Sample, SamplingParams
from common.engine.core.scheduler import Plan, Scheduler
from common.engine.core.seams import Owner, Runner, StepPlugin
from common.engine.core.sequence import ScheduledSequence, Sequence, State, Step
from common.kv.blocks import BLOCK_TOKENS
from common.kv.pieces import MAX_SOURCE_BYTES

log = logging.getLogger(__name__)

# Each report of a fill's progress wakes the event loop, which takes a core from the next layer.
_REPORT_SECONDS = 0.1
# A GPU computes KV nearly as fast as it can be sent, so this much is reported without delay.
_REPORT_BYTES = MAX_SOURCE_BYTES
_NO_MEMORY = "the worker is out of device memory; lower its --gpu-memory-utilization"


class StepLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        plugins: Iterable[StepPlugin],
        mailbox: Mailbox,
        on_cache_change: Callable[[dict[bytes, bool]], None],
        pacing: Pacing,
    ) -> None:
        self._scheduler, self._runner, self._plugins = scheduler, runner, list(plugins)
        self._mailbox, self._on_cache_change = mailbox, on_cache_change
        self._pressure = MemoryPressure(scheduler)
        self._side_work: deque[Iterator[None]] = deque()
        self.pacing, scheduler.time_limit = pacing, pacing.time_limit
        self.pauses = Pauses(mailbox, self.fail)
        self.counters: Counter[str] = Counter()
        self.stopping = False
        # For the watchdog: a loop that is not resting must keep making progress.
        self.progress, self.resting = 0, False

    def run(self) -> None:
        while not self.stopping:
            self.progress += 1
            self._admit()
            self._advance_side_work()
            if plan := self._runner.schedule():
                self._step(plan)
            elif not self._side_work:
                self._rest()

    def _step(self, plan: Plan) -> None:
        step = [ScheduledSequence(*entry) for entry in plan]
        if self._runner.is_eager:
            self._flush()
        # A fill whose blocks were all cached is in the step only so as to be finished.
        working = [scheduled for scheduled in step if scheduled.count]
        self.pacing.begin_step(working)
        for plugin in self._plugins:
            plugin.before_step(working, self._scheduler)
        if (samples := self._run(working)) is not None:
            self._update(step, samples)
            for plugin in self._plugins:
                plugin.after_step(self.counters)
        self.pacing.end_step(working, is_whole=samples is not None)

    def _admit(self) -> None:
        """Takes in what has happened since the last step, and gives pages to those that wait."""
        if self.pauses.pending:
            self._flush()
            self.pauses.wait_briefly(self.pacing.step_seconds)
        self._mailbox.run_commands()
        for sequence in self._scheduler.reserve():
            cached_blocks = sequence.computed // BLOCK_TOKENS
            self.emit(sequence, Reservation(sequence.page_generation, cached_blocks))

    def _run(self, step: Step) -> list[Sample] | None:
        """Returns each sequence's samples in turn, or None if the step was given up."""
        if not step:
            return []
        try:
            chunks, params = self._prepare(step)
            if not self._forward(step, chunks):
                return None
            # Flushed only now, so that the event loop works while the ops run without the GIL.
            self._flush()
            return self._runner.sample(step, params)
        except self._runner.out_of_memory:
            if not self._runner.can_abandon:
                raise
            self._relieve_memory(step)
            return None

    def _prepare(self, step: Step) -> tuple[list[ScheduledChunk], list[SamplingParams]]:
        all_chunks, all_params = [], []
        for scheduled in step:
            sequence = scheduled.sequence
            all_params += (params := sequence.goal.sampling_params(scheduled))
            scheduled.logits = len(params)
            all_chunks += (chunks := scheduled.chunks())
            computed = sum(len(chunk.tokens) for chunk in chunks) - len(scheduled.drafts)
            sequence.computed_here += computed
            self.counters["computed_tokens"] += computed
        return all_chunks, all_params

    def _forward(self, step: Step, chunks: list[ScheduledChunk]) -> bool:
        """Returns False if every owner left before the step was done.

        A short step is only queued here, and runs in one go. Any other runs a layer at a time, so
        that a fill's layers can be sent as they are done.
        """
        runner, reported, reported_layers = self._runner, -math.inf, 0
        fills = [scheduled for scheduled in step if scheduled.sequence.goal.is_fill]
        # An earlier step's KV travels during the next step. Only the last step's cannot wait.
        ending = [fill for fill in fills if fill.count == fill.sequence.remaining]
        layer_bytes = sum(fill.count for fill in fills) // BLOCK_TOKENS * runner.piece_bytes
        by_layer = fills or self.pacing.is_long(step)
        for layer in runner.forward(chunks):
            if not by_layer:
                continue
            self._flush()
            runner.run_queued()
            self.progress += 1
            unwanted = self.stopping or all(scheduled.sequence.abandoned for scheduled in step)
            if unwanted and runner.can_abandon:
                return False
            unreported_bytes = (layer + 1 - reported_layers) * layer_bytes
            if layer == runner.pieces - 1 or unreported_bytes >= _REPORT_BYTES:
                reported_layers = layer + 1
                self._report_layers(fills, layer + 1)
            elif ending and time.perf_counter() - reported >= _REPORT_SECONDS:
                reported = time.perf_counter()
                self._report_layers(ending, layer + 1)
        return True

    def _report_layers(self, fills: Step, layers: int) -> None:
        for fill in fills:
            start, end = fill.sequence.computed, fill.sequence.computed + fill.count
            self.emit(fill.sequence, Progress(start // BLOCK_TOKENS, end // BLOCK_TOKENS, layers))

    def _update(self, step: Step, samples: list[Sample]) -> None:
        self._pressure.note_good_step()
        end = 0
        for scheduled in step:
            sequence, start, end = scheduled.sequence, end, end + scheduled.logits
            self._scheduler.advance(sequence, scheduled.count)
            sequence.goal.update(sequence, samples[start:end], scheduled.drafts, self)

    def _relieve_memory(self, step: Step) -> None:
        self._runner.rest()
        self.counters["out_of_memory"] += 1
        log.warning("out of device memory in a step of %d tokens", sum(own.count for own in step))
        if not self._pressure.relieve(step):
            self.fail(step[0].sequence, EngineError(_NO_MEMORY))
        for sequence in (scheduled.sequence for scheduled in step):
            # The step may have left a recurrent state half changed.
            if sequence.state is State.RUNNING and any(
                t.changes_in_place() for t in sequence.tails
            ):
                if sequence.preemptible:
                    self._scheduler.preempt(sequence)
                else:
                    self.fail(sequence, EngineError(_NO_MEMORY))

    def add_side_work(
        self, owner: Owner, work: Iterator[None], done: Callable[[Exception | None], None]
    ) -> None:
        """Advances `work` once between one step and the next, until it ends or is abandoned."""

        def guarded() -> Iterator[None]:
            problem = None
            try:
                if not owner.abandoned:
                    yield from takewhile(lambda _: not owner.abandoned, work)
            except self._runner.out_of_memory:
                problem = EngineError(_NO_MEMORY)
            self._mailbox.post(partial(done, problem))

        self._side_work.append(guarded())

    def _advance_side_work(self) -> None:
        if self._side_work:
            self._flush()
            try:
                next(self._side_work[0])
            except StopIteration:
                self._side_work.popleft()

    def _rest(self) -> None:
        """Lends the cores out until a command comes."""
        self._flush()
        self._runner.rest()
        self.resting = True
        command = self._mailbox.wait_for_command()
        self.resting = False
        command()

    def _flush(self) -> None:
        pool = self._scheduler.pool
        if pool.changes:
            self._mailbox.post(partial(self._on_cache_change, pool.changes))
            pool.changes = {}
        self._mailbox.flush()

    # The Updates that goals make.

    def emit(self, sequence: Sequence, event: Event) -> None:
        self._mailbox.post(partial(sequence.on_event, event))

    def advance(self, sequence: Sequence, count: int) -> None:
        self._scheduler.advance(sequence, count)

    def finish(self, sequence: Sequence) -> None:
        self._scheduler.finish(sequence)

    def fail(self, sequence: Sequence, error: Exception) -> None:
        self.finish(sequence)
        self.emit(sequence, error)

    def wait_for(self, sequence: Sequence, future: Future[None]) -> None:
        self.pauses.pending[future] = sequence
