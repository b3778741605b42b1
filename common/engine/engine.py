"""The step loop. One thread owns the scheduler; the event loop sends it commands."""

import asyncio
import logging
import math
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

from common.engine.decoder import Decoder
from common.engine.job import (
    EngineError,
    Event,
    Job,
    NotFiniteError,
    NothingAllowedError,
    Progress,
    Reservation,
    Sampled,
    Scored,
)
from common.engine.ops.interface import NOTHING_ALLOWED, Draw, Floats, Sample, Span
from common.engine.pressure import MemoryPressure
from common.engine.scheduler import Scheduler, State
from common.engine.speculation.speculator import Speculator
from common.engine.stepper import Step, Stepper
from common.engine.tower import Tower
from common.kv.blocks import BLOCK_TOKENS
from common.kv.tiles import Tile

log = logging.getLogger(__name__)

T = TypeVar("T")

# A step this long is run a layer at a time, so that it shows progress and can be abandoned.
_LONG_STEP_TOKENS = 64
_LONG_STEP_SECONDS = 0.2
_WATCHDOG_LOOKS = 20
_REPORT_SECONDS = 0.04
_LONGEST_PAUSE_SECONDS = 0.1
# A step waits for policies that are preparing for this share of its time, within these bounds.
_PATIENCE, _LEAST_PATIENCE_SECONDS, _MOST_PATIENCE_SECONDS = 0.25, 0.002, 0.02
_NO_MEMORY = "the worker is out of device memory; lower its --gpu-memory-utilization"


