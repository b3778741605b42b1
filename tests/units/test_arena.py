"""The store's memory."""

import weakref
from types import SimpleNamespace

import pytest

from store_svc import arena as arena_module
from store_svc.arena import Arena
from store_svc.blocks import BlockCache

BUDGET = 4 << 20


def allocate(arena, size):
    arena.allocate(occupant := SimpleNamespace(), size)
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
        cache.put(block, 0, contents(name, size), 0)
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
