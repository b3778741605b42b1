"""Every store records who owns each corpus, so one that is away is missed and not replaced.

The records are on the stores' disks, since neither Redis nor a router outlasts a restart.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import kvrelay
from common.cluster.tenant_digest import tenant_digest
from kvrelay.v1 import shelf_pb2 as pb
from router_svc.corpora.calls import ask
from router_svc.member import Member

_OWNERS_PER_CALL = 10_000


@dataclass(frozen=True)
class OwnerRecords:
    """What the stores that are here know. One of an older release, or with no disk, is left out."""

    by_store: dict[Member, pb.ShelfListOwnersResponse]

    @classmethod
    async def read(cls, stores: Sequence[Member], key: pb.CorpusKey | None) -> "OwnerRecords":
        """Of one corpus; with no name, of all a tenant's; with no key, of all."""
        request, by_store = pb.ShelfListOwnersRequest(), {}
        if key is not None:
            request.tenant_digest, request.name = tenant_digest(key.tenant), key.name

        async def read_one(store: Member) -> None:
            with suppress(kvrelay.ServerError):
                by_store[store] = await ask(store, store.shelf.ListOwners, request)

        await asyncio.gather(*map(read_one, stores))
        return cls({store: by_store[store] for store in stores if store in by_store})

    def _recorded(self) -> list[pb.CorpusOwner]:
        return [owner for known in self.by_store.values() for owner in known.recorded]

    def missing_names(self) -> set[str]:
        """Of corpora whose owner is none of these stores."""
        here = {known.shelf_id for known in self.by_store.values()}
        return {owner.name for owner in self._recorded() if owner.shelf_id not in here}

    def recorded_owners(self) -> list[Member]:
        named = {owner.shelf_id for owner in self._recorded()}
        return [store for store, known in self.by_store.items() if known.shelf_id in named]

    async def record(self, key: pb.CorpusKey, owner: Member | None) -> None:
        """None forgets the corpus."""
        shelf_id = self.by_store[owner].shelf_id if owner in self.by_store else ""
        entry = pb.CorpusOwner(
            tenant_digest=tenant_digest(key.tenant), name=key.name, shelf_id=shelf_id
        )
        await asyncio.gather(*(_write(store, [entry]) for store in self.by_store))

    async def share(self) -> None:
        """Tells each store what it lacks. A store's own word outranks any record."""
        own = [owner for known in self.by_store.values() for owner in known.own]
        latest = _by_corpus([*self._recorded(), *own])
        for store, known in self.by_store.items():
            recorded = _by_corpus(known.recorded)
            await _write(store, [new for name, new in latest.items() if recorded.get(name) != new])


def _by_corpus(owners: Sequence[pb.CorpusOwner]) -> dict[tuple[str, str], pb.CorpusOwner]:
    return {(owner.tenant_digest, owner.name): owner for owner in owners}


async def _write(store: Member, owners: Sequence[pb.CorpusOwner]) -> None:
    with suppress(kvrelay.ServerError):  # its disk has failed, which it logs; the others will do
        for first in range(0, len(owners), _OWNERS_PER_CALL):
            request = pb.ShelfRecordOwnersRequest(owners=owners[first : first + _OWNERS_PER_CALL])
            await ask(store, store.shelf.RecordOwners, request)
