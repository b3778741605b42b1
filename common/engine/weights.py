"""A model's tensors, and the identity that goes into every block's hash."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from common.engine.weight_cache import WeightCache
from common.engine.weight_files import (
    FLOAT_TYPES,
    READ_ERRORS,
    TensorInfo,
    file_stamp,
    open_weight_file,
    remembered_digest,
    unreadable,
)
from common.machine.errors import StartupError

_COMPARED_ROWS = 4096


class Weights(Protocol):
    identity: str
    cache: WeightCache | None  # where a back end may keep its own form of them

    def tensor(self, name: str, *shape: int, index: int | None = None) -> NDArray[Any]:
        """With an `index`, only that entry of its first axis."""


@dataclass(frozen=True)
class Part:
    """A tensor, or some rows of one, as [outputs][inputs]."""

    name: str
    shape: tuple[int, ...]  # as it is stored
    rows: tuple[range, ...] = ()  # all of them if empty
    transposed: bool = False  # after the rows are taken
    index: int | None = None  # in a stack of matrices
    bias: str = ""
    # Last of all, only these are kept.
    outputs: range | None = None
    inputs: range | None = None

    @property
    def whole_size(self) -> tuple[int, int]:
        rows, *rest = self.shape if self.index is None else self.shape[1:]
        rows, columns = sum(map(len, self.rows)) or rows, math.prod(rest)
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def kept(self) -> tuple[range, range]:
        outputs, inputs = self.whole_size
        return self.outputs or range(outputs), self.inputs or range(inputs)


class ByHead(NamedTuple):
    """Each head has an equal part of the outputs, and reads and writes columns of its own."""

    heads: int = 0  # 0 for a matrix that spans all columns
    input_first: int = 0
    input_stride: int = 0
    output_first: int = 0
    output_stride: int = 0


@dataclass(frozen=True)
class Matrix:
    """Parts that are multiplied as one: activation((x @ parts + bias) * scale)."""

    parts: tuple[Part, ...]
    activation: Literal["", "swiglu", "gelu"] = ""  # for swiglu, the gate's outputs come first
    scale: float = 1.0
    by_head: ByHead = ByHead()  # noqa: RUF009 (a tuple)
    multiplied: bool = True  # or else its rows are only looked up

    @property
    def outputs(self) -> int:
        return sum(len(part.kept[0]) for part in self.parts)

    @property
    def inputs(self) -> int:
        return len(self.parts[0].kept[1])

    def read(self, weights: Weights) -> NDArray[Any]:
        tensor, found = cache(weights.tensor), []  # many parts may come from one
        for part in self.parts:
            values = tensor(part.name, *part.shape, index=part.index)
            if part.rows:
                values = values[list(chain(*part.rows))]
            values = values.T if part.transposed else values.reshape(len(values), -1)
            found.append(values[tuple(slice(own.start, own.stop) for own in part.kept)])
        return found[0] if len(found) == 1 else np.concatenate(found)

    def read_bias(self, weights: Weights) -> list[float]:
        parts = (part for part in self.parts if part.bias)
        biases = (weights.tensor(own.bias, own.whole_size[0])[own.kept[0]] for own in parts)
        return [value for bias in biases for value in bias.astype(np.float32).tolist()]


def _plain_name(name: str) -> str:
    """transformers loads a tensor with its base model's prefix or without."""
    return name.removeprefix("transformer.").removeprefix("model.").removesuffix(".weight")


class _HashedFile:
    """Gives only tensors that its digest covers, even if the file is being overwritten."""

    def __init__(self, path: Path, notes: Path) -> None:
        self._path, self._notes = path, notes
        try:
            self._stamp, self.digest = file_stamp(path), remembered_digest(path, notes)
        except OSError as error:
            raise unreadable(path, error) from None
        self._file = open_weight_file(path)
        self.tensors = self._file.tensors

    def read(self, key: str, rows: slice | None = None) -> NDArray[Any]:
        try:
            values = self._file.read(key, rows)
            if (stamp := file_stamp(self._path)) == self._stamp:
                return values
            if remembered_digest(self._path, self._notes) != self.digest:
                raise StartupError(f"{self._path} was overwritten while it was being loaded")
        except READ_ERRORS as error:
            raise unreadable(self._path, error) from None
        self._stamp = stamp
        return self.read(key, rows)


class Checkpoint:
    """A model's weight files. A tensor is read when it is asked for."""

    def __init__(self, paths: Iterable[Path], cache: Path, cache_bytes: int | None = None) -> None:
        self.cache: WeightCache | None = WeightCache(cache / "weights", cache_bytes)
        files = [_HashedFile(path, cache / "digests") for path in paths]
        self._homes = {_plain_name(key): (file, key) for file in files for key in file.tensors}
        self.identity = hashlib.sha256("".join(file.digest for file in files).encode()).hexdigest()

    def __contains__(self, name: str) -> bool:
        return _plain_name(name) in self._homes

    def other_than(self, names: Iterable[str]) -> list[str]:
        """Its other tensors, as the files name them."""
        known = set(map(_plain_name, names))
        return [key for name, (_, key) in self._homes.items() if name not in known]

    def _info(self, name: str) -> TensorInfo:
        if name not in self:
            raise StartupError(f"the checkpoint has no tensor {name}")
        file, key = self._homes[_plain_name(name)]
        if (stored := file.tensors[key].dtype) not in FLOAT_TYPES.values():
            raise StartupError(f"{name} is {stored}; kvrelay needs bfloat16, float16 or float32")
        return file.tensors[key]

    def _read(self, name: str, rows: slice | None = None) -> NDArray[Any]:
        file, key = self._homes[_plain_name(name)]
        return file.read(key, rows)

    def dtype(self, name: str) -> str:
        return self._info(name).dtype

    def tensor(self, name: str, *shape: int, index: int | None = None) -> NDArray[Any]:
        if (found := self._info(name).shape) != shape:
            raise StartupError(f"{name} has shape {found}, but config.json implies {shape}")
        return self._read(name) if index is None else self._read(name, slice(index, index + 1))[0]

    def are_equal(self, first: str, second: str) -> bool:
        """Of two matrices. They are read in parts, since each may take gigabytes."""
        if (shape := self._info(first).shape) != self._info(second).shape:
            return False
        for start in range(0, shape[0], _COMPARED_ROWS):
            rows = slice(start, min(start + _COMPARED_ROWS, shape[0]))
            one, other = (self._read(name, rows).astype(np.float32) for name in (first, second))
            if not np.array_equal(one, other):
                return False
        return True
