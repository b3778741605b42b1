"""What the kernels do with bfloat16, on a card and in Triton's interpreter.

The interpreter keeps a bfloat16 as a 16-bit integer, computes on that integer, and truncates when
it converts. So these functions are the only ones that touch the type.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    if INTERPRETED and values.dtype == tl.bfloat16:
        bits = values.to(tl.int16, bitcast=True).to(tl.int32)
        return (bits << 16).to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts float32 to `dtype`, rounding to the nearest value, with ties to even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = values.to(tl.int32, bitcast=True)
        rounded = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(dtype)


@triton.jit
def store(places: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(places, narrow(values, places.dtype.element_ty), mask)


@triton.jit
def new_total(rows: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    """A zeroed accumulator for `dot`.

    In the interpreter it is float64. numpy's order of summation depends on the tile's shape, and
    the extra precision keeps that order from showing in the float32 result.
    """
    return tl.zeros((rows, columns), tl.float64 if INTERPRETED else tl.float32)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        left, right = widen(left).to(tl.float64), widen(right).to(tl.float64)
        return tl.dot(left, right, total.to(tl.float64), out_dtype=tl.float64).to(total.dtype)
    else:
        return tl.dot(left, right, total)
