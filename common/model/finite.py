"""Shows a checkpoint whose reads fail if they find a NaN or an infinity."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.machine.errors import StartupError
from common.model.quantization.formats import Quantized
from common.model.weights import Checkpoint, plain_name

_INFINITY_BITS = {"bfloat16": 0x7F80, "float16": 0x7C00}


def _is_finite(values: NDArray[Any] | Quantized) -> bool:
    if isinstance(values, Quantized):
        return values.is_finite()
    if not (infinity := _INFINITY_BITS.get(values.dtype.name)):
        return bool(np.isfinite(values).all())
    # These two maxima, of the positive and of the negative values, are far faster than `isfinite`.
    positive, negative = (values.view(kind).max(initial=0) for kind in (np.int16, np.uint16))
    return bool(positive < infinity and negative < 0x8000 | infinity)


class FiniteTensors:
    def __init__(self, stored: Checkpoint, before_read: Callable[[], None]) -> None:
        self._stored, self._before_read, self.tensors = stored, before_read, stored.tensors

    def read(self, key: str, rows: slice | None) -> NDArray[Any] | Quantized:
        self._before_read()
        if not _is_finite(values := self._stored.read(key, rows)):
            raise StartupError(f"{key} has values that are not finite (NaN or infinity)")
        return values

    def check(self, names: Iterable[str]) -> None:
        wanted = set(map(plain_name, names))
        for key in self.tensors:
            if plain_name(key) in wanted:
                self.read(key, None)
