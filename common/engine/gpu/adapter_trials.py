"""A trial of LoRA's kernels, on rows of two adapters and of none."""

import ml_dtypes

from common.engine.gpu.trial import NOISE, Trial, by_step, noise_rows
from common.engine.ops.interface import AdapterRun, Floats, Ops, Term

_INPUTS, _OUTPUTS = 1152, 288
# Runs of rows, each with the rank of its adapter.
_RUNS = ((16, range(1, 5)), (64, range(5, 9)), (16, range(9, 20)), (64, range(23, 139)))


def _term(rank: int) -> Term:
    down, up = NOISE.tensor("down", rank, _INPUTS), NOISE.tensor("up", _OUTPUTS, rank)
    return Term(down.astype(ml_dtypes.bfloat16), up.astype(ml_dtypes.bfloat16), is_gated=False)


def _terms(ops: Ops, step: range) -> Floats:
    x, out = ops.operand(len(step), _INPUTS), noise_rows(ops, "residual", step, _OUTPUTS)
    ops.to_operand(noise_rows(ops, "x", step, _INPUTS), x, len(step))
    adapters = {rank: ops.adapter([None, _term(rank)]) for rank in dict(_RUNS)}
    runs = [
        AdapterRun(adapters[rank], range(rows[0], rows[-1] + 1))
        for rank, owned in _RUNS
        if (rows := [row - step.start for row in owned if row in step])
    ]
    if runs:
        batch = ops.adapter_batch(runs)
        for site in (0, 1):
            ops.add_terms(x, batch, site, out)
    return ops.to_numpy(out, len(step))


ADAPTERS = Trial("adapters", by_step(_terms))
