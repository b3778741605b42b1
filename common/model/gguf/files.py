"""Shows a GGUF model as the folder that transformers would have saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from common.model.files import ModelFiles

if TYPE_CHECKING:  # it brings in numpy
    from common.model.gguf.model import GgufModel


@dataclass(frozen=True)
class GgufFiles(ModelFiles):
    """A GGUF model. Its small files are made from its metadata."""

    gguf: "GgufModel" = field(kw_only=True)

    @property
    def location(self) -> Path:
        return self.folder / self.weight_names()[0]

    def _read_own(self, name: str) -> bytes | None:
        return self.gguf.read(name)

    def _has_older_tokenizer(self) -> bool:
        return False

    @contextmanager
    def _tokenizer_folder(self) -> Iterator[Path]:
        with TemporaryDirectory() as folder:
            for name, content in self.gguf.tokenizer_files.items():
                (path := Path(folder, name)).parent.mkdir(exist_ok=True)
                path.write_bytes(content)
            yield Path(folder)

    def weight_names(self) -> list[str]:
        return list(self.gguf.sources)
