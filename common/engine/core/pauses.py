"""Sequences that wait for something outside the engine, such as a grammar's next mask."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from common.engine.core.mailbox import Mailbox
from common.engine.core.sequence import Sequence

# The next step waits for them for this share of a step's time, within these bounds.
_PATIENCE, _LEAST_PATIENCE_SECONDS, _MOST_PATIENCE_SECONDS = 0.25, 0.002, 0.02


class Pauses:
    def __init__(self, mailbox: Mailbox, fail: Callable[[Sequence, Exception], None]) -> None:
        self._mailbox, self._fail = mailbox, fail
        self.pending: dict[Future[None], Sequence] = {}  # those begun since the last step

    def wait_briefly(self, step_seconds: float) -> None:
        """Most futures are done in microseconds. The next step goes ahead without the others."""
        seconds = max(_PATIENCE * step_seconds, _LEAST_PATIENCE_SECONDS)
        pending, self.pending = self.pending, {}
        wait(pending, min(seconds, _MOST_PATIENCE_SECONDS))
        for future, sequence in pending.items():
            self.pause_until(sequence, future)

    def pause_until(self, sequence: Sequence, future: Future[None]) -> None:
        """If the future ends with an error, so does the sequence. Any thread may call this."""
        sequence.paused = True
        resume = partial(self._resume, sequence, future)
        future.add_done_callback(lambda _: self._mailbox.send(resume))

    def _resume(self, sequence: Sequence, future: Future[None]) -> None:
        sequence.paused = False
        if isinstance(error := future.exception(), Exception) and not sequence.abandoned:
            self._fail(sequence, error)
