"""The trials of the kernels that carry a state from token to token."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from common.engine.core.cache_groups import history_floats, state_floats
from common.engine.gpu.trial import NOISE, ROWS, Trial
from common.engine.ops.interface import Batch, Floats, Ops, Pages, RecurrenceShape, Rows
from common.kv.layout import StateLayout
from common.model.spec import GatedDeltaSpec, Mamba2Spec, ModelSpec, RecurrenceSpec, RecurrentSpec

_PAGES = 4  # the last is another sequence's
_TOLERANCE = 1e-3

# It is given a step's inputs, the states, the legs and the count of rows, and returns the results.
Kernel = Callable[[Rows, Pages, Batch, int], Floats]


def _through_steps(
    spec: RecurrentSpec, inputs: Floats, kernel: Kernel, ops: Ops, steps: Sequence[range]
) -> Floats:
    """From page to page, which begin as NaN, with a snapshot inside each long step."""
    states = ops.pages(layout := StateLayout(1, state_floats(spec)), _PAGES)
    states.write([0] * _PAGES, list(range(_PAGES)), b"\xff" * (_PAGES * layout.piece_bytes))
    company, page, results = int(len(steps) > 1), -1, []
    for step in steps:
        counts = [17, len(step) - 17] if company and len(step) > 17 else [len(step)]
        legs = []
        for row, count in zip(accumulate(counts, initial=company), counts, strict=False):
            target = page if count == 2 else (page + 1) % (_PAGES - 1)
            legs.append((row, count, page, page := target))
        batch = ops.state_batch([[(0, 1, -1, _PAGES - 1)]] * company + [legs])
        rows = [0] * company + list(step)
        results.append(kernel(ops.constant(inputs[rows]), states, batch, len(rows))[company:])
    return np.concatenate(results)


def _convolution(spec: RecurrentSpec, ops: Ops, steps: Sequence[range]) -> Floats:
    weights = ops.constant(NOISE.tensor("taps", spec.taps + 1, spec.channels))

    def convolve(x: Rows, states: Pages, legs: Batch, rows: int) -> Floats:
        ops.convolve(x, 16, weights, isinstance(spec, RecurrenceSpec), states, 0, legs)
        return ops.to_numpy(x, rows)

    return _through_steps(spec, NOISE.tensor("x", ROWS, 32 + spec.channels), convolve, ops, steps)


def _recurrence(spec: GatedDeltaSpec | Mamba2Spec, ops: Ops, steps: Sequence[range]) -> Floats:
    keys, heads = spec.key_heads * spec.key_dim, spec.heads
    *firsts, strengths, width = accumulate((keys, keys, spec.width, heads, heads), initial=0)
    strengths = strengths if isinstance(spec, GatedDeltaSpec) else -1
    sizes = heads, spec.key_heads, spec.key_dim, spec.value_dim
    shape = RecurrenceShape(*sizes, *firsts, strengths, history_floats(spec))  # type: ignore[call-arg]
    inputs = NOISE.tensor("x", ROWS, width).copy()
    inputs[:, : 2 * keys] /= np.sqrt(spec.key_dim) * inputs.std()  # as the delta rule needs
    # Slow decays, so that a wrong state shows many rows later.
    constants = ops.constant(
        NOISE.tensor("heads", 3, heads) - np.array([[3], [0], [0]], np.float32)
    )

    def recur(x: Rows, states: Pages, legs: Batch, rows: int) -> Floats:
        ops.recur(x, shape, constants, states, 0, legs, out := ops.rows(rows, spec.width))
        return ops.to_numpy(out, rows)

    return _through_steps(spec, inputs, recur, ops, steps)


def recurrent_trials(spec: ModelSpec) -> Iterator[Trial]:
    for mixer in spec.mixers:
        if isinstance(mixer, RecurrentSpec):
            yield Trial("convolution", partial(_convolution, mixer), tolerance=_TOLERANCE)
        if isinstance(mixer, GatedDeltaSpec | Mamba2Spec):
            yield Trial("recurrence", partial(_recurrence, mixer), tolerance=_TOLERANCE)
