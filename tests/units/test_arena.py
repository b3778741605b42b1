"""The store's memory."""

import os
import sys
import weakref
from array import array
from types import SimpleNamespace

import pytest

from common.machine.shared_memory import SharedMemory
from store_svc import arena as arena_module
from store_svc.arena import Arena
from store_svc.blocks import BlockCache
from store_svc.holds import Loan
from store_svc.sharing import SharedChunks

BUDGET = 4 << 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


def allocate(arena, size):
    arena.allocate(occupant := SimpleNamespace(lent=0), size)
    return occupant.memory


def test_slots_do_not_overlap_and_are_reused():
    arena = Arena(1 << 20)
    for _ in arena.prefault_chunks():
        pass
    slots = [allocate(arena, size) for size in (1000, 30_000) for _ in range(100)]
    for number, slot in enumerate(slots):
        slot[:] = bytes([number]) * len(slot)
    assert [set(slot) for slot in slots] == [{number} for number in range(200)]
    arena.free(slots[7])
    assert allocate(arena, 1000) is slots[7]


@pytest.fixture
def mappings(monkeypatch):
    """Those that are still mapped."""
    alive, real = weakref.WeakSet(), arena_module._map

    def watched(size):
        alive.add(mapping := real(size))
        return mapping

    monkeypatch.setattr(arena_module, "_map", watched)
    return alive


@pytest.mark.parametrize("sizes", [(2048, 24_576), (32_768, 6144), (4096, 50_000), (50_000, 6144)])
def test_two_block_sizes_stay_within_the_budget_and_keep_their_bytes(mappings, sizes):
    cache = BlockCache(BUDGET, lambda changes: None)
    list(cache.arena.prefault_chunks())

    def contents(name, size):
        return name.ljust(8) * (size // 8)

    def store(name, size):
        (block,) = cache.create([name], 1, size)
        cache.put(block, range(1), array("Q", [0]), contents(name, size))
        cache.unpin([block])
        assert sum(map(len, mappings)) <= BUDGET

    old, new = ([b"%d.%d" % (n, at) for n in range(BUDGET // sizes[at])] for at in range(2))
    for name in old:
        store(name, sizes[0])
    assert cache.evictions == 0
    # Every chunk keeps some blocks of the first size.
    held = [cache.find(name) for name in old[::2]]
    for name in new:
        store(name, sizes[1])
    assert cache.used_bytes > 0.8 * BUDGET
    assert all(own.memory == contents(name, own.size) for name, own in cache.visible.items())

    cache.unpin(held)
    held.clear()
    for name in new:
        store(b"+" + name, sizes[1])
    store(b"last", sizes[1])
    assert {block.size for block in cache.visible.values()} == {sizes[1]}


@linux_only
def test_shared_blocks_are_where_workers_are_told_and_stay_there_while_lent():
    shared = SharedMemory.create("test", 2 * BUDGET)
    cache = BlockCache(BUDGET, lambda changes: None, SharedChunks(shared))
    list(cache.arena.prefault_chunks())

    def fill(size):
        for _ in range(BUDGET // size):
            (block,) = cache.create([name := os.urandom(8)], 1, size)
            cache.put(block, range(1), array("Q", [0]), name * (size // 8))
            cache.unpin([block])

    fill(4096)
    loan, blocks = Loan(cache), list(cache.visible.values())
    lent = {block: loan.slot_of(at, block) for at, block in enumerate(blocks[1::200])}
    held = {cache.find(block.hash): block.offset for block in blocks[::8]}
    fill(24_576)
    assert all(block.offset == slot for block, slot in lent.items())
    assert any(block.offset != slot for block, slot in held.items()), "nothing was compacted"
    loan.close()
    cache.unpin(held)
    del loan, blocks, lent, held  # a view of a chunk keeps it mapped
    for size in (6144, 50_000, 4096, 24_576):
        fill(size)
        for name, block in cache.visible.items():
            assert shared.view[block.offset :][: block.size] == name * (block.size // 8)


@linux_only
def test_shared_chunk_goes_back_to_the_system_with_its_last_view():
    chunks = SharedChunks(shared := SharedMemory.create("test", BUDGET))
    slot = chunks.map(BUDGET).view[:100]
    assert os.fstat(shared.descriptor).st_blocks * 512 == BUDGET
    del slot
    assert os.fstat(shared.descriptor).st_blocks == 0
    assert chunks.map(BUDGET).offset == 0


@linux_only
def test_blocks_are_private_once_the_shared_memory_is_used_up():
    arena = Arena(BUDGET, SharedChunks(SharedMemory.create("test", BUDGET // 2)))
    owners = [SimpleNamespace(lent=0) for _ in range(4)]
    for owner in owners:
        arena.allocate(owner, BUDGET // 4)
    assert [owner.offset for owner in owners] == [0, BUDGET // 4, None, None]
