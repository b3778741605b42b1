"""Starts child processes, restarts those that die, and leaves none behind."""

import logging
import os
import signal
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from kvrelay_cli.lifeline import DESCRIPTOR_VARIABLE, Lifeline

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
_MAX_BACKOFF_SECONDS = 30.0
_STEADY_SECONDS = 10.0


@dataclass
class Child:
    role: str
    command: list[str]
    environment: dict[str, str]
    descriptors: tuple[int, ...] = ()  # file descriptors that it inherits
    # Set for a program that is not ours, such as Redis: the text for its standard input. Its
    # standard output then goes to its lifeline, where `error` finds why it failed.
    configuration: str | None = None
    process: subprocess.Popen[bytes] | None = None
    lifeline: Lifeline | None = None
    started: float = 0.0
    backoff: float = 0.0  # before its next start; it grows while the child keeps dying young
    restart_at: float = 0.0
    silent_polls: int = 0

    def error(self) -> str:
        """What it gave as its reason for exiting, if anything.

        Children send it here and do not print it: they tend to fail together, for one reason, and
        the operator should read that once.
        """
        has_failed = self.process and self.process.returncode > 0
        return self.lifeline.last_line() if has_failed and self.lifeline else ""


class Supervisor:
    def __init__(self, children: list[Child]) -> None:
        self.children = children

    def __enter__(self) -> Self:
        # The children join this shell's process group. When our end of its pipe closes, even
        # because we were killed, it kills the group.
        self._reaper = subprocess.Popen(
            ["sh", "-c", "trap '' INT TERM HUP; read _; kill -s KILL 0"],
            stdin=subprocess.PIPE,
            process_group=0,
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._reaper.communicate()
        for child in self.children:
            if child.process:
                child.process.kill()
                child.process.wait()

    def start(self, child: Child) -> None:
        if child.lifeline:
            child.lifeline.close()
        child.lifeline = lifeline = Lifeline()
        child.started, child.silent_polls = time.monotonic(), 0
        is_ours = child.configuration is None
        child.process = subprocess.Popen(
            child.command,
            env=child.environment | {DESCRIPTOR_VARIABLE: str(lifeline.child_end)},
            stdin=subprocess.PIPE,
            stdout=None if is_ours else lifeline.child_end,
            pass_fds=(lifeline.child_end, *child.descriptors),
            process_group=self._reaper.pid,
        )
        os.close(lifeline.child_end)
        assert child.process.stdin
        with suppress(BrokenPipeError), child.process.stdin as stdin:
            stdin.write((child.configuration or "").encode())

    def dead(self) -> list[Child]:
        children = self.children
        return [child for child in children if child.process and child.process.poll() is not None]

    def kill_frozen(self, watchdog_timeout: float) -> None:
        """Call it every POLL_SECONDS. It counts calls, as time passes while a machine sleeps."""
        # Well after a worker's own watchdog, which can say what went wrong.
        max_silent_polls = round((3 * watchdog_timeout + 5) / POLL_SECONDS)
        for child in self.children:
            if not (child.process and child.lifeline):
                continue
            # A child that has never sent a heartbeat is still starting, or is Redis.
            is_silent = not child.lifeline.listen() and child.lifeline.has_heartbeat
            child.silent_polls = child.silent_polls + 1 if is_silent else 0
            if child.silent_polls == max_silent_polls:
                log.warning("%s is frozen; killing it", child.role)
                child.process.kill()

    def restart_dead(self) -> None:
        now = time.monotonic()
        for child in self.dead():
            assert child.process
            young = now - child.started < _STEADY_SECONDS
            child.backoff = min(2 * child.backoff + 0.1, _MAX_BACKOFF_SECONDS) if young else 0.0
            error = child.error()
            ending = f"failed ({error})" if error else describe_exit(child.process)
            log.warning("%s %s; restarting it", child.role, ending)
            child.process, child.restart_at = None, now + child.backoff
        for child in self.children:
            if child.process is None and now >= child.restart_at:
                self.start(child)

    def stop(self, roles: Iterable[str], seconds: float) -> None:
        """Asks these children to stop, and waits a while for them."""
        stopping = [c.process for c in self.children if c.process and c.role in roles]
        for process in stopping:
            process.terminate()
            process.send_signal(signal.SIGCONT)
        wait_for_all(stopping, seconds)


def wait_for_all(processes: Iterable[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0.0, deadline - time.monotonic()))


def describe_exit(process: subprocess.Popen[bytes]) -> str:
    code = process.returncode
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
