"""What runs at several rates say about goodput, and which rate to try next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

ATTAINMENT_PERCENT = 90
PRECISION = 1.05  # a search ends once its bounds are this close
MAX_SLOWDOWN = 16  # halving the rate doubles a run's length, so a search must stop halving

Trial = tuple[float, bool]  # a rate, and whether it passed


@dataclass(frozen=True)
class Goodput:
    """Bounds in requests a second. None means that no run gave that bound."""

    at_least: float | None
    below: float | None
    consistent: bool  # no rate failed at or under `at_least`

    def __str__(self) -> str:
        if self.at_least is None:
            return f"below {self.below:.3g} req/s (only a bound: no rate passed)"
        if self.below is None:
            text = f"at least {self.at_least:.3g} req/s (only a bound: no higher rate failed)"
        else:
            text = f"{self.at_least:.3g} req/s (failed at {self.below:.3g})"
        return text if self.consistent else f"{text}; unreliable, as a rate no higher also failed"


def allowed_misses(requests: int) -> int:
    return requests * (100 - ATTAINMENT_PERCENT) // 100


def goodput(trials: Sequence[Trial]) -> Goodput:
    best = max((rate for rate, passed in trials if passed), default=None)
    failed = [rate for rate, passed in trials if not passed]
    above = [rate for rate in failed if best is None or rate > best]
    return Goodput(best, min(above, default=None), consistent=len(above) == len(failed))


def next_rate(trials: Sequence[Trial]) -> float | None:
    """Double or halve until goodput is enclosed, then bisect. None when there is no more to try."""
    bounds = goodput(trials)
    low, high = bounds.at_least, bounds.below
    if high is None:
        return None if low is None else low * 2
    if low is None:
        return high / 2 if high / 2 >= trials[0][0] / MAX_SLOWDOWN else None
    return math.sqrt(low * high) if high / low > PRECISION else None
