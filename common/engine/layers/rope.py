"""Rotary tables whose bits do not depend on any machine's pow, sin or cos."""

import math
from decimal import Decimal
from functools import cache

import numpy as np
from numpy.typing import NDArray

from common.model.spec import (
    DividedScaling,
    LinearScaling,
    Llama3Scaling,
    LongScaling,
    QueryScaling,
    Rope,
    YarnScaling,
)

# The series makes dozens of passes over its values, so it takes only as many as stay in the cache.
_VALUES_AT_ONCE = 16_384


def _llama3(frequency: float, scaling: Llama3Scaling) -> float:
    """Slows the long wavelengths by `factor`, keeps the short ones, and blends between."""
    turns = scaling.original_max_position_embeddings * frequency / math.tau
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    kept = min(1.0, max(0.0, kept))
    return frequency * (kept + (1 - kept) / scaling.factor)


def _yarn(frequencies: list[float], theta: float, scaling: YarnScaling) -> list[float]:
    """Also slows the long wavelengths, but blends linearly in the dimension's number."""
    half = len(frequencies)

    def dimension_with(turns: float) -> float:
        wavelengths = Decimal(scaling.original_max_position_embeddings / (turns * math.tau))
        return half * float(wavelengths.ln() / Decimal(theta).ln())

    first, last = dimension_with(scaling.beta_fast), dimension_with(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * half - 1)
    slowed = (min(1.0, max(0.0, (at - first) / (last - first or 0.001))) for at in range(half))
    pairs = zip(frequencies, slowed, strict=True)
    return [frequency * (1 - share + share / scaling.factor) for frequency, share in pairs]


@cache
def _frequencies(rope: Rope, rope_dim: int) -> NDArray[np.float32]:
    # Rounded to float32 where transformers rounds, since models were trained on those angles.
    exponents = np.arange(0, rope_dim, 2, dtype=np.float32) / np.float32(rope_dim)
    powers = [float(Decimal(rope.theta) ** Decimal(exponent)) for exponent in exponents.tolist()]
    frequencies = np.reciprocal(np.array(powers, np.float32)).tolist()
    if isinstance(rope.scaling, YarnScaling):
        frequencies = _yarn(frequencies, rope.theta, rope.scaling)
    elif isinstance(rope.scaling, LinearScaling):
        kept = int(rope.scaling.share * rope_dim // 2)
        frequencies = [own / rope.scaling.factor for own in frequencies[:kept]]
        frequencies += [0.0] * (rope_dim // 2 - kept)
    elif isinstance(rope.scaling, DividedScaling | LongScaling):
        pairs = zip(frequencies, rope.scaling.divisors, strict=True)
        frequencies = [frequency / divisor for frequency, divisor in pairs]
    elif rope.scaling:
        frequencies = [_llama3(frequency, rope.scaling) for frequency in frequencies]
    return np.array(frequencies, np.float32)


def _taylor(square: NDArray[np.float64], last_power: int) -> NDArray[np.float64]:
    """cos(x) for an even `last_power`, and sin(x) / x for an odd one."""
    series = np.ones_like(square)
    for power in range(last_power, 1, -2):
        series = 1 - series * square / (power * (power - 1))
    return series


def rotations(rope: Rope, rope_dim: int, positions: NDArray[np.int_]) -> NDArray[np.float64]:
    """A row for each position: the cosines, then the sines.

    `positions` may have a second axis, with a position for each frequency.
    """
    by_frequency = positions if positions.ndim == 2 else positions[:, None]
    products = by_frequency.astype(np.float32) * _frequencies(rope, rope_dim)
    angles = products.astype(np.float64)
    angles -= np.rint(angles / math.tau) * math.tau
    square = angles * angles
    return np.hstack([_taylor(square, 22), angles * _taylor(square, 23)])


def rope_table(rope: Rope | None, rope_dim: int, positions: int) -> NDArray[np.float32]:
    """The rotations of the first `positions`. Without rope, each has one angle of zero."""
    if rope is None:
        return np.tile(np.array([1, 0], np.float32), (positions, 1))
    return rope_rows(rope, rope_dim, np.arange(positions))


def rope_rows(rope: Rope, rope_dim: int, positions: NDArray[np.int_]) -> NDArray[np.float32]:
    """The rotations of these positions, as the ops take them."""
    scaling = rope.scaling
    gain = scaling.attention_factor if isinstance(scaling, YarnScaling | LongScaling) else 1.0
    table = np.empty((len(positions), rope_dim), np.float32)
    rows = max(1, _VALUES_AT_ONCE // rope_dim)
    for first in range(0, len(positions), rows):
        part = slice(first, first + rows)
        table[part] = gain * rotations(rope, rope_dim, positions[part])
    return table


def query_scales(scaling: QueryScaling, positions: int) -> NDArray[np.float32]:
    """One row, with each position's factor."""
    periods = range(1, positions // scaling.period + 2)
    factors = np.array([1 + scaling.beta * float(Decimal(own).ln()) for own in periods], np.float32)
    return factors.repeat(scaling.period)[None, :positions]
