"""Finds the model that a name stands for: a folder, a GGUF file, or a repository on the hub."""

import glob
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from common.machine.errors import StartupError
from common.model import hub
from common.model.files import CHECKPOINTS, ModelFiles
from common.model.gguf.file_names import choose_model, model_names
from common.model.gguf.files import GgufFiles

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model*"]
_USUAL_WEIGHTS = ["model*.safetensors"]


def _is_path(name: str) -> bool:
    return name.startswith(("/", ".", "~"))


def is_local(model: str) -> bool:
    """Whether `find_model` looks for it on this machine. A folder's name may end in `:TAG`."""
    places = filter(None, (model, model.rpartition(":")[0]))
    return _is_path(model) or any(Path(place).exists() for place in places)


def _local_folder(folder: Path) -> ModelFiles:
    # A hub snapshot is named for its commit.
    return ModelFiles(folder, folder.name if hub.COMMIT.fullmatch(folder.name) else "")


def _local_gguf(path: Path) -> GgufFiles:
    from common.model.gguf.directories import Disk  # these bring in numpy
    from common.model.gguf.model import read_model

    # Links are followed, as `latest.gguf` may move. But a hub snapshot's lead to nameless blobs.
    while path.is_file() and path.is_symlink() and path.readlink().suffix == ".gguf":
        path = path.parent / path.readlink()
    path = path.parent.resolve() / path.name
    commit = next((part for part in path.parts if hub.COMMIT.fullmatch(part)), "")
    return GgufFiles(path.parent, commit, gguf=read_model(Disk(), str(path)))


def _hub_gguf(repository: str, snapshot: Path, sizes: dict[str, int], name: str) -> GgufFiles:
    from common.model.gguf.directories import Repository  # these bring in numpy
    from common.model.gguf.model import read_model

    gguf = read_model(Repository(repository, snapshot, sizes), name)
    return GgufFiles(snapshot, snapshot.name, gguf=gguf)


def _wants_gguf(files: ModelFiles, names: Collection[str], tag: str) -> bool:
    """Without a tag, GGUF files are used only if there is no other checkpoint."""
    if tag or not model_names(names):
        return bool(tag)
    return not files.weight_names() and not any(name in names for name in CHECKPOINTS)


def _refuse_adapter(model: str, folder: Path) -> None:
    if (folder / "adapter_config.json").exists():
        raise StartupError(
            f"{model} has an adapter_config.json, so it is an adapter; serve its base model with "
            "--lora-modules NAME=PATH, or remove that file if the folder holds the base"
        )


def _find_in_folder(place: str, tag: str) -> ModelFiles:
    files = _local_folder(folder := Path(place).expanduser())
    paths = (*folder.glob("*.gguf"), *folder.glob("*/*.gguf"))
    names = [str(path.relative_to(folder)) for path in paths]
    if _wants_gguf(files, names, tag):
        return _local_gguf(folder / choose_model(place, names, tag))
    _refuse_adapter(place, folder)
    return files


def _find_on_hub(place: str, tag: str, revision: str | None, *, weights: bool) -> ModelFiles:
    usual = [] if tag else _SMALL_FILES + (_USUAL_WEIGHTS if weights else [])
    folder = hub.download(place, revision, usual)
    files, sizes = ModelFiles(folder, folder.name), hub.file_sizes(place, folder)
    if _wants_gguf(files, sizes, tag):
        files = _hub_gguf(place, folder, sizes, name := choose_model(place, sizes, tag))
        if not weights or files.has_weights():
            return files
        hub.download(place, folder.name, list(map(glob.escape, files.weight_names())), nested=True)
        return _hub_gguf(place, folder, sizes, name)
    _refuse_adapter(place, folder)
    if weights and not files.has_weights():
        hub.download(place, files.revision, files.weight_names() or ["pytorch_model.bin"])
    return files


def _find_tokenizer(name: str) -> ModelFiles:
    if not (folder := Path(name).expanduser()).is_dir():
        if _is_path(name) or folder.exists():
            raise StartupError(f"there is no folder at --tokenizer {name}")
        folder = hub.download(name, None, _SMALL_FILES)
    if (files := _local_folder(folder)).tokenizer_json is None:
        raise StartupError(f"--tokenizer {name} has no tokenizer files")
    return files


def find_model(
    model: str, revision: str | None, *, weights: bool, tokenizer: str | None = None
) -> ModelFiles:
    """Downloads what is missing. The hub's client reads HF_TOKEN, HF_HOME and HF_HUB_OFFLINE.

    `model` is a GGUF file, or a folder or repository with an optional `:TAG` that chooses one.
    `tokenizer` is a folder or repository whose tokenizer and chat template replace the model's.
    """
    override = _find_tokenizer(tokenizer) if tokenizer else None
    path = Path(model).expanduser()
    place, tag = model.rsplit(":", 1) if ":" in model and not path.exists() else (model, "")
    files: ModelFiles
    if path.is_file():
        files = _local_gguf(path)
    elif Path(place).expanduser().is_dir():
        files = _find_in_folder(place, tag)
    elif place.endswith(".gguf") and (place.count("/") != 1 or path.parent.is_dir()):
        raise StartupError(f"there is no file at {model}; for one on the hub, give REPO:FILE.gguf")
    elif _is_path(place):
        raise StartupError(f"there is no model folder at {place}")
    else:
        files = _find_on_hub(place, tag, revision, weights=weights)
    return replace(files, tokenizer=override) if override else files
