"""The disk tier, on real files. The tests choose when its reader and writer do their work."""

import errno
import shutil
import stat

import pytest

from store_svc.disk.files import BlockFiles, DiskError
from store_svc.disk.io_thread import run_job
from store_svc.disk.restoring import Restorer
from store_svc.disk.tier import DiskTier
from store_svc.holds import Hold
from tests.units.test_store_cache import (
    BLOCK_BYTES,
    LAYERS,
    A,
    B,
    C,
    D,
    new_cache,
    piece_of,
    pieces_in,
    store,
)

FILE_BYTES = 4096
E, F = b"e", b"f"


class SteppedRunner:
    def __init__(self):
        self.busy_since = None

    def start(self, jobs, done):
        assert self.busy_since is None
        self.busy_since, self._jobs, self._done, self._results = 0.0, list(jobs), done, []

    def step(self):
        """Does one job, or reports the batch."""
        if self.busy_since is None:
            return
        if self._jobs:
            self._results.append(run_job(self._jobs.pop(0)))
        else:
            self.busy_since = None
            self._done(self._results)


class Tiers:
    def __init__(self, folder, cache, disk=100, queue=100, files=BlockFiles):
        self.cache, self.files = cache, files(folder)
        self.writer, self.reader = SteppedRunner(), SteppedRunner()
        self.disk = DiskTier(cache, self.files, self.writer, disk * FILE_BYTES, queue * BLOCK_BYTES)
        self.restorer = Restorer(cache, self.disk, self.reader)

    def settle(self):
        while self.writer.busy_since is not None or self.reader.busy_since is not None:
            self.writer.step()
            self.reader.step()
        return self

    def on_disk(self):
        return {bytes.fromhex(path.stem) for path in self.files.folder.glob("*.kv")}

    def spill(self, *chains):
        for names in chains:
            store(self.cache, names)
            self.cache.make_room(self.cache.budget)
            self.settle()
        return self

    def found(self, names):
        """How many of them a hold gets."""
        hold, done = Hold(self.cache, names), []
        self.restorer.restore(hold, lambda: done.append(True))
        self.settle()
        assert done == [True]
        for name, block in zip(names[: hold.stored_blocks], hold.blocks, strict=False):
            assert pieces_in(block) == [piece_of(name, layer) for layer in range(LAYERS)]
        hold.release()
        return hold.stored_blocks

    def errors(self):
        counters = self.disk.counters.items()
        return {name.partition(".")[2]: n for name, n in counters if name.startswith("disk_errors")}


@pytest.fixture
def start(tmp_path):
    return lambda memory=3, **sizes: Tiers(tmp_path / "data", new_cache(memory), **sizes).settle()


def test_evicted_blocks_come_back_and_are_not_written_twice(start):
    tiers = start().spill([A, B, C])
    assert (tiers.cache.visible, tiers.on_disk()) == ({}, {A, B, C})
    assert tiers.found([A, B, C, D]) == 3
    tiers.spill([D])
    assert (tiers.disk.counters["disk_written_blocks"], tiers.errors()) == (4, {})


def test_files_are_private(start):
    files = start().spill([A]).files
    paths = files.folder.parent, files.folder, files.path(A)
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o700, 0o600]


def test_disk_evicts_the_end_of_the_least_recently_used_chain(start):
    tiers = start(disk=4).spill([C], [A, B])
    assert tiers.found([C]) == 1
    assert tiers.spill([D, E]).on_disk() == {A, C, D, E}


def test_restart_with_less_disk_keeps_the_order_of_eviction(start):
    tiers = start().spill([D], [A, B, C], [E])
    assert tiers.found([D]) == 1
    tiers.spill([])
    assert start(disk=3).on_disk() == {D, E, A}


def test_push_never_waits_for_a_stuck_disk_and_the_queue_keeps_the_prefix(start):
    tiers = start(memory=5, queue=3)
    store(tiers.cache, [A, B, C, D, E])
    store(tiers.cache, [bytes([number]) for number in range(5)])
    assert tiers.disk.queued_bytes == 3 * BLOCK_BYTES
    assert tiers.disk.counters["disk_skipped_blocks"] == 2
    assert tiers.settle().found([A, B, C]) == 2


