"""Where results go. A file is also the record of what earlier runs have answered.

A run only ever appends to it, and at its end puts an ordered copy in its place if that is needed.
So whenever a run is killed, every result that was written is still there.
"""

import fcntl
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import orjson

from common.machine.errors import StartupError
from kvrelay_cli.batch.entries import ID_PREFIX, BatchFile, Entry
from kvrelay_cli.batch.results import Origin, Result, start_of

_START = b'{"id":"%b' % ID_PREFIX.encode()
_RESPONSE = b'"response":{"status_code":'
_WAY_OUT = "remove that file, or choose another --output-file"


class Output:
    """Writes results to a stream, which has no record of earlier runs."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.kept: dict[str, Origin] = {}  # of earlier runs' results, by id

    def add(self, result: Result) -> None:
        self._file.write(result.line)
        self._file.flush()


class _StoredResult(NamedTuple):
    offset: int
    origin: Origin | None  # None for a failure


class OutputFile(Output):
    def __init__(self, file: IO[bytes], path: Path, batch: BatchFile) -> None:
        super().__init__(file)
        self._path, self._batch = path, batch
        self._stored: dict[str, _StoredResult] = {}
        self._size = self._read_results()
        self._was_empty = not self._size
        answers = {name: stored.origin for name, stored in self._stored.items() if stored.origin}
        if answers:
            self.kept = {e.id: answers[e.id] for e in batch.entries() if e.id in answers}
        if answers and not self.kept:
            raise StartupError(f"{path} has the results of other lines or flags; {_WAY_OUT}")
        self._outdated = [name for name in answers if name not in self.kept]
        file.truncate(self._size)

    def _read_results(self) -> int:
        """Indexes earlier runs' results. Returns the offset at which the last whole line ends."""
        self._file.seek(offset := 0)
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and _START.startswith(line[: len(_START)]):
                break  # a run was killed while it wrote this
            try:
                result = orjson.loads(line if line.startswith(_START) else b"")
                body = result["response"]["body"]
                origin = None if result["error"] else Origin.of(body)
                line.index(_RESPONSE)
            except (ValueError, KeyError, TypeError, AttributeError):
                problem = f"line {number} of {self._path} is not a result of kvrelay batch"
                raise StartupError(f"{problem}; {_WAY_OUT}") from None
            self._stored[result["id"]] = _StoredResult(offset, origin)
            offset += len(line)
        return offset

    def add(self, result: Result) -> None:
        super().add(result)
        self._stored[result.id] = _StoredResult(self._size, result.origin)
        self._size += len(result.line)

    def _line(self, name: str) -> bytes:
        self._file.seek(self._stored[name].offset)
        return self._file.readline()

    def _line_for(self, entry: Entry) -> bytes:
        """The result with today's custom_id: a made-up one is a position, which may have moved."""
        line = self._line(entry.id)
        return start_of(entry) + line[line.index(_RESPONSE) :]

    def finish(self) -> None:
        """Puts the results in the input's order, and moves outdated ones to NAME.old."""
        os.fsync(self._file.fileno())
        if self._was_empty:
            return
        if self._outdated:
            aside = self._path.with_name(f"{self._path.name}.old")
            with aside.open("ab") as file:
                file.writelines(map(self._line, self._outdated))
                _fsync(file)
            moved = f"{len(self._outdated):,} results of lines that changed or went"
            print(f"{moved} are now in {aside}", file=sys.stderr)
        target = self._path.resolve()
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as folder:
            with (ordered := Path(folder, target.name)).open("wb") as file:
                entries = (entry for entry in self._batch.entries() if entry.id in self._stored)
                file.writelines(map(self._line_for, entries))
                _fsync(file)
            shutil.copymode(target, ordered)
            ordered.replace(target)


def _fsync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def open_output(path: Path | None, batch: BatchFile) -> Iterator[Output]:
    if path is None:
        yield Output(sys.stdout.buffer)
    elif path.exists() and not path.is_file():  # such as a pipe
        with path.open("wb") as stream:
            yield Output(stream)
    else:
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    raise BlockingIOError  # another run has just replaced the file
            except BlockingIOError:
                raise StartupError(f"another run is writing {path}") from None
            yield (output := OutputFile(file, path, batch))
            output.finish()
