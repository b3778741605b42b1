"""gpt-oss's stacked experts, shown as [expert][outputs][inputs] however they are stored.

As floats they have their inputs first. As MXFP4, each is two tensors: `_blocks` has 32 codes in
each 16 bytes, low half first, and `_scales` has an exponent for each block.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.machine.errors import StartupError
from common.model.quantization.formats import GROUP, Quantized
from common.model.quantization.ggml import E8M0_HALVED, FORMATS
from common.model.weight_files import TensorInfo
from common.model.weights import Checkpoint

_STACKS = (".experts.gate_up_proj", ".experts.down_proj")
_MXFP4 = FORMATS["MXFP4"]


def outputs_first(stored: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    tensors = dict(stored)
    for key, info in stored.items():
        if key.endswith(_STACKS) and len(info.shape) == 3:
            if info.format:
                raise StartupError(f"{key} is {info.format.name}; it must be MXFP4, or floats")
            tensors[key] = info._replace(shape=(info.shape[0], info.shape[2], info.shape[1]))
        elif (name := key.removesuffix("_blocks")) != key and name.endswith(_STACKS):
            del tensors[key]
            scales, (*rows, blocks, size) = tensors.pop(f"{name}_scales", None), info.shape
            if not scales or (scales.shape, 2 * size) != ((*rows, blocks), GROUP):
                raise StartupError(f"{key} and {name}_scales do not make an MXFP4 matrix")
            tensors[name] = TensorInfo("bfloat16", (*rows, blocks * GROUP), _MXFP4)
    return tensors


class OutputsFirst:
    def __init__(self, stored: Checkpoint) -> None:
        self._stored, self.tensors = stored, outputs_first(stored.tensors)

    def read(self, key: str, rows: slice | None) -> NDArray[Any] | Quantized:
        if not key.endswith(_STACKS):
            return self._stored.read(key, rows)
        if key in self._stored.tensors:
            return self._array(key, rows).swapaxes(1, 2)
        blocks, exponents = (self._array(f"{key}_{part}", rows) for part in ("blocks", "scales"))
        codes = np.stack([blocks & 15, blocks >> 4], -1).reshape(-1, self.tensors[key].shape[-1])
        return Quantized(_MXFP4, codes, E8M0_HALVED[exponents.reshape(len(codes), -1)])

    def _array(self, key: str, rows: slice | None) -> NDArray[Any]:
        values = self._stored.read(key, rows)
        assert not isinstance(values, Quantized)
        return values
