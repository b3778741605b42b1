"""The cores and memory that this process may use, container limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from common.machine.errors import StartupError
from common.machine.sizes import format_size, size_or_auto

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, under cgroups v1 and v2. Any may set a limit."""
    yield from (root, root / controller)
    for line in _read(_OWN_CGROUPS):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            folder = root / (controller if controllers else "")
            for part in Path(path).parts[1:]:
                folder /= part
                yield folder


def usable_cores(cgroups: Path = _CGROUPS) -> int:
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    for folder in _cgroup_folders(cgroups, "cpu"):
        limit = _read(folder / "cpu.max") or (
            _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
        )
        if len(limit) == 2 and limit[0].isdigit():
            cores = min(cores, math.ceil(int(limit[0]) / int(limit[1])))
    return cores


def available_memory(cgroups: Path = _CGROUPS) -> int:
    available: int = psutil.virtual_memory().available
    for folder in _cgroup_folders(cgroups, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _read(folder / "memory.stat")
            stats = dict(zip(words[::2], words[1::2], strict=False))
            # File pages give way to a new allocation, so they do not count as used.
            used = int(stats.get("anon", stats.get("total_rss", 0)))
            used += int(stats.get("total_shmem", stats.get("shmem", 0)))
            available = min(available, int(limit[0]) - used)
    return available


def memory_budget(setting: str, flag: str, *, reserved: int = 0, sharers: int = 1) -> int:
    """The bytes that a memory flag asks for, beside `reserved` bytes of weights.

    `auto` splits half of what is left among `sharers`. It stops at six times the weights' size
    (256 MiB at least), or at 2 GiB where there are no weights.
    """
    available = available_memory()
    left = available - reserved
    if left <= 0:
        raise StartupError(
            f"the model's weights need {format_size(reserved)} of memory, but only "
            f"{format_size(available)} is available; use a smaller model or a bigger machine"
        )
    if (size := size_or_auto(setting, flag)) is None:
        most = max(6 * reserved, 256 << 20) if reserved else 2 << 30
        return min(left // 2 // sharers, most)
    if size > left:
        raise StartupError(
            f"{flag} asks for {format_size(size)}, but only {format_size(left)} of memory is "
            "available; lower it"
        )
    return size
