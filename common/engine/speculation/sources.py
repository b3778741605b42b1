"""From what `--speculate` names to a drafter's spec and weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError, safe_open

from common.engine.layers.parameters import matrices_of
from common.engine.ops.packing import layouts_of
from common.engine.runner.footprint import matrix_values
from common.engine.runner.stored_model import StoredModel, open_model
from common.engine.speculation.draft_model import check_vocabulary
from common.engine.speculation.head import Head
from common.machine.errors import StartupError
from common.model.families import read_spec
from common.model.files import ModelFiles
from common.model.gguf.files import GgufFiles
from common.model.lookup import find_model
from common.model.mtp import HeadSpec, read_mtp
from common.model.on_load import Choice
from common.model.opening import check_model
from common.model.shards import Shard
from common.model.spec import ModelSpec
from common.model.weights import Checkpoint

HEAD_VERSION = "1"

Kind = Literal["off", "ngram", "head", "model"]


def kind_of(setting: str) -> Kind:
    if setting in ("off", ""):
        return "off"
    if setting == "ngram":
        return "ngram"
    # A missing file counts too, or a prefill worker would take it for a model and ignore it.
    if setting == "mtp" or setting.endswith(".safetensors"):
        return "head"
    with suppress(OSError), Path(setting).expanduser().open("rb") as file:
        return "model" if file.read(4) == b"GGUF" else "head"
    return "model"


def check_worker(setting: str, ranks: int, *, on_gpu: bool, samples: bool) -> None:
    """Refuses a drafter that this worker cannot run."""
    kind = kind_of(setting)
    if kind == "head" and ranks > 1:
        raise StartupError(
            "a sharded worker cannot --speculate with a head; use ngram or a draft model"
        )
    if on_gpu and (kind == "head" or (kind == "model" and samples)):
        what = "a head" if kind == "head" else "a draft model"
        raise StartupError(
            f"the cuda back end cannot --speculate with {what}; use ngram, or --backend native"
        )


@dataclass(frozen=True)
class StoredHead:
    head: HeadSpec
    checkpoint: Checkpoint

    @property
    def spec(self) -> ModelSpec:
        return self.head.model

    def weight_bytes(self, backend: str) -> int:
        tensors = Head.tensors(self.head)
        if backend != "native":
            return 4 * matrix_values(tensors)
        chains = (layouts_of(matrix, self.checkpoint.format) for matrix in matrices_of(tensors))
        return sum(layout.bytes for chain in chains for layout in chain)


@dataclass(frozen=True)
class StoredDraftModel:
    files: ModelFiles
    stored: StoredModel

    @property
    def spec(self) -> ModelSpec:
        return self.stored.spec

    def weight_bytes(self, backend: str) -> int:
        return self.stored.weight_bytes(Shard.whole(self.spec), backend)


Source = StoredHead | StoredDraftModel


@contextmanager
def naming(setting: str) -> Iterator[None]:
    """So that an error about the drafter is not taken for one about the model."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"--speculate {setting}: {error}") from None


def open_source(
    setting: str,
    files: ModelFiles,
    model: StoredModel,
    cache: tuple[Path, int | None],
    quantization: Choice | None,
) -> Source | None:
    """`files` are the served model's, and `cache` is the weight cache's folder and size."""
    with naming(setting):
        if setting == "mtp":
            return open_mtp(files, model)
        if (kind := kind_of(setting)) == "head":
            path = Path(setting).expanduser()
            return StoredHead(_read_head_file(path, model.spec), Checkpoint([path], *cache))
        return _open_draft_model(setting, files, cache, quantization) if kind == "model" else None


def open_mtp(files: ModelFiles, model: StoredModel) -> StoredHead:
    if isinstance(files, GgufFiles):
        raise StartupError(
            "kvrelay reads no MTP head from a GGUF file; serve the safetensors checkpoint, or use "
            "ngram or a draft model"
        )
    return StoredHead(read_mtp(files.json("config.json"), model.checkpoint), model.checkpoint)


def _read_head_file(path: Path, model: ModelSpec) -> HeadSpec:
    if not path.is_file():
        raise StartupError("there is no such file")
    try:
        with safe_open(path, "numpy") as file:
            notes = file.metadata() or {}
        version, config = notes["kvrelay_head"], json.loads(notes["config"])
    except (SafetensorError, OSError, LookupError, ValueError):
        raise StartupError(
            "it is not a head, which scripts/fit_head.py makes; for a draft model, name its folder"
        ) from None
    if version != HEAD_VERSION:
        raise StartupError(f"it has version {version}; this kvrelay reads {HEAD_VERSION}")
    spec = read_spec(config)
    if spec.hidden_size != model.hidden_size or spec.vocab_size > model.vocab_size:
        raise StartupError("it is a head for another model")
    return HeadSpec(replace(spec, layers=spec.layers[:1], context=model.context))


def _open_draft_model(
    name: str, model: ModelFiles, cache: tuple[Path, int | None], quantization: Choice | None
) -> StoredDraftModel:
    try:
        files, _ = check_model(name, None, None, None)
    except StartupError as error:
        raise StartupError(
            f"it is not off, ngram, mtp, a head's file or a model that kvrelay can run: {error}"
        ) from None
    check_vocabulary(model, files)
    if not files.has_weights():
        files = find_model(name, None, weights=True)
    stored = open_model(files, *cache)
    if quantization and not stored.quantization:
        stored = open_model(files, *cache, quantization)
    return StoredDraftModel(files, stored)
