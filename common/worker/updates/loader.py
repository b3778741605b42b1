"""Loads and frees versions of the weights while the engine goes on serving."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import kvrelay
from common.cluster.settings import WorkerSettings
from common.engine.core.events import EngineError
from common.engine.runner.decoder import Decoder
from common.engine.runner.stored_model import StoredModel
from common.engine.runner.trial import TRIAL, Trial, trial_decoder
from common.machine.allocator import release_freed_memory
from common.machine.background import background_thread
from common.machine.errors import StartupError
from common.machine.limits import available_memory
from common.machine.sizes import format_size
from common.worker.loading import LoadedModel
from common.worker.updates.finding import Attempt, Finder, Opened
from common.worker.updates.reading import Read, Reader
from common.worker.updates.served import Origin, Served
from kvrelay.v1.cluster_pb2 import WeightsSource

log = logging.getLogger(__name__)

T = TypeVar("T")
# Runs work on the thread that runs the steps, after all that was given to that thread before.
BetweenSteps = Callable[[Iterator[None]], Awaitable[None]]


class OtherRanks:
    """Those that follow this process. A worker that is not sharded has none."""

    async def read(self, source: WeightsSource) -> set[str]:
        """Returns the digests of their arithmetic on those weights."""
        return set()

    async def keep(self, name: str) -> None: ...
    async def free(self, name: str) -> None: ...


def without_tracebacks(error: kvrelay.Error) -> kvrelay.Error:
    """A traceback's variables would keep all that was loaded in memory."""
    cause: BaseException | None = error
    while cause:
        cause = cause.with_traceback(None).__context__
    return error


