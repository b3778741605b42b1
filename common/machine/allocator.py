"""Keeps page faults out of requests. In a virtual machine they can cost a tenth of a prefill."""

import ctypes
import platform
import time
from collections.abc import Iterable

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_COMMIT_SECONDS = 6.0


def commit_memory(touches: Iterable[object]) -> None:
    """Runs `touches`, each step of which faults in some memory, for at most a few seconds."""
    deadline = time.monotonic() + _COMMIT_SECONDS
    for _ in touches:
        if time.monotonic() > deadline:
            return


def keep_freed_memory() -> None:
    """Has glibc reuse large freed buffers, or each copy of a frame would fault in new pages."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def release_freed_memory() -> None:
    """Returns to the system what glibc has kept, after work that is not soon repeated."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
