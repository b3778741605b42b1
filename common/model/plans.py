"""Cuts a model's layers among workers of given memory, and reads such a plan back."""

import json
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path

from common.machine.errors import StartupError
from common.model.shards import Grid, check_columns, check_cuts, even_cuts
from common.model.spec import ModelSpec

PLAN_VERSION = 1


def cut_layers(layers: Sequence[int], capacities: Sequence[int]) -> tuple[int, ...]:
    """Returns each worker's first layer, followed by the number of layers.

    `layers` is each layer's cost and `capacities` is each worker's room, in the same unit. Every
    worker gets a layer. The cut chosen is the one that exceeds the capacities least, which is not
    at all if any cut fits. Among ties, it is the one whose loads are nearest to proportional.
    """
    before, count = [0, *accumulate(layers)], len(layers)
    # By the number of layers assigned so far, the best (excess, unevenness, cuts).
    best: dict[int, tuple[int, float, tuple[int, ...]]] = {0: (0, 0.0, (0,))}
    for worker, capacity in enumerate(capacities):
        earlier, best = best, {}
        for end in range(worker + 1, count + 1):
            loads = (
                (before[end] - before[at], partial) for at, partial in earlier.items() if at < end
            )
            best[end] = min(
                (
                    over + max(0, load - capacity),
                    uneven + load * load / max(capacity, 1),
                    (*cuts, end),
                )
                for load, (over, uneven, cuts) in loads
            )
    return best[count][2]


def _read_cuts(path: str, spec: ModelSpec) -> tuple[int, ...]:
    try:
        plan = json.loads(Path(path).read_bytes())
        if plan["version"] != PLAN_VERSION:
            raise StartupError(
                f"--plan {path} has version {plan['version']!r}; this kvrelay reads {PLAN_VERSION}"
            )
        stages = [(shard["first_layer"], shard["end_layer"]) for shard in plan["shards"]]
        cuts = (0, *(end for _, end in stages))
        in_order = all(type(end) is int and first < end for first, end in stages)
    except OSError as error:
        raise StartupError(f"cannot read --plan {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError):
        raise StartupError(f"--plan {path} is not what `kvrelay plan --json` prints") from None
    if not in_order or stages != list(pairwise(cuts)) or cuts[-1] != len(spec.layers):
        raise StartupError(
            f"--plan {path} does not cover this model's {len(spec.layers)} layers in order"
        )
    return cuts


def choose_grid(spec: ModelSpec, stages: int | None, columns: int, plan: str | None) -> Grid:
    check_columns(spec, columns)
    cuts = _read_cuts(plan, spec) if plan else even_cuts(spec, stages or 1)
    if stages not in (None, len(cuts) - 1):
        raise StartupError(
            f"--pipeline-parallel-size is {stages}, but --plan {plan} has {len(cuts) - 1} shards"
        )
    check_cuts(spec, cuts)
    return Grid(cuts, columns)
