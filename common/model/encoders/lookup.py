"""Finds the encoder that a flag names, and refuses whatever its small files rule out."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from common.machine.errors import StartupError
from common.model import hub
from common.model.encoders import EncoderChoice
from common.model.encoders.modules import listed_modules, read_embedder, read_reranker
from common.model.encoders.spec import EncoderSpec, TextSettings
from common.model.files import CHECKPOINTS, ModelFiles
from common.model.identity import set_fields
from common.model.lookup import find_model

_READERS = {"embedding": read_embedder, "rerank": read_reranker}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt")


@dataclass(frozen=True)
class EncoderFiles:
    files: ModelFiles
    spec: EncoderSpec
    text: TextSettings

    @property
    def digest(self) -> str:
        """Covers all that decides a result, but for the weights and the arithmetic."""
        settings = repr(set_fields((self.spec, self.text), typed=True)).encode()
        parts = [settings, *(self.files.read(name) or b"" for name in _TOKENIZER_FILES)]
        return hashlib.sha256(b"\0".join(parts)).hexdigest()[:32]

    def weight_files(self, folder: str) -> list[Path]:
        """Those of the backbone, or of the module in a subfolder."""
        return ModelFiles(self.files.folder / folder, "").weight_files()


@contextmanager
def naming_flag(choice: EncoderChoice) -> Iterator[None]:
    """Makes a problem with an encoder's files say which of the models it is about."""
    try:
        yield
        return
    except StartupError as error:
        problem = str(error)
    except KeyError as missing:
        problem = f"its configuration lacks {missing}"
    except (AttributeError, TypeError, ValueError) as error:
        problem = f"its configuration has a wrong value: {error}"
    raise StartupError(f"--{choice.task}-model {choice.model}: {problem}")


def find_encoder(choice: EncoderChoice, *, weights: bool) -> EncoderFiles:
    """Downloads what is missing."""
    with naming_flag(choice):
        files = find_model(model := choice.model, choice.revision, weights=False)
        if files.location != files.folder:
            raise StartupError("an encoder is read from safetensors or PyTorch files, not GGUF")
        is_on_hub = not Path(model).expanduser().is_dir()
        folders = [folder for _, folder in listed_modules(files) if folder]
        if is_on_hub and folders:
            hub.download(model, files.revision, [f"{own}/config.json" for own in folders])
        found = EncoderFiles(files, *_READERS[choice.task](files))
        if files.json("config.json").get("quantization_config"):
            raise StartupError("a quantised encoder is not served; use its float checkpoint")
        if is_on_hub and weights:
            find_model(model, files.revision, weights=True)
            _fetch_modules(model, found)
        return found


def _fetch_modules(model: str, found: EncoderFiles) -> None:
    listed = hub.file_sizes(model, found.files.folder)
    for folder in filter(None, (dense.folder for dense in found.spec.head)):
        present = [path for name in CHECKPOINTS if (path := f"{folder}/{name}") in listed]
        hub.download(model, found.files.revision, present[:1])
