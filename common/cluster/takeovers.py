"""A decode worker that runs out of prompts takes over those of its own that wait for prefill."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Protocol


class Fill(Protocol):
    def take_over_if_sooner(self) -> bool: ...


class Takeovers:
    def __init__(self) -> None:
        self._fills: dict[Hashable, list[Fill]] = defaultdict(list)  # by their decode worker

    @contextmanager
    def offer(self, decode: Hashable, fill: Fill) -> Iterator[None]:
        self._fills[decode].append(fill)
        try:
            yield
        finally:
            self._fills[decode].remove(fill)
            if not self._fills[decode]:
                del self._fills[decode]

    def reconsider(self, decode: Hashable) -> None:
        """The latest fill is tried first, since prefill has done the least of it."""
        for fill in reversed(self._fills.get(decode, ())):
            if fill.take_over_if_sooner():
                return
