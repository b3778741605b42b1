"""A checkpoint in transformers' layout, in which several tensors may hold one quantised matrix."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from common.model.files import ModelFiles
from common.model.quantization.formats import Quantized
from common.model.safetensors.companions import Tensors, find_matrices, joined_tensors
from common.model.safetensors.configs import read_schemes
from common.model.safetensors.layouts import MatrixReader
from common.model.safetensors.schemes import Schemes
from common.model.weight_files import TensorInfo
from common.model.weights import Checkpoint


class _Joined:
    """Shows each quantised matrix as one tensor, whichever files its parts are in."""

    def __init__(self, stored: Checkpoint, schemes: Schemes) -> None:
        self._stored, self.matrices = stored, find_matrices(schemes, stored.tensors)
        self.tensors = joined_tensors(self.matrices, stored.tensors)

    def read(self, key: str, rows: slice | None) -> NDArray[Any] | Quantized:
        if key in self.matrices:
            return MatrixReader(self._stored, self.matrices[key]).read(rows)
        return self._stored.read(key, rows)

    def read_columns(self, key: str, columns: slice) -> NDArray[Any]:
        return self._stored.read_columns(key, columns)


def logical_tensors(files: ModelFiles, headers: Tensors) -> dict[str, TensorInfo]:
    """The tensors that `open_checkpoint` would show, given the headers of all the weight files."""
    schemes = read_schemes(files)
    return joined_tensors(find_matrices(schemes, headers), headers) if schemes else dict(headers)


def open_checkpoint(files: ModelFiles, cache: Path, cache_bytes: int | None = None) -> Checkpoint:
    """Opens a folder's weight files, quantised or not."""
    schemes = read_schemes(files)
    stored = Checkpoint(files.weight_files(), cache, cache_bytes)
    if schemes is None:
        return stored
    joined = _Joined(stored, schemes)
    recipe = sorted((name, *matrix.scheme) for name, matrix in joined.matrices.items())
    return stored.seen_through(joined, recipe)
