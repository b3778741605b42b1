"""The two places that GGUF files are read from: this machine's disk, and the hub."""

import os
from dataclasses import dataclass
from pathlib import Path

from common.machine.errors import StartupError
from common.model.hub import RemoteFile


def _missing(name: object) -> StartupError:
    return StartupError(f"{name} is missing; fetch every part of the model")


class LocalFile:
    """Is read by offset and never mapped, so that what has been read does not stay resident."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        try:
            if not path.is_file():
                raise _missing(path)
            stat = path.stat()
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None
        self.size, self._modified = stat.st_size, stat.st_mtime_ns

    def read(self, offset: int, count: int) -> bytes:
        try:
            with Path(self.name).open("rb") as file:
                file.seek(offset)
                data, stat = file.read(count), os.fstat(file.fileno())
        except OSError as error:
            raise StartupError(f"cannot read {self.name}: {error.strerror}") from None
        # The header's offsets are those of the file as it first was.
        if (stat.st_size, stat.st_mtime_ns) != (self.size, self._modified):
            raise StartupError(f"{self.name} was overwritten while it was being loaded")
        return data


class Disk:
    """Its names are absolute paths."""

    def open(self, name: str) -> LocalFile:
        return LocalFile(Path(name))

    def names_near(self, name: str) -> list[str]:
        return [str(path) for folder in Path(name).parents[:2] for path in folder.glob("*.gguf")]


@dataclass(frozen=True)
class Repository:
    """One commit on the hub. A file that has been downloaded is read from the snapshot."""

    model: str
    snapshot: Path
    sizes: dict[str, int]

    def open(self, name: str) -> LocalFile | RemoteFile:
        if name not in self.sizes:
            raise _missing(f"{self.model}/{name}")
        if (path := self.snapshot / name).is_file():
            return LocalFile(path)
        return RemoteFile(self.model, self.snapshot.name, name, self.sizes[name])

    def names_near(self, name: str) -> list[str]:
        return list(self.sizes)
