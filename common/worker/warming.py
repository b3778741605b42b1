"""A worker's first steps. They use pages directly, so that nothing is cached or stored."""

import time
from collections.abc import Sequence
from dataclasses import replace

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import SamplingParams
from common.engine.runner.decoder import Decoder
from common.kv.blocks import BLOCK_TOKENS, blocks_covering
from common.machine.step_time import Work

_TRIES = 5
_ROWS = 6
_CONTEXT = 2048
# Steps that tell a step's costs apart: sequences, context, and tokens in each. The first four give
# the times of a batch and of a long prompt. One token on a long context cannot tell attention from
# reading the KV.
_TRIALS = (
    *((1, 0, 1), (8, 0, 1), (1, 0, 16), (1, _CONTEXT, 32)),
    *((1, _CONTEXT, 1), (1, 0, 64), (1, 0, 256)),
)
# No trial begins after this. A slow worker learns the rest from its first requests.
_TRIAL_SECONDS = 0.6


def _step_seconds(decoder: Decoder, chunks: Sequence[ScheduledChunk]) -> float:
    if counts := decoder.capacity.tail_pages:  # a window's pages are fewer, so they are used again
        chunks = [replace(own, window_pages=[at % counts[0] for at in own.pages]) for own in chunks]
    began = time.perf_counter()
    decoder.queue(chunks)
    decoder.sample([SamplingParams()] * sum(chunk.logits for chunk in chunks))
    return time.perf_counter() - began


def time_first_steps(decoder: Decoder, pages: int) -> list[tuple[Work, float]]:
    """Warms the decoder up, and times steps of several shapes."""
    capacity, timed = decoder.capacity, list[tuple[Work, float]]()
    # This step reads all the pages that the trials will, so that no trial times page faults.
    reach = min(_CONTEXT + 32, capacity.context, pages * BLOCK_TOKENS)
    _step_seconds(decoder, [ScheduledChunk([0], reach - 1, list(range(blocks_covering(reach))), 1)])
    for sequences, context, count in _TRIALS:
        start = max(0, min(context, capacity.context - count))
        blocks = blocks_covering(start + count)
        fits = sequences <= capacity.sequences and sequences * count <= capacity.step_tokens
        if fits and count <= capacity.context and blocks <= pages:
            tokens = [at % decoder.spec.vocab_size for at in range(count)]  # to spread over experts
            chunks = [ScheduledChunk(tokens, start, list(range(blocks)), 1)] * sequences
            work = Work.of([(start, count)] * sequences, sequences)
            timed.append((work, _step_seconds(decoder, chunks)))
        if sum(seconds for _, seconds in timed) > _TRIAL_SECONDS:
            break
    decoder.ops.rest()
    return timed


def measure_row_cost(decoder: Decoder, most_rows: int) -> float:
    """What one more row adds to a step of one, as a share of it, within the bounds of sense."""
    rows = min(_ROWS, most_rows)
    steps = [[ScheduledChunk(list(range(count)), 0, [0], count)] for count in (1, rows)]
    tries = [[_step_seconds(decoder, step) for step in steps] for _ in range(_TRIES)]
    decoder.ops.rest()
    one, several = map(min, zip(*tries, strict=True))
    return min(max((several / one - 1) / max(rows - 1, 1), 0.08), 0.4)
