"""Loads a tokenizer once, then forks a matcher process for each control socket that it is sent.

llguidance can overflow its stack on a long chain of $ref, and can run for minutes on a regex.
Here that ends one small process, and no thread of a router or a worker.

multiprocessing's fork server would replace only `main`, and would do worse:
- Its children run the parent's `__main__` again, which makes each about 20 times as slow to start
  and 9 times as large. Even with the command line preloaded, they are 1.5 times as slow and large.
- It preloads only modules, by name, so the tokenizer would have to be loaded as the side effect of
  an import. A process has just one such server, so it could also have just one tokenizer.
- Its children stay in the parent's process group, where Ctrl-C would end them while their replies
  still drain.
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
    """The tokenizer, or else the reason why no grammar can be used with it."""
    try:
        tokenizer = LLTokenizer(text, eos_token=end_token)
        if tokenizer.vocab_size < vocab_size:  # many models have more logits than tokens
            tokenizer = LLTokenizer(text, n_vocab=vocab_size, eos_token=end_token)
    except ValueError as error:
        return f"it needs a tokenizer that llguidance can read ({error})"
    return tokenizer


def _limit_cpu_time(seconds: float) -> None:
    """SIGPROF has no handler here, so it ends the process even inside llguidance."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _answer(matcher: LLMatcher, end_tokens: list[int]) -> bytes:
    """The matcher's state and its mask of allowed tokens, as wire.py describes them."""
    mask = bytearray(matcher.compute_bitmask())
    if matcher.is_error():
        # Only the first line: the others quote the Lark grammar, which the user did not write.
        return _failure(matcher.get_error().strip().partition("\n")[0])
    for token in end_tokens if matcher.is_accepting() else ():
        mask[token // 8] |= 1 << token % 8
    return bytes([wire.MUST_END if matcher.is_stopped() else wire.MAY_GO_ON]) + mask


def _failure(reason: str) -> bytes:
    return bytes([wire.FAILED]) + reason.encode()


class _MatcherProcess:
    """Runs a matcher for each connection that comes over `control`, all with one grammar.

    It ends once the control socket and every connection are closed.
    """

    def __init__(self, control: socket.socket, tokenizer: LLTokenizer | str) -> None:
        self._control, self._tokenizer = control, tokenizer
        self._compiled: LLMatcher | None = None
        self._selector = selectors.DefaultSelector()
        self._matchers: dict[socket.socket, Iterator[bool]] = {}
        self._replaying: set[socket.socket] = set()  # still consuming their opening's tokens

    def run(self) -> None:
        self._selector.register(self._control, selectors.EVENT_READ, self._control)
        while self._selector.get_map():
            for key, _ in self._selector.select(0 if self._replaying else None):
                if key.data is self._control:
                    self._accept()
                elif key.data in self._replaying:
                    # An owner sends nothing during the replay, so this is the end of its socket.
                    self._drop(key.data)
                else:
                    self._step(key.data)
            for connection in list(self._replaying):
                self._step(connection)

    def _accept(self) -> None:
        if descriptors := socket.recv_fds(self._control, 1, 1)[1]:
            connection = socket.socket(fileno=descriptors[0])
            self._selector.register(connection, selectors.EVENT_READ, connection)
            self._matchers[connection] = self._match(connection)
            self._step(connection)
        else:
            self._selector.unregister(self._control)

    def _step(self, connection: socket.socket) -> None:
        try:
            waits = next(self._matchers[connection])
        except (StopIteration, OSError):
            return self._drop(connection)
        (self._replaying.discard if waits else self._replaying.add)(connection)

    def _drop(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        self._replaying.discard(connection)
        del self._matchers[connection]
        connection.close()

    def _match(self, connection: socket.socket) -> Iterator[bool]:
        """One matcher. Yields after each step: True if the next step needs the owner's message."""
        wire.send(connection, wire.NUMBER.pack(os.getpid()))
        yield True
        opening = json.loads(wire.receive(connection))
        if isinstance(self._tokenizer, str):
            return wire.send(connection, _failure(self._tokenizer))
        seconds, memory, niceness = opening["limits"]
        _limit_cpu_time(seconds)
        if self._compiled is None:
            _limit_process(memory, niceness)
            self._compiled = LLMatcher(self._tokenizer, opening["lark"], log_level=0)
        matcher = self._compiled.deep_copy() if opening["is_shared"] else self._compiled
        state = _answer(matcher, opening["end_tokens"])

        def consume(token: int) -> bytes:
            _limit_cpu_time(seconds)
            matcher.consume_token(token)
            return _answer(matcher, opening["end_tokens"])

        # A resumed reply's earlier tokens get masks too, so that llguidance has the very same
        # calls as it had the first time.
        for token in opening["tokens"]:
            yield False
            state = consume(token)
        while True:
            wire.send(connection, state)
            yield True
            state = consume(*wire.NUMBER.unpack(wire.receive(connection)))


def _limit_process(memory: int, niceness: int) -> None:
    """Allows `memory` bytes beyond what the process inherited, and no core dump."""
    os.nice(niceness)
    inherited = psutil.Process().memory_info().vms
    for kind, limit in ((resource.RLIMIT_AS, inherited + memory), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError, OSError):  # the limit is lower already, or the system lacks it
            resource.setrlimit(kind, (limit, limit))


def main() -> None:
    """Standard input is a socket to the owner, so the fork server ends when the owner does."""
    vocab_size, end_token = json.loads(sys.argv[1])
    owner = socket.socket(fileno=0)
    tokenizer = _load_tokenizer(wire.receive(owner).decode(), vocab_size, end_token)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the children
    while descriptors := socket.recv_fds(owner, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as control:
            if os.fork() == 0:
                try:
                    owner.close()
                    _MatcherProcess(control, tokenizer).run()
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
