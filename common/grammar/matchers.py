"""Starts a matcher's process for a reply, and asks it what each token leaves allowed."""

import json
import re
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from common.grammar import wire
from common.grammar.watchdog import wait_for_answer
from common.model.files import ModelFiles
from common.model.generation import configured_end_tokens
from kvrelay import InvalidRequestError, OverloadedError, UnavailableError
from kvrelay.v1.decode_pb2 import Grammar


class _Limits(NamedTuple):
    # To compile, and again for each token. It is processor time, so load cannot refuse a grammar.
    seconds: float
    memory: int
    niceness: int


# Every matcher starts with the usual limits, which are ample for nearly all grammars. One that
# exceeds them starts again with the large limits. Only a few may have those at once, so that many
# large grammars together cannot fill the machine.
_USUAL, _LARGE = _Limits(0.2, 64 << 20, 5), _Limits(5, 1 << 30, 19)
_LARGE_AT_ONCE = 4
_LARGE_WAIT_SECONDS = 10.0
_CHOICES_PER_PROCESS = 16
_POLL_SECONDS = 0.1
# A thread only waits for a process, and is made on demand. With this many, no matcher queues.
_MAX_THREADS = 4096
_LARK_POSITION = re.compile(r"^at \d+\(\d+\): ")
_TOO_COMPLEX = (
    f"it is too complex (one step may take {_LARGE.seconds} s, {_LARGE.memory >> 30} GiB and a "
    "bounded stack); simplify it"
)


class TooComplexError(InvalidRequestError):
    """The large limits were exceeded. Unlike llguidance's refusals, this depends on the machine."""


class Siblings(NamedTuple):
    """The choices of one request, which share processes."""

    key: Hashable
    choices: int


@dataclass
class _Process:
    """A matcher process. It takes new matchers for as long as its control socket is open."""

    key: Hashable
    control: socket.socket
    free_slots: int
    matchers: int = 0


class Matchers:
    """The fork server and the matcher processes for one tokenizer. It starts none until needed."""

    def __init__(self, files: ModelFiles, vocab_size: int) -> None:
        end_tokens = configured_end_tokens(files)
        end_token = next((token for token in end_tokens if 0 <= token < vocab_size), None)
        self._arguments, self._tokenizer = [vocab_size, end_token], files.tokenizer_json or b""
        self.threads = ThreadPoolExecutor(_MAX_THREADS, "grammar")
        self.large_slots = threading.Semaphore(_LARGE_AT_ONCE)
        self._lock = threading.Lock()
        self._open_processes: dict[Hashable, _Process] = {}  # those with free slots
        self._fork_server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def attach(self, connection: socket.socket, key: Hashable, slots: int) -> _Process:
        """Hands the socket to the open process for `key`, or to a new one that has `slots`."""
        with self._lock:
            if (process := self._open_processes.get(key)) is None:
                control, theirs = socket.socketpair()
                process = self._open_processes[key] = _Process(key, control, slots)
                with theirs:
                    try:
                        self._fork(theirs)
                    except OSError:
                        self._close_control(process)
                        raise
            try:
                socket.send_fds(process.control, [b"m"], [connection.fileno()])
            except OSError:
                self._close_control(process)
                raise
            process.matchers, process.free_slots = process.matchers + 1, process.free_slots - 1
            if not process.free_slots:
                self._close_control(process)
            return process

    def detach(self, process: _Process) -> None:
        with self._lock:
            process.matchers -= 1
            if not process.matchers:
                self._close_control(process)

    def _close_control(self, process: _Process) -> None:
        """The process takes no more matchers, and ends with the last one that it has."""
        if self._open_processes.get(process.key) is process:
            del self._open_processes[process.key]
            process.control.close()

    def _fork(self, control: socket.socket) -> None:
        if self._fork_server:
            with suppress(ConnectionError):
                socket.send_fds(self._fork_server[1], [b"f"], [control.fileno()])
                return
            self.close()
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-Pm", "common.grammar.fork_server", json.dumps(self._arguments)]
        with theirs:
            # In a session of its own, so that Ctrl-C does not end it while replies still drain.
            server = subprocess.Popen(
                command, stdin=theirs.fileno(), stderr=subprocess.DEVNULL, start_new_session=True
            )
        self._fork_server = server, ours
        self._end_server = weakref.finalize(self, _end, server, ours)
        wire.send(ours, self._tokenizer)
        socket.send_fds(ours, [b"f"], [control.fileno()])

    def rest(self) -> None:
        """Ends the fork server, until it is needed again. Matchers that are running go on."""
        with self._lock:
            self.close()

    def close(self) -> None:
        if self._fork_server:
            self._fork_server = None
            self._end_server()


def _end(server: subprocess.Popen[bytes], connection: socket.socket) -> None:
    connection.close()
    server.kill()
    server.wait()


