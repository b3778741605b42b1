"""The folder of packed weights, and its budget."""

import fcntl
import logging
import mmap
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from common.machine.sizes import format_size

log = logging.getLogger(__name__)

_MOST_AUTO_BYTES = 64 << 30
_TEMPORARY = ".update"
# A writer also syncs the file and reads it back, during which it does not grow.
_PATIENCE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 20, 50e6


def _lock_path(path: Path) -> Path:
    """The lock for a packed file, and for any temporary copy that a killed writer left behind."""
    return path.with_name(path.name.rpartition(".packed")[0] + ".lock")


def _unless_stalled(lock: BaseFileLock, path: Path) -> AbstractContextManager[object]:
    """Raises TimeoutError if the lock's holder has stopped writing, as a frozen worker has."""
    written, since = 0, time.monotonic()
    while time.monotonic() - since < _PATIENCE_SECONDS + written / _SLOWEST_BYTES_PER_SECOND:
        with suppress(Timeout):
            return lock.acquire(timeout=0.1, poll_interval=0.01)
        with suppress(FileNotFoundError):
            if (size := path.with_name(path.name + ".partial").stat().st_size) != written:
                written, since = size, time.monotonic()
    raise TimeoutError(f"another process has stalled while writing {path}")


@dataclass(frozen=True)
class WeightCache:
    """An LRU cache of packed files. A file's modification time records when it was last mapped."""

    folder: Path
    budget: int | None = None  # None for a share of the disk
    # What it writes is for an update, and is deleted once no process has it mapped.
    is_temporary: bool = False

    @contextmanager
    def locked(self, name: str) -> Iterator[Path]:
        """No other process writes or evicts this file until the block ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (path := self.folder / name).exists() and self.is_temporary:
            path = path.with_suffix(_TEMPORARY + path.suffix)
        lock = FileLock(_lock_path(path))
        with _unless_stalled(lock, path) if self.is_temporary else lock:
            yield path

    def keeps(self, identity: str) -> bool:
        """Whether it has a file of these weights that is not temporary."""
        paths = self.folder.glob(f"{identity[:32]}-*.packed")
        return any(_TEMPORARY not in path.suffixes for path in paths)

    def sweep(self) -> None:
        """Deletes the temporary files that are not in use, whichever process wrote them."""
        for path in self.folder.glob(f"*{_TEMPORARY}.packed*"):
            _evict(path)
        for lock in self.folder.glob(f"*{_TEMPORARY}.lock"):
            with suppress(OSError), FileLock(lock, blocking=False):
                if not lock.with_suffix(".packed").exists():
                    lock.unlink()

    def map(self, path: Path) -> mmap.mmap:
        """Maps a file. The map inherits a shared lock, which prevents eviction while it lasts."""
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            with suppress(OSError):  # the file may belong to another user
                os.utime(path)
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def make_room(self, size: int) -> None:
        """Evicts the least recently used files until `size` more bytes fit, or all are in use."""
        files = {}
        for path in self.folder.glob("*.packed*"):
            with suppress(FileNotFoundError):
                files[path] = path.stat()
        used = sum(stat.st_size for stat in files.values())
        room = shutil.disk_usage(self.folder).free + used
        budget = min(room // 10, _MOST_AUTO_BYTES) if self.budget is None else self.budget
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            is_wanted = used + size <= min(budget, room) and path.suffix == ".packed"
            if not is_wanted and _evict(path):
                used -= files[path].st_size
                log.info(
                    "removed %s to keep within a --cache-size of %s", path, format_size(budget)
                )


def _evict(path: Path) -> bool:
    """Deletes a file. Returns False if a process is writing the file or has it mapped."""
    try:
        with FileLock(_lock_path(path), blocking=False), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
            _lock_path(path).unlink()
    except OSError:
        return False
    return True
