"""A router's own copies of stored responses, within a time limit and two byte budgets."""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

from router_svc.api.stored.record import KEPT_SECONDS, StoredResponse, tenant_share


class MemoryCopies:
    def __init__(self, budget: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._budget, self.tenant_budget, self._clock = budget, tenant_share(budget), clock
        # By tenant and id, each with the time of its last use, and in that order.
        self._kept: dict[str, OrderedDict[str, tuple[StoredResponse, float]]] = {}
        self._bytes: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._kept)

    def get(self, tenant: str, response_id: str) -> StoredResponse | None:
        kept = self._kept.get(tenant)
        response, used = (kept and kept.get(response_id)) or (None, 0)
        return response if self._clock() - used < KEPT_SECONDS else None

    def use(self, tenant: str, responses: Iterable[StoredResponse]) -> None:
        """Keeps them, as the latest to be used. If there is no room for all, the first go first."""
        now = self._clock()
        for response in responses:
            self.remove(tenant, response.id)
            if response.size <= self.tenant_budget:
                self._kept.setdefault(tenant, OrderedDict())[response.id] = response, now
                self._bytes[tenant] += response.size
        while self._bytes[tenant] > self.tenant_budget:
            self._remove_oldest(tenant)
        # The tenant that has the most gives way, so a flood cannot push out a small conversation.
        while self._bytes.total() > self._budget:
            self._remove_oldest(self._bytes.most_common(1)[0][0])

    def remove(self, tenant: str, response_id: str) -> None:
        if response_id in self._kept.get(tenant, ()):
            self._bytes[tenant] -= self._kept[tenant].pop(response_id)[0].size
            if not self._kept[tenant]:
                del self._kept[tenant], self._bytes[tenant]

    def remove_expired(self) -> None:
        for tenant, kept in list(self._kept.items()):
            while kept and not self.get(tenant, next(iter(kept))):
                self._remove_oldest(tenant)

    def _remove_oldest(self, tenant: str) -> None:
        self.remove(tenant, next(iter(self._kept[tenant])))
