"""Applies the placement policy to workers, be they a router's members or simulated."""

from collections.abc import Mapping
from random import Random
from typing import Generic, Protocol, TypeVar

from common.cluster.load import WorkerLoad
from common.cluster.placement import Place, Policy, Prompt, choose_prefill, choose_return

# In a large cluster, a choice is among this many workers drawn at random, and the best cached one.
_SHORTLIST = 16


class HasLoad(Protocol):
    def load(self, cached_blocks: int = 0) -> WorkerLoad: ...


Worker = TypeVar("Worker", bound=HasLoad)


class Picker(Generic[Worker]):
    """`cached` is how many of the prompt's blocks, from the first, each worker has."""

    def __init__(self, policy: Policy, rng: Random) -> None:
        self._policy, self._rng = policy, rng

    def place(
        self,
        decodes: list[Worker],
        guests: list[Worker],
        prompt: Prompt,
        cached: Mapping[Worker, int],
        *,
        can_fill: bool,
        are_silent: bool = False,
    ) -> tuple[Worker, Place]:
        """The worker that generates the reply."""
        decodes, guests = (shortlist(own, cached, self._rng) for own in (decodes, guests))
        loads = loads_of(decodes, cached), loads_of(guests, cached)
        place = self._policy.place(*loads, prompt, can_fill=can_fill, are_silent=are_silent)
        return (decodes + guests)[place.index], place

    def for_prompt(
        self, workers: list[Worker], prompt: Prompt, cached: Mapping[Worker, int]
    ) -> Worker:
        workers = shortlist(workers, cached, self._rng)
        return workers[choose_prefill(loads_of(workers, cached), prompt)]

    def for_return(self, decodes: list[Worker], tokens: int) -> Worker | None:
        """A decode worker to take a stream back from a prefill worker, if one has room."""
        decodes = shortlist(decodes, {}, self._rng)
        index = choose_return(loads_of(decodes, {}), tokens)
        return None if index is None else decodes[index]


def shortlist(workers: list[Worker], cached: Mapping[Worker, int], rng: Random) -> list[Worker]:
    """The workers whose loads to weigh. Weighing hundreds is slow, and chooses hardly better."""
    if len(workers) <= _SHORTLIST:
        return workers
    drawn = rng.sample(workers, _SHORTLIST)
    return [*drawn, max(drawn + workers, key=lambda own: cached.get(own, 0))] if cached else drawn


def loads_of(workers: list[Worker], cached: Mapping[Worker, int]) -> list[WorkerLoad]:
    return [worker.load(cached.get(worker, 0)) for worker in workers]
