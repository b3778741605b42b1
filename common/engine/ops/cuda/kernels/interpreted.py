"""What Triton's interpreter does in place of a card's FMAs, since its own `tl.fma` rounds twice."""

from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime.interpreter import TensorHandle

Floats = NDArray[np.float32]


def _values(x: Any) -> Floats:
    x = x.value if isinstance(x, tl.constexpr) else x
    return np.asarray(x.handle.data if isinstance(x, tl.tensor) else x, np.float32)


def _tensor(values: Floats, *operands: Any) -> tl.tensor:
    is_block = any(isinstance(own, tl.tensor) and own.type.is_block() for own in operands)
    kind = tl.block_type(tl.float32, list(values.shape)) if is_block else tl.float32
    return tl.tensor(TensorHandle(values, tl.float32), kind)


def _fused(a: Floats, b: Floats, c: Floats) -> Floats:
    """The product is exact in float64. The sum is rounded to odd, so it can be rounded again."""
    product = a.astype(np.float64) * b
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    is_even_and_inexact = (total.view(np.int64) & 1 == 0) & (abs(error) > 0)
    odd = np.where(is_even_and_inexact, np.nextafter(total, error * np.inf), total)
    return np.asarray(odd, np.float32)


def fma(a: Any, b: Any, c: Any) -> tl.tensor:
    return _tensor(_fused(_values(a), _values(b), _values(c)), a, b, c)


def fma_chain(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    a, b, sums = map(_values, (left, right, total))
    # A product of two bfloat16 values is exact in float32, so it need not be fused.
    are_short = not any((own.view(np.uint32) & 0xFFFF).any() for own in (a, b))
    for column, row in zip(a.T[:, :, None], b, strict=True):
        sums = column * row + sums if are_short else _fused(column, row, sums)
    return _tensor(sums, total)
