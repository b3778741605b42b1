"""Runs the parts of one request side by side: its choices, prompts or batches of passages."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Generic, TypeVar

from kvrelay import OverloadedError

T = TypeVar("T")
Part = Callable[[], AsyncGenerator[T, None]]


class _Lanes(Generic[T]):
    """A lane is a task that runs one waiting part after another. None in `items` is the end."""

    def __init__(self, parts: Sequence[Part[T]], lanes: int) -> None:
        self._waiting, self._running_lanes = deque(parts), lanes
        # The queue is short, so a client that does not read holds up the work and fills no memory.
        self.items: asyncio.Queue[T | Exception | None] = asyncio.Queue(lanes)

    async def run(self) -> None:
        try:
            while self._waiting and await self._run_part(self._waiting.popleft()):
                pass
            self._running_lanes -= 1
            if not self._running_lanes:
                await self.items.put(None)
        except Exception as error:
            await self.items.put(error)

    async def _run_part(self, part: Part[T]) -> bool:
        """Returns False, which ends this lane, if the part was refused for overload.

        The request's other parts may be the load, so the part is left for a lane that is running.
        """
        begun = False
        try:
            async with aclosing(part()) as items:
                async for item in items:
                    begun = True
                    await self.items.put(item)
        except OverloadedError:
            if begun or self._running_lanes == 1:
                raise
            self._waiting.appendleft(part)
            return False
        return True


async def interleave(parts: Sequence[Part[T]], at_once: int) -> AsyncGenerator[T, None]:
    """Yields every part's items as they come. The first error ends all the parts."""
    count = min(at_once, len(parts))
    lanes = _Lanes(parts, count)
    tasks = [asyncio.create_task(lanes.run()) for _ in range(count)]
    try:
        while (item := await lanes.items.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
