"""Finds a model's files, in a folder or on the hub."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from common.machine.errors import StartupError

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
_USUAL_WEIGHTS = ["model*.safetensors"]
# transformers loads the first of these that a folder has.
_CHECKPOINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TOKENIZER_FILES = ("tokenizer.*", "vocab.*", "*.model", "tekken.json")
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class ModelFiles:
    """Reads each small file once, so that overwriting the folder changes no running process."""

    folder: Path
    revision: str  # the hub's commit; empty for a folder
    _contents: dict[str, bytes | None] = field(default_factory=dict, compare=False, repr=False)

    def read(self, name: str) -> bytes | None:
        """A file's content, or None if there is no such file."""
        if name not in self._contents:
            path = self.folder / name
            try:
                self._contents[name] = path.read_bytes() if path.exists() else None
            except OSError as error:
                raise StartupError(f"cannot read the model's {path}: {error.strerror}") from None
        return self._contents[name]

    def json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        path, raw = self.folder / name, self.read(name)
        if raw is None and required:
            raise StartupError(f"cannot read the model's {path}: there is no such file")
        try:
            content = {} if raw is None else json.loads(raw)
        except ValueError as error:
            raise StartupError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise StartupError(f"{path} should hold a JSON object")
        return content

    def image_processor(self) -> dict[str, Any]:
        """The image processor's settings.

        transformers 5 saves them inside the processor's file, and transformers 4 in their own file.
        """
        nested = self.json("processor_config.json", required=False).get("image_processor")
        return nested or self.json("preprocessor_config.json")

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise StartupError(f"cannot load the tokenizer in {self.folder}: {reason}") from None
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise StartupError(f"the tokenizer in {self.folder} needs a tokenizer.json")
        return tokenizer

    @cached_property
    def tokenizer_json(self) -> bytes | None:
        """The content of tokenizer.json, or None if the model has no tokenizer.

        If the model has only older tokenizer files, transformers converts them.
        """
        if (raw := self.read("tokenizer.json")) is not None:
            return raw
        if not any(any(self.folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
            return None
        return str(self.load_tokenizer().backend_tokenizer.to_str()).encode()

    def weight_names(self) -> list[str]:
        """The names of the weight files that transformers would load, downloaded or not."""
        chosen = self.json("config.json", required=False).get("transformers_weights")
        present = (name for name in _CHECKPOINTS if (self.folder / name).is_file())
        name = chosen or next(present, None)
        if name is None:
            return []
        if not name.endswith(".index.json"):
            return [name]
        return sorted(set(self.json(name).get("weight_map", {}).values()))

    def has_weights(self) -> bool:
        names = self.weight_names()
        return bool(names) and all((self.folder / name).is_file() for name in names)

    def weight_files(self) -> list[Path]:
        paths = [self.folder / name for name in self.weight_names()]
        if not paths:
            raise StartupError(
                f"{self.folder} has no weights: no model.safetensors, no pytorch_model.bin, and no "
                "index of their shards"
            )
        for path in paths:
            if not path.is_file():
                raise StartupError(f"{path} is missing; fetch the model again")
        return paths


def find_model(model: str, revision: str | None, *, weights: bool) -> ModelFiles:
    """Downloads what is missing. The hub's client reads HF_TOKEN, HF_HOME and HF_HUB_OFFLINE."""
    folder = Path(model).expanduser()
    if is_local := folder.is_dir():
        # A hub snapshot is named for its commit.
        files = ModelFiles(folder, folder.name if _COMMIT.fullmatch(folder.name) else "")
    elif model.startswith(("/", ".", "~")):
        raise StartupError(f"there is no model folder at {model}")
    else:
        folder = _download(model, revision, _SMALL_FILES + (_USUAL_WEIGHTS if weights else []))
        files = ModelFiles(folder, folder.name)
    if (folder / "adapter_config.json").exists():
        raise StartupError(
            f"{model} has an adapter_config.json, and kvrelay cannot apply adapters; merge it into "
            "the weights with PEFT's merge_and_unload, or remove that file to serve the base model"
        )
    if weights and not is_local and not files.has_weights():
        _download(model, files.revision, files.weight_names() or ["pytorch_model.bin"])
    return files


def remote_tensor_shapes(model: str, revision: str) -> dict[str, list[int]]:
    """The shape of each tensor of a model on the hub, read from the safetensors headers alone."""
    from huggingface_hub import get_safetensors_metadata

    try:
        remote = get_safetensors_metadata(model, revision=revision).files_metadata.values()
    except Exception as error:  # the network's errors come from several libraries
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(f"cannot read the safetensors headers of {model}: {reason}") from None
    return {name: info.shape for file in remote for name, info in file.tensors.items()}


def _bars_only_for_downloads() -> Any:
    """A progress bar class that stays hidden until there are bytes to download.

    The hub's own bars appear even when every file is already cached.
    """
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        downloading = False

        def __init__(self, **options: Any) -> None:
            self._counts_bytes = options.get("unit") == "B"
            super().__init__(**options)  # type: ignore[no-untyped-call]

        def refresh(self, *args: Any, **kwargs: Any) -> Any:
            Bar.downloading |= self._counts_bytes and bool(self.total)
            return super().refresh(*args, **kwargs)

        def display(self, *args: Any, **kwargs: Any) -> Any:
            return Bar.downloading and super().display(*args, **kwargs)

        def close(self) -> None:
            self.leave = Bar.downloading
            super().close()

    return Bar


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    # Imported late, because the import takes a third of a second and a local folder does not need
    # it.
    from huggingface_hub import constants, errors, snapshot_download

    try:
        return Path(
            snapshot_download(
                model,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
                tqdm_class=_bars_only_for_downloads(),
            )
        )
    except errors.GatedRepoError:
        problem = f"{model} is gated; accept its terms on huggingface.co and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"{model} has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = (
            f"{model} is neither a folder nor a model on the hub; check the name, or set "
            "HF_TOKEN if it is private"
        )
    except Exception as error:  # the network's errors come from several libraries
        if constants.HF_HUB_OFFLINE:
            problem = f"{model} is not in the local cache, and HF_HUB_OFFLINE is set"
        else:
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            problem = (
                f"cannot download {model} ({reason}); check the name and the network, and set "
                "HF_TOKEN if it is gated or private"
            )
    raise StartupError(problem)
