"""Feeds the placement policies with what the index and the members say."""

from collections import Counter
from dataclasses import dataclass
from random import Random

from common.cluster.picking import Picker, loads_of
from common.cluster.placement import Policy, Prompt, choose_store
from common.cluster.settings import RouterSettings
from common.kv.blocks import BLOCK_TOKENS
from router_svc.cluster.member import Member
from router_svc.cluster.pool import Pool

# How many of a prompt's blocks, from the first, each member has.
CachedBlocks = dict[Member, int]


@dataclass(frozen=True)
class Placement:
    decode: Member  # generates the reply; it may be a prefill worker that helps
    store: Member | None
    local_tokens: int  # what that worker is expected to compute itself
    min_prefill_tokens: int  # fewer uncached tokens than this are not sent to prefill
    keeps_prompt: bool  # it is known already that the worker will compute the prompt itself


class Balancer:
    def __init__(self, members: Pool, settings: RouterSettings) -> None:
        self.members = members
        ttft_target = settings.ttft_target_ms and settings.ttft_target_ms / 1000
        self.policy = Policy(settings.roles == "adaptive", ttft_target, settings.min_prefill_tokens)
        self._is_round_robin = settings.routing == "round-robin"
        self._picks: Counter[str] = Counter()  # by role, for round-robin
        self._picker = Picker[Member](self.policy, Random())

    async def locate(self, fingerprint: str, hashes: list[bytes]) -> CachedBlocks:
        """Who has how much of a prompt. Nobody is asked if there is no choice to make."""
        groups = [self.members.ready(role, fingerprint) for role in ("store", "prefill", "decode")]
        if self._is_round_robin or max(map(len, groups)) <= 1:
            return {}
        members = [member for group in groups for member in group]
        cached = await self.members.cluster.cached_blocks(members, hashes)
        return dict(zip(members, cached, strict=True))

    def place(
        self,
        fingerprint: str,
        decodes: list[Member],
        guests: list[Member],
        stores: list[Member],
        tokens: int,
        cached: CachedBlocks,
    ) -> Placement:
        """Picks a store, and a worker to generate: one of `decodes`, or if it is full of `guests`.

        The caller must claim them before it awaits anything, or others would miss their load.
        """
        store, stored, decodes = None, 0, self._candidates(decodes)
        if stores:
            store = self._in_turn(stores) or stores[choose_store(loads_of(stores, cached), tokens)]
            stored = cached.get(store, 0) * BLOCK_TOKENS
        first = decodes[0]
        prefills = self.members.ready("prefill", fingerprint)
        worker, place = self._picker.place(
            decodes,
            guests,
            Prompt(tokens, stored),
            cached,
            can_fill=bool(store and prefills and not first.is_prefill),
            are_silent=first.is_silent,
        )
        return Placement(worker, store, place.local_tokens, place.least_fill, place.keeps_prompt)

    def guests(self, fingerprint: str, room: int) -> list[Member]:
        """The prefill workers that may be given a stream."""
        prefills = self.members.ready("prefill", fingerprint, room)
        return [own for own in prefills if own.status.takes_streams and self.policy.is_adaptive]

    def pick_return(self, decodes: list[Member], tokens: int) -> Member | None:
        return self._picker.for_return(decodes, tokens)

    def pick_for_prompt(
        self, workers: list[Member], tokens: int, stored: int, cached: CachedBlocks
    ) -> Member:
        """Picks a worker to compute a prompt, whose first `stored` tokens a store has."""
        return self._picker.for_prompt(self._candidates(workers), Prompt(tokens, stored), cached)

    def _candidates(self, workers: list[Member]) -> list[Member]:
        """The workers to choose among. They are silent only if all are."""
        workers = [worker for worker in workers if not worker.is_silent] or workers
        chosen = self._in_turn(workers)
        return [chosen] if chosen else workers

    def _in_turn(self, members: list[Member]) -> Member | None:
        """The next member under `--routing round-robin`, and otherwise None."""
        if not self._is_round_robin:
            return None
        role = members[0].status.role
        self._picks[role] += 1
        return members[self._picks[role] % len(members)]


def least_busy(decodes: list[Member]) -> Member:
    """While workers differ in their weights, a new request gets this one's."""
    return min(decodes, key=lambda worker: worker.load().active_requests)
