"""A corpus whose store is away is waited for, and never made a second time."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import kvrelay
from tests.cluster.corpus_checks import DOCUMENTS, ask
from tests.cluster.harness import bits, run, wait_for
from tests.cluster.test_disk import LoneStore


class Site:
    """Stores that know of nothing but Redis, and a decode worker that is another cluster's."""

    def __init__(self, launch, redis_server, decode):
        self._launch, self._redis_server, self._decode = launch, redis_server, decode
        self.stores = {}

    def start(self, names, queue_timeout):
        """A new Redis and a new router, which remember nothing."""
        self._url = self._launch.redis(self._redis_server)
        self.router = self._launch.router(
            redis_url=self._url, peers=self._decode, queue_timeout=queue_timeout
        )
        self.client = self.router.client
        for name in names:
            self.start_store(name, wait=False)
        self.router.wait_until_ready(processes=2 + len(names))

    def start_store(self, name, wait=True):
        """On a new port, as a pod comes back with a new address."""
        folder = self._launch.folder / name
        self.stores[name] = LoneStore(self._launch, folder, redis_url=self._url, store_disk=0)
        if wait:
            self.router.wait_until_ready(processes=2 + len(self.stores))

    def stop_store(self, name):
        self.stores.pop(name).process.popen.terminate()
        wait_for(
            lambda: len(self.router.workers("store")) == len(self.stores), "it to be forgotten"
        )

    def copies(self, corpus):
        paths = self._launch.folder.glob(f"*/corpora/*/{corpus.encode().hex()}.sqlite")
        return [path.parents[2].name for path in paths]


@pytest.fixture
def site(launch, program, cluster):
    return Site(launch, program("redis-server"), cluster.worker("decode")["address"])


def assert_away(site, name):
    corpus = site.client.corpus
    for use in (lambda: corpus.add(name, DOCUMENTS[3]), lambda: corpus.remove(name)):
        with pytest.raises(kvrelay.UnavailableError, match="store node that is away"):
            use()
    body = {"prompt": "The pump", "corpus": {"name": name}}
    assert site.router.http("/v1/completions", body).status == 503
    assert [own.name for own in corpus.list() if "away" in (own.problem or "")] == [name]
    assert len(site.copies(name)) == 1


def test_a_stopped_owner_is_missed_until_it_is_given_up_and_two_copies_merge(site):
    site.start("ab", queue_timeout=0.2)
    corpus, target = site.client.corpus, ("--target", site.router.target)
    corpus.add("plant", DOCUMENTS[:3])
    (owner,) = site.copies("plant")
    site.stop_store(owner)
    assert_away(site, "plant")
    with pytest.raises(kvrelay.NotFoundError):
        ask(site.client, "other")
    corpus.add("other", DOCUMENTS)

    assert run("corpus", "remove", "plant", "--force", *target).returncode == 0
    changed = {"id": "pump", "text": "The pump is new."}
    corpus.add("plant", [changed, *DOCUMENTS[2:]])
    site.start_store(owner)
    with pytest.raises(kvrelay.ServerError, match="kvrelay corpus merge plant"):
        ask(site.client, "plant")
    merged = run("corpus", "merge", "plant", *target)
    assert merged.stdout == "plant: 1 added, 1 replaced, 1 unchanged\n"
    assert merged.stderr.startswith("pump: replaced")
    assert (site.copies("plant"), corpus.merge("plant")) == ([owner], [])
    texts = {document.id: document.text for document in corpus.export("plant")}
    assert texts == {document["id"]: document["text"] for document in [*DOCUMENTS, changed]}
    assert ask(site.client, "plant").sources


@pytest.mark.slow
def test_a_question_waits_for_the_owner_to_restart(site):
    site.start("ab", queue_timeout=100)
    site.client.corpus.add("plant", DOCUMENTS)
    expected, (owner,) = ask(site.client, "plant"), site.copies("plant")
    site.stop_store(owner)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask, site.client, "plant")
        added = pool.submit(site.client.corpus.add, "plant", DOCUMENTS[0])
        wait_for(lambda: site.router.worker("router")["active_requests"] == 2, "both to wait")
        site.start_store(owner)
    assert bits(reply.result()) == bits(expected)
    assert [result.outcome for result in added.result()] == ["unchanged"]
    assert site.copies("plant") == [owner]


@pytest.mark.slow
def test_a_store_that_joins_learns_of_corpora_and_remembers_when_all_else_restarts(site, launch):
    site.start("a", queue_timeout=0.2)
    site.client.corpus.add("plant", DOCUMENTS[:3])
    site.stop_store("a")
    # As a release that kept no records left it.
    (launch.folder / "a/corpora/owners.sqlite").unlink()
    for name in "ab":
        site.start_store(name)
    records = launch.folder / "b/corpora/owners.sqlite"
    wait_for(lambda: records.exists() and b"plant" in records.read_bytes(), "the record")
    for name in "ab":
        site.stop_store(name)
    site.start("b", queue_timeout=0.2)
    assert_away(site, "plant")


@pytest.mark.slow
def test_a_corpus_that_was_removed_while_a_store_was_away_stays_removed(site):
    site.start("ab", queue_timeout=0.2)
    site.client.corpus.add("plant", DOCUMENTS[:1])
    (other,) = {"a", "b"} - set(site.copies("plant"))
    site.stop_store(other)
    site.client.corpus.remove("plant")
    site.start_store(other)
    assert site.client.corpus.list() == []
    with pytest.raises(kvrelay.NotFoundError):
        ask(site.client, "plant")
