"""`serve` on a --data-dir that is deleted, full or read-only."""

import os
import shutil
import signal
import time

import pytest

from tests.cluster.harness import KVRELAY, SAMPLED, TINY_BLOCK_BYTES, bits, run, tokens, wait_for

SMALL = {"prefill_workers": 0, "store_memory": 40 * TINY_BLOCK_BYTES, "redis_url": None}


def mounting(folder, script):
    """A command line that runs kvrelay with a small file system of its own at `folder`."""
    mount = f'mount -t tmpfs -o size=4m,nr_inodes=200 none "$0" && {script} && exec "$@"'
    prefix = ("unshare", "--map-root-user", "--mount", "sh", "-c", mount, folder)
    if run("true", command=("env", *prefix)).returncode:
        pytest.skip("a small file system needs Linux's user namespaces")
    return (*prefix, *KVRELAY)


def overflow_the_store(cluster, until):
    def has_happened():
        cluster.client.generate(tokens(300), max_tokens=1)
        return until()

    wait_for(has_happened, "the store to evict")


def assert_killed_processes_come_back(cluster):
    before = cluster.client.generate("Hi", **SAMPLED)
    old = [cluster.worker(role) for role in ("decode", "store")]
    for worker in old:
        os.kill(worker["pid"], signal.SIGKILL)

    def are_back():
        ready = {worker["id"] for worker in cluster.workers(state="ready")}
        return len(ready - {worker["id"] for worker in old}) == 3

    wait_for(are_back, "their successors")
    assert bits(cluster.client.generate("Hi", **SAMPLED)) == bits(before)


def assert_stops_cleanly(cluster):
    cluster.process.popen.terminate()
    assert cluster.process.popen.wait(60) == 0
    assert "Traceback" not in cluster.process.log


def test_deleted_folder_costs_only_what_it_held(launch, tmp_path):
    cluster = launch.serve(data_dir=tmp_path / "data", **SMALL)
    shutil.rmtree(tmp_path / "data")
    assert cluster.client.corpus.add("notes", {"id": "a", "text": "A cat."})[0].outcome == "added"
    shutil.rmtree(tmp_path / "data")
    overflow_the_store(cluster, lambda: cluster.counters("store")["disk_written_blocks"])
    assert_killed_processes_come_back(cluster)


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ('mount -o remount,ro "$0"', "Read-only"),
        pytest.param('{ cat /dev/zero >"$0/all" || true; }', "no space", marks=pytest.mark.slow),
        pytest.param(
            '{ touch $(seq -f "$0/%g" 200) || true; }', "No space", marks=pytest.mark.slow
        ),
    ],
    ids=["read-only", "full", "out of inodes"],
)
def test_folder_that_cannot_be_written_at_start_costs_the_disk_tier(
    launch, tmp_path, script, problem
):
    cluster = launch.serve(command=mounting(tmp_path, script), data_dir=tmp_path, **SMALL)
    assert problem in cluster.worker("store")["problem"]
    assert cluster.worker("store")["problem"] in cluster.process.log
    assert cluster.client.generate(tokens(300), max_tokens=1).trace.store_worker
    assert_stops_cleanly(cluster)


@pytest.mark.slow
def test_folder_that_turns_read_only_makes_nobody_look_frozen(launch, tmp_path):
    # The open lock files would keep a remount from succeeding, so a read-only view goes on top.
    view = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"'
    command = mounting(tmp_path, "true")
    cluster = launch.serve(command=command, data_dir=tmp_path, watchdog_timeout=1, **SMALL)
    cluster.client.corpus.add("notes", {"id": "a", "text": "The cat sat."})
    inside = ("nsenter", "--target", str(cluster.process.popen.pid), "--user", "--mount")
    assert not run("--preserve-credentials", "sh", "-c", view, tmp_path, command=inside).returncode
    overflow_the_store(cluster, lambda: "Read-only" in cluster.worker("store")["problem"])
    time.sleep(10)  # longer than a process may go without a pulse
    assert "frozen" not in cluster.process.log
    assert_killed_processes_come_back(cluster)
    assert [own.documents for own in cluster.client.corpus.list()] == [1]
    assert_stops_cleanly(cluster)
