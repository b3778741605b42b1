"""Limits on what one tenant's requests use together, so that it cannot starve the others.

Over a semaphore's limit a request waits. Over a budget's it is refused.
"""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakKeyDictionary

from common.telemetry import scope
from kvrelay import OverloadedError


class TenantSemaphore:
    """A semaphore for each tenant, so that a tenant's requests wait only for its own."""

    def __init__(self, slots: int) -> None:
        self._new = partial(asyncio.Semaphore, slots)
        # An instance may be a module's global, and a semaphore belongs to one event loop.
        self._by_loop: WeakKeyDictionary[object, dict[str, asyncio.Semaphore]] = WeakKeyDictionary()

    def of(self, tenant: str) -> asyncio.Semaphore:
        return self._by_loop.setdefault(asyncio.get_running_loop(), defaultdict(self._new))[tenant]

    def of_current_tenant(self) -> asyncio.Semaphore:
        return self.of(scope.current().tenant)


class TenantBudget:
    """An amount, such as bytes or calls, of which each tenant may hold only so much at once."""

    def __init__(self, per_tenant: int, refusal: str, *, overall: float = math.inf) -> None:
        self._per_tenant, self._overall, self._refusal = per_tenant, overall, refusal
        self._used: Counter[str] = Counter()
        self._used_overall = 0

    @contextmanager
    def holding(self, tenant: str, amount: int = 0) -> Iterator[Callable[[int], None]]:
        """Holds `amount` until the block ends, and gives a function that sets another amount.

        Either raises OverloadedError if that would exceed a limit.
        """
        held = 0

        def resize(new_amount: int) -> None:
            nonlocal held
            self._used[tenant] += new_amount - held
            self._used_overall += new_amount - held
            held = new_amount
            if self._used[tenant] > self._per_tenant or self._used_overall > self._overall:
                raise OverloadedError(self._refusal)

        try:
            if amount:
                resize(amount)
            yield resize
        finally:
            self._used[tenant] -= held
            self._used_overall -= held
