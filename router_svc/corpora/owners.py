"""Finds the store node that owns a corpus by asking them all, so that Redis need not know."""

import asyncio
import hashlib
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import kvrelay
from kvrelay.v1 import shelf_pb2 as pb
from kvrelay.v1.corpus_pb2 import CorpusInfo
from router_svc.checks import require
from router_svc.corpora.calls import ask
from router_svc.corpora.owner_records import OwnerRecords
from router_svc.member import Member
from router_svc.members import Members

T = TypeVar("T")

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_RETRY_SECONDS = 1.0
_TWICE = (
    "was made again while its store node was away, so there are two; "
    "`kvrelay corpus merge {}` joins them"
)
_AWAY = (
    "is on a store node that is away; bring that back, or if it is gone for good, run "
    "`kvrelay corpus remove {} --force`"
)


def corpus_key(tenant: str, name: str, field: str = "name") -> pb.CorpusKey:
    require(_NAME.fullmatch(name), field, "must be 1 to 64 ASCII letters, digits or any of _ . -")
    return pb.CorpusKey(tenant=tenant, name=name)


async def _look(stores: list[Member], key: pb.CorpusKey) -> tuple[list[Member], list[Member]]:
    """Those that have the corpus, the oldest copy's first, and those that did not answer."""
    request, created, silent = pb.ShelfFindRequest(corpus=key), {}, []
    asked = (ask(store, store.shelf.Find, request) for store in stores)
    for store, found in zip(
        stores, await asyncio.gather(*asked, return_exceptions=True), strict=True
    ):
        if isinstance(found, BaseException):
            silent.append(store)
        elif found.HasField("created"):
            created[store] = found.created
    # Every router must take the same copy for the oldest, or two merges would remove both.
    return sorted(created, key=lambda store: (created[store], store.status.id)), silent


class Owners:
    def __init__(self, members: Members, patience: float) -> None:
        self._members, self._patience = members, patience

    async def patiently(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """A store that is away may be restarting, so it is waited for as a worker is."""
        deadline = time.monotonic() + self._patience
        while True:
            changed = self._members.changed
            try:
                return await attempt()
            except kvrelay.UnavailableError:
                if time.monotonic() >= deadline or not self._members.possible_stores():
                    raise
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    changed.wait(), min(_RETRY_SECONDS, deadline - time.monotonic())
                )

    async def follow(self) -> None:
        """Brings the stores' records together whenever a store comes or goes."""
        shared = None
        while True:
            changed, (stores, _) = self._members.changed, self._stores()
            if (now := {(own.status.id, own.status.state) for own in stores}) != shared:
                shared = None
                with suppress(kvrelay.Error):
                    if len(stores) > 1:
                        await (await OwnerRecords.read(stores, None)).share()
                    shared = now
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), None if shared == now else _RETRY_SECONDS)

    async def find(
        self, key: pb.CorpusKey, *, creates: bool = False, any_copy: bool = False
    ) -> Member:
        oldest, *others = await self.copies(key, creates=creates)
        if others and not any_copy:
            raise kvrelay.ServerError(f"corpus {key.name!r} {_TWICE.format(key.name)}")
        return oldest

    async def copies(self, key: pb.CorpusKey, *, creates: bool = False) -> list[Member]:
        """The stores that have it, the oldest copy's first; or the one that is to have it."""
        stores, away = self._stores()
        copies, silent = await _look(stores, key)
        if copies:
            return copies
        self._require_all(stores, away + silent)
        records = await OwnerRecords.read(stores, key)
        if records.missing_names():
            raise kvrelay.UnavailableError(f"corpus {key.name!r} {_AWAY.format(key.name)}")
        if not creates:
            raise kvrelay.NotFoundError(f"there is no corpus {key.name!r}")
        # Routers that make one at the same time choose the same node. So does one that comes
        # while the first document is still being encoded, by the record.
        name, choices = key.SerializeToString(), records.recorded_owners() or stores
        owner = max(choices, key=lambda own: hashlib.sha256(own.status.id.encode() + name).digest())
        await records.record(key, owner)
        return [owner]

    async def remove(self, key: pb.CorpusKey, *, force: bool) -> None:
        """The oldest copy. With `force`, only the records if no copy is in reach."""
        if not force:
            copies = await self.patiently(lambda: self.copies(key))
        else:
            self._require_all(stores := self._stores()[0], [])
            copies, _ = await _look(stores, key)
        await self.remove_copy(key, next(iter(copies), None), keeps=next(iter(copies[1:]), None))

    async def remove_copy(
        self, key: pb.CorpusKey, store: Member | None, *, keeps: Member | None
    ) -> None:
        if store:
            await ask(store, store.shelf.Remove, pb.ShelfRemoveRequest(corpus=key))
        # A record that is left behind matters only while the store that it names is away.
        with suppress(kvrelay.UnavailableError):
            await (await OwnerRecords.read(self._stores()[0], key)).record(key, keeps)

    async def corpora(self, tenant: str) -> list[CorpusInfo]:
        stores, away = self._stores()
        self._require_all(stores, away)
        found: dict[str, CorpusInfo] = {}
        for store in stores:
            listed = await ask(store, store.shelf.List, pb.ShelfListRequest(tenant=tenant))
            for corpus in listed.corpora:
                if found.setdefault(corpus.name, corpus) is not corpus:
                    found[corpus.name].problem = f"it {_TWICE.format(corpus.name)}"
        for name in (await OwnerRecords.read(stores, pb.CorpusKey(tenant=tenant))).missing_names():
            found.setdefault(name, CorpusInfo(name=name, problem=f"it {_AWAY.format(name)}"))
        return [found[name] for name in sorted(found)]

    def _stores(self) -> tuple[list[Member], list[Member]]:
        """Those that can be asked, and the others."""
        stores = self._members.possible_stores()
        here = [store for store in stores if store.status.state in ("ready", "draining")]
        return here, [store for store in stores if store not in here]

    @staticmethod
    def _require_all(stores: list[Member], away: list[Member]) -> None:
        if away:
            problem = f"the store node at {away[0].address}, which may own corpora, is out of reach"
            raise kvrelay.UnavailableError(problem)
        if not stores:
            raise kvrelay.UnavailableError("corpora need a store node, and the cluster has none")
