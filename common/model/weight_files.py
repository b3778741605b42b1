"""One file of a checkpoint, in either of transformers' formats, and the digest of its content."""

import hashlib
import json
import math
import time
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import ml_dtypes  # noqa: F401 (teaches numpy the names of bfloat16 and float8)
import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from common.machine.errors import StartupError
from common.machine.folders import replacing
from common.model.quantization.formats import Format, Quantized

FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_TYPES = FLOAT_TYPES | {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "I8": "int8",
    "U8": "uint8",
    "I32": "int32",
    "I64": "int64",
    "I16": "int16",
    "F64": "float64",
    "BOOL": "bool",
}
_MOST_HEADER_BYTES = 100_000_000  # as in safetensors
_LEAST_PATIENCE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 5, 100e6
READ_ERRORS = (SafetensorError, OSError)


class TensorInfo(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    format: Format | None = None  # if it has one, it is read as Quantized and kept so


def header_info(dtype: str, shape: Iterable[int]) -> TensorInfo:
    """An entry of a safetensors header, with numpy's name for its type."""
    return TensorInfo(_TYPES.get(dtype, dtype), tuple(shape))


class WeightFile(Protocol):
    tensors: dict[str, TensorInfo]

    def read(self, key: str, rows: slice | None) -> NDArray[Any] | Quantized:
        """Reads a tensor, or with `rows` only that slice of its first axis.

        A tensor that has a format is read as one matrix. If it is a stack of matrices, their rows
        follow each other.
        """


@runtime_checkable
class ColumnReader(Protocol):
    def read_columns(self, key: str, columns: slice) -> NDArray[Any]:
        """Reads some columns of a matrix that has no format, without reading the others."""


class _SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self._path, self.tensors = path, dict[str, TensorInfo]()
        with safe_open(path, "numpy") as file:
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                stored = file.get_slice(key)
                self.tensors[key] = header_info(stored.get_dtype(), stored.get_shape())

    def read(self, key: str, rows: slice | None) -> NDArray[Any]:
        """safetensors would hold the GIL meanwhile, and crash if a trainer truncated the file."""
        dtype, shape, _ = self.tensors[key]
        taken = range(shape[0] if shape else 1)[rows or slice(None)]
        row_bytes = np.dtype(dtype).itemsize * math.prod(shape[1:])
        data = np.empty(len(taken) * row_bytes, np.uint8)
        with self._path.open("rb") as file, suppress(ValueError, LookupError, OverflowError):
            file.seek(self._starts[key] + taken.start * row_bytes)
            if file.readinto(data.data) == len(data):
                return data.view(dtype).reshape((len(taken), *shape[1:]) if shape else ())
        raise OSError("it has changed since it was opened")

    def read_columns(self, key: str, columns: slice) -> NDArray[Any]:
        with safe_open(self._path, "numpy") as file:
            values: NDArray[Any] = file.get_slice(key)[:, columns]
        return values

    @cached_property
    def _starts(self) -> dict[str, int]:
        """Where each tensor begins in the file. safetensors has checked the header already."""
        with self._path.open("rb") as file:
            size = min(int.from_bytes(file.read(8), "little"), _MOST_HEADER_BYTES)
            header = json.loads(file.read(size))
            return {key: file.tell() + header[key]["data_offsets"][0] for key in self.tensors}


class _TorchFile:
    def __init__(self, path: Path) -> None:
        import torch

        # With `weights_only` the file can run no code. Only torch's zip format can be mapped.
        self._stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        self.tensors = {
            key: TensorInfo(str(values.dtype).removeprefix("torch."), tuple(values.shape))
            for key, values in self._stored.items()
            if isinstance(values, torch.Tensor)
        }

    def read(self, key: str, rows: slice | None) -> NDArray[Any]:
        return self._copy(key, rows or ...)

    def read_columns(self, key: str, columns: slice) -> NDArray[Any]:
        return self._copy(key, (slice(None), columns))

    def _copy(self, key: str, index: Any) -> NDArray[Any]:
        import torch

        stored = self._stored[key].detach()[index].clone()
        # torch cannot convert these types to numpy.
        as_bits = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.int8}
        if bits := as_bits.get(stored.dtype):
            return np.asarray(stored.view(bits).numpy().view(self.tensors[key].dtype))
        return np.asarray(stored)


def unreadable(path: Path, error: Exception) -> StartupError:
    reason = str(error).strip().partition("\n")[0] or "it ends too soon"
    return StartupError(f"cannot read {path}: {reason}; fetch it again")


def open_weight_file(path: Path) -> WeightFile:
    try:
        return _TorchFile(path) if path.suffix == ".bin" else _SafetensorsFile(path)
    except Exception as error:  # unpickling a damaged file may raise anything
        raise unreadable(path, error) from None


def file_stamp(path: Path) -> list[int]:
    """A file's size, inode and times, which change whenever it is modified or replaced."""
    stat = path.stat()
    return [stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _note_of(path: Path, folder: Path) -> Path:
    return folder / f"{hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]}.json"


def forget_digest(path: Path, folder: Path) -> None:
    note = _note_of(path, folder)
    with suppress(OSError), FileLock(lock := note.with_suffix(".lock"), blocking=False):
        note.unlink(missing_ok=True)
        lock.unlink()


def remembered_digest(path: Path, folder: Path, since: int = 0) -> str:
    """A file's SHA-256. It is cached in `folder` for as long as the file's stamp is unchanged.

    With `since`, in nanoseconds since 1970, only a digest that was noted after then is believed.
    """
    stamp, note = {"version": 1, "stat": file_stamp(path)}, _note_of(path, folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Whoever has the lock for longer has frozen, and this process then hashes for itself.
        seconds = _LEAST_PATIENCE_SECONDS + path.stat().st_size / _SLOWEST_BYTES_PER_SECOND
        with FileLock(note.with_suffix(".lock"), timeout=seconds):
            try:
                remembered = json.loads(note.read_bytes())
                if remembered["stamp"] == stamp and remembered.get("at", 0) >= since:
                    return str(remembered["sha256"])
            except (FileNotFoundError, ValueError, LookupError, TypeError):
                pass
            digest = _digest(path)
            with replacing(note) as file:
                noted = {"stamp": stamp, "sha256": digest, "at": time.time_ns()}
                file.write(json.dumps(noted).encode())
            return digest
    except OSError:
        return _digest(path)
