"""Loads a tokenizer once, then forks a host of matchers for each socket that it is handed.

llguidance can overflow its stack on a long chain of $ref, and can run for minutes on a regex.
Here that ends one small process, and no thread of a router or a worker.
"""

import json
import os
import resource
import selectors
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress

import psutil
from llguidance import LLMatcher, LLTokenizer

from common.grammar import wire


def _load_tokenizer(text: str, vocab_size: int, end_token: int | None) -> LLTokenizer | str:
    """Or why no grammar can be used."""
    try:
        tokenizer = LLTokenizer(text, eos_token=end_token)
        if tokenizer.vocab_size < vocab_size:  # many models have more logits than tokens
            tokenizer = LLTokenizer(text, n_vocab=vocab_size, eos_token=end_token)
    except ValueError as error:
        return f"it needs a tokenizer that llguidance can read ({error})"
    return tokenizer


def _allow(seconds: float) -> None:
    """The timer's signal has no handler, so it ends the process even inside llguidance."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _state(matcher: LLMatcher, ends: list[int]) -> bytes:
    mask = bytearray(matcher.compute_bitmask())
    if matcher.is_error():
        # The lines that follow quote the grammar, which the user did not write.
        return _failure(matcher.get_error().strip().partition("\n")[0])
    for token in ends if matcher.is_accepting() else ():
        mask[token // 8] |= 1 << token % 8
    return bytes([wire.MUST_END if matcher.is_stopped() else wire.MAY_GO_ON]) + mask


def _failure(reason: str) -> bytes:
    return bytes([wire.FAILED]) + reason.encode()


class _Host:
    """Serves each socket that comes over `door`, all with one grammar, until none is left."""

    def __init__(self, door: socket.socket, tokenizer: LLTokenizer | str) -> None:
        self._door, self._tokenizer = door, tokenizer
        self._compiled: LLMatcher | None = None
        self._selector = selectors.DefaultSelector()
        self._matchers: dict[socket.socket, Iterator[bool]] = {}
        self._catching_up: set[socket.socket] = set()

    def run(self) -> None:
        self._selector.register(self._door, selectors.EVENT_READ, self._door)
        while self._selector.get_map():
            for key, _ in self._selector.select(0 if self._catching_up else None):
                if key.data is self._door:
                    self._let_in()
                elif key.data in self._catching_up:  # its owner sends nothing then, so it has left
                    self._drop(key.data)
                else:
                    self._step(key.data)
            for link in list(self._catching_up):
                self._step(link)

    def _let_in(self) -> None:
        if descriptors := socket.recv_fds(self._door, 1, 1)[1]:
            link = socket.socket(fileno=descriptors[0])
            self._selector.register(link, selectors.EVENT_READ, link)
            self._matchers[link] = self._match(link)
            self._step(link)
        else:
            self._selector.unregister(self._door)

    def _step(self, link: socket.socket) -> None:
        try:
            waits = next(self._matchers[link])
        except (StopIteration, OSError):
            return self._drop(link)
        (self._catching_up.discard if waits else self._catching_up.add)(link)

    def _drop(self, link: socket.socket) -> None:
        self._selector.unregister(link)
        self._catching_up.discard(link)
        del self._matchers[link]
        link.close()

    def _match(self, link: socket.socket) -> Iterator[bool]:
        """Yields after each step, with whether the next must wait for its owner."""
        wire.send(link, wire.NUMBER.pack(os.getpid()))
        yield True
        opening = json.loads(wire.receive(link))
        if isinstance(self._tokenizer, str):
            return wire.send(link, _failure(self._tokenizer))
        seconds, memory, niceness = opening["allowance"]
        _allow(seconds)
        if self._compiled is None:
            _confine(memory, niceness)
            self._compiled = LLMatcher(self._tokenizer, opening["lark"], log_level=0)
        matcher = self._compiled.deep_copy() if opening["is_shared"] else self._compiled
        state = _state(matcher, opening["ends"])

        def after(token: int) -> bytes:
            _allow(seconds)
            matcher.consume_token(token)
            return _state(matcher, opening["ends"])

        # Masks are computed for these too, so that a resumed matcher has made the very same calls.
        for token in opening["tokens"]:
            yield False
            state = after(token)
        while True:
            wire.send(link, state)
            yield True
            state = after(*wire.NUMBER.unpack(wire.receive(link)))


def _confine(memory: int, niceness: int) -> None:
    os.nice(niceness)
    inherited = psutil.Process().memory_info().vms
    for kind, most in ((resource.RLIMIT_AS, inherited + memory), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError, OSError):  # it is lower already, or this system has no such limit
            resource.setrlimit(kind, (most, most))


def main() -> None:
    """Ends when its owner does, since its standard input is then closed."""
    vocab_size, end_token = json.loads(sys.argv[1])
    owner = socket.socket(fileno=0)
    tokenizer = _load_tokenizer(wire.receive(owner).decode(), vocab_size, end_token)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(owner, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as door:
            if os.fork() == 0:
                try:
                    owner.close()
                    _Host(door, tokenizer).run()
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
