"""The only door between the event loop and the engine's thread."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

from common.engine.core.events import EngineError, Event, Progress, Reservation, Sampled, Scored
from common.engine.core.loop import StepLoop
from common.engine.core.mailbox import Call, Mailbox
from common.engine.core.pacing import Pacing
from common.engine.core.seams import Owner, StepPlugin
from common.engine.core.sequence import Sequence, State
from common.engine.core.tail_pages import TailGroup
from common.engine.runner.model_runner import ModelRunner

log = logging.getLogger(__name__)

T = TypeVar("T")

_WATCHDOG_LOOKS = 20


@dataclass(eq=False)
class Job(Sequence):
    """A sequence as its owner, a task on the event loop, sees it.

    It gets a Reservation, and once started the events of its goal. After each preemption it gets
    another Reservation, and must be started again.
    """

    events: asyncio.Queue[Event] = field(default_factory=asyncio.Queue)
    # Inputs that this worker had to compute, since its store did not have them.
    encoded_tiles: int = 0
    recomputed_passages: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.on_event = self.events.put_nowait

    async def next_event(self) -> Reservation | Progress | Sampled | Scored:
        event = await self.events.get()
        if isinstance(event, Exception):
            raise event
        return event

    @contextmanager
    def locked_pages(self, page_generation: int) -> Iterator[list[int]]:
        """The job's pages, which cannot be taken from it meanwhile. The engine may be waiting."""
        with self.lock:
            if self.page_generation != page_generation:
                raise EngineError("a request lost its pages while they were being read")
            yield self.pages

    @contextmanager
    def loading_pages(self, page_generation: int) -> Iterator[list[int] | None]:
        """As `locked_pages`, for writing. None if the job has lost them, or is not loading."""
        with self.lock:
            is_current = self.page_generation == page_generation and not self.abandoned
            yield self.pages if is_current and self.state is State.LOADING else None


