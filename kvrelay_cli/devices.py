"""Which back end, and which GPU, each worker process on this machine gets."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

from common.cluster.settings import Backend, EngineSettings
from common.engine.ops import has_native_ops
from common.machine.errors import StartupError
from common.machine.gpus import VISIBLE_VARIABLE, gpus_for

log = logging.getLogger(__name__)


class Assignment(NamedTuple):
    engine: EngineSettings
    environment: dict[str, str]


def assign_devices(
    engine: EngineSettings,
    backends: Mapping[str, Backend | None],
    processes: Sequence[tuple[str, int]],
    find: Callable[[str], Sequence[str]] = gpus_for,
) -> list[Assignment]:
    """An assignment for each (role, rank) of `processes`. `backends` has each role's override."""
    asked = {role: backends[role] or engine.backend for role, _ in processes}
    found = {
        backend: () if engine.cuda_on_cpu else find(backend) for backend in set(asked.values())
    }
    chosen = {role: "cuda" if found[backend] else backend for role, backend in asked.items()}
    on_cpu = "native" if has_native_ops() else "torch"
    ops = {role: backend.replace("auto", on_cpu) for role, backend in chosen.items()}
    kinds = set(ops.values())
    can_agree = kinds == {"cuda", "native"}
    agree = len(kinds) == 1 or (can_agree and engine.gpu_numerics == "cpu")
    if not (agree or engine.mixed_numerics):
        raise StartupError(
            f"prefill on {ops['prefill']} ops cannot feed decode on {ops['decode']} ops, since "
            f"their bits differ; pass {'--gpu-numerics cpu, or ' * can_agree}--mixed-numerics, "
            "whose replies are not reproducible"
        )
    gpus = max(found.values(), key=len)
    ranks = max((rank + 1 for role, rank in processes if found[asked[role]]), default=0)
    if ranks > len(gpus):
        raise StartupError(
            f"a worker of {ranks} processes needs a GPU for each, and there are {len(gpus)}"
        )
    next_gpus = cycle(gpus)
    assigned = [next(next_gpus) if found[asked[role]] else None for role, _ in processes]
    sharers, assignments = Counter(assigned), []
    for (role, _), gpu in zip(processes, assigned, strict=True):
        if gpu is None:
            assignments.append(Assignment(replace(engine, backend=asked[role]), {}))
            continue
        share = engine.gpu_memory_utilization / sharers[gpu]
        on_gpu = replace(engine, backend="cuda", gpu_memory_utilization=share)
        assignments.append(Assignment(on_gpu, {VISIBLE_VARIABLE: gpu}))
        log.info("%s gets %.0f%% of GPU %s", role, 100 * share, gpu)
    return assignments
