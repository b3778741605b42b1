"""Reads a GGUF model's tensors, under the names that its spec has for them."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.machine.errors import StartupError
from common.model.gguf.layout import View
from common.model.gguf.model import GgufModel
from common.model.quantization.formats import Quantized
from common.model.quantization.ggml import FORMATS, unpack
from common.model.spec import ModelSpec
from common.model.weight_files import FLOAT_TYPES, TensorInfo


def _info(view: View) -> TensorInfo:
    kind, shape = view.tensor.type_name, view.tensor.shape
    form = FORMATS.get(kind) if len(shape) == 2 else None
    return TensorInfo(FLOAT_TYPES.get(kind, "float32"), shape, form)


def describe(model: GgufModel) -> tuple[ModelSpec, dict[str, TensorInfo]]:
    """The spec that a worker would run, and every tensor that it reads, from the headers alone."""
    return model.spec, {name: _info(view) for name, view in model.views.items()}


def _stored_rows(view: View, start: int, stop: int) -> NDArray[np.uint8]:
    """The bytes of these entries of the first axis, in transformers' order."""
    tensor, head = view.tensor, view.paired_head or 1
    first, end = start - start % head, stop + -stop % head
    row_bytes = tensor.bytes_of(math.prod(tensor.shape[1:]))
    data = tensor.source.read(tensor.offset + first * row_bytes, (end - first) * row_bytes)
    rows = np.frombuffer(data, np.uint8).reshape(-1, row_bytes)
    if view.paired_head:
        rows = rows.reshape(-1, head // 2, 2, row_bytes).swapaxes(1, 2).reshape(-1, row_bytes)
    return rows[start - first : stop - first].copy()  # torch wants arrays that it could write


class GgufFile:
    """One of a model's files, as a WeightFile."""

    def __init__(self, model: GgufModel, path: Path) -> None:
        views = model.views.items()
        self._views = {key: view for key, view in views if view.tensor.source.name == str(path)}
        self.tensors = {key: _info(view) for key, view in self._views.items()}

    def read(self, key: str, rows: slice | None) -> NDArray[Any] | Quantized:
        view, info = self._views[key], self.tensors[key]
        start, stop, _ = (rows or slice(None)).indices(info.shape[0])
        data = _stored_rows(view, start, stop)
        if not info.format:
            return data.view(info.dtype).reshape(-1, *info.shape[1:])
        if not (matrix := unpack(view.tensor.type_name, data)).is_finite():
            raise StartupError(
                f"{view.tensor.source.name} is damaged: {key} has values that are not finite; "
                "fetch it again"
            )
        return matrix
