"""Starts a matcher's process for a reply, and asks it what each token leaves allowed."""

import json
import re
import socket
import subprocess
import sys
import threading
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


class _Allowance(NamedTuple):
    seconds: float  # to compile, and for each token; of processor time, so load does not decide
    memory: int
    niceness: int


# Every matcher starts with the first, which is ample for nearly all. One that exceeds it starts
# again with the second, which only a few have at once, so that many together cannot fill a machine.
_USUAL, _LARGE = _Allowance(0.2, 64 << 20, 5), _Allowance(5, 1 << 30, 19)
_LARGE_AT_ONCE = 4
_LARGE_WAIT_SECONDS = 10.0
_CHOICES_PER_PROCESS = 16
_LOOK_SECONDS = 0.1
# Threads only wait for a process, and are made as they are needed, so none queues behind another.
_MOST_THREADS = 4096
_PLACE_IN_LARK = re.compile(r"^at \d+\(\d+\): ")
_TOO_COMPLEX = (
    f"it is too complex (one step may take {_LARGE.seconds} s, {_LARGE.memory >> 30} GiB and a "
    "bounded stack); simplify it"
)


class TooComplexError(InvalidRequestError):
    """Unlike llguidance's own refusals, this one depends on the machine."""


class Siblings(NamedTuple):
    """The choices of one request, which share processes."""

    key: Hashable
    choices: int


@dataclass
class _Host:
    key: Hashable
    door: socket.socket
    seats_left: int
    guests: int = 0


class Matchers:
    """Costs nothing until the first grammar comes."""

    def __init__(self, files: ModelFiles, vocab_size: int) -> None:
        ends = configured_end_tokens(files)
        end_token = next((token for token in ends if 0 <= token < vocab_size), None)
        self._arguments, self._tokenizer = [vocab_size, end_token], files.tokenizer_json or b""
        self.threads = ThreadPoolExecutor(_MOST_THREADS, "grammar")
        self.large_places = threading.Semaphore(_LARGE_AT_ONCE)
        self._lock = threading.Lock()
        self._hosts: dict[Hashable, _Host] = {}  # with seats left
        self._forker: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def seat(self, link: socket.socket, key: Hashable, seats: int) -> _Host:
        """Has a process serve this socket: one begun for this key, or a new one with `seats`."""
        with self._lock:
            if (host := self._hosts.get(key)) is None:
                door, theirs = socket.socketpair()
                host = self._hosts[key] = _Host(key, door, seats)
                with theirs:
                    try:
                        self._fork(theirs)
                    except OSError:
                        self._shut(host)
                        raise
            try:
                socket.send_fds(host.door, [b"m"], [link.fileno()])
            except OSError:
                self._shut(host)
                raise
            host.guests, host.seats_left = host.guests + 1, host.seats_left - 1
            if not host.seats_left:
                self._shut(host)
            return host

    def leave(self, host: _Host) -> None:
        with self._lock:
            host.guests -= 1
            if not host.guests:
                self._shut(host)

    def _shut(self, host: _Host) -> None:
        """Its process ends with the last of the matchers that it has."""
        if self._hosts.get(host.key) is host:
            del self._hosts[host.key]
            host.door.close()

    def _fork(self, door: socket.socket) -> None:
        if self._forker:
            with suppress(ConnectionError):
                socket.send_fds(self._forker[1], [b"f"], [door.fileno()])
                return
            self.close()
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-Pm", "common.grammar.forker", json.dumps(self._arguments)]
        with theirs:
            # In a session of its own, so that a Ctrl-C leaves it to the replies that drain.
            process = subprocess.Popen(
                command, stdin=theirs.fileno(), stderr=subprocess.DEVNULL, start_new_session=True
            )
        self._forker = process, ours
        wire.send(ours, self._tokenizer)
        socket.send_fds(ours, [b"f"], [door.fileno()])

    def close(self) -> None:
        if self._forker:
            (process, link), self._forker = self._forker, None
            link.close()
            process.kill()
            process.wait()


