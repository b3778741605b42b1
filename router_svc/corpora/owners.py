"""Finds the store node that owns a corpus by asking them all, so that Redis need not know."""

import asyncio
import hashlib
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import kvrelay
from kvrelay.v1 import shelf_pb2 as pb
from kvrelay.v1.corpus_pb2 import CorpusInfo
from router_svc.cluster.calls import call_store
from router_svc.cluster.member import Member
from router_svc.cluster.membership import Membership
from router_svc.corpora.owner_records import OwnerRecords
from router_svc.preprocess.checks import require

T = TypeVar("T")

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_POLL_SECONDS = 1.0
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


@dataclass(frozen=True)
class Owner:
    """A store that has a corpus, or is to have it."""

    store: Member
    is_current: bool  # or else it is of a release that knows only format 1
    embedding_model: str  # with which all the corpus's documents were added, if there is one

    def require_current(self, use: str) -> None:
        if not self.is_current:
            raise kvrelay.ServerError(
                f"the corpus's store node at {self.store.address} is of an older release; "
                f"upgrade it for {use}"
            )


async def _ask_stores(
    stores: list[Member], key: pb.CorpusKey
) -> tuple[list[Owner], dict[Member, Owner]]:
    """The stores that have the corpus, the oldest copy's first, and all those that answered."""
    request, created, answered = pb.ShelfFindRequest(corpus=key), {}, {}
    asked = (call_store(store, store.corpus_store.Find, request) for store in stores)
    for store, found in zip(
        stores, await asyncio.gather(*asked, return_exceptions=True), strict=True
    ):
        if not isinstance(found, BaseException):
            answered[store] = Owner(store, found.format > 1, found.embedding_model)
            if found.HasField("created"):
                created[store] = found.created
    # Every router must take the same copy for the oldest, or two merges would remove both.
    by_age = sorted(created, key=lambda store: (created[store], store.status.id))
    return [answered[store] for store in by_age], answered


class Owners:
    def __init__(self, members: Membership, timeout: float) -> None:
        self._members, self._timeout = members, timeout

    async def when_reachable(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Calls `attempt` until the stores that it needs are in reach, or the timeout passes.

        No other store can stand in for a corpus's owner, but one that is away may be restarting.
        """
        deadline = time.monotonic() + self._timeout
        while True:
            changed = self._members.changed
            try:
                return await attempt()
            except kvrelay.UnavailableError:
                if time.monotonic() >= deadline or not self._members.possible_stores():
                    raise
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    changed.wait(), min(_POLL_SECONDS, deadline - time.monotonic())
                )

    async def follow(self) -> None:
        """Has the stores share their records of owners, whenever a store comes or goes."""
        shared = None  # the stores' ids and states, when their records were last shared
        while True:
            changed, (stores, _) = self._members.changed, self._stores()
            if (current := {(store.status.id, store.status.state) for store in stores}) != shared:
                shared = None
                with suppress(kvrelay.Error):
                    if len(stores) > 1:
                        await (await OwnerRecords.read(stores, None)).share()
                    shared = current
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), None if shared == current else _POLL_SECONDS)

    async def find(
        self, key: pb.CorpusKey, *, creates: bool = False, any_copy: bool = False
    ) -> Owner:
        """The corpus's owner. Two copies are an error, unless `any_copy` will do."""
        oldest, *others = await self.copies(key, creates=creates)
        if others and not any_copy:
            raise kvrelay.ServerError(f"corpus {key.name!r} {_TWICE.format(key.name)}")
        return oldest

    async def copies(self, key: pb.CorpusKey, *, creates: bool = False) -> list[Owner]:
        """The stores that have it, oldest first. With `creates`, a new corpus is given one."""
        stores, away = self._stores()
        copies, answered = await _ask_stores(stores, key)
        if copies:
            return copies
        self._require_all(stores, away + [store for store in stores if store not in answered])
        records = await OwnerRecords.read(stores, key)
        if records.missing_names():
            raise kvrelay.UnavailableError(f"corpus {key.name!r} {_AWAY.format(key.name)}")
        if not creates:
            raise kvrelay.NotFoundError(f"there is no corpus {key.name!r}")
        # By the hash, routers that make a corpus at the same time choose the same store. By the
        # record, so does one that comes while the first document is still on its way.
        name, choices = key.SerializeToString(), records.recorded_owners() or stores
        owner = max(
            choices, key=lambda store: hashlib.sha256(store.status.id.encode() + name).digest()
        )
        await records.record(key, owner)
        return [answered[owner]]

    async def remove(self, key: pb.CorpusKey, *, force: bool) -> None:
        """Removes the oldest copy. With `force` and no copy in reach, removes only the records."""
        if not force:
            copies = await self.when_reachable(lambda: self.copies(key))
        else:
            self._require_all(stores := self._stores()[0], [])
            copies, _ = await _ask_stores(stores, key)
        oldest_first = (copy.store for copy in copies)
        await self.remove_copy(key, next(oldest_first, None), keeps=next(oldest_first, None))

    async def remove_copy(
        self, key: pb.CorpusKey, store: Member | None, *, keeps: Member | None
    ) -> None:
        """Removes the copy on `store`, and records `keeps` as the owner from here on."""
        if store:
            await call_store(store, store.corpus_store.Remove, pb.ShelfRemoveRequest(corpus=key))
        # A record that is left behind matters only while the store that it names is away.
        with suppress(kvrelay.UnavailableError):
            await (await OwnerRecords.read(self._stores()[0], key)).record(key, keeps)

    async def corpora(self, tenant: str) -> list[CorpusInfo]:
        stores, away = self._stores()
        self._require_all(stores, away)
        found: dict[str, CorpusInfo] = {}
        for store in stores:
            listed = await call_store(
                store, store.corpus_store.List, pb.ShelfListRequest(tenant=tenant)
            )
            for corpus in listed.corpora:
                if found.setdefault(corpus.name, corpus) is not corpus:
                    found[corpus.name].problem = f"it {_TWICE.format(corpus.name)}"
        for name in (await OwnerRecords.read(stores, pb.CorpusKey(tenant=tenant))).missing_names():
            found.setdefault(name, CorpusInfo(name=name, problem=f"it {_AWAY.format(name)}"))
        return [found[name] for name in sorted(found)]

    def _stores(self) -> tuple[list[Member], list[Member]]:
        """The stores that can be asked, and those that are away."""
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
