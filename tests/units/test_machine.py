"""Sizes, container limits and folders."""

import os
from types import SimpleNamespace

import psutil
import pytest

from common.machine import limits
from common.machine.errors import StartupError
from common.machine.folders import cache_folder, lock_data_folder, replacing
from common.machine.sizes import format_size, parse_size

GIB = 1 << 30


@pytest.mark.parametrize(
    ("text", "size"),
    [("1000", 1000), ("512MiB", 512 << 20), ("4Gi", 4 * GIB), (" 1.5 gb ", 1_500_000_000)],
)
def test_sizes_are_read_as_kubernetes_reads_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GiB", "-1GiB", "4 gigs", "nan", "1iB"])
def test_what_is_not_a_size_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="512MiB"):
        parse_size(text)


@pytest.mark.parametrize("text", ["0 B", "1023 B", "1 KiB", "1.5 GiB", "2 TiB"])
def test_printed_size_can_be_given_back(text):
    assert format_size(parse_size(text)) == text


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Lays out cgroup files on a host with 96 cores and 64 GiB, for a process in /pod/app."""
    own = tmp_path / "own"
    own.write_text("4:cpu,cpuacct:/pod/app\n3:memory:/pod/app\n0::/pod/app\n")
    monkeypatch.setattr(limits, "_OWN_CGROUPS", own)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(96), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))

    def lay_out(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path

    return lay_out


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 96),
        ({"cpu.max": "max 100000"}, 96),
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "10000 100000"}, 1),
        ({"cpu.max": "20000000 100000"}, 96),
        ({"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        ({"neighbour/cpu.max": "100000 100000"}, 96),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 96),
        ({"cpu/pod/app/cpu.cfs_quota_us": 250000, "cpu/pod/app/cpu.cfs_period_us": 100000}, 3),
    ],
)
def test_cores_respect_the_tightest_cgroup(cgroups, files, cores):
    assert limits.usable_cores(cgroups(files)) == cores


@pytest.mark.parametrize(
    ("files", "gib"),
    [
        ({}, 64),
        ({"memory.max": "max"}, 64),
        ({"memory.max": 4 * GIB, "memory.stat": f"anon {GIB}\nfile {2 * GIB}"}, 3),
        ({"pod/memory.max": 2 * GIB, "pod/app/memory.max": 8 * GIB}, 2),
        ({"memory/memory.limit_in_bytes": 2**63 - 4096}, 64),
        ({"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.stat": f"total_rss {GIB}"}, 3),
    ],
)
def test_memory_respects_the_tightest_cgroup(cgroups, files, gib):
    assert limits.available_memory(cgroups(files)) == gib * GIB


def test_memory_budget_is_granted_or_refused_with_the_sizes(monkeypatch):
    monkeypatch.setattr(limits, "available_memory", lambda: 10 * GIB)
    assert limits.memory_budget("auto", "--flag", reserved=2 * GIB, sharers=2) == 2 * GIB
    assert limits.memory_budget("8GiB", "--flag", reserved=2 * GIB) == 8 * GIB
    with pytest.raises(StartupError, match="--flag asks for 9 GiB, but only 8 GiB"):
        limits.memory_budget("9GiB", "--flag", reserved=2 * GIB)
    with pytest.raises(StartupError, match=r"weights need 11 GiB.*only 10 GiB"):
        limits.memory_budget("auto", "--flag", reserved=11 * GIB)
    with pytest.raises(StartupError, match="--flag: 'lots' is not a size"):
        limits.memory_budget("lots", "--flag")


def test_cache_folder_is_the_setting_or_else_under_xdg(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder(None) == tmp_path / "kvrelay"
    assert cache_folder(str(tmp_path / "given")) == tmp_path / "given"


def test_data_folder_has_one_owner_at_a_time(tmp_path):
    with (
        lock_data_folder(tmp_path),
        pytest.raises(StartupError, match="another"),
        lock_data_folder(tmp_path),
    ):
        pass
    with lock_data_folder(tmp_path):
        pass


def test_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    with replacing(path) as file:
        file.write(b"old")
    with pytest.raises(InterruptedError), replacing(path) as file:
        file.write(b"new")
        raise InterruptedError
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
