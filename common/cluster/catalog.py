"""The adapters that were loaded or unloaded while serving. Every router and worker has a copy.

Copies that have merged the same entries are equal, in whatever order those came. So any process
can restore the catalog, and none has to be in charge of it.
"""

import hashlib
import time
from collections.abc import Iterable

from kvrelay.v1.adapters_pb2 import AdapterSource, CatalogEntry

MOST_ADAPTERS = 1024
FORMER_SECONDS = 600  # how long a reply may still resume on a version that was retired
_FORMER_VERSIONS = 8
# An unloaded name is remembered, or a copy that missed the unloading would bring it back.
_MOST_UNLOADED = 1024


def _rank(entry: CatalogEntry) -> tuple[int, bytes]:
    return entry.changed_at, entry.SerializeToString(deterministic=True)


class Catalog:
    def __init__(self) -> None:
        self.entries: dict[str, CatalogEntry] = {}  # by name
        self.summary = ""  # equal for equal copies

    def merge(self, entries: Iterable[CatalogEntry]) -> bool:
        """Returns whether anything changed."""
        has_news = False
        for entry in entries:
            if (own := self.entries.get(entry.name)) is None or _rank(entry) > _rank(own):
                # A copy, since a part of a message keeps the whole of it in memory.
                self.entries[entry.name] = CatalogEntry.FromString(entry.SerializeToString())
                has_news = True
        if not has_news:
            return False
        unloaded = [entry for entry in self.entries.values() if not entry.HasField("source")]
        for entry in sorted(unloaded, key=_rank)[:-_MOST_UNLOADED]:
            del self.entries[entry.name]
        ranks = repr(sorted(map(_rank, self.entries.values())))
        before, self.summary = self.summary, hashlib.sha256(ranks.encode()).hexdigest()[:16]
        return self.summary != before

    def retired(self) -> set[str]:
        """The digests that a worker need not keep.

        The version that a name had last is not among them. Its files may have been overwritten,
        and a reply that began on it may yet fail over.
        """
        known, kept = set[str](), set[str]()
        for entry in self.entries.values():
            former = [own.source.digest for own in entry.former]
            known.update(former)
            if entry.HasField("source"):
                kept.update([entry.source.digest, *former[:1]])
        return known - kept


def successor(entry: CatalogEntry, source: AdapterSource | None) -> CatalogEntry:
    """The entry that replaces this one, even if it was made by a clock that is ahead."""
    now = max(time.time_ns(), entry.changed_at + 1)
    new = CatalogEntry(name=entry.name, changed_at=now, source=source)
    if entry.HasField("source") and entry.source.digest != new.source.digest:
        new.former.add(source=entry.source, retired_at=now)
    new.former.extend(entry.former[: _FORMER_VERSIONS - len(new.former)])
    return new


def resumable_versions(entry: CatalogEntry) -> list[AdapterSource]:
    since = time.time_ns() - FORMER_SECONDS * 10**9
    former = [own.source for own in entry.former if own.retired_at > since]
    return [entry.source, *former] if entry.HasField("source") else former
