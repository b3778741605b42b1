"""Ends a matcher's process that will never answer.

llguidance deadlocks if it runs out of memory while it reports a panic, and a limit on processor
time cannot end a process that uses none. A limit on wall time would let the machine's load decide
which grammars are served. So this kills a process that is asleep or stopped at two polls in a row,
and used no processor time between them.
"""

import select
import socket
from contextlib import suppress

import psutil

_POLL_MILLISECONDS = 500
_NOT_RUNNABLE = (psutil.STATUS_SLEEPING, psutil.STATUS_STOPPED)


def wait_for_answer(connection: socket.socket, pid: int) -> None:
    """Returns when `connection` can be read: the process has answered, or it has ended."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    time_used_when_idle = None
    while not poller.poll(_POLL_MILLISECONDS):
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            time_used = process.cpu_times() if process.status() in _NOT_RUNNABLE else None
            if time_used is not None and time_used == time_used_when_idle:
                process.kill()
            time_used_when_idle = time_used
