"""Today's cluster, started on the files that a release left, and called as that release was."""

import json
import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

import kvrelay
from tests.cluster.harness import run
from tests.released import names, stored
from tests.released.models import STORED, build_model
from tests.released.replies import whole_digest


def _inodes(cache):
    """A cache's files are never written in place, so one that was made again has a new inode."""
    paths = [*cache.glob("weights/*.packed"), *cache.glob("digests/*.json")]
    return {path: path.stat().st_ino for path in paths}


def _lay_out(release, folder):
    """The model, and the folders as the release would have left them on this machine."""
    model, folders = build_model(release, STORED, folder), stored.copy_folders(release, folder)
    note = json.loads((release / "digest-note.json").read_text())
    stat = (model / "model.safetensors").stat()
    note["stamp"]["stat"][1:] = stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns
    (path := stored.note_of(model, folders["cache_dir"])).parent.mkdir()
    path.write_text(json.dumps(note))
    return model, folders


@pytest.fixture(scope="module")
def upgraded(module_launch, release, tmp_path_factory):
    model, folders = _lay_out(release, tmp_path_factory.mktemp("upgraded"))
    cached = _inodes(folders["cache_dir"])
    return SimpleNamespace(cluster=module_launch.serve(model, **folders), cached=cached, **folders)


@pytest.fixture
def cluster(upgraded):
    yield upgraded.cluster
    upgraded.cluster.assert_untroubled()


def test_packed_weights_and_digests_are_used_as_they_are(upgraded):
    assert len(upgraded.cached) == 2
    assert _inodes(upgraded.cache_dir) == upgraded.cached


@pytest.mark.slow
def test_packed_weights_and_digests_that_cannot_be_read_are_seen_to_be_made_again(launch, release):
    model, folders = _lay_out(release, launch.folder)
    before = _inodes(folders["cache_dir"])
    for path in before:
        path.write_bytes(path.read_bytes()[:-1])
    launch.serve(model, **folders)
    after = _inodes(folders["cache_dir"])
    assert all(after[path] != inode for path, inode in before.items())


@pytest.mark.parametrize(("salt", "blocks"), [(None, 2), (stored.SALT, 2), ("never stored", 0)])
def test_disk_blocks_are_found_and_give_the_released_reply(cluster, release, salt, blocks):
    before = cluster.counters("store")
    reply = cluster.client.generate(stored.PROMPT, cache_salt=salt, **stored.OPTIONS)
    assert whole_digest(reply) == stored.recorded(release)["blocks"]
    assert (cluster.counters("store") - before)["hit_blocks.disk"] == blocks
    assert reply.usage.cached_tokens == 16 * blocks


def test_corpus_has_every_document(cluster, release):
    corpus = cluster.client.corpus
    exported = [{"id": own.id, "text": own.text} for own in corpus.export(stored.CORPUS)]
    assert exported == stored.DOCUMENTS
    assert stored.sizes(cluster.client) == stored.recorded(release)["documents"]
    assert {own.outcome for own in corpus.add(stored.CORPUS, stored.DOCUMENTS)} == {"unchanged"}


@pytest.mark.parametrize("way", stored.CORPUS_OPTIONS)
def test_corpus_answers_as_released_from_its_stored_words_keys_and_kv(cluster, release, way):
    assert stored.ask(cluster.client, way) == stored.recorded(release)["corpus"][way]


def test_corpus_of_another_version_is_seen_not_to_open(cluster, upgraded):
    (path,) = upgraded.data_dir.glob("store-0/corpora/*/*.sqlite")
    shutil.copy(path, copy := path.with_stem(b"other".hex()))
    try:
        with closing(sqlite3.connect(copy)) as database:
            database.execute("PRAGMA user_version = 999")
        with pytest.raises(kvrelay.Error, match="format 999"):
            list(cluster.client.corpus.export("other"))
    finally:
        copy.unlink()


@pytest.mark.parametrize(
    ("kind", "find"),
    [("routes", names.route_names), ("metrics", names.metric_names)],
    ids=["routes", "metrics"],
)
def test_released_names_are_served(cluster, release, kind, find):
    assert not names.broken(names.recorded(release, kind), find(cluster))


def test_renamed_field_and_metric_are_noticed(cluster, release, monkeypatch):
    def renaming(*arguments, http=cluster.http):
        response = http(*arguments)
        response.text = response.text.replace("owned_by", "owner").replace("_pauses_", "_waits_")
        return response

    monkeypatch.setattr(cluster, "http", renaming)
    routes = names.broken(names.recorded(release, "routes"), names.route_names(cluster))
    assert "gone: GET /v1/models: gives .data[].owned_by" in routes
    metrics = names.broken(names.recorded(release, "metrics"), names.metric_names(cluster))
    assert "gone: kvrelay_pauses_total: is of type counter" in metrics


def test_plan_is_read_to_its_last_layer(launch, release, tmp_path):
    """`serve` checks the whole plan before it counts the shards. A wrong count stops it there."""

    def complaint(plan):
        process = launch.serve(model, plan=plan, pipeline_parallel_size=3, wait=False).process
        process.popen.wait(120)
        return process.log

    model, plan = build_model(release, STORED, tmp_path), release / "plan.json"
    assert "plan.json has 2 shards" in complaint(plan)
    (longer := tmp_path / plan.name).write_text(
        plan.read_text().replace('"end_layer": 3', '"end_layer": 4')
    )
    assert "does not cover" in complaint(longer)


@pytest.mark.slow
def test_plan_shards_a_worker_that_replies_as_released(launch, release):
    model = build_model(release, STORED, launch.folder)
    cluster = launch.serve(model, plan=release / "plan.json", prefill_workers=0)
    reply = cluster.client.generate(stored.PROMPT, **stored.OPTIONS)
    assert whole_digest(reply) == stored.recorded(release)["blocks"]
    assert "has layers 0 to 1," in cluster.process.log


def test_bench_result_is_plotted_with_its_goodput(release, tmp_path):
    def plot(result):
        return run("bench", "--plot-only", "--compare", result, "--plot", tmp_path / "plot.svg")

    done = plot(result := release / "bench.json")
    assert done.returncode == 0, done.stderr
    assert "released: goodput" in (tmp_path / "plot.svg").read_text()
    (renamed := tmp_path / result.name).write_text(result.read_text().replace('"met"', '"good"'))
    assert "is not a result" in plot(renamed).stderr
