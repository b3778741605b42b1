"""The tokens that a feed has brought for one reply, until its client takes them."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from kvrelay.v1.decode_pb2 import Token

# While a worker says nothing. The result is True if it spoke again, and False if it was lost.
Silence = asyncio.Future[bool]
# Passes a token on at once and returns True, or leaves it for the reply's task and returns False.
Shortcut = Callable[[Token], bool]

_MOST_TOKENS = 16_384
# A client that catches up waits for nothing, so other replies get the event loop after this many.
_TOKENS_PER_TURN = 64

_parse = Token.FromString


class Inbox:
    """A feed never waits for an inbox, so a slow client holds up no other.

    While the reply's task is waiting here, it has sent all earlier tokens. A new one may then take
    the `shortcut`, since waking the task would cost more than all the rest of that token's work.
    """

    def __init__(self, silence: Silence | None) -> None:
        self.on_full: Callable[[], None] = lambda: None  # must stop the tokens from coming
        self.shortcut: Shortcut | None = None
        self._tokens: deque[bytes] = deque()
        self._silence = silence
        self._has_ended = False
        self._error: Exception | None = None
        self._new_future = asyncio.get_running_loop().create_future
        self._changed: asyncio.Future[None] = self._new_future()

    @property
    def is_empty(self) -> bool:
        return not self._tokens

    async def wait(self, during_silence: Callable[[Silence], Awaitable[object]]) -> None:
        """Returns once `take` has an answer. `during_silence` must last until the silence ends."""
        if len(self._tokens) % _TOKENS_PER_TURN == 1 < len(self._tokens):
            await asyncio.sleep(0)
        while not (self._tokens or self._has_ended):
            if self._silence and not self._silence.done():
                await during_silence(self._silence)
            else:
                self._changed = self._new_future()
                await self._changed

    def take(self) -> Token | None:
        """The next token, or None if whatever follows is to be read from the reply's own call."""
        if self._tokens:
            return _parse(self._tokens.popleft())
        if self._error:
            raise self._error
        return None

    # The rest are for the feed.

    def put(self, token: bytes) -> None:
        try:
            if self.shortcut and not self._changed.done() and self.shortcut(_parse(token)):
                return
        except Exception as error:  # it is this reply's, and must not end the feed
            return self._changed.set_exception(error)
        self._tokens.append(token)
        self._wake()
        if len(self._tokens) >= _MOST_TOKENS:
            self.on_full()

    def end(self, error: Exception | None = None) -> None:
        if not self._has_ended:
            self._has_ended, self._error = True, error
            self._wake()

    def note_silence(self, silence: Silence) -> None:
        self._silence = silence
        self._wake()

    def _wake(self) -> None:
        if not self._changed.done():
            self._changed.set_result(None)
