"""The disk tier's format: a file for each block. Calls may block, so an `IoThread` makes them.

HASH.kv   "kvrelayB", then the version, the layers and the bytes of a piece as uint32,
          then each piece's checksum as uint64, then the pieces. Numbers are little-endian.

The checksums are the ones that the worker sent, which cover the block's hash and the layer. So a
write needs no pass over the data and no fsync: a torn or misplaced file fails when it is read.
"""

import errno
import os
import re
import struct
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from common.kv.pieces import checksum, split_pieces
from store_svc.blocks import Block

VERSION = 1

_MAGIC = b"kvrelayB"
_HEADER = struct.Struct("<8sIII")
_FILE_NAME = re.compile(r"((?:[0-9a-f]{2})+)\.kv")
_CAUSES = {errno.ENOSPC: "full", errno.EDQUOT: "full", errno.ENOENT: "missing"}


class DiskError(Exception):
    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause  # "corrupt", "version", "missing", "full", "slow" or "io"


@dataclass(frozen=True)
class BlockContents:
    checksums: Sequence[int]
    data: bytes | memoryview


def file_size(block: Block) -> int:
    return _HEADER.size + 8 * block.layers + block.size


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DiskError(_CAUSES.get(error.errno or 0, "io"), error.strerror or "") from None


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class BlockFiles:
    """A file's modification time keeps its place in the order of eviction across restarts."""

    def __init__(self, data_folder: Path) -> None:
        self.folder = data_folder / "blocks"
        self._partial = self.folder / "partial"

    def path(self, name: bytes) -> Path:
        return self.folder / f"{name.hex()}.kv"

    def _make_folder(self) -> None:
        for folder in (self.folder.parent, self.folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def scan(self) -> OrderedDict[bytes, int]:
        """Each block's file size, oldest first. No file is opened."""
        found = []
        with _disk_errors():
            self._make_folder()
            self._partial.unlink(missing_ok=True)
            with os.scandir(self.folder) as entries:
                for entry in entries:
                    if match := _FILE_NAME.fullmatch(entry.name):
                        with suppress(FileNotFoundError):
                            stat = entry.stat()
                            found.append((stat.st_mtime_ns, bytes.fromhex(match[1]), stat.st_size))
        return OrderedDict((name, size) for _, name, size in sorted(found))

    def write(self, block: Block, mtime_ns: int) -> None:
        header = _HEADER.pack(_MAGIC, VERSION, block.layers, block.piece_bytes)
        with _disk_errors():
            if not self.folder.is_dir():
                self._make_folder()
            try:
                with open(self._partial, "wb", opener=_open_private) as file:
                    file.write(header + struct.pack(f"<{block.layers}Q", *block.checksums))
                    file.write(block.memory)
                os.utime(self._partial, ns=(mtime_ns, mtime_ns))
                self._partial.replace(self.path(block.hash))
            except OSError:
                self._partial.unlink(missing_ok=True)
                raise

    def read(self, name: bytes, size: int) -> BlockContents:
        with _disk_errors(), self.path(name).open("rb") as file:
            raw = file.read(size)
        if len(raw) < _HEADER.size or not raw.startswith(_MAGIC):
            raise DiskError("corrupt", "a file has no header")
        _, version, layers, piece_bytes = _HEADER.unpack_from(raw)
        if version != VERSION:
            raise DiskError("version", f"a file has format {version}, not {VERSION}")
        start = _HEADER.size + 8 * layers
        if not layers * piece_bytes or len(raw) != start + layers * piece_bytes:
            raise DiskError("corrupt", "a file has the wrong length")
        checksums = struct.unpack_from(f"<{layers}Q", raw, _HEADER.size)
        data = memoryview(raw)[start:]
        for layer, piece in enumerate(split_pieces(data, layers)):
            if checksum(piece, name, layer) != checksums[layer]:
                raise DiskError("corrupt", "a file fails its checksum")
        return BlockContents(checksums, data)

    def touch(self, name: bytes, mtime_ns: int) -> None:
        with _disk_errors():
            os.utime(self.path(name), ns=(mtime_ns, mtime_ns))

    def remove(self, name: bytes) -> None:
        with _disk_errors():
            self.path(name).unlink(missing_ok=True)
