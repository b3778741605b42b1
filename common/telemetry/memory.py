"""How much memory this process has, on the host and on its GPU."""

import resource
import sys
from collections.abc import Iterator

import psutil

from common.machine.limits import available_memory
from kvrelay.v1.cluster_pb2 import MemoryUse

_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


def memory_uses() -> Iterator[MemoryUse]:
    resident = psutil.Process().memory_info().rss
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT
    yield MemoryUse(
        device="cpu",
        allocated_bytes=resident,
        free_bytes=max(0, available_memory()),
        peak_bytes=max(peak, resident),
    )
    # Measuring must not import torch or start CUDA. Another thread may have half imported torch.
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda and cuda.is_initialized():
        for index in range(cuda.device_count()):
            if gpu_peak := cuda.max_memory_allocated(index):
                yield MemoryUse(
                    device=f"cuda:{index}",
                    allocated_bytes=cuda.memory_allocated(index),
                    free_bytes=cuda.mem_get_info(index)[0],
                    peak_bytes=gpu_peak,
                )