class VersionLoader:
    """Hashes and packs on a thread of its own. Only the ops run between the engine's steps."""

    def __init__(
        self,
        settings: WorkerSettings,
        model: LoadedModel,
        between_steps: BetweenSteps,
        others: OtherRanks | None = None,
    ) -> None:
        self._settings, self._between_steps = settings, between_steps
        self._finder, self._reader = Finder(settings, model), Reader(settings, model)
        self._decoder, self._others = model.decoder, others or OtherRanks()
        self._ops: Any = model.decoder.ops
        self._compresses = getattr(self._ops, "compress", False)
        self._has_graphs = bool(getattr(self._decoder, "graphs", None))
        self._loading, self._freeing = background_thread("weights"), background_thread("retiring")
        self._reader.cache.sweep()  # what a worker that was killed has left

    async def _aside(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._loading, work, *arguments)

    async def _on_a_core(self, work: Callable[..., T], *arguments: object) -> T:
        """The native ops leave one free meanwhile. To share it would make their steps uneven."""
        self._ops.spared_cores = 1
        try:
            return await self._aside(work, *arguments)
        finally:
            self._ops.spared_cores = 0

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Turns a failure of the block into a refusal that names its cause."""
        no_memory: tuple[type[Exception], ...] = (MemoryError, *self._ops.out_of_memory)
        try:
            yield
        except (StartupError, ValueError, OSError) as error:
            raise kvrelay.InvalidRequestError(str(error), "path") from None
        except no_memory:
            raise _no_room("it ran out", self._ops.backend) from None
        except EngineError as error:
            raise kvrelay.UnavailableError(str(error)) from None
        except kvrelay.Error:
            raise
        except Exception as error:
            log.exception("error while loading weights")
            raise kvrelay.ServerError(f"loading failed: {error!r}") from None

    async def open(self, attempt: Attempt) -> Opened:
        files = await self._aside(self._finder.fetch, attempt.source)
        return await self._on_a_core(self._finder.open, attempt, files)

    async def read_origin(self, source: WeightsSource) -> Origin:
        return await asyncio.to_thread(self._finder.read_origin, source)

    async def load(self, attempt: Attempt, opened: Opened, beside: Collection[Served]) -> Served:
        """Reads the weights on every rank, and tries them."""
        others = asyncio.create_task(self._others.read(opened.origin.source))
        try:
            read = await self.read(attempt, opened, beside)
        finally:
            await asyncio.gather(others, return_exceptions=True)
        if others.result() - {read.numerics}:
            raise StartupError("the worker's ranks would compute it differently")
        await self._try(read)
        served = await self.build(attempt, read)
        try:
            await self._others.keep(served.digest)
        except kvrelay.Error:
            await self._others.free(served.digest)
            raise
        return served

    async def read(self, attempt: Attempt, opened: Opened, beside: Collection[Served]) -> Read:
        await self._check_room(opened.stored, sum(own.mapped_bytes for own in beside))
        return await self._on_a_core(self._reader.read, attempt, opened)

    async def trial_decoder(self, read: Read) -> Decoder:
        return await self._aside(trial_decoder, self._decoder, read.opened.spec, read.parameters)

    async def _try(self, read: Read) -> None:
        trial = Trial(await self.trial_decoder(read))
        await self._between_steps(trial.run())
        if not trial.is_finite:
            raise StartupError("its logits are not finite on a trial prompt")

    async def build(self, attempt: Attempt, read: Read) -> Served:
        served = await self._aside(self._reader.build, attempt, read)
        if self._has_graphs:
            decoder: Any = served.weights.decoder
            await self._between_steps(decoder.capture_in_turn())
        return served

    async def _check_room(self, stored: StoredModel, mapped_bytes: int) -> None:
        ops, room = self._ops, available_memory() - mapped_bytes
        size = await self._aside(stored.weight_bytes, self._decoder.shard, ops.backend)
        if ops.backend == "cuda":
            room = await self._free_on_device() - getattr(self._decoder, "working_bytes", 0)
        elif ops.backend == "native" and self._settings.samples:
            setting = self._settings.engine.compress_weights
            is_worth_it = self._compresses and not stored.quantization and 2 * size < room
            ops.compress = is_worth_it if setting == "auto" else setting == "on"
            size = size * 7 // 4 if ops.compress else size
        if size > room:
            problem = f"they need {format_size(size)}, and {format_size(max(room, 0))} is left"
            raise _no_room(problem, ops.backend)

    async def _free_on_device(self) -> int:
        """Also returns unused memory to the card, which must not happen during a capture."""
        found = list[int]()

        def measure() -> Iterator[None]:
            found.append(self._ops.device.memory().free)
            yield

        await self._between_steps(measure())
        return found[0]

    async def free(self, served: Served) -> None:
        with suppress(EngineError):  # the process is then about to end
            # The engine first finishes with its abandoned jobs, and with their images.
            await self._between_steps(iter(()))
            loop = asyncio.get_running_loop()
            await loop.run_in_executor(self._freeing, self._free, served, served.noted_files)
            await self._finish_freeing(served.weights.decoder.version_name)

    async def clear_up(self, attempt: Attempt) -> None:
        """After a load that gave no new version. Both threads first let go of what it read."""
        with suppress(EngineError):
            await self._between_steps(iter(()))
            await self._aside(self._free, None, attempt.noted_files)
            await self._finish_freeing(TRIAL)

    async def _finish_freeing(self, name: str) -> None:
        await self._others.free(name)
        if self._ops.backend == "cuda":
            await self._free_on_device()

    def close(self, versions: Iterable[Served]) -> None:
        """Once the engine has stopped, deletes the files that only this worker was using."""
        for served in versions:
            if served.noted_files:
                self._free(served, served.noted_files)

    def _free(self, served: Served | None, noted_files: list[Path]) -> None:
        if served:
            served.weights.unload()
        self._reader.cache.sweep()
        self._finder.forget(noted_files)
        release_freed_memory()


def _no_room(problem: str, backend: str) -> kvrelay.Error:
    where, flag = "memory", "--kv-cache-memory"
    if backend == "cuda":
        where, flag = "GPU's memory", "--gpu-memory-utilization"
    return kvrelay.OverloadedError(
        f"the {where} has no room for these weights beside those being served: {problem}; start "
        f"the workers with a lower {flag}"
    )
