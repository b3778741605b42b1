"""While a reply's worker is silent, a spare starts the reply too. The first to answer keeps it."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar

import kvrelay
from router_svc.dispatch.inbox import Silence

T = TypeVar("T")
# Entering it places the reply and waits for a token. Leaving it releases every claim.
Start = AbstractAsyncContextManager[T]

# The budget covers a full worker's replies at once, and after that a tenth of all replies.
_MOST_HEDGES = 256
_EARNED_BY_A_REPLY = 0.1
_ASK_AGAIN_SECONDS = 0.25


class Hedges:
    """Finished replies refill the budget and time does not, so overload cannot feed on hedges."""

    def __init__(self, counters: Counter[str]) -> None:
        self._counters = counters
        self._spent, self._replies = 0.0, 0

    async def race(
        self, silence: Silence, start_on_spare: Callable[[], Start[T] | None]
    ) -> Start[T] | None:
        """Returns the spare's attempt if it won, and the caller must then enter that at once.

        Otherwise it returns None when the silence ends. One silence gets at most one hedge.
        """
        while not (start := self._spend(start_on_spare)):
            await asyncio.wait([silence], timeout=_ASK_AGAIN_SECONDS)
            if silence.done():
                self._counters["hedges.skipped"] += 1
                return None
        winner = None
        try:
            winner = await _run(start, silence)
        finally:
            self._counters["hedges.won" if winner else "hedges.lost"] += 1
        if not winner:
            await asyncio.shield(silence)
        return winner

    def _spend(self, start_on_spare: Callable[[], Start[T] | None]) -> Start[T] | None:
        earlier, self._replies = self._replies, self._counters["replies"]
        self._spent = max(0.0, self._spent - (self._replies - earlier) * _EARNED_BY_A_REPLY)
        if self._spent + 1 > _MOST_HEDGES or not (start := start_on_spare()):
            return None
        self._spent += 1
        return start


async def _run(start: Start[T], silence: Silence) -> Start[T] | None:
    async with AsyncExitStack() as claims:
        starting = asyncio.create_task(claims.enter_async_context(start))
        try:
            rivals: list[asyncio.Future[Any]] = [starting, silence]
            await asyncio.wait(rivals, return_when=asyncio.FIRST_COMPLETED)
            if silence.done() and silence.result():
                return None
            stream = await starting  # also if the silent worker has been lost meanwhile
            return _entered(stream, claims.pop_all())
        except kvrelay.Error:
            return None
        finally:
            if starting.cancel():
                await asyncio.wait([starting])
            if not starting.cancelled():
                starting.exception()  # a loser's error is of no interest, and must not be logged


@asynccontextmanager
async def _entered(stream: T, claims: AsyncExitStack) -> AsyncIterator[T]:
    async with claims:
        yield stream
