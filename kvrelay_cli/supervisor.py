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

_LONGEST_PAUSE_SECONDS = 30.0
_STEADY_SECONDS = 10.0


@dataclass
class Child:
    role: str
    command: list[str]
    environment: dict[str, str]
    descriptors: tuple[int, ...] = ()  # which it inherits
    # For a program that is not ours: its standard input. Its output then goes to its lifeline.
    configuration: str | None = None
    process: subprocess.Popen[bytes] | None = None
    lifeline: Lifeline | None = None
    started: float = 0.0
    pause: float = 0.0  # before its next start; it grows while the child keeps dying young
    due: float = 0.0
    looks_without_pulse: int = 0

    def error(self) -> str:
        """What it gave as its reason for exiting, if anything.

        Children tend to fail together, for one reason, and the operator should read it once.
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
        child.started, child.looks_without_pulse = time.monotonic(), 0
        is_ours = child.configuration is None
        child.process = subprocess.Popen(
            child.command,
            env=child.environment | {DESCRIPTOR_VARIABLE: str(lifeline.far_end)},
            stdin=subprocess.PIPE,
            stdout=None if is_ours else lifeline.far_end,
            pass_fds=(lifeline.far_end, *child.descriptors),
            process_group=self._reaper.pid,
        )
        os.close(lifeline.far_end)
        assert child.process.stdin
        with suppress(BrokenPipeError), child.process.stdin as stdin:
            stdin.write((child.configuration or "").encode())

    def dead(self) -> list[Child]:
        children = self.children
        return [child for child in children if child.process and child.process.poll() is not None]

    def kill_frozen(self, most_looks: int) -> None:
        """Looks are counted, not time, which also passes while the whole machine is suspended."""
        for child in self.children:
            if not (child.process and child.lifeline):
                continue
            # With no pulse so far it has not begun, or it is Redis.
            is_silent = not child.lifeline.listen() and child.lifeline.has_pulsed
            child.looks_without_pulse = child.looks_without_pulse + 1 if is_silent else 0
            if child.looks_without_pulse == most_looks:
                log.warning("%s is frozen; killing it", child.role)
                child.process.kill()

    def restart_dead(self) -> None:
        now = time.monotonic()
        for child in self.dead():
            assert child.process
            young = now - child.started < _STEADY_SECONDS
            child.pause = min(2 * child.pause + 0.1, _LONGEST_PAUSE_SECONDS) if young else 0.0
            error = child.error()
            ending = f"failed ({error})" if error else describe_exit(child.process)
            log.warning("%s %s; restarting it", child.role, ending)
            child.process, child.due = None, now + child.pause
        for child in self.children:
            if child.process is None and now >= child.due:
                self.start(child)

    def stop(self, roles: Iterable[str], seconds: float) -> None:
        """Asks these children to stop, and waits a while for them."""
        stopping = [c.process for c in self.children if c.process and c.role in roles]
        deadline = time.monotonic() + seconds
        for process in stopping:
            process.terminate()
            process.send_signal(signal.SIGCONT)
        for process in stopping:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, deadline - time.monotonic()))


def describe_exit(process: subprocess.Popen[bytes]) -> str:
    code = process.returncode
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
