"""Where kvrelay keeps its files, and how it writes them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from common.machine.errors import StartupError


class UnwritableFolderError(StartupError):
    """The disk is full or read-only. Whatever the folder holds can still be read."""


def _folder(setting: str | None, variable: str, under_home: str) -> Path:
    base = Path(os.environ.get(variable) or Path.home() / under_home)
    return Path(setting).expanduser() if setting else base / "kvrelay"


def cache_folder(setting: str | None) -> Path:
    return _folder(setting, "XDG_CACHE_HOME", ".cache")


def data_folder(setting: str | None) -> Path:
    return _folder(setting, "XDG_DATA_HOME", ".local/share")


@contextmanager
def lock_data_folder(folder: Path) -> Iterator[Path]:
    """Creates a data folder and keeps other processes out of it."""
    lock = FileLock(folder / "lock")
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock.acquire(blocking=False)
    except Timeout:
        raise StartupError(
            f"another kvrelay is using {folder}; give this one its own --data-dir"
        ) from None
    except OSError as error:
        if os.access(folder, os.F_OK) and not os.access(folder, os.R_OK | os.X_OK):
            raise StartupError(f"cannot use --data-dir {folder}: {error.strerror}") from None
        problem = f"cannot write to --data-dir {folder}: {error.strerror}"
        raise UnwritableFolderError(problem) from None
    try:
        yield folder
    finally:
        lock.release()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes a file that appears whole or not at all. The caller keeps other writers away."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