class Matcher:
    """Its whole state is the grammar and the tokens so far."""

    mask: bytes  # a bit for each token that may come next
    must_end: bool

    def __init__(
        self,
        matchers: Matchers,
        grammar: Grammar,
        ends: Sequence[int],
        tokens: Sequence[int],
        siblings: Siblings | None = None,
    ) -> None:
        """`ends` are allowed wherever the reply may end. `tokens` are the reply so far."""
        self._matchers, self._field = matchers, grammar.field
        self._tokens = list(tokens)
        self._opening = {"lark": grammar.lark, "ends": list(ends), "tokens": self._tokens}
        self._allowance = _USUAL
        self._siblings = siblings
        self._link: socket.socket | None = None
        self._pid = 0  # of the process at the link's other end
        self._host: _Host | None = None
        self._closed = False
        self._updating = threading.Lock()
        self.ready = matchers.threads.submit(self._update)

    def advance(self, token: int) -> Future[None]:
        """`mask` and `must_end` are up to date when the future is done, as they are by `ready`."""
        self._tokens.append(token)
        return self._matchers.threads.submit(self._update)

    def _update(self) -> None:
        with self._updating:
            answer = self._ask()
        if answer[0] == wire.FAILED:
            raise self._refusal(_PLACE_IN_LARK.sub("", answer[1:].decode()))
        self.mask, self.must_end = answer[1:], answer[0] == wire.MUST_END

    def _ask(self) -> bytes:
        """Its process may die, by its limits or by anyone's hand. Each time it is given more."""
        if self._siblings:
            with suppress(ConnectionError):
                return self._exchange()
            self._siblings = None  # another's step may have been the cause
            self._hang_up()
        with suppress(ConnectionError):
            return self._exchange()
        self._hang_up()
        if self._allowance is _USUAL:
            self._take_large_place()
        try:
            return self._exchange()
        except ConnectionError:
            raise self._refusal(_TOO_COMPLEX, TooComplexError) from None

    def _take_large_place(self) -> None:
        for _ in range(round(_LARGE_WAIT_SECONDS / _LOOK_SECONDS)):
            if self._closed:
                break
            if self._matchers.large_places.acquire(timeout=_LOOK_SECONDS):
                self._allowance = _LARGE
                return
        raise OverloadedError(
            f"{_LARGE_AT_ONCE} grammars as large as this {self._field} are in use; try again later"
        )

    def _exchange(self) -> bytes:
        if link := self._link:
            wire.send(link, wire.NUMBER.pack(self._tokens[-1]))
        else:
            seats = min(self._siblings.choices, _CHOICES_PER_PROCESS) if self._siblings else 1
            allowance = self._allowance._replace(memory=self._allowance.memory * seats)
            opening = self._opening | {"allowance": allowance, "is_shared": seats > 1}
            wire.send(link := self._start(seats), json.dumps(opening).encode())
        wait_for_answer(link, self._pid)
        return wire.receive(link)

    def _start(self, seats: int) -> socket.socket:
        key = (self._siblings.key, self._opening["lark"]) if self._siblings else self
        try:
            self._link, theirs = socket.socketpair()
            with theirs:
                if not self._closed:
                    self._host = self._matchers.seat(theirs, key, seats)
            (self._pid,) = wire.NUMBER.unpack(wire.receive(self._link))
        except OSError as error:
            if self._siblings and isinstance(error, ConnectionError):
                raise
            raise UnavailableError(f"cannot start a process for the grammar: {error}") from None
        return self._link

    def _refusal(
        self, reason: str, kind: type[InvalidRequestError] = InvalidRequestError
    ) -> InvalidRequestError:
        return kind(f"{self._field} cannot be enforced: {reason}", self._field)

    def _hang_up(self) -> None:
        link, host, self._link, self._host = self._link, self._host, None, None
        if link:
            link.close()
        if host:
            self._matchers.leave(host)

    def close(self) -> None:
        self._closed = True
        if link := self._link:
            # A thread that waits for an answer waits on. The process keeps its place until it has
            # answered or run out of time, and only that thread would see it get stuck.
            with suppress(OSError):
                link.shutdown(socket.SHUT_WR)
        self._matchers.threads.submit(self._let_go)

    def _let_go(self) -> None:
        with self._updating:
            self._hang_up()
            if self._allowance is _LARGE:
                self._allowance = _USUAL
                self._matchers.large_places.release()
