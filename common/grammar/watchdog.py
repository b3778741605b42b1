"""Ends a matcher's process that will never answer.

Its limit on processor time cannot end a process that uses none. llguidance deadlocks if it runs out
of memory while it reports a panic. A limit on the clock would let the machine's load decide which
grammars are served, so this looks for a process that does not even want to run.
"""

import select
import socket
from contextlib import suppress

import psutil

_LOOK_MILLISECONDS = 500
_NOT_RUNNABLE = (psutil.STATUS_SLEEPING, psutil.STATUS_STOPPED)


def wait_for_answer(link: socket.socket, pid: int) -> None:
    """Returns when `link` can be read: the process has answered, or it has ended."""
    poller = select.poll()
    poller.register(link, select.POLLIN)
    time_used_when_idle = None
    while not poller.poll(_LOOK_MILLISECONDS):
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            time_used = process.cpu_times() if process.status() in _NOT_RUNNABLE else None
            if time_used is not None and time_used == time_used_when_idle:
                process.kill()
            time_used_when_idle = time_used
