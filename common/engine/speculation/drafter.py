"""What the speculator needs of a source of guesses."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from common.engine.core.sequence import Sequence, Step


class DraftToken(NamedTuple):
    token: int
    chance: float  # the drafter's estimate that it is right, if the guesses before it are


class Drafter(ABC):
    """It belongs to the engine's thread. The defaults suit one that keeps no KV."""

    def settle(self) -> None:  # noqa: B027
        """Takes in what has happened to the sequences since they were last guessed for."""

    def lag(self, sequence: Sequence) -> float:
        """How many tokens it must read before it can guess. Infinite if it cannot guess at all."""
        return 0

    @abstractmethod
    def guess(self, asked: Step, most_tokens: int) -> list[DraftToken | None]:
        """For each sequence, the token after its drafts so far, which were the earlier guesses.

        It reads at most `most_tokens`, and has no guess for a sequence that it still lags behind.
        """
