"""exp, the activations and sums, with the bits that they have in csrc/arithmetic.h.

They use only operations that IEEE 754 defines exactly. Triton's `/`, `sqrt` and `exp` are not
among those.
"""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.arithmetic import INTERPRETED, narrow, widen

LANES = tl.constexpr(16)  # of the native ops' vectors
LOG2_E = tl.constexpr(1.44269504)
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding this rounds to an integer
# Smaller inputs of a product become zero, so that no product or sum is subnormal.
LEAST_BFLOAT16, LEAST_FLOAT32 = tl.constexpr(2.0**-56), tl.constexpr(2.0**-40)

if INTERPRETED:
    from common.engine.ops.cuda.kernels.interpreted import fma as fma
    from common.engine.ops.cuda.kernels.interpreted import fma_chain as fma_chain
else:

    @triton.jit
    def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
        return tl.fma(a, b, c)

    @triton.jit
    def fma_chain(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
        """Adds a float32 matrix product to `total`: one FMA for each input, in rising order."""
        return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def at_least(low: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Unlike `tl.maximum`, this keeps a NaN."""
    return tl.where(x < low, low, x)


@triton.jit
def at_most(high: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(x > high, high, x)


@triton.jit
def zero_below(least: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < least, 0.0, x)


@triton.jit
def rounded_for(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The float32 value that `x` has as a product's input of this type."""
    if dtype == tl.bfloat16:
        return zero_below(LEAST_BFLOAT16, widen(narrow(x, dtype)))
    else:
        return zero_below(LEAST_FLOAT32, x)


@triton.jit
def store_operand(places: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    dtype: tl.constexpr = places.dtype.element_ty
    tl.store(places, narrow(rounded_for(values, dtype), dtype), mask)


@triton.jit
def sum_lanes(lanes: tl.tensor) -> tl.tensor:
    """Sums each row of 16 to a column, by adding its second half to its first again and again."""
    for halvings in tl.static_range(1, 5):
        lanes = tl.sum(tl.reshape(lanes, (lanes.shape[0], 2, LANES >> halvings)), 1)
    return lanes


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    x = at_most(87.0, at_least(-86.0, x))
    shifted = fma(x, LOG2_E, ROUNDER)
    whole = shifted - ROUNDER
    r = fma(whole, -1.42860677e-6, fma(whole, -0.693145752, x))
    series = fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0)
    return series * from_bits((as_bits(shifted) + 127) << 23)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, 1.0 + exp(-x))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(x, 1.0 + exp(-x))


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(x, 1.0 + exp(x * fma(x * x, -0.0713548163, -1.59576912)))


@triton.jit
def gelu_erf(x: tl.tensor) -> tl.tensor:
    size = at_most(8.0, tl.abs(x))
    t = tl.div_rn(1.0, fma(size, 0.2316419, 1.0))
    series = fma(fma(t, 1.330274429, -1.821255978), t, 1.781477937)
    series = fma(fma(series, t, -0.356563782), t, 0.319381530)
    density = exp(size * size * -0.5) * 0.398942280
    return at_least(0.0, x) - size * (density * (series * t))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = exp(at_least(-30.0, -tl.abs(x)))
    s = tl.div_rn(small, small + 2.0)
    square = s * s
    series = fma(fma(fma(square, 2 / 15, 2 / 13), square, 2 / 11), square, 2 / 9)
    series = fma(fma(fma(fma(series, square, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2.0)
    return fma(series, s, at_least(0.0, x))


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """An activation that has no gate, or none."""
    if ACTIVATION == "gelu":
        x = gelu(x)
    elif ACTIVATION == "gelu_erf":
        x = gelu_erf(x)
    elif ACTIVATION == "relu2":
        x = at_least(0.0, x) * at_least(0.0, x)
    return x


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, slope: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """Only the clamped SwiGLU has a `slope` and a `limit`."""
    if ACTIVATION == "swiglu":
        return silu(gate) * up
    elif ACTIVATION == "geglu":
        return gelu(gate) * up
    else:
        capped = at_most(limit, gate)
        return capped * sigmoid(capped * slope) * (at_most(limit, at_least(-limit, up)) + 1.0)
