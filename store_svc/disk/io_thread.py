"""Runs disk work off the event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Protocol

from store_svc.disk.files import DiskError

log = logging.getLogger(__name__)

# A batch is large enough to repay the trip to the thread, and small enough that handling its
# results does not stall the event loop.
BATCH_BYTES = 4 << 20
BATCH_JOBS = 256

Job = Callable[[], Any]
OnDone = Callable[[list[Any]], None]  # given each job's result, or its DiskError


class BatchRunner(Protocol):
    """Runs one batch of jobs at a time, in order, and then calls `done` on the event loop."""

    busy_since: float | None  # None while it has no batch

    def start(self, jobs: Sequence[Job], done: OnDone) -> None: ...


def run_job(job: Job) -> Any:
    try:
        return job()
    except DiskError as error:
        return error
    except Exception as error:  # if the thread died of it, the disk tier would stop for good
        log.exception("disk work failed")
        return DiskError("io", repr(error))


class IoThread:
    """A daemon thread. An executor's threads are joined at exit, which a hung disk would block."""

    def __init__(self, name: str) -> None:
        self.busy_since: float | None = None
        self._loop = asyncio.get_running_loop()
        self._batches: SimpleQueue[tuple[Sequence[Job], OnDone]] = SimpleQueue()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def start(self, jobs: Sequence[Job], done: OnDone) -> None:
        self.busy_since = time.monotonic()
        self._batches.put((jobs, done))

    def _run(self) -> None:
        while True:
            self._work(*self._batches.get())

    def _work(self, jobs: Sequence[Job], done: OnDone) -> None:
        results = [run_job(job) for job in jobs]
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._finish, done, results)

    def _finish(self, done: OnDone, results: list[Any]) -> None:
        self.busy_since = None
        done(results)
