"""The store's blocks, holds, pushes and pulls, without gRPC."""

from array import array
from collections import Counter

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from common.kv.frames import Arrival
from common.kv.pieces import Grid, checksum
from store_svc.blocks import Block, BlockCache, StoreFullError
from store_svc.holds import Hold, Pull, Push

SHAPE = LAYERS, PIECE_BYTES = 2, 4
BLOCK_BYTES = LAYERS * PIECE_BYTES
A, B, C, D = b"a", b"b", b"c", b"d"


def piece_of(name, layer):
    return name[: PIECE_BYTES - 1].ljust(PIECE_BYTES - 1) + bytes([layer])


def piece_in(block, layer):
    return block.pieces(range(layer, layer + 1))


def put_piece(push, layer, index, piece, its_checksum):
    grid = Grid([index], range(layer, layer + 1))
    push.put(Arrival(grid, array("Q", [its_checksum]).tobytes(), memoryview(piece)))


def take_pieces(pull, most_bytes):
    runs = pull.take(most_bytes)
    return [(layer, run.position, run.block) for run in runs for layer in run.layers]


def pieces_in(block):
    """None for a layer that has not arrived."""
    return [piece_in(block, n) if block.layers_in >> n & 1 else None for n in range(LAYERS)]


def new_cache(blocks):
    return BlockCache(blocks * BLOCK_BYTES, lambda changes: None)


def put_layer(push, names, layer):
    for index, name in zip(push.indices, names, strict=True):
        piece = piece_of(name, layer)
        put_piece(push, layer, index, piece, checksum(piece, name, layer))
    if push.hold:
        push.hold.notify(push.indices)


def store(cache, names, hold=None, layers=range(LAYERS)):
    push = Push(cache, hold, 0, names, SHAPE)
    for layer in layers:
        put_layer(push, names, layer)
    push.close()


def pull_all(hold, wake=lambda: None):
    return Pull(hold, range(len(hold.hashes)), range(LAYERS), wake)


def taken(pull, most_bytes=1000):
    return sorted((layer, index) for layer, index, _ in take_pieces(pull, most_bytes))


def test_request_gets_each_layer_as_it_arrives_and_others_only_whole_blocks():
    cache, wakes = new_cache(4), []
    hold = Hold(cache, [A, B])
    pull, push = pull_all(hold, lambda: wakes.append(1)), Push(cache, hold, 0, [A, B], SHAPE)
    assert taken(pull) == []
    wakes.clear()

    put_layer(push, [A, B], 0)
    assert wakes
    assert (taken(pull), hold.layers_committed()) == ([(0, 0), (0, 1)], 1)
    assert Hold(cache, [A, B]).blocks == [None, None]

    put_layer(push, [A, B], 1)
    assert (taken(pull), pull.unsent) == ([(1, 0), (1, 1)], {})
    assert Hold(cache, [A, B, C]).stored_blocks == 2


def test_work_over_a_prompts_frames_is_linear_in_the_prompt(monkeypatch):
    slot, looks = Block.layers_in, Counter()

    def counted(block):
        looks[len(names)] += 1
        return slot.__get__(block)

    monkeypatch.setattr(Block, "layers_in", property(counted, slot.__set__))
    for length in (64, 512):
        cache, names = new_cache(length), [b"%d" % number for number in range(length)]
        hold = Hold(cache, names)
        pull, push = pull_all(hold), Push(cache, hold, 0, names, SHAPE)
        for layer in reversed(range(LAYERS)):
            for index, name in enumerate(names):
                put_piece(push, layer, index, piece_of(name, layer), 0)
                hold.notify([index])
                assert taken(pull) == [(layer, index)]
                assert hold.layers_committed() == LAYERS - layer - (index < length - 1)
    assert looks[512] <= 8.1 * looks[64]


def test_eviction_takes_the_end_of_the_least_recently_used_chain():
    cache = new_cache(3)
    store(cache, [C])
    store(cache, [A, B])
    Hold(cache, [C]).release()
    store(cache, [D])
    assert (set(cache.visible), cache.evictions) == ({A, C, D}, 1)


def test_store_full_of_held_blocks_refuses_a_push_and_evicts_nothing_for_it():
    cache = new_cache(3)
    store(cache, [A, B, C])
    hold = Hold(cache, [A, B])
    with pytest.raises(StoreFullError):
        store(cache, [A, D, b"e"])
    assert (set(cache.visible), cache.pinned_blocks) == ({A, B, C}, 2)
    hold.release()
    store(cache, [A, D, b"e"])
    assert set(cache.visible) == {A, D, b"e"}


def test_push_that_dies_halfway_leaves_nothing():
    cache = new_cache(2)
    hold = Hold(cache, [A, B])
    store(cache, [A, B], hold, layers=[0])
    hold.release()
    assert (cache.visible, cache.used_bytes) == ({}, 0)


def test_second_push_completes_what_the_first_left_without_more_room():
    cache = new_cache(2)
    hold = Hold(cache, [A, B])
    store(cache, [A, B], hold, layers=[0])
    store(cache, [A, B], hold, layers=[1])
    assert set(cache.visible) == {A, B}


def test_push_outlives_its_request():
    cache = new_cache(1)
    hold = Hold(cache, [A])
    push = Push(cache, hold, 0, [A], SHAPE)
    put_layer(push, [A], 0)
    hold.release()
    put_layer(push, [A], 1)
    push.close()
    assert (list(cache.visible), cache.pinned_blocks) == ([A], 0)


