"""The GPUs that this process may use. Without NVIDIA's driver, torch is not even imported."""

import ctypes
import logging
import os
from typing import NamedTuple

from common.machine.errors import StartupError

log = logging.getLogger(__name__)

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
_OLDEST = (8, 0)  # Ampere, the first with bfloat16


class Gpus(NamedTuple):
    names: tuple[str, ...] = ()  # each as CUDA_VISIBLE_DEVICES takes it
    problem: str = ""  # why there are none
    is_expected: bool = False  # the machine has a driver, and nobody has hidden its GPUs


def gpus_for(backend: str) -> tuple[str, ...]:
    """The GPUs that this --backend runs on; none if it runs on the CPU."""
    gpus = _find_gpus() if backend in ("auto", "cuda") else Gpus()
    if backend == "cuda" and not gpus.names:
        raise StartupError(f"--backend cuda: {gpus.problem}")
    if gpus.is_expected:
        log.warning("running on the CPU, since %s", gpus.problem)
    return gpus.names


def _find_gpus() -> Gpus:
    visible = os.environ.get(VISIBLE_VARIABLE)
    if visible is not None and visible.strip() in ("", "-1"):
        return Gpus(problem=f"{VISIBLE_VARIABLE} hides every GPU")
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Gpus(problem="this machine has no NVIDIA driver")
    import torch

    if torch.version.cuda is None:
        return Gpus((), f"torch {torch.__version__} was built without CUDA", True)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return usable_gpus([torch.cuda.get_device_capability(index) for index in range(count)], visible)


def usable_gpus(capabilities: list[tuple[int, int]], visible: str | None) -> Gpus:
    """Those that are new enough. None if the first is too old, since a worker takes the first."""
    if not capabilities:
        return Gpus((), "torch finds no GPU", True)
    if capabilities[0] < _OLDEST:
        problem = "the first GPU has compute capability {}.{}, and kvrelay needs {}.{}"
        return Gpus((), problem.format(*capabilities[0], *_OLDEST), True)
    names = visible.split(",") if visible else map(str, range(len(capabilities)))
    pairs = zip(names, capabilities, strict=False)
    return Gpus(tuple(name.strip() for name, capability in pairs if capability >= _OLDEST))
