"""A model's files, as transformers saves them in a folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from common.machine.errors import StartupError
from common.model.tokenizer_files import read_tokenizer

# transformers loads the first of these that a folder has.
CHECKPOINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TOKENIZER_FILES = ("tokenizer.*", "vocab.*", "*.model", "tekken.json")


@dataclass(frozen=True)
class ModelFiles:
    """Reads each small file once, so that overwriting the folder changes no running process."""

    folder: Path
    revision: str  # the hub's commit; empty for a folder
    tokenizer: "ModelFiles | None" = None  # what --tokenizer names
    _contents: dict[str, bytes | None] = field(default_factory=dict, compare=False, repr=False)

    @property
    def location(self) -> Path:
        return self.folder

    @property
    def fixed_location(self) -> Path:
        """Where another process finds the same model, even if a link such as `latest` moves."""
        return replace(self, folder=self.folder.resolve()).location

    @property
    def text_files(self) -> "ModelFiles":
        """Where the tokenizer and the chat template are."""
        return self.tokenizer or self

    def _read_own(self, name: str) -> bytes | None:
        path = self.folder / name
        try:
            return path.read_bytes() if path.exists() else None
        except OSError as error:
            raise StartupError(f"cannot read the model's {path}: {error.strerror}") from None

    def read(self, name: str) -> bytes | None:
        """A file's content, or None if there is no such file."""
        if name not in self._contents:
            self._contents[name] = self._read_own(name)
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

    def _has_older_tokenizer(self) -> bool:
        return any(any(self.folder.glob(pattern)) for pattern in _TOKENIZER_FILES)

    @contextmanager
    def _tokenizer_folder(self) -> Iterator[Path]:
        yield self.folder

    def load_tokenizer(self) -> Any:
        if self.tokenizer:
            return self.tokenizer.load_tokenizer()
        try:
            with self._tokenizer_folder() as folder:
                tokenizer = read_tokenizer(folder)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise StartupError(f"cannot load the tokenizer in {self.location}: {reason}") from None
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise StartupError(f"the tokenizer in {self.folder} needs a tokenizer.json")
        return tokenizer

    @cached_property
    def tokenizer_json(self) -> bytes | None:
        """The content of tokenizer.json, or None if the model has no tokenizer.

        If the model has only older tokenizer files, transformers converts them.
        """
        if self.tokenizer:
            return self.tokenizer.tokenizer_json
        if (raw := self.read("tokenizer.json")) is not None:
            return raw
        if not self._has_older_tokenizer():
            return None
        return str(self.load_tokenizer().backend_tokenizer.to_str()).encode()

    def weight_names(self) -> list[str]:
        """The names of the weight files that transformers would load, downloaded or not."""
        chosen = self.json("config.json", required=False).get("transformers_weights")
        present = (name for name in CHECKPOINTS if (self.folder / name).is_file())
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
