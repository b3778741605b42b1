"""The part of a request's hold that is for its model's tail groups; see common/kv/tails.py."""

from collections.abc import Sequence

from common.kv.tails import needed, resume_point, tail_key, tail_names
from store_svc.blocks import BlockCache
from store_svc.disk.offload import DiskOffload
from store_svc.holds import Hold


class TailHolds:
    """Holds each group's blocks at two places: where the stored prefix ends, and the whole prompt.

    It lists them in `by_key` until it is closed.
    """

    def __init__(
        self, cache: BlockCache, by_key: dict[str, Hold], request_key: str, reaches: Sequence[int]
    ) -> None:
        self._cache, self._by_key = cache, by_key
        self._request_key, self._reaches = request_key, reaches
        self._keys: list[str] = []

    async def open(self, full: Hold, disk: DiskOffload | None) -> int:
        """Returns the longest stored prefix that every group can go on from."""
        cache, stored = self._cache, full.hashes[: full.stored_blocks]
        end = resume_point(stored, self._reaches, cache.__contains__)
        if disk:
            for hold in self._hold_at(full, end):
                await disk.restore(hold)
        end = resume_point(stored, self._reaches, cache.visible.__contains__)
        for place in (end, len(full.hashes)):
            for hold in self._hold_at(full, place):
                hold.extend_prefix()
        return end

    def _hold_at(self, full: Hold, end: int) -> list[Hold]:
        holds = []
        for group, reach in enumerate(self._reaches, 1):
            if (key := tail_key(self._request_key, group, end)) not in self._by_key:
                names = tail_names(full.hashes, group, needed(end, reach))
                self._by_key[key] = Hold(self._cache, names)
                self._keys.append(key)
            holds.append(self._by_key[key])
        return holds

    def seal(self) -> None:
        for key in self._keys:
            self._by_key[key].seal()

    def close(self) -> None:
        for key in self._keys:
            self._by_key.pop(key).release()
