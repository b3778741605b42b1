"""A worker's first steps. They use page 0 directly, so that nothing is cached or stored."""

import time

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import SamplingParams
from common.engine.runner.decoder import Decoder

_TRIES = 5
_ROWS = 6


def _step_seconds(decoder: Decoder, rows: int) -> float:
    began = time.perf_counter()
    decoder.queue([ScheduledChunk(list(range(rows)), 0, [0], rows)])
    decoder.sample([SamplingParams()] * rows)
    return time.perf_counter() - began


def warm_up(decoder: Decoder) -> None:
    _step_seconds(decoder, 1)
    decoder.ops.rest()


def measure_row_cost(decoder: Decoder, most_rows: int) -> float:
    """What one more row adds to a step of one, as a share of it, within the bounds of sense."""
    rows = min(_ROWS, most_rows)
    tries = [[_step_seconds(decoder, count) for count in (1, rows)] for _ in range(_TRIES)]
    decoder.ops.rest()
    one, several = map(min, zip(*tries, strict=True))
    return min(max((several / one - 1) / max(rows - 1, 1), 0.08), 0.4)
