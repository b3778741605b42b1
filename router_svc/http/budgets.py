"""Limits on what all of one tenant's requests hold together."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvrelay import OverloadedError


class Budget:
    def __init__(self, most: int, problem: str) -> None:
        self._most, self._problem = most, problem
        self._used: Counter[str] = Counter()

    @contextmanager
    def holding(self, tenant: str) -> Iterator[Callable[[int], None]]:
        """Gives a function that sets how much one request has."""
        own = 0

        def resize(amount: int) -> None:
            nonlocal own
            self._used[tenant] += amount - own
            own = amount
            if self._used[tenant] > self._most:
                raise OverloadedError(self._problem)

        try:
            yield resize
        finally:
            self._used[tenant] -= own
