"""A thread for long work that replies must not feel."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

# Only a little lower, or it would never finish beside engines that keep every core busy.
_NICENESS = 2


def _lower_priority() -> None:
    if sys.platform == "linux":  # elsewhere, the whole process would be lowered
        with suppress(OSError):
            thread = threading.get_native_id()
            os.setpriority(
                os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + _NICENESS
            )


def background_thread(name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, name, _lower_priority)