def test_first_complete_copy_wins():
    cache = new_cache(2)
    late = Push(cache, None, 0, [A], SHAPE)
    store(cache, [A])
    for layer in range(LAYERS):
        put_piece(late, layer, 0, b"late", 0)
    late.close()
    assert pieces_in(cache.visible[A]) == [piece_of(A, 0), piece_of(A, 1)]
    assert cache.used_bytes == BLOCK_BYTES


def test_push_of_other_blocks_does_not_reach_a_request():
    cache = new_cache(2)
    hold = Hold(cache, [A])
    store(cache, [B], hold)
    assert taken(pull_all(hold)) == []


def test_discarded_block_is_hidden_at_once_and_replaced_by_the_next_push():
    cache = new_cache(2)
    store(cache, [A])
    hold, corrupt = Hold(cache, [A]), cache.visible[A]
    cache.discard(A)
    assert Hold(cache, [A]).stored_blocks == 0
    store(cache, [A], hold)
    assert hold.blocks[0] is cache.visible[A] is not corrupt
    assert cache.used_bytes == BLOCK_BYTES


def test_pull_keeps_to_its_ranges_and_its_frame_size():
    cache = new_cache(3)
    store(cache, [A, B, C])
    pull = Pull(Hold(cache, [A, B, C]), range(1, 3), range(1, 2), lambda: None)
    assert sorted(taken(pull, PIECE_BYTES) for _ in range(3)) == [[], [(1, 1)], [(1, 2)]]


chains = st.text("ab", min_size=1, max_size=3).map(
    lambda text: [text[: end + 1].encode() for end in range(len(text))]
)
indices = st.integers(0, 7)


class StoreMachine(RuleBasedStateMachine):
    @initialize(blocks=st.integers(1, 6))
    def build_store(self, blocks):
        self.listed, self.holds, self.pushes = {}, [], []
        self.cache = BlockCache(blocks * BLOCK_BYTES, self.listed.update)

    @rule(names=chains)
    def hold(self, names):
        hold = Hold(self.cache, names)
        self.holds.append((hold, pull_all(hold), set()))

    @precondition(lambda self: self.holds)
    @rule(index=indices)
    def release(self, index):
        hold, pull, _ = self.holds.pop(index % len(self.holds))
        pull.close()
        hold.release()

    @rule(index=indices, names=chains, first=st.integers(0, 2), whole=st.booleans())
    def push(self, index, names, first, whole):
        hold = self.holds[index][0] if index < len(self.holds) else None
        names = hold.hashes if hold else names
        first %= len(names)
        before = dict(self.cache.visible)
        held = {block.hash for block in self.claimed() if before.get(block.hash) is block}
        try:
            push = Push(self.cache, hold, first, names[first:], SHAPE)
        except StoreFullError:
            assert self.cache.visible == before
            return
        assert held <= set(self.cache.visible), "evicted a held block"
        self.pushes.append((push, names[first:]))
        if whole:
            for layer in range(LAYERS):
                self.put(-1, layer)
            self.close(-1)

    @precondition(lambda self: self.pushes)
    @rule(index=indices, layer=st.integers(0, LAYERS - 1))
    def put(self, index, layer):
        put_layer(*self.pushes[index % len(self.pushes)], layer)

    @precondition(lambda self: self.pushes)
    @rule(index=indices)
    def close(self, index):
        self.pushes.pop(index % len(self.pushes))[0].close()

    @rule(names=chains)
    def discard(self, names):
        self.cache.discard(names[-1])

    @precondition(lambda self: self.holds)
    @rule(index=indices, most=st.sampled_from([1, PIECE_BYTES + 1, 1000]))
    def pull(self, index, most):
        hold, pull, sent = self.holds[index % len(self.holds)]
        pieces = take_pieces(pull, most)
        for layer, position, block in pieces:
            assert (layer, position) not in sent
            assert piece_in(block, layer) == piece_of(hold.hashes[position], layer)
            sent.add((layer, position))
        if not pieces:
            for position, block in enumerate(hold.blocks):
                for layer, piece in enumerate(pieces_in(block) if block else []):
                    assert not piece or (layer, position) in sent, "a ready piece was not sent"

    def claimed(self):
        held = [block for hold, _, _ in self.holds for block in hold.blocks if block]
        return Counter(held + [block for push, _ in self.pushes for block in push._blocks])

    @invariant()
    def bytes_are_accounted_for_and_within_budget(self):
        cache, claimed = self.cache, self.claimed()
        alive = {*claimed, *cache.visible.values()}
        assert all(block.pins == claimed[block] for block in alive), "pins leaked"
        assert cache.pinned_bytes == cache.pinned_blocks * BLOCK_BYTES == len(claimed) * BLOCK_BYTES
        assert cache.used_bytes == len(alive) * BLOCK_BYTES <= cache.budget

    @invariant()
    def only_whole_blocks_are_visible_and_all_are_announced(self):
        for name, block in self.cache.visible.items():
            assert pieces_in(block) == [piece_of(name, layer) for layer in range(LAYERS)]
        known = {*self.cache.visible, *(self.cache.lower.sizes if self.cache.lower else ())}
        assert {name for name, there in self.listed.items() if there} == known
        assert self.cache.known_blocks == len(known)


def test_any_history_keeps_held_blocks_hides_partial_ones_and_leaks_nothing():
    run_state_machine_as_test(StoreMachine)


def test_that_check_notices_a_hold_that_is_never_released():
    machine = StoreMachine()
    machine.build_store(blocks=2)
    machine.push(0, [A], first=0, whole=True)
    machine.bytes_are_accounted_for_and_within_budget()
    Hold(machine.cache, [A])
    with pytest.raises(AssertionError, match="pins leaked"):
        machine.bytes_are_accounted_for_and_within_budget()