class Engine:
    def __init__(
        self,
        decoder: Decoder,
        scheduler: Scheduler[Job],
        on_cache_change: Callable[[dict[bytes, bool]], None],
        *,
        shares_cores: bool = False,
        tower: Tower | None = None,
        speculator: Speculator | None = None,
        stepper: Stepper | None = None,
    ) -> None:
        self._stepper = stepper or Stepper(decoder, scheduler)
        self._tower, self._speculator = tower, speculator
        self._encodings: deque[Iterator[None]] = deque()
        self.decoder, self.scheduler = decoder, scheduler
        self._shares_cores, self._pressure = shares_cores, MemoryPressure(scheduler)
        self.jobs: set[Job] = set()
        self.cached_blocks: set[bytes] = set()  # the event loop's copy of the pool's
        self.counters: Counter[str] = Counter()
        self.prompt_tokens_per_second = 0.0
        self.failed = asyncio.Event()
        self._on_cache_change = on_cache_change
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._outbox: list[Callable[[], None]] = []
        self._answers: set[asyncio.Future[Any]] = set()
        self._preparing: dict[Future[None], Job] = {}  # since the last step
        self._stopping = self._resting = False
        self._progress = 0  # steps and layers done
        self._step_seconds = math.inf  # of the last one
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    # Called on the event loop.

    @contextmanager
    def admit(self, job: Job) -> Iterator[Job]:
        """The job may hold pages until this block ends, however it ends."""
        self._check_alive()
        self.jobs.add(job)
        self._commands.put(partial(self.scheduler.add, job))
        try:
            yield job
        finally:
            job.abandoned = True
            self.jobs.discard(job)
            self._commands.put(partial(self.scheduler.remove, job))

    def write(
        self, job: Job, lease: int, layers: list[int], blocks: list[int], data: bytes
    ) -> None:
        """Puts pulled pieces in a job's pages, unless they are no longer its own."""
        with job.lock:
            if job.lease == lease and job.state is State.LOADING and not job.abandoned:
                self.decoder.pages.write(layers, [job.pages[block] for block in blocks], data)

    @contextmanager
    def set_aside(self, job: Job) -> Iterator[None]:
        """A job that has not started gives up its pages, and waits for others after the block."""
        self._commands.put(partial(self.scheduler.remove, job))
        yield
        self._commands.put(partial(self.scheduler.put_back, job))

    def pause_until(self, job: Job, future: Future[None]) -> None:
        """The job sits out steps until then, and ends with the future's error if it has one."""
        job.paused = True
        future.add_done_callback(partial(self._on_prepared, job))

    async def start(self, job: Job, lease: int, blocks: int) -> bool:
        """False if the job lost its pages while they were loaded; it will be given new ones."""
        return await self._ask(partial(self.scheduler.start, job, lease, blocks))

    async def encode(self, job: Job, tile: Tile) -> None:
        """Makes the tile's features, a layer of the tower between one step and the next."""
        with self._answer() as (answer, settle):

            def encoding() -> Generator[None, None, None]:
                problem = None
                try:
                    if not job.abandoned:
                        yield from takewhile(lambda _: not job.abandoned, self._encode(job, tile))
                except self.decoder.ops.out_of_memory:
                    problem = EngineError(_NO_MEMORY)
                self._outbox.append(partial(settle, problem))

            self._commands.put(lambda: self._encodings.append(encoding()))
            if problem := await answer:
                raise problem

    def note_progress(self) -> None:
        """Another process of the group has finished a layer."""
        self._progress += 1

    @asynccontextmanager
    async def pinned(self, hashes: list[bytes]) -> AsyncIterator[list[int]]:
        """The pages of as many of these blocks, from the first, as are cached."""
        pool = self.scheduler.pool
        pages: list[int] = []
        try:
            await self._ask(lambda: pages.extend(pool.acquire_prefix(hashes)))
            yield pages
        finally:
            self._commands.put(partial(pool.release, pages))

    async def stop(self) -> None:
        self._stopping = True
        self._commands.put(None)
        await asyncio.to_thread(self._thread.join, 5)

    async def watch(self, seconds: float) -> None:
        """Returns when the engine has failed, as it does after this long without a layer done."""
        # Looks are counted, not time, which also passes while the whole process is suspended.
        seen, idle_looks = self._progress, 0
        while not self.failed.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds / _WATCHDOG_LOOKS):
                    await self.failed.wait()
            idle_looks = 0 if self._resting or self._progress != seen else idle_looks + 1
            seen = self._progress
            if idle_looks == _WATCHDOG_LOOKS:
                self.fail(f"finished no layer in {seconds:g} s (--watchdog-timeout)")

    def fail(self, reason: str) -> None:
        log.error("the engine %s", reason)
        self.failed.set()
        for job in self.jobs:
            job.events.put_nowait(EngineError(f"the engine {reason}"))
        for answer in self._answers:
            if not answer.done():
                answer.set_exception(EngineError(f"the engine {reason}"))

    def _cache_changed(self, changes: dict[bytes, bool]) -> None:
        for block_hash, present in changes.items():
            (self.cached_blocks.add if present else self.cached_blocks.discard)(block_hash)
        self._on_cache_change(changes)

    def _check_alive(self) -> None:
        if self.failed.is_set():
            raise EngineError("the engine has stopped")

    @contextmanager
    def _answer(self) -> Iterator[tuple[asyncio.Future[Any], Callable[[object], None]]]:
        self._check_alive()
        answer: asyncio.Future[Any] = self._loop.create_future()

        def settle(result: object) -> None:
            if not answer.done():
                answer.set_result(result)

        self._answers.add(answer)
        try:
            yield answer, settle
        finally:
            self._answers.discard(answer)

    async def _ask(self, question: Callable[[], T]) -> T:
        with self._answer() as (answer, settle):
            self._commands.put(lambda: self._outbox.append(partial(settle, question())))
            result: T = await answer
            return result

    # Called on the engine's thread.

    def _run(self) -> None:
        paused_until = 0.0
        try:
            while not self._stopping:
                self._progress += 1
                if self._preparing:
                    self._wait_for_policies()
                self._obey_commands()
                for job in self.scheduler.reserve():
                    self._tell(job, Reservation(job.lease, job.computed // BLOCK_TOKENS))
                if self._encodings:
                    self._flush()
                    if next(self._encodings[0], "done"):
                        self._encodings.popleft()
                pause = paused_until - time.perf_counter()
                if pause > 0 and self._should_give_way():
                    self._rest(pause)
                elif step := self._stepper.plan():
                    began = time.perf_counter()
                    self._step(step)
                    ended = time.perf_counter()
                    self._step_seconds = ended - began
                    self._measure_rate(step, self._step_seconds)
                    paused_until = ended + min(2 * self._step_seconds, _LONGEST_PAUSE_SECONDS)
                elif not self._encodings:
                    self._rest(None)
        except EngineError as error:
            self._loop.call_soon_threadsafe(self.fail, str(error))
        except Exception as error:
            log.exception("error in the engine's thread")
            self._loop.call_soon_threadsafe(self.fail, f"died: {error!r}")

    def _should_give_way(self) -> bool:
        """Whether prompts are queueing for a prefill worker that could use these cores.

        A step costs nearly as much for one stream as for ten, so fewer steps now, and fuller
        ones later, finish everyone sooner. A first token never waits.
        """
        scheduler = self.scheduler
        return (
            self._shares_cores
            and len(scheduler.loading) > 1
            and all(job.samples and job.computed_here for job in scheduler.running)
        )

    def _rest(self, seconds: float | None) -> None:
        """Lends the cores out until a command comes."""
        self._flush()
        self.decoder.ops.rest()
        self._resting, command = True, None
        with suppress(queue.Empty):
            command = self._commands.get(timeout=seconds)
        self._resting = False
        if command:
            command()

    def _obey_commands(self) -> None:
        while not self._commands.empty() and (command := self._commands.get()):
            command()

    def _tell(self, job: Job, event: Event) -> None:
        self._outbox.append(partial(job.events.put_nowait, event))

    def _flush(self) -> None:
        """Wakes the event loop, once for everything that it has to hear."""
        pool = self.scheduler.pool
        if pool.changes:
            self._outbox.append(partial(self._cache_changed, pool.changes))
            pool.changes = {}
        if self._outbox:
            self._loop.call_soon_threadsafe(_call_each, self._outbox)
            self._outbox = []

    def _wait_for_policies(self) -> None:
        """Most are ready in microseconds. The step goes ahead without those that are slow."""
        self._flush()
        seconds = max(_PATIENCE * self._step_seconds, _LEAST_PATIENCE_SECONDS)
        preparing, self._preparing = self._preparing, {}
        wait(preparing, min(seconds, _MOST_PATIENCE_SECONDS))
        for future, job in preparing.items():
            self.pause_until(job, future)

    def _on_prepared(self, job: Job, future: Future[None]) -> None:
        def resume() -> None:
            job.paused = False
            if isinstance(error := future.exception(), Exception) and not job.abandoned:
                self._end(job, error)

        self._commands.put(resume)

    def _encode(self, job: Job, tile: Tile) -> Iterator[None]:
        assert self._tower
        job.features[tile.digest] = yield from self._tower.encode(tile)
        job.encoded_tiles += 1
        self.counters["encoded_tiles"] = self._tower.encoded

    def _features(self, job: Job, end: int) -> Iterator[tuple[int, Floats]]:
        assert self._tower
        for tile in job.tiles:
            first, last = max(tile.start, job.computed), min(tile.start + self._tower.tokens, end)
            if first < last:
                yield first, job.features[tile.digest][first - tile.start : last - tile.start]

    def _step(self, step: Step) -> None:
        if self.decoder.is_eager:
            self._flush()
        working = [(job, count) for job, count in step if count]
        drafts = self._speculator.draft(working, self.scheduler) if self._speculator else {}
        try:
            samples = self._compute(working, drafts) if working else []
        except self.decoder.ops.out_of_memory:
            if not self.decoder.can_abandon:
                raise
            return self._relieve_memory(working)
        if samples is None:
            return
        self._pressure.note_good_step()
        taken = 0
        for job, count in step:
            self.scheduler.advance(job, count)
            if job in drafts:
                self._check_drafts(job, drafts[job], samples[taken : taken + len(drafts[job]) + 1])
                taken += len(drafts[job]) + 1
            elif job.scoring:
                wanted = max(0, job.computed - job.scoring.position)
                self._scored(job, samples[taken : taken + wanted])
                taken += wanted
            elif job.is_fill:
                self._filled(job)
            elif job.remaining == 0:
                self._sampled(job, samples[taken])
                taken += 1

    def _relieve_memory(self, step: Step) -> None:
        self.decoder.ops.rest()
        self.counters["out_of_memory"] += 1
        log.warning("out of device memory in a step of %d tokens", sum(count for _, count in step))
        if not self._pressure.relieve(step):
            self._end(step[0][0], EngineError(_NO_MEMORY))

    def _check_drafts(self, job: Job, drafts: list[int], samples: Sequence[Sample]) -> None:
        """A draft's row counts only if the sampler drew that very token."""
        assert self._speculator
        before = len(job.tokens)
        for sample, draft in zip(samples, [*drafts, None], strict=True):
            self._sampled(job, sample)
            if sample.token != draft or job.state is not State.RUNNING:
                break
            self.scheduler.advance(job, 1)
            self.counters["speculation_accepted_tokens"] += 1
        self.counters["speculation_drafted_tokens"] += len(drafts)
        self._speculator.learn(job, len(drafts), job.tokens[before:])

    def _compute(self, step: Step, drafts: dict[Job, list[int]]) -> list[Sample] | None:
        """The samples of each job in turn, or None if everyone left before it was done."""
        spans, draws = [], list[Draw]()
        for job, count in step:
            before, end = len(draws), job.computed + count
            start, work = job.computed, count
            if job.grafted:
                # A layer stores every span's KV before any attends, so one step takes them all.
                *earlier, last = job.runs_within(count)
                spans += [
                    Span(job.tokens[r.start : r.stop], r.start, job.pages, 0) for r in earlier
                ]
                start, work = last.start, sum(map(len, earlier)) + len(last)
            tokens = job.tokens[start:end]
            if job.scoring:
                draws += job.scoring.draws(job.tokens, end)
            elif job.policy and count == job.remaining:
                draws.append(job.policy.draw(job.tokens))
                for draft in drafts.get(job, ()):
                    tokens.append(draft)
                    draws.append(job.policy.draw(job.tokens + tokens[1:]))
            job.computed_here += work
            self.counters["computed_tokens"] += work
            features = tuple(self._features(job, end)) if job.tiles else ()
            spans.append(Span(tokens, start, job.pages, len(draws) - before, features))
        ops = self.decoder.ops
        filling = [(job, count) for job, count in step if job.is_fill]
        long = sum(count for _, count in step) >= _LONG_STEP_TOKENS
        by_layer = filling or long or self._step_seconds > _LONG_STEP_SECONDS
        last_layer, reported = self.decoder.layout.pieces - 1, -math.inf
        for layer in self._stepper.forward(spans):
            if not by_layer:
                continue
            self._flush()
            ops.run()
            self._progress += 1
            unwanted = self._stopping or all(job.abandoned for job, _ in step)
            if unwanted and self.decoder.can_abandon:
                return None
            # Each report wakes the event loop, which takes a core from the next layer.
            if layer < last_layer and time.perf_counter() - reported < _REPORT_SECONDS:
                continue
            reported = time.perf_counter()
            for job, count in filling:
                whole, end = job.computed // BLOCK_TOKENS, (job.computed + count) // BLOCK_TOKENS
                self._tell(job, Progress(whole, end, layer + 1))
        # Only now, so that the event loop does its work while the ops run without the GIL.
        self._flush()
        return self._stepper.sample(step, draws)

    def _filled(self, job: Job) -> None:
        if job.remaining == 0:
            self.scheduler.finish(job)
            self._tell(job, Progress(len(job.hashes), len(job.hashes), 0))

    def _scored(self, job: Job, samples: list[Sample]) -> None:
        assert job.scoring
        if any(sample.token < 0 for sample in samples):
            return self._end(job, NotFiniteError("the model's logits are not finite"))
        job.scoring.position += len(samples)
        if job.remaining == 0:
            self.scheduler.finish(job)
        if samples:
            self._tell(job, Scored(samples))

    def _end(self, job: Job, error: Exception) -> None:
        self.scheduler.finish(job)
        self._tell(job, error)

    def _sampled(self, job: Job, sample: Sample) -> None:
        assert job.policy
        if sample.token < 0:
            if sample.token == NOTHING_ALLOWED:
                return self._end(job, NothingAllowedError())
            return self._end(job, NotFiniteError("the model's logits are not finite"))
        job.append(sample.token)
        if finish_reason := job.policy.finish_reason(job.tokens):
            self.scheduler.finish(job)
        elif preparing := job.policy.prepare(job.tokens):
            self._preparing[preparing] = job
        whole_blocks = job.computed // BLOCK_TOKENS
        self._tell(job, Sampled(sample, finish_reason, whole_blocks, job.computed_here))

    def _measure_rate(self, step: Step, seconds: float) -> None:
        tokens = sum(count for job, count in step if not job.grafted)
        if tokens >= _LONG_STEP_TOKENS and not all(job.abandoned for job, _ in step):
            rate = tokens / seconds
            self.prompt_tokens_per_second = 0.8 * (self.prompt_tokens_per_second or rate) + rate / 5


def _call_each(calls: list[Callable[[], None]]) -> None:
    for call in calls:
        call()
