"""Lets requests that arrive together with one cold prefix compute it, and push it, only once.

The first to be placed *leads*. The others wait until its store has what they share with it.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from common.cluster.placement import is_worth_following
from router_svc.cluster.member import Member

# A leader that is still waiting for pages after this long must not hold up shorter prompts.
_RESERVE_SECONDS = 1.0
_LOOK_SECONDS = 0.05
# A decode worker publishes a prompt just after its first token, so the store is asked a while more.
_LAST_LOOKS, _LAST_LOOK_SECONDS = 10, 0.02


class Leader:
    """A request that has yet to get its first token. Its Handoff reports how that goes."""

    def __init__(self, store: Member, hashes: list[bytes], *, has_tails: bool) -> None:
        """A model with tail groups is of use to followers only once the whole prompt is done."""
        self.store, self.has_token = store, False
        self._hashes, self._has_tails = hashes, has_tails
        self._stored = 0  # blocks
        self._cached = 0  # blocks that nobody has to compute for it
        self._is_filled = True  # by a prefill worker, which pushes blocks as it goes
        self._held, self._reserved, self._ended = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._look: asyncio.Task[None] | None = None
        self._looks_left = _LAST_LOOKS

    def on_held(self, stored_blocks: int) -> None:
        self._stored = self._cached = stored_blocks
        self._held.set()

    def on_reserved(self, cached_blocks: int, *, is_filled: bool) -> None:
        self._cached, self._is_filled = max(self._cached, cached_blocks), is_filled
        self._reserved.set()

    def end(self) -> None:
        for event in (self._held, self._reserved, self._ended):
            event.set()

    @property
    def has_failed(self) -> bool:
        return self._ended.is_set() and not self.has_token

    async def computes(self, shared: int) -> bool:
        """Whether it is about to compute enough of its first `shared` blocks to wait for."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_RESERVE_SECONDS):
                for stage in (self._held, self._reserved):
                    await stage.wait()
                    is_early = self._is_filled and not self._has_tails
                    unwanted = 0 if is_early else len(self._hashes) - shared
                    if not is_worth_following(shared - self._cached, unwanted):
                        return False
                return True
        return False

    async def wait_until_stored(self, blocks: int) -> int:
        """Returns how many of those the store has, when that is all or no more will come."""
        if self._has_tails:
            await self._ended.wait()
        while self._stored < blocks and self._looks_left and not self.has_failed:
            self._look = self._look or asyncio.create_task(self._ask_store())
            await asyncio.shield(self._look)  # all who wait share one question
        return min(self._stored, blocks)

    async def _ask_store(self) -> None:
        if self._ended.is_set():
            self._looks_left -= 1
            await asyncio.sleep(_LAST_LOOK_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_SECONDS):
                await self._ended.wait()
        self._stored = await self.store.match(self._hashes)
        self._looks_left *= not self.store.is_lost
        self._look = None


class Prefixes:
    def __init__(self) -> None:
        self._leaders: dict[bytes, Leader] = {}  # by each block that it was the first to want

    @contextmanager
    def lead(
        self, store: Member, hashes: list[bytes], *, has_tails: bool = False
    ) -> Iterator[Leader]:
        leader, leaders = Leader(store, hashes, has_tails=has_tails), self._leaders
        own = [name for name in hashes if name not in leaders]
        leaders.update(dict.fromkeys(own, leader))
        try:
            yield leader
        finally:
            leader.end()
            for name in own:
                del leaders[name]

    def find(self, hashes: list[bytes]) -> tuple[Leader, int] | None:
        """The leader that shares the most blocks with this prompt, and how many that is."""
        for blocks in range(len(hashes), 0, -1):
            if leader := self._leaders.get(hashes[blocks - 1]):
                return leader, blocks
        return None
