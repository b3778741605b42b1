"""Any history of a page pool and a store with a disk, with blocks moving between all three."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule, run_state_machine_as_test

from common.kv.blocks import BLOCK_TOKENS
from store_svc.blocks import StoreFullError
from store_svc.holds import Hold, Push
from tests.units.test_scheduler import SchedulerMachine
from tests.units.test_store_cache import (
    BLOCK_BYTES,
    LAYERS,
    SHAPE,
    A,
    B,
    StoreMachine,
    chains,
    indices,
    piece_in,
    piece_of,
    pull_all,
    put_layer,
    take_pieces,
)
from tests.units.test_store_disk import FILE_BYTES, Tiers


class AuditedArena:
    def __init__(self):
        self.lent = {}

    def slack_bytes(self, size):
        return 0

    def allocate(self, block, size):
        block.memory = slot = memoryview(bytearray(size))
        self.lent[id(slot)] = slot

    def free(self, slot):
        """Whoever still reads this memory gets wrong bytes."""
        self.lent.pop(id(slot))[:] = b"?" * len(slot)


class TieredMachine(StoreMachine):
    """Disk work is done a job at a time, between any two other events."""

    folder, damaged = None, False

    @initialize(blocks=st.integers(1, 5), disk=st.integers(1, 8), queue=st.integers(1, 4))
    def build_store(self, blocks, disk, queue):
        self.folder = self.folder or Path(tempfile.mkdtemp())
        self.sizes, self.restoring = (blocks, disk, queue), []
        super().build_store(blocks)
        self.cache.arena = AuditedArena()
        self.tiers = Tiers(self.folder, self.cache, disk, queue)

    @rule(names=chains)
    def hold(self, names):
        hold = Hold(self.cache, names)
        self.restoring.append(hold)

        def opened():
            self.restoring.remove(hold)
            assert all(block.complete for block in hold.blocks[: hold.stored_blocks])
            self.holds.append((hold, pull_all(hold), set()))

        self.tiers.restorer.restore(hold, opened)

    @precondition(lambda self: self.restoring)
    @rule(index=indices, aborted=st.booleans())
    def stop_waiting_for_disk(self, index, aborted):
        self.tiers.restorer.leave(self.restoring[index % len(self.restoring)])
        if aborted:
            self.release(-1)

    @rule(runners=st.lists(st.sampled_from(["writer", "reader"]), min_size=1, max_size=8))
    def do_disk_work(self, runners):
        for runner in runners:
            getattr(self.tiers, runner).step()

    @rule()
    def finish_disk_work(self):
        disk = self.tiers.settle().disk
        assert not self.restoring
        assert disk.queued_bytes == 0
        assert self.tiers.on_disk() <= set(disk.sizes), "a file leaked"
        if not self.damaged:
            assert (self.tiers.on_disk(), self.tiers.errors()) == (set(disk.sizes), {})

    @rule(names=chains)
    def store_and_evict(self, names):
        self.push(99, names, first=0, whole=True)
        self.cache.make_room(self.cache.budget - self.cache.pinned_bytes)

    @precondition(lambda self: self.tiers.on_disk())
    @rule(
        index=indices,
        place=st.sampled_from([43, 38, 20, 12, 8, 0]),
        how=st.sampled_from(["flip", "cut", "delete"]),
    )
    def damage_a_file(self, index, place, how):
        names, self.damaged = sorted(self.tiers.on_disk()), True
        path = self.tiers.files.path(name := names[index % len(names)])
        raw = path.read_bytes()
        flipped = bytes(byte ^ (at == place) for at, byte in enumerate(raw))
        path.write_bytes(flipped if how == "flip" else raw[:place])
        if how == "delete":
            path.unlink()
        self.hold([name])

    @precondition(lambda self: self.tiers.on_disk())
    @rule()
    def crash_and_restart(self):
        self.build_store(*self.sizes)

    def claimed(self):
        claimed = super().claimed()
        claimed.update(block for hold in self.restoring for block in hold.blocks if block)
        return claimed

    @invariant()
    def disk_and_queue_are_within_budget_and_no_memory_leaks(self):
        disk = self.tiers.disk
        assert disk.used_bytes == len(disk.sizes) * FILE_BYTES <= disk.budget
        assert len(self.tiers.on_disk()) * FILE_BYTES <= disk.budget
        assert disk.queued_bytes <= disk.queue_budget + BLOCK_BYTES * 2
        lent = len(self.cache.arena.lent) * BLOCK_BYTES
        assert lent == self.cache.used_bytes + disk.queued_bytes, "memory leaked"

    def teardown(self):
        if self.folder is None:
            return
        try:
            self.finish_disk_work()
            while self.holds:
                self.release(0)
            while self.pushes:
                self.close(0)
            assert self.cache.pinned_blocks == 0, "pins leaked"
        finally:
            shutil.rmtree(self.folder)


class HandoffMachine(TieredMachine, SchedulerMachine):
    """Adds a worker, which publishes its pages to the store and loads pages from it."""

    @precondition(lambda self: any(sequence.computed >= BLOCK_TOKENS for sequence in self.ends))
    @rule(index=indices, layers=st.integers(0, LAYERS), evicted=st.booleans())
    def publish(self, index, layers, evicted):
        """Cut short if `layers` is not all of them."""
        ready = [sequence for sequence in self.ends if sequence.computed >= BLOCK_TOKENS]
        sequence = ready[index % len(ready)]
        pages = self.pool.acquire_prefix(sequence.hashes)
        names = sequence.hashes[: len(pages)]
        for number, page in enumerate(pages, 1):
            assert self.slots[page, BLOCK_TOKENS - 1] == sequence.tokens[: number * BLOCK_TOKENS]
        try:
            push = Push(self.cache, None, 0, names, SHAPE)
        except StoreFullError:
            return
        finally:
            self.pool.release(pages)
        for layer in range(layers):
            put_layer(push, names, layer)
        push.close()
        if evicted:
            self.cache.make_room(self.cache.budget - self.cache.pinned_bytes)

    @precondition(lambda self: self.scheduler.loading)
    @rule(index=indices, aborted=st.booleans())
    def load_from_the_store(self, index, aborted):
        index %= len(self.scheduler.loading)
        sequence = self.scheduler.loading[index]
        self.finish_disk_work()
        self.hold(sequence.hashes[: sequence.reusable])
        self.finish_disk_work()
        hold, pull, _ = self.holds[-1]
        for layer, position, block in take_pieces(pull, 1000):
            assert piece_in(block, layer) == piece_of(hold.hashes[position], layer)
        arrived = min(pull.unsent, default=len(hold.hashes))
        assert arrived == hold.stored_blocks
        self.release(-1)
        if aborted:
            self.remove(sequence)
        else:
            self.load(index, max(0, arrived - sequence.computed // BLOCK_TOKENS))

    def teardown(self):
        TieredMachine.teardown(self)
        SchedulerMachine.teardown(self)


@pytest.mark.parametrize("machine", [TieredMachine, HandoffMachine])
def test_any_history_keeps_held_blocks_hides_partial_ones_and_leaks_nothing(machine):
    run_state_machine_as_test(machine, settings=settings(max_examples=200))


def test_that_check_notices_memory_that_the_disk_never_gives_back():
    machine = TieredMachine()
    machine.build_store(blocks=2, disk=2, queue=2)
    machine.store_and_evict([A, B])
    machine.disk_and_queue_are_within_budget_and_no_memory_leaks()
    machine.cache.arena.free = lambda slot: None
    machine.teardown()
    with pytest.raises(AssertionError, match="memory leaked"):
        machine.disk_and_queue_are_within_budget_and_no_memory_leaks()
