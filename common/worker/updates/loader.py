"""Loads and frees versions of the weights while the engine goes on serving."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import kvrelay
from common.cluster.settings import WorkerSettings
from common.engine.client import EngineClient
from common.engine.core.events import EngineError
from common.engine.layers.parameters import Parameters, load_parameters
from common.engine.runner.decoder import Decoder
from common.engine.runner.footprint import tensor_names
from common.engine.runner.stored_model import StoredModel, open_model
from common.engine.runner.trial import Trial
from common.engine.runner.version import Version
from common.engine.runner.vision_encoder import VisionEncoder
from common.engine.speculation.head import Head
from common.engine.speculation.sources import StoredHead, open_source
from common.machine.allocator import release_freed_memory
from common.machine.background import background_thread
from common.machine.errors import StartupError
from common.machine.folders import cache_folder
from common.machine.limits import available_memory
from common.machine.sizes import format_size
from common.model.edits import with_context
from common.model.files import ModelFiles
from common.model.finite import FiniteTensors
from common.model.lookup import find_model
from common.model.opening import check_model
from common.model.spec import ModelSpec
from common.model.text import text_digests
from common.model.weight_cache import WeightCache
from common.model.weight_files import forget_digest, remembered_digest
from common.worker.loading import LoadedModel, identity_of, numerics_beside
from common.worker.updates.fit import check_architecture
from common.worker.updates.served import Origin, Served, source_of
from kvrelay.v1.cluster_pb2 import TextDigests, WeightsSource

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class Attempt:
    """One load. Its caller may abandon it at any time."""

    source: WeightsSource
    began: int = field(default_factory=time.time_ns)
    abandoned: bool = False
    noted_files: list[Path] = field(default_factory=list)

    def check_wanted(self) -> None:
        if self.abandoned:
            raise kvrelay.UnavailableError("the load was cancelled")


@dataclass(frozen=True)
class Opened:
    origin: Origin
    files: ModelFiles
    stored: StoredModel
    spec: ModelSpec  # as it is run


class _Nobody:
    abandoned = False


class VersionLoader:
    """Reads, hashes and packs on a thread of its own. Only the ops run on the engine's."""

    def __init__(self, settings: WorkerSettings, model: LoadedModel, engine: EngineClient) -> None:
        self._settings, self._engine = settings, engine
        # The first version's parts keep the pages and the buffers after their weights have gone.
        self._decoder, self._head = model.decoder, model.version.head
        self._numerics = {tuple(model.formats): model.identity.numerics}
        self._cache = cache_folder(settings.engine.cache_dir)
        self._packed = WeightCache(
            self._cache / "weights", settings.engine.cache_bytes, is_temporary=True
        )
        self._started_on_files = {path.resolve() for path in model.weight_files}
        self._compresses = getattr(self._decoder.ops, "compress", False)
        self._has_graphs = bool(getattr(self._decoder, "graphs", None))
        self._loading, self._freeing = background_thread("weights"), background_thread("retiring")
        self._packed.sweep()  # what a worker that was killed has left

    async def _aside(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._loading, work, *arguments)

    @contextmanager
    def _with_a_core(self) -> Iterator[None]:
        """The native ops leave one free meanwhile. Sharing it would make their steps uneven."""
        ops: Any = self._decoder.ops
        ops.spared_cores = 1
        try:
            yield
        finally:
            ops.spared_cores = 0

    async def _between_steps(self, work: Iterator[None]) -> None:
        await self._engine.run_between_steps(_Nobody(), work)

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Turns a failure of the block into a refusal that names its cause."""
        no_memory: tuple[type[Exception], ...] = (MemoryError, *self._decoder.ops.out_of_memory)
        try:
            yield
        except (StartupError, ValueError, OSError) as error:
            raise kvrelay.InvalidRequestError(str(error), "path") from None
        except no_memory:
            raise _no_room("it ran out of memory", self._decoder.ops.backend) from None
        except EngineError as error:
            raise kvrelay.UnavailableError(str(error)) from None
        except kvrelay.Error:
            raise
        except Exception as error:
            log.exception("error while loading weights")
            raise kvrelay.ServerError(f"loading failed: {error!r}") from None

    async def open(self, attempt: Attempt) -> Opened:
        """Finds the checkpoint, hashes it, and checks that it is the served model's kind."""
        return await self._aside(self._open, attempt)

    def _open(self, attempt: Attempt) -> Opened:
        source, model = attempt.source, self._settings.model
        files, declared = self._find(source)
        if not files.has_weights():  # refused before a download, if its config.json rules it out
            served = self._decoder.spec
            check_architecture(replace(self._as_run(declared), names=served.names), served)
            files = find_model(
                source.path, source.revision or None, weights=True, tokenizer=source.tokenizer
            )
        attempt.noted_files = [path.resolve() for path in files.weight_files()]
        with self._with_a_core():
            # No older note is believed, since a writer that has a file mapped changes no time.
            for path in () if source.weights else attempt.noted_files:
                attempt.check_wanted()
                remembered_digest(path, self._cache / "digests", since=attempt.began)
            stored = open_model(files, self._cache, self._packed.budget, model.quantization)
        if source.weights not in ("", stored.digest):
            raise StartupError(f"the files in {files.location} are no longer those weights")
        check_architecture(spec := self._as_run(stored.spec), self._decoder.spec)
        return Opened(self._origin(source, files, stored.spec, stored.digest), files, stored, spec)

    def _find(self, source: WeightsSource) -> tuple[ModelFiles, ModelSpec]:
        files, spec = check_model(
            source.path,
            source.revision or None,
            source.tokenizer or None,
            self._settings.model.quantization,
        )
        # A link that moves meanwhile must not mix the files of two folders.
        return replace(files, folder=files.folder.resolve()), spec

    def _as_run(self, spec: ModelSpec) -> ModelSpec:
        return with_context(spec, spec.context_within(self._settings.model.max_model_len))

    def _origin(
        self, source: WeightsSource, files: ModelFiles, spec: ModelSpec, digest: str
    ) -> Origin:
        found = source_of(source.path, source.tokenizer, files, digest)
        return Origin(found, TextDigests(**text_digests(files, spec)), files, spec.vocab_size)

    async def read_origin(self, source: WeightsSource) -> Origin:
        """For weights that are loaded already. It reads only the small files."""
        return await self._aside(lambda: self._origin(source, *self._find(source), source.weights))

    async def load(self, attempt: Attempt, opened: Opened, mapped_bytes: int) -> Served:
        """`mapped_bytes` are those of the other versions."""
        decoder, stored, ops = self._decoder, opened.stored, self._decoder.ops
        size = await self._aside(stored.weight_bytes, decoder.shard, ops.backend)
        await self._check_room(size, mapped_bytes, stored)
        numerics = await self._aside(self._numerics_of, opened)
        with self._with_a_core():
            parameters, head, encoder = await self._aside(self._read, attempt, opened)
        # The trial goes before the decoder is made, since each stacks a GPU's experts anew.
        await self._try(await self._aside(Trial, opened.spec, parameters, ops))
        new = await self._aside(decoder.with_parameters, opened.spec, parameters)
        version = Version(new, encoder, self._head_beside(new, head))
        if self._has_graphs:
            await self._between_steps(new.capture_in_turn())  # type: ignore[attr-defined]
        identity = identity_of(self._settings, opened.files, stored, new, numerics)
        mapped = size if ops.backend == "native" else 0
        return Served(version, identity, opened.origin, mapped, attempt.noted_files)

    async def _check_room(self, size: int, mapped_bytes: int, stored: StoredModel) -> None:
        ops: Any = self._decoder.ops
        room = available_memory() - mapped_bytes
        if ops.backend == "cuda":
            room = await self._free_on_device() - getattr(self._decoder, "working_bytes", 0)
        elif ops.backend == "native" and self._settings.samples:
            setting = self._settings.engine.compress_weights
            is_worth_it = self._compresses and not stored.quantization and 2 * size < room
            ops.compress = is_worth_it if setting == "auto" else setting == "on"
            size = size * 7 // 4 if ops.compress else size
        if size > room:
            problem = f"it needs {format_size(size)}, and {format_size(max(room, 0))} is left"
            raise _no_room(problem, ops.backend)

    async def _free_on_device(self) -> int:
        """Also returns unused memory to the card, which must not happen during a capture."""
        found, ops = list[int](), self._decoder.ops

        def measure() -> Iterator[None]:
            found.append(ops.device.memory().free)  # type: ignore[attr-defined]
            yield

        await self._between_steps(measure())
        return found[0]

    def _numerics_of(self, opened: Opened) -> str:
        stored, ops = opened.stored, self._decoder.ops
        key = tuple(stored.formats)
        if key not in self._numerics or ops.backend == "torch":
            self._numerics[key] = numerics_beside(ops, self._settings, opened.spec, stored)
        return self._numerics[key]

    def _read(
        self, attempt: Attempt, opened: Opened
    ) -> tuple[list[Parameters], list[Parameters] | None, VisionEncoder | None]:
        spec, stored, ops = opened.spec, opened.stored, self._decoder.ops
        finite = FiniteTensors(stored.checkpoint, attempt.check_wanted)
        checkpoint = stored.checkpoint.seen_through(finite, ())
        checkpoint.cache = self._packed
        if self._packed.keeps(checkpoint.identity):  # a start packed it, and checked no value
            finite.check(tensor_names(stored.spec))
        mtp = self._open_mtp(opened)
        stored.report_unused_tensors(mtp.head.modules if mtp else ())
        parameters = load_parameters(ops, checkpoint, Decoder.tensors(spec))
        head = None
        if mtp and self._head:
            head = load_parameters(ops, checkpoint, Head.tensors(mtp.head))
        if not spec.vision:
            return parameters, head, None
        levels = stored.pixel_levels
        return (
            parameters,
            head,
            VisionEncoder(spec.vision, spec.hidden_size, checkpoint, ops, levels),
        )

    def _open_mtp(self, opened: Opened) -> StoredHead | None:
        if self._settings.engine.speculate != "mtp":
            return None
        source = open_source("mtp", opened.files, opened.stored, (self._cache, None), None)
        assert isinstance(source, StoredHead)
        return source

    def _head_beside(self, decoder: Decoder, parameters: list[Parameters] | None) -> Head | None:
        return self._head and self._head.beside(decoder, parameters)  # type: ignore[no-any-return]

    async def _try(self, trial: Trial) -> None:
        await self._between_steps(trial.run())
        if not trial.is_finite:
            raise StartupError("its logits are not finite on a trial prompt")

    async def free(self, served: Served) -> None:
        # The engine first finishes with its abandoned jobs, and with their images.
        await self._between_steps(iter(()))
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(self._freeing, self._free, served, served.noted_files)
        await self._release_device_memory()

    async def clear_up(self, attempt: Attempt) -> None:
        """After a load that gave no new version. Its thread has then let go of what it read."""
        await self._aside(self._free, None, attempt.noted_files)
        await self._release_device_memory()

    async def _release_device_memory(self) -> None:
        if self._decoder.ops.backend == "cuda":
            await self._free_on_device()

    def close(self, versions: Iterable[Served]) -> None:
        """Once the engine has stopped, deletes the files that only this worker was using."""
        for served in versions:
            if served.noted_files:
                self._free(served, served.noted_files)

    def _free(self, served: Served | None, noted_files: list[Path]) -> None:
        if served:
            served.weights.unload()
        self._packed.sweep()
        for path in set(noted_files) - self._started_on_files:
            forget_digest(path, self._cache / "digests")
        release_freed_memory()


def _no_room(problem: str, backend: str) -> kvrelay.Error:
    where, flag = "memory", "--kv-cache-memory"
    if backend == "cuda":
        where, flag = "GPU's memory", "--gpu-memory-utilization"
    return kvrelay.OverloadedError(
        f"the {where} has no room for these weights beside those being served: {problem}; start "
        f"the workers with a lower {flag}"
    )
