"""Every store records who owns each corpus, so an absent owner is missed, not replaced.

The records are on the stores' disks, since neither Redis nor a router outlasts a restart.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import kvrelay
from common.cluster.tenant_digest import tenant_digest
from kvrelay.v1 import shelf_pb2 as pb
from router_svc.cluster.calls import call_store
from router_svc.cluster.member import Member

_OWNERS_PER_CALL = 10_000


@dataclass(frozen=True)
class OwnerRecords:
    """The records of the stores in reach, but for those of an older release or with no disk."""

    by_store: dict[Member, pb.ShelfListOwnersResponse]

    @classmethod
    async def read(cls, stores: Sequence[Member], key: pb.CorpusKey | None) -> "OwnerRecords":
        """Reads the records of one corpus. A key with no name means a tenant's, and no key all."""
        request, by_store = pb.ShelfListOwnersRequest(), {}
        if key is not None:
            request.tenant_digest, request.name = tenant_digest(key.tenant), key.name

        async def read_one(store: Member) -> None:
            with suppress(kvrelay.ServerError):
                by_store[store] = await call_store(store, store.corpus_store.ListOwners, request)

        await asyncio.gather(*map(read_one, stores))
        return cls({store: by_store[store] for store in stores if store in by_store})

    def _recorded(self) -> list[pb.CorpusOwner]:
        return [owner for known in self.by_store.values() for owner in known.recorded]

    def missing_names(self) -> set[str]:
        """The names of the corpora whose owner is none of these stores."""
        here = {known.shelf_id for known in self.by_store.values()}
        return {owner.name for owner in self._recorded() if owner.shelf_id not in here}

    def recorded_owners(self) -> list[Member]:
        named = {owner.shelf_id for owner in self._recorded()}
        return [store for store, known in self.by_store.items() if known.shelf_id in named]

    async def record(self, key: pb.CorpusKey, owner: Member | None) -> None:
        """Tells every store who owns the corpus, or with None to forget it."""
        shelf_id = self.by_store[owner].shelf_id if owner in self.by_store else ""
        entry = pb.CorpusOwner(
            tenant_digest=tenant_digest(key.tenant), name=key.name, shelf_id=shelf_id
        )
        await asyncio.gather(*(_write(store, [entry]) for store in self.by_store))

    async def share(self) -> None:
        """Tells each store the records that it lacks. What a store says that it owns prevails."""
        owned = [owner for known in self.by_store.values() for owner in known.own]
        latest = _by_corpus([*self._recorded(), *owned])
        for store, known in self.by_store.items():
            recorded = _by_corpus(known.recorded)
            await _write(store, [new for name, new in latest.items() if recorded.get(name) != new])


def _by_corpus(owners: Sequence[pb.CorpusOwner]) -> dict[tuple[str, str], pb.CorpusOwner]:
    return {(owner.tenant_digest, owner.name): owner for owner in owners}


async def _write(store: Member, owners: Sequence[pb.CorpusOwner]) -> None:
    # A store whose disk has failed logs that itself, and the other stores' records will do.
    with suppress(kvrelay.ServerError):
        for first in range(0, len(owners), _OWNERS_PER_CALL):
            request = pb.ShelfRecordOwnersRequest(owners=owners[first : first + _OWNERS_PER_CALL])
            await call_store(store, store.corpus_store.RecordOwners, request)
