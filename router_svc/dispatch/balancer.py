"""Feeds the placement policies with what the index and the members say."""

from collections import Counter
from dataclasses import dataclass

from common.cluster.settings import RouterSettings
from common.kv.blocks import BLOCK_TOKENS
from router_svc.cluster.load import WorkerLoad
from router_svc.cluster.member import Member
from router_svc.cluster.membership import Membership
from router_svc.dispatch.placement import choose_decode, choose_prefill, choose_store

# The defaults of --min-prefill-tokens, for a decode worker that has streams and for an idle one.
# Below 192 tokens, the hand-off and a second pass over the weights add over a fifth to a prompt's
# time, so such a prompt is split only to spare other streams.
_MIN_PREFILL_WHEN_BUSY, _MIN_PREFILL_WHEN_IDLE = 64, 192

# How many of a prompt's blocks, from the first, each member has.
CachedBlocks = dict[Member, int]


@dataclass(frozen=True)
class Placement:
    decode: Member
    store: Member | None
    local_tokens: int  # what the decode worker is expected to compute itself
    min_prefill_tokens: int  # fewer uncached tokens than this are not sent to prefill


class Balancer:
    def __init__(self, members: Membership, settings: RouterSettings) -> None:
        self._members, self._min_prefill_tokens = members, settings.min_prefill_tokens
        self._is_round_robin = settings.routing == "round-robin"
        self._picks: Counter[str] = Counter()  # by role, for round-robin

    async def locate(self, fingerprint: str, hashes: list[bytes]) -> CachedBlocks:
        """Who has how much of a prompt. Nobody is asked if there is no choice to make."""
        groups = [self._members.ready(role, fingerprint) for role in ("store", "prefill", "decode")]
        if self._is_round_robin or max(map(len, groups)) <= 1:
            return {}
        members = [member for group in groups for member in group]
        return dict(zip(members, await self._members.cached_blocks(members, hashes), strict=True))

    def place(
        self, decodes: list[Member], stores: list[Member], tokens: int, cached: CachedBlocks
    ) -> Placement:
        """Picks a store and a decode worker for a prompt of this many tokens.

        The caller must claim them before it awaits anything, or others would miss their load.
        """
        store, stored = None, 0
        if stores:
            store = self._in_turn(stores) or stores[choose_store(_loads(stores, cached), tokens)]
            stored = cached.get(store, 0) * BLOCK_TOKENS
        can_fill = store and self._members.ready("prefill", decodes[0].status.system_fingerprint)

        def pullable(min_prefill: int) -> int:
            """The tokens that the store will have, once prefill has done its part if it has one."""
            return tokens - 1 if can_fill and tokens - stored >= min_prefill else stored

        min_prefill = self._min_prefill_tokens or _MIN_PREFILL_WHEN_BUSY
        decode = self._in_turn(decodes)
        if decode is None:
            decode = decodes[choose_decode(_loads(decodes, cached), tokens, pullable(min_prefill))]
        load = decode.load(cached.get(decode, 0))
        if load.active_requests == 0:
            min_prefill = self._min_prefill_tokens or _MIN_PREFILL_WHEN_IDLE
        local_tokens = tokens - max(pullable(min_prefill), load.cached_tokens)
        return Placement(decode, store, local_tokens, min_prefill)

    def pick_for_prompt(
        self, workers: list[Member], tokens: int, stored: int, cached: CachedBlocks
    ) -> Member:
        """Picks a worker to compute a prompt, whose first `stored` tokens a store has."""
        chosen = self._in_turn(workers)
        return chosen or workers[choose_prefill(_loads(workers, cached), tokens, stored)]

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


def _loads(members: list[Member], cached: CachedBlocks) -> list[WorkerLoad]:
    return [member.load(cached.get(member, 0)) for member in members]
