"""A model's tensors, and the identity that goes into every block's hash."""

import copy
import hashlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from common.machine.errors import StartupError
from common.model.quantization.formats import Format, Quantized
from common.model.weight_cache import WeightCache
from common.model.weight_files import (
    FLOAT_TYPES,
    READ_ERRORS,
    ColumnReader,
    TensorInfo,
    WeightFile,
    file_stamp,
    open_weight_file,
    remembered_digest,
    unreadable,
)

_COMPARED_ROWS = 4096
# A text model inside a multimodal one has `language_model` before `model`, or after it.
_BASE_MODEL = re.compile(r"^((transformer|backbone|language_model|model|(distil)?bert|roberta)\.)+")

FileOpener = Callable[[Path], WeightFile]
_Read = TypeVar("_Read")


class Weights(Protocol):
    identity: str
    cache: WeightCache | None  # where a back end may keep its packed form of the weights

    def tensor(self, name: str, *shape: int, index: int | None = None) -> NDArray[Any]:
        """Reads a tensor of this shape, or with `index` only that entry of its first axis.

        A quantised tensor is expanded to float32.
        """

    def format(self, name: str) -> Format | None:
        """None for a tensor of floats that a back end may round to bfloat16."""

    def quantized(self, name: str, *shape: int, rows: slice) -> Quantized:
        """Reads a slice of the first axis of a tensor that has a format, as one matrix."""


def plain_name(name: str) -> str:
    """A tensor's name without the base model's prefix, which transformers treats as optional."""
    # transformers 5 also leaves out a level inside a vision tower.
    name = name.replace("vision_tower.vision_model.", "vision_tower.")
    return _BASE_MODEL.sub("", name).removesuffix(".weight")


def _columns(file: WeightFile, key: str, columns: slice) -> NDArray[Any]:
    if isinstance(file, ColumnReader):
        return file.read_columns(key, columns)
    whole = file.read(key, None)
    return (whole.values() if isinstance(whole, Quantized) else whole)[:, columns]


class _HashedFile:
    """A weight file and its digest. A read fails if the content no longer matches the digest."""

    def __init__(self, path: Path, digest_folder: Path, open_file: FileOpener) -> None:
        self._path, self._digest_folder = path, digest_folder
        try:
            self._stamp, self.digest = file_stamp(path), remembered_digest(path, digest_folder)
        except OSError as error:
            raise unreadable(path, error) from None
        self._file = open_file(path)
        self.tensors = self._file.tensors

    def read(self, key: str, rows: slice | None = None) -> NDArray[Any] | Quantized:
        return self._checked(lambda: self._file.read(key, rows))

    def read_columns(self, key: str, columns: slice) -> NDArray[Any]:
        return self._checked(lambda: _columns(self._file, key, columns))

    def _checked(self, read: Callable[[], _Read]) -> _Read:
        try:
            values = read()
            if (stamp := file_stamp(self._path)) == self._stamp:
                return values
            if remembered_digest(self._path, self._digest_folder) != self.digest:
                raise StartupError(f"{self._path} was overwritten while it was being loaded")
        except READ_ERRORS as error:
            raise unreadable(self._path, error) from None
        self._stamp = stamp
        return self._checked(read)


class Checkpoint:
    """A model's weight files. A tensor is read when it is asked for."""

    def __init__(
        self,
        paths: Iterable[Path],
        cache: Path,
        cache_bytes: int | None = None,
        open_file: FileOpener = open_weight_file,
    ) -> None:
        self.cache: WeightCache | None = WeightCache(cache / "weights", cache_bytes)
        files = [_HashedFile(path, cache / "digests", open_file) for path in paths]
        self._locate(files)
        self.identity = hashlib.sha256("".join(file.digest for file in files).encode()).hexdigest()

    def _locate(self, files: Iterable[WeightFile]) -> None:
        self._locations = {plain_name(key): (file, key) for file in files for key in file.tensors}
        self.tensors = {key: file.tensors[key] for file, key in self._locations.values()}

    def seen_through(self, view: WeightFile, recipe: object) -> "Checkpoint":
        """The checkpoint of the tensors that `view` makes from this one's.

        The repr of `recipe` must cover all that decides their values. If it is empty, the view
        changes no value, and the identity stays.
        """
        seen = copy.copy(self)
        seen._locate([view])
        if recipe:
            seen.identity = hashlib.sha256(repr((self.identity, recipe)).encode()).hexdigest()
        return seen

    def read(self, key: str, rows: slice | None = None) -> NDArray[Any] | Quantized:
        """Reads one of `tensors` as it is stored, whatever its type."""
        return self._locations[plain_name(key)][0].read(key, rows)

    def read_columns(self, key: str, columns: slice) -> NDArray[Any]:
        return _columns(self._locations[plain_name(key)][0], key, columns)

    def __contains__(self, name: str) -> bool:
        return plain_name(name) in self._locations

    def other_than(self, names: Iterable[str]) -> list[str]:
        """The checkpoint's tensors that are not among `names`, under the names in its files."""
        known = set(map(plain_name, names))
        others = (key for name, (_, key) in self._locations.items() if name not in known)
        return [key for key in others if not self._is_filler(key)]

    def _is_filler(self, key: str) -> bool:
        """AutoGPTQ gives every quantised matrix a bias, of zeros if the model has none."""
        matrix = self.tensors.get(key.removesuffix(".bias") + ".weight")
        return bool(matrix and matrix.format) and not self._read(key).any()

    def _info(self, name: str) -> TensorInfo:
        if name not in self:
            raise StartupError(f"the checkpoint has no tensor {name}")
        file, key = self._locations[plain_name(name)]
        if not (info := file.tensors[key]).format and info.dtype not in FLOAT_TYPES.values():
            raise StartupError(
                f"{name} is {info.dtype}; kvrelay needs bfloat16, float16 or float32"
            )
        return info

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if (found := self._info(name).shape) != shape:
            raise StartupError(f"{name} has shape {found}, but config.json implies {shape}")

    def _read(self, name: str, rows: slice | None = None) -> NDArray[Any]:
        file, key = self._locations[plain_name(name)]
        if isinstance(stored := file.read(key, rows), Quantized):
            return stored.values().reshape(-1, *file.tensors[key].shape[1:])
        return stored

    def dtype(self, name: str) -> str:
        return self._info(name).dtype

    def tensor(self, name: str, *shape: int, index: int | None = None) -> NDArray[Any]:
        self._check_shape(name, shape)
        return self._read(name) if index is None else self._read(name, slice(index, index + 1))[0]

    def format(self, name: str) -> Format | None:
        return self._info(name).format

    def quantized(self, name: str, *shape: int, rows: slice) -> Quantized:
        self._check_shape(name, shape)
        file, key = self._locations[plain_name(name)]
        stored = file.read(key, rows)
        assert isinstance(stored, Quantized)
        return stored

    def are_equal(self, first: str, second: str) -> bool:
        """Whether two matrices are equal. They are read in parts, since each may take gigabytes."""
        if (shape := self._info(first).shape) != self._info(second).shape:
            return False
        for start in range(0, shape[0], _COMPARED_ROWS):
            rows = slice(start, min(start + _COMPARED_ROWS, shape[0]))
            one, other = (self._read(name, rows).astype(np.float32) for name in (first, second))
            if not np.array_equal(one, other):
                return False
        return True
