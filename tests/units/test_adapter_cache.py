"""Which adapters a worker keeps, and what each name stands for."""

import asyncio
import itertools
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass

import pytest

import kvrelay
from common.cluster import catalog
from common.cluster.adapter_paths import AllowedPlaces, read_modules
from common.cluster.catalog import Catalog, resumable_versions, successor
from common.machine.errors import StartupError
from common.worker.adapter_cache import AdapterCache
from kvrelay.v1.adapters_pb2 import AdapterSource, CatalogEntry


@dataclass
class Fake:
    nbytes: int = 10


class Reader:
    def __init__(self, budget):
        self.cache, self.reads = AdapterCache(budget, Counter()), []

    def use(self, digest):
        async def read():
            self.reads.append(digest)
            await asyncio.sleep(0)
            return Fake()

        return self.cache.use(digest, read)

    async def touch(self, digests):
        for digest in digests:
            async with self.use(digest):
                assert self.cache.used <= self.cache.budget


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


def test_the_least_recently_used_goes_first_and_never_one_in_use():
    async def run():
        own = Reader(budget=30)
        await own.touch("abcad")
        assert set(own.cache.residents) == set("acd")
        async with own.use("c"):
            await own.touch("efg")
            assert set(own.cache.residents) == set("cfg")
        assert own.reads == list("abcdefg")

    asyncio.run(run())


def test_requests_share_a_read_which_outlives_the_one_that_began_it():
    async def run():
        own = Reader(budget=30)
        first, *others = [asyncio.create_task(own.touch("a")) for _ in range(3)]
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.gather(*others)
        assert (own.reads, own.cache.waiting) == (["a"], 0)

    asyncio.run(run())


@pytest.mark.parametrize("is_patient", [True, False])
def test_overlapping_requests_cannot_keep_another_adapter_out(monkeypatch, is_patient):
    monkeypatch.setattr("common.worker.adapter_cache._PATIENCE_SECONDS", 60 if is_patient else 0)

    async def run():
        own = Reader(budget=10)
        async with AsyncExitStack() as first:
            await first.enter_async_context(own.use("a"))
            other = asyncio.create_task(own.touch("b"))
            await settle()
            later = asyncio.create_task(own.touch("a"))
            await settle()
            assert (other.done(), later.done()) == (False, is_patient)
        await asyncio.gather(other, later)
        assert own.reads == list("ab" if is_patient else "aba")

    asyncio.run(run())


def test_a_retired_adapter_is_dropped_when_it_is_idle_and_only_once():
    async def run():
        own = Reader(budget=30)
        await own.touch("ab")
        async with own.use("c"):
            own.cache.retire({"a", "c"})
            assert set(own.cache.residents) == set("bc")
        assert set(own.cache.residents) == set("b")
        await own.touch("aa")
        own.cache.retire({"a", "b", "c"})
        assert (set(own.cache.residents), own.reads) == (set("a"), list("abca"))

    asyncio.run(run())


def history(name, *digests):
    """The name's entries as it is given each digest in turn. None unloads it."""
    entries = [CatalogEntry(name=name)]
    for digest in digests:
        entries.append(successor(entries[-1], digest and AdapterSource(digest=digest)))
    return entries[1:]


def test_copies_of_the_catalog_agree_whatever_the_order_of_their_news():
    entries = history("a", "1", "2", None) + history("b", "3", "4")
    summaries = set()
    for order in itertools.permutations(entries):
        copy = Catalog()
        for entry in order:
            copy.merge([entry])
        assert not copy.entries["a"].HasField("source")
        assert copy.entries["b"].source.digest == "4"
        summaries.add(copy.summary)
    behind = Catalog()
    behind.merge(entries[:-1])
    assert len(summaries) == 1 and behind.summary not in summaries
    assert copy.retired() == {"1", "2"}


def test_a_change_wins_over_one_made_by_a_clock_that_is_ahead():
    ahead = CatalogEntry(name="a", changed_at=1 << 62, source=AdapterSource(digest="1"))
    copy = Catalog()
    copy.merge([successor(ahead, None), ahead])
    assert not copy.entries["a"].HasField("source")


def test_the_catalog_stays_bounded_and_old_versions_expire(monkeypatch):
    last = history("a", *map(str, range(50)))[-1]
    assert [own.digest for own in resumable_versions(last)] == [str(n) for n in range(49, 40, -1)]
    monkeypatch.setattr(catalog, "FORMER_SECONDS", -1)
    assert [own.digest for own in resumable_versions(last)] == ["49"]
    copy = Catalog()
    copy.merge([last, *(history(str(n), "1", None)[-1] for n in range(1500))])
    assert len(copy.entries) == 1025 and "a" in copy.entries


@pytest.mark.parametrize(
    "path",
    [
        *("/srv/lora/../keys", "/srv/lora-old/a", "/srv", "a", "../srv/x"),
        *("acme2/a", "other/one2", "acme/../other", "acme/a@../../b"),
    ],
)
def test_a_path_outside_the_allowed_places_is_refused(path):
    with pytest.raises(kvrelay.PermissionDeniedError, match="--allowed-lora-paths"):
        AllowedPlaces("/srv/lora, hf:acme, hf:other/one", "--allowed-lora-paths").source_of(path)


def test_a_path_inside_them_is_accepted_and_by_default_none_is():
    places = AllowedPlaces("/srv/lora, hf:acme, hf:other/one", "--allowed-lora-paths")
    local = places.source_of("/srv/lora/a/../b")
    assert local == AdapterSource(path="/srv/lora/b", within="/srv/lora")
    assert places.source_of("acme/a@v1") == AdapterSource(path="acme/a", revision="v1")
    assert places.source_of("other/one") == AdapterSource(path="other/one")
    for path in ("/srv/lora/b", "acme/a"):
        with pytest.raises(kvrelay.PermissionDeniedError):
            AllowedPlaces("", "--allowed-lora-paths").source_of(path)


@pytest.mark.parametrize("listed", ["a", "a=", "=/x", "a=/x,a=/y", "a b=/x"])
def test_malformed_modules_are_refused_at_start(listed):
    with pytest.raises(StartupError, match="--lora-modules"):
        read_modules(listed)