def test_block_is_found_while_it_waits_to_be_written(start):
    tiers = start(memory=2)
    store(tiers.cache, [A, B])
    store(tiers.cache, [C, D])
    hold = Hold(tiers.cache, [A, B])
    tiers.restorer.restore(hold, lambda: None)
    for _ in range(3):
        tiers.reader.step()
    assert (hold.stored_blocks, tiers.on_disk()) == (2, set())


def test_hold_gets_what_fits_in_memory(start):
    start().spill([A, B, C])
    assert start(memory=2).found([A, B, C]) == 2


def test_every_flipped_bit_and_every_truncation_is_detected(start):
    files = start().spill([A]).files
    good = files.path(A).read_bytes()
    assert bytes(files.read(A, len(good)).data) == piece_of(A, 0) + piece_of(A, 1)
    number = int.from_bytes(good)
    flipped = [(number ^ 1 << bit).to_bytes(len(good)) for bit in range(8 * len(good))]
    for bad in flipped + [good[:length] for length in range(len(good))]:
        files.path(A).write_bytes(bad)
        with pytest.raises(DiskError):
            files.read(A, len(good))


def rewrite(change):
    return lambda files: files.path(B).write_bytes(change(files.path(B).read_bytes()))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (rewrite(lambda raw: raw[:-1] + bytes([raw[-1] ^ 1])), "corrupt"),
        (rewrite(lambda raw: raw[:-1]), "corrupt"),
        (rewrite(lambda raw: bytes(len(raw))), "corrupt"),
        (lambda files: shutil.copy(files.path(A), files.path(B)), "corrupt"),
        (rewrite(lambda raw: raw[:8] + b"\2" + raw[9:]), "version"),
        (lambda files: files.path(B).unlink(), "missing"),
    ],
    ids=["flipped", "truncated", "zeroed", "misnamed", "newer", "deleted"],
)
def test_bad_file_is_a_counted_miss_and_is_replaced(start, damage, cause):
    tiers = start().spill([A, B, C])
    damage(tiers.files)
    assert (tiers.found([A, B, C]), tiers.errors(), tiers.on_disk()) == (1, {cause: 1}, {A, C})
    assert tiers.spill([A, B, C]).found([A, B, C]) == 3


def test_vanished_folder_is_a_miss_and_is_made_again(start):
    tiers = start().spill([A, B])
    shutil.rmtree(tiers.files.folder.parent)
    assert (tiers.found([A, B]), tiers.errors()) == (0, {"missing": 2})
    assert tiers.spill([A, B]).found([A, B]) == 2


def test_start_removes_a_torn_write_and_leaves_other_files_alone(start):
    folder = start().files.folder
    for name in ("partial", "notes.txt"):
        (folder / name).write_text("x")
    start(disk=1).spill([A, B])
    assert {path.name for path in folder.iterdir()} == {"notes.txt", A.hex() + ".kv"}


def test_write_to_a_full_device_is_counted_and_leaves_nothing(start):
    tiers = start()
    (tiers.files.folder / "partial").symlink_to("/dev/full")
    if not (tiers.files.folder / "partial").exists():
        pytest.skip("this system has no /dev/full")
    assert (tiers.spill([A]).found([A]), tiers.errors()) == (0, {"full": 1})
    assert list(tiers.files.folder.iterdir()) == []
    assert tiers.spill([A]).found([A]) == 1


def test_old_blocks_give_way_on_a_disk_that_is_smaller_than_the_budget(start):
    class Cramped(BlockFiles):
        def write(self, block, stamp):
            if len(list(self.folder.iterdir())) >= 3:
                raise DiskError("full", errno.errorcode[errno.ENOSPC])
            super().write(block, stamp)

    tiers = start(files=Cramped).spill([A, B, C], [D], [E, F])
    assert (tiers.errors(), tiers.on_disk()) == ({"full": 1}, {E, F})


def test_discard_removes_both_copies(start):
    tiers = start().spill([A, B])
    assert tiers.found([A]) == 1
    for name in (A, B):
        tiers.cache.discard(name)
    assert (tiers.found([A]), tiers.found([B]), tiers.on_disk()) == (0, 0, set())


def test_store_serves_while_its_folder_is_being_listed(start, tmp_path):
    start().spill([A, B], [C])
    tiers = Tiers(tmp_path / "data", new_cache(1))
    for name in (B, D, E):
        store(tiers.cache, [name])
    tiers.cache.discard(C)
    assert (tiers.settle().on_disk(), tiers.cache.known_blocks) == ({A, B, D}, 4)
    assert tiers.disk.used_bytes == 3 * FILE_BYTES
