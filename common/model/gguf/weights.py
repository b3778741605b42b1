"""Reads a GGUF model's tensors, under the names that its spec has for them."""

import math
from dataclasses import replace
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from common.machine.errors import StartupError
from common.model.gguf.model import GgufModel
from common.model.gguf.views import View
from common.model.quantization.formats import Quantized
from common.model.quantization.ggml import FORMATS, unpack
from common.model.spec import ModelSpec
from common.model.weight_files import FLOAT_TYPES, TensorInfo


def _splits_blocks(view: View) -> bool:
    """Whether putting its columns in order would part weights that share a scale."""
    block, _ = GGML_QUANT_SIZES[GGMLQuantizationType[view.tensor.type_name]]
    return any(len(run) % block for run in view.columns)


def _info(view: View) -> TensorInfo:
    kind, shape = view.tensor.type_name, view.shape
    form = FORMATS.get(kind) if len(shape) == 2 else None
    if form and _splits_blocks(view):
        form = replace(form, reordered=True)  # so the kernels reorder the inputs instead
    return TensorInfo("float32" if view.is_rate else FLOAT_TYPES.get(kind, "float32"), shape, form)


def describe(model: GgufModel) -> tuple[ModelSpec, dict[str, TensorInfo]]:
    """The spec that a worker would run, and every tensor that it reads, from the headers alone."""
    return model.spec, {name: _info(view) for name, view in model.views.items()}


def _stored_rows(view: View, start: int, stop: int) -> NDArray[np.uint8]:
    """The bytes of these entries of the first axis, in transformers' order."""
    tensor = view.tensor
    size = tensor.bytes_of(math.prod(tensor.shape[1:]))
    rows, done = np.empty((stop - start, size), np.uint8), 0
    for run in view.rows or (range(tensor.shape[0]),):
        if wanted := run[max(start - done, 0) : max(stop - done, 0)]:
            first, count = wanted[0], wanted[-1] + 1 - wanted[0]
            data = tensor.source.read(tensor.offset + first * size, count * size)
            stored = np.frombuffer(data, np.uint8).reshape(count, size)
            rows[max(done - start, 0) :][: len(wanted)] = stored[:: run.step]
        done += len(run)
    if not view.columns or _splits_blocks(view):
        return rows
    ends = (map(tensor.bytes_of, (run.start, run.stop)) for run in view.columns)
    return np.concatenate([rows[:, first:end] for first, end in ends], axis=1)


def _damaged(view: View, problem: str) -> StartupError:
    return StartupError(f"{view.tensor.source.name} is damaged: {problem}; fetch it again")


def _log_rates(view: View, key: str, stored: NDArray[Any]) -> NDArray[np.float32]:
    rates = (-stored.astype(np.float32)).tolist()
    if not all(0 < rate < math.inf for rate in rates):
        raise _damaged(view, f"the ssm_a for {key} has values that are not negative numbers")
    # Decimal's logarithm is the same on every machine, whereas numpy's depends on the processor.
    return np.array([float(Decimal(rate).ln()) for rate in rates], np.float32)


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
            stored = data.view(FLOAT_TYPES[view.tensor.type_name]).reshape(-1, *info.shape[1:])
            return _log_rates(view, key, stored) if view.is_rate else stored
        if not (matrix := unpack(view.tensor.type_name, data)).is_finite():
            raise _damaged(view, f"{key} has values that are not finite")
        if not info.format.reordered:
            return matrix
        order = np.argsort(list(chain(*view.columns))).astype(np.int32)
        return replace(matrix, format=info.format, order=order)
