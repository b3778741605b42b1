"""A worker's first steps. They use pages directly, so that nothing is cached or stored."""

import logging
import time
from dataclasses import replace
from functools import partial

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import SamplingParams
from common.engine.core.sequence import Sequence
from common.engine.goals import Fill
from common.engine.runner.decoder import Decoder
from common.engine.speculation.costs import FEW_ROWS, Costs
from common.engine.speculation.drafter import Drafter
from common.engine.speculation.network import Network, NetworkDrafter
from common.kv.blocks import BLOCK_TOKENS, blocks_covering
from common.machine.step_time import Work

log = logging.getLogger(__name__)

_TRIES = 5
# The bounds of sense for what is measured: a row and a guess as shares of the model's step, and a
# further token as a share of a guess.
_ROW_COSTS, _GUESS_COSTS, _READ_COSTS = (0.08, 0.4), (0.02, 0.4), (0.01, 0.4)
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


def _step_seconds(decoder: Decoder, chunks: list[ScheduledChunk]) -> float:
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


def _network_seconds(network: Network, tokens: int) -> float:
    chunk = ScheduledChunk([0] * tokens, 0, [0], 1)
    reply = Sequence([0], b"", Fill(), pages=[0, 0])
    began = time.perf_counter()
    network.predict([(reply, chunk)], [SamplingParams(top_logprobs=0)], guessed=False)
    return time.perf_counter() - began


def _within(value: float, bounds: tuple[float, float]) -> float:
    return min(max(value, bounds[0]), bounds[1])


def measure_costs(decoder: Decoder, drafter: Drafter) -> Costs:
    """The trials take turns, so that a slow moment does not fall on all the tries of one."""
    most = min(BLOCK_TOKENS, decoder.capacity.step_tokens, decoder.capacity.context)
    few = min(FEW_ROWS, most)
    steps = ([ScheduledChunk(list(range(rows)), 0, [0], rows)] for rows in (1, few, most))
    trials = [partial(_step_seconds, decoder, step) for step in steps]
    if isinstance(drafter, NetworkDrafter):
        read = min(most, drafter.network.capacity.context)
        trials += (partial(_network_seconds, drafter.network, tokens) for tokens in (1, read))
    tries = [[trial() for trial in trials] for _ in range(_TRIES)]
    decoder.ops.rest()
    one, *others = map(min, zip(*tries, strict=True))
    of_few, of_most, *drafting = (seconds / one for seconds in others)
    early = _within((of_few - 1) / max(few - 1, 1), _ROW_COSTS)
    costs = Costs(early, _within((of_most - of_few) / max(most - few, 1), (early, _ROW_COSTS[1])))
    if not drafting:
        return costs
    guess, reading = drafting
    log.log(
        logging.WARNING if guess > _GUESS_COSTS[1] else logging.INFO,
        "a guess takes %.0f%% of the time of the model's step%s",
        100 * guess,
        "; so slow a drafter may slow replies down" if guess > _GUESS_COSTS[1] else "",
    )
    guess, per_token = _within(guess, _GUESS_COSTS), (reading / guess - 1) / max(read - 1, 1)
    return replace(costs, guess=guess, read=guess * _within(per_token, _READ_COSTS))