class EngineClient:
    """Starts the engine's thread. Its own methods are for the event loop.

    `scheduler` and `decoder` belong to the engine's thread. Others only read figures from them, and
    read or write pages that a job has locked or that are pinned.
    """

    def __init__(
        self,
        runner: ModelRunner,
        on_cache_change: Callable[[dict[bytes, bool]], None],
        plugins: Iterable[StepPlugin] = (),
        pacing: Pacing | None = None,
    ) -> None:
        self.decoder, self.scheduler = runner.decoder, runner.scheduler
        self.jobs: set[Job] = set()
        self.cached_blocks: set[bytes] = set()  # the event loop's copy of the pool's
        self.failed = asyncio.Event()
        self._on_cache_change = on_cache_change
        self._event_loop = asyncio.get_running_loop()
        self._answers: set[asyncio.Future[Any]] = set()
        self._mailbox = Mailbox(self._deliver)
        self._core = StepLoop(
            self.scheduler, runner, plugins, self._mailbox, self._cache_changed, pacing or Pacing()
        )
        self.counters, self.pacing = self._core.counters, self._core.pacing
        self._thread = threading.Thread(target=self._run_core, name="engine", daemon=True)
        self._thread.start()

    @contextmanager
    def admit(self, job: Job) -> Iterator[Job]:
        """The job may hold pages until this block ends, however it ends."""
        self._check_alive()
        self.jobs.add(job)
        self._mailbox.send(partial(self.scheduler.add, job))
        try:
            yield job
        finally:
            job.abandoned = True
            self.jobs.discard(job)
            self._mailbox.send(partial(self._dismiss, job))

    def write(
        self, job: Job, page_generation: int, layers: list[int], blocks: list[int], data: bytes
    ) -> None:
        """Puts pulled pieces in a job's pages, unless it has lost them. Any thread may call it."""
        with job.loading_pages(page_generation) as pages:
            if pages is not None:
                self.decoder.pages.write(layers, [pages[block] for block in blocks], data)

    async def start(self, job: Job, page_generation: int, blocks: int) -> bool:
        """Says that the job's first `blocks` blocks are loaded, so that steps may compute the rest.

        Returns False if it lost its pages meanwhile. It will then get another Reservation.
        """
        return await self._ask(partial(self.scheduler.start, job, page_generation, blocks))

    @contextmanager
    def set_aside(self, job: Job) -> Iterator[None]:
        """A job that has not started gives up its pages. When the block ends, it queues again."""
        self._mailbox.send(partial(self.scheduler.remove, job))
        yield
        self._mailbox.send(partial(self.scheduler.put_back, job))

    def pause_until(self, job: Job, future: Future[None]) -> None:
        """The job sits out steps until then, and ends with the future's error if it has one."""
        self._core.pauses.pause_until(job, future)

    async def run_between_steps(self, owner: Owner, work: Iterator[None]) -> None:
        """Runs `work` on the engine's thread, with a step after each of its yields."""
        with self._answer() as (answer, settle):
            self._mailbox.send(partial(self._core.add_side_work, owner, work, settle))
            if problem := await answer:
                raise problem

    async def run_own_work(self, work: Iterator[None]) -> None:
        """As `run_between_steps`, for work that is never abandoned."""
        await self.run_between_steps(SimpleNamespace(abandoned=False), work)

    @asynccontextmanager
    async def pinned(self, hashes: list[bytes]) -> AsyncIterator[list[int]]:
        """Pins as many of these blocks, from the first, as are cached, and yields their pages."""
        pool = self.scheduler.pool
        pages: list[int] = []
        try:
            await self._ask(lambda: pages.extend(pool.acquire_prefix(hashes)))
            yield pages
        finally:
            self._mailbox.send(partial(pool.release, pages))

    @asynccontextmanager
    async def pinned_tail(
        self, group: TailGroup, names: list[bytes]
    ) -> AsyncIterator[dict[bytes, int]]:
        """Pins whichever of a tail group's blocks are cached, and yields their pages by name."""
        pool, found = group.pool, dict[bytes, int]()

        def pin() -> None:
            cached = [name for name in names if name in pool.cached]
            found.update(zip(cached, pool.acquire_prefix(cached), strict=True))

        try:
            await self._ask(pin)
            yield found
        finally:
            self._mailbox.send(lambda: pool.release([*reversed(found.values())]))

    async def stop(self) -> None:
        self._core.stopping = True
        self._mailbox.send(lambda: None)  # wakes it if it is resting
        await asyncio.to_thread(self._thread.join, 5)

    async def watch(self, seconds: float) -> None:
        """Returns when the engine has failed. To finish no layer in `seconds` is to fail."""
        # This counts looks rather than time, which also passes while the process is suspended.
        core, seen, idle_looks = self._core, self._core.progress, 0
        while not self.failed.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds / _WATCHDOG_LOOKS):
                    await self.failed.wait()
            idle_looks = 0 if core.resting or core.progress != seen else idle_looks + 1
            seen = core.progress
            if idle_looks == _WATCHDOG_LOOKS:
                self.fail(f"finished no layer in {seconds:g} s (--watchdog-timeout)")

    def note_progress(self) -> None:
        """Tells the watchdog that another rank of this worker has finished a layer."""
        self._core.progress += 1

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
        """A future that fails if the engine does, and the function that settles it otherwise."""
        self._check_alive()
        answer: asyncio.Future[Any] = self._event_loop.create_future()

        def settle(result: object) -> None:
            if not answer.done():
                answer.set_result(result)

        self._answers.add(answer)
        try:
            yield answer, settle
        finally:
            self._answers.discard(answer)

    async def _ask(self, question: Callable[[], T]) -> T:
        """Calls `question` on the engine's thread, and returns its result."""
        with self._answer() as (answer, settle):
            self._mailbox.send(lambda: self._mailbox.post(partial(settle, question())))
            result: T = await answer
            return result

    # Only these run on the engine's thread.

    def _dismiss(self, job: Job) -> None:
        self.scheduler.remove(job)
        job.adapter = None  # the job may linger, and must not keep an evicted adapter in memory

    def _run_core(self) -> None:
        try:
            self._core.run()
        except EngineError as error:
            self._event_loop.call_soon_threadsafe(self.fail, str(error))
        except Exception as error:
            log.exception("error in the engine's thread")
            self._event_loop.call_soon_threadsafe(self.fail, f"died: {error!r}")

    def _deliver(self, calls: list[Call]) -> None:
        self._event_loop.call_soon_threadsafe(_call_each, calls)


def _call_each(calls: list[Call]) -> None:
    for call in calls:
        call()
