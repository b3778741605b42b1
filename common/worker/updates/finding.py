"""From a source to a checkpoint that is hashed, and known to be of the served model's kind."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import kvrelay
from common.cluster.settings import WorkerSettings
from common.engine.runner.stored_model import StoredModel, open_model
from common.machine.errors import StartupError
from common.machine.folders import cache_folder
from common.model.edits import with_context
from common.model.files import ModelFiles
from common.model.gguf.files import GgufFiles
from common.model.lookup import find_model
from common.model.opening import check_model
from common.model.spec import ModelSpec
from common.model.text import text_digests
from common.model.weight_files import forget_digest, remembered_digest
from common.worker.loading import LoadedModel
from common.worker.updates.fit import check_architecture
from common.worker.updates.served import Origin, source_of
from kvrelay.v1.cluster_pb2 import TextDigests, WeightsSource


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


class Finder:
    """Its methods wait for files and for the hub, so they are not for the event loop."""

    def __init__(self, settings: WorkerSettings, model: LoadedModel) -> None:
        self._settings, self._served = settings.model, model.decoder.spec
        self._cache = cache_folder(settings.engine.cache_dir)
        self._started_on_files = {path.resolve() for path in model.weight_files}

    def fetch(self, source: WeightsSource) -> ModelFiles:
        files, declared = self._find(source)
        if files.has_weights():
            return files
        # What its config.json rules out is refused before the download.
        check_architecture(replace(self._as_run(declared), names=self._served.names), self._served)
        return find_model(source.path, files.revision, weights=True, tokenizer=source.tokenizer)

    def open(self, attempt: Attempt, files: ModelFiles) -> Opened:
        source = attempt.source
        attempt.noted_files = [path.resolve() for path in files.weight_files()]
        # No older note is believed, since a writer that has a file mapped changes no time stamp.
        for path in () if source.weights else attempt.noted_files:
            attempt.check_wanted()
            remembered_digest(path, self._cache / "digests", since=attempt.began)
        stored = open_model(files, self._cache, None, self._settings.quantization)
        if source.weights not in ("", stored.digest):
            raise StartupError(f"the files in {files.location} are no longer those weights")
        check_architecture(spec := self._as_run(stored.spec), self._served)
        return Opened(_origin(source, files, stored.spec, stored.digest), files, stored, spec)

    def read_origin(self, source: WeightsSource) -> Origin:
        """For weights that are loaded already. It reads only the small files."""
        return _origin(source, *self._find(source), source.weights)

    def forget(self, noted_files: list[Path]) -> None:
        for path in set(noted_files) - self._started_on_files:
            forget_digest(path, self._cache / "digests")

    def _find(self, source: WeightsSource) -> tuple[ModelFiles, ModelSpec]:
        named = source.path, source.revision or None, source.tokenizer or None
        files, spec = check_model(*named, self._settings.quantization)
        spec = files.gguf.spec if isinstance(files, GgufFiles) else spec
        # A link that moves meanwhile must not mix the files of two folders.
        return replace(files, folder=files.folder.resolve()), spec

    def _as_run(self, spec: ModelSpec) -> ModelSpec:
        return with_context(spec, spec.context_within(self._settings.max_model_len))


def _origin(source: WeightsSource, files: ModelFiles, spec: ModelSpec, digest: str) -> Origin:
    found = source_of(source.path, source.tokenizer, files, digest)
    return Origin(found, TextDigests(**text_digests(files, spec)), files, spec.vocab_size)