class Matcher:
    """One reply's grammar. Its state is only the tokens so far, so a new process can take over."""

    mask: bytes  # a bit for each token that may come next
    must_end: bool

    def __init__(
        self,
        matchers: Matchers,
        grammar: Grammar,
        end_tokens: Sequence[int],
        tokens: Sequence[int],
        siblings: Siblings | None = None,
    ) -> None:
        """`end_tokens` are allowed wherever the reply may end. `tokens` are the reply so far."""
        self._matchers, self._field = matchers, grammar.field
        self._tokens = list(tokens)
        self._opening = {
            "lark": grammar.lark,
            "end_tokens": list(end_tokens),
            "tokens": self._tokens,
        }
        self._limits = _USUAL
        self._siblings = siblings
        self._connection: socket.socket | None = None
        self._pid = 0  # of the process at the connection's other end
        self._process: _Process | None = None
        self._closed = False
        self._updating = threading.Lock()
        # `mask` and `must_end` are set once this is done.
        self.ready = matchers.threads.submit(self._update)

    def advance(self, token: int) -> Future[None]:
        """Consumes a token. `mask` and `must_end` are up to date once the future is done."""
        self._tokens.append(token)
        return self._matchers.threads.submit(self._update)

    def _update(self) -> None:
        with self._updating:
            answer = self._ask()
        if answer[0] == wire.FAILED:
            raise self._refusal(_LARK_POSITION.sub("", answer[1:].decode()))
        self.mask, self.must_end = answer[1:], answer[0] == wire.MUST_END

    def _ask(self) -> bytes:
        """The process's answer. If it dies, of its limits or by a kill, another is tried.

        The order is a shared process, then one of its own, then one with the large limits.
        """
        if self._siblings:
            with suppress(ConnectionError):
                return self._exchange()
            self._siblings = None  # a sibling's step may have killed the process
            self._disconnect()
        with suppress(ConnectionError):
            return self._exchange()
        self._disconnect()
        if self._limits is _USUAL:
            self._take_large_slot()
        try:
            return self._exchange()
        except ConnectionError:
            raise self._refusal(_TOO_COMPLEX, TooComplexError) from None

    def _take_large_slot(self) -> None:
        for _ in range(round(_LARGE_WAIT_SECONDS / _POLL_SECONDS)):
            if self._closed:
                break
            if self._matchers.large_slots.acquire(timeout=_POLL_SECONDS):
                self._limits = _LARGE
                return
        raise OverloadedError(
            f"{_LARGE_AT_ONCE} grammars as large as this {self._field} are in use; try again later"
        )

    def _exchange(self) -> bytes:
        """Sends the last token, or to a new process the opening, and waits for the answer."""
        if connection := self._connection:
            wire.send(connection, wire.NUMBER.pack(self._tokens[-1]))
        else:
            slots = min(self._siblings.choices, _CHOICES_PER_PROCESS) if self._siblings else 1
            limits = self._limits._replace(memory=self._limits.memory * slots)
            opening = self._opening | {"limits": limits, "is_shared": slots > 1}
            wire.send(connection := self._connect(slots), json.dumps(opening).encode())
        wait_for_answer(connection, self._pid)
        return wire.receive(connection)

    def _connect(self, slots: int) -> socket.socket:
        key = (self._siblings.key, self._opening["lark"]) if self._siblings else self
        try:
            self._connection, theirs = socket.socketpair()
            with theirs:
                if not self._closed:
                    self._process = self._matchers.attach(theirs, key, slots)
            (self._pid,) = wire.NUMBER.unpack(wire.receive(self._connection))
        except OSError as error:
            if self._siblings and isinstance(error, ConnectionError):
                raise
            raise UnavailableError(f"cannot start a process for the grammar: {error}") from None
        return self._connection

    def _refusal(
        self, reason: str, kind: type[InvalidRequestError] = InvalidRequestError
    ) -> InvalidRequestError:
        return kind(f"{self._field} cannot be enforced: {reason}", self._field)

    def _disconnect(self) -> None:
        connection, process, self._connection, self._process = (
            self._connection,
            self._process,
            None,
            None,
        )
        if connection:
            connection.close()
        if process:
            self._matchers.detach(process)

    def close(self) -> None:
        self._closed = True
        if connection := self._connection:
            # Shut only our sending side, so that a thread that awaits an answer goes on waiting.
            # The process counts against the large slots until it answers or runs out of time, and
            # only that thread's watchdog would notice if it got stuck.
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
        self._matchers.threads.submit(self._release)

    def _release(self) -> None:
        with self._updating:
            self._disconnect()
            if self._limits is _LARGE:
                self._limits = _USUAL
                self._matchers.large_slots.release()
