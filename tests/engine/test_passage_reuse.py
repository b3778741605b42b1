"""Moving a passage's KV to another place in a prompt, and computing only what lies between."""

from dataclasses import replace

import numpy as np
import pytest

from common.corpora.encoder import pool_keys
from common.corpora.passages import plan_reuse, reused_positions
from common.engine.core.chunk import ScheduledChunk
from common.engine.core.page_pool import PagePool
from common.engine.core.scheduler import Limits, Scheduler
from common.engine.core.sequence import Sequence, State
from common.engine.goals import Generation
from common.engine.ops.reference import TorchOps
from common.engine.runner.kv_shift import KvShift
from common.kv.handoff import root_of
from common.kv.layout import HiddenLayout
from kvrelay.v1.store_pb2 import Graft, Handoff, Reuse
from tests.engine.decoders import load_decoder, native_ops, random_tokens, rms
from tests.tiny_families import save_tiny

PASSAGE = random_tokens(80, seed=1)


def pieces_of(decoder, tokens):
    pages, layers = list(range(len(tokens) // 16)), range(len(decoder.spec.layers))
    decoder.queue([ScheduledChunk(tokens[: 16 * len(pages)], 0, pages, 0)])
    decoder.ops.run()
    data = decoder.pages.read([n for n in layers for _ in pages], pages * len(layers))
    return np.frombuffer(data, np.uint8).reshape(len(layers), len(pages), -1)


@pytest.fixture(scope="module", params=["bfloat16", "int8", "float32", "yarn", "latent"])
def decoder(request, llama, tmp_path_factory):
    if family := {"yarn": "llama", "latent": "deepseek_v3"}.get(request.param):
        return load_decoder(save_tiny(family, tmp_path_factory.mktemp(family)))
    if request.param == "float32":
        return load_decoder(llama, TorchOps("float32", 1))
    return load_decoder(llama, native_ops(int8=request.param == "int8"))


@pytest.mark.parametrize(("head", "start"), [(21, 208), (21, 5), (16, 48)])
def test_moved_first_layer_is_what_would_be_computed_there(decoder, head, start):
    """Only the first layer's KV is free of whatever went before."""
    arithmetic, first = KvShift(decoder.spec, decoder.layout), -(-start // 16)
    source = pieces_of(decoder, [*random_tokens(head), *PASSAGE, *[0] * 16])
    block, skipped = divmod(16 * first - start + head, 16)
    wanted = pieces_of(decoder, [*random_tokens(start), *PASSAGE])[:1, first : first + 4]

    def error(distance):
        moved = arithmetic.move(source[:, block:], skipped, 4, distance)[:1]
        ours, theirs = (arithmetic._parts(pieces) for pieces in (moved, wanted))
        if decoder.ops.reproducible:
            assert all((ours[name] == theirs[name]).all() for name in ours if name[0] == "v")
        keys = arithmetic._load_keys(theirs, 0).ravel()
        return rms(arithmetic._load_keys(ours, 0).ravel() - keys) / rms(keys)

    bound = {"bfloat16": 0.005, "int8": 0.012, "float32": 1e-4}[decoder.layout.kv.dtype]
    assert error(start - head) < bound
    assert error(start - head + 1) > 0.05


def test_pooled_keys_do_not_depend_on_position(decoder):
    arithmetic = KvShift(decoder.spec, decoder.layout)

    def pooled(head, passage):
        pieces = pieces_of(decoder, [*random_tokens(head), *passage, *[0] * 16])
        return pool_keys(arithmetic.unrotated_keys(pieces[:1], [0], range(head, head + 80)), 64)

    near, far, other = pooled(3, PASSAGE), pooled(300, PASSAGE), pooled(3, random_tokens(80, 2))
    assert len(near) == 2
    assert np.abs(near.astype(int) - far).max() <= 2 < np.abs(near.astype(int) - other).mean()
    assert np.allclose(np.linalg.norm(near.astype(float), axis=-1), 127, atol=2)


def test_a_draft_heads_states_move_with_their_tokens(llama):
    decoder = load_decoder(llama)
    layout = replace(decoder.layout, hidden=HiddenLayout(72, decoder.layout.piece_bytes))
    extra, states = layout.pieces - layout.kv.layers, np.arange(48 * 72, dtype=np.uint16)

    def stored(values):
        rows = np.zeros((len(values) // (16 * 72), extra * layout.piece_bytes), np.uint8)
        rows[:, : layout.hidden.state_bytes] = values.view(np.uint8).reshape(len(rows), -1)
        return rows.reshape(len(rows), extra, -1).swapaxes(0, 1)

    source = np.zeros((layout.pieces, 3, layout.piece_bytes), np.uint8)
    source[layout.kv.layers :] = stored(states)
    moved = KvShift(decoder.spec, layout).move(source, 5, 2, 40)
    assert (moved[layout.kv.layers :] == stored(states[5 * 72 : 37 * 72])).all()


def test_reuse_spares_each_passages_first_tokens_and_the_prompts_end():
    prompt, spans = random_tokens(200), [range(10, 70), range(70, 90), range(90, 195)]
    reused = plan_reuse(prompt, spans, prompt[:10], 8)
    assert reused_positions(reused, 192) == (range(16, 64), range(112, 176))
    assert plan_reuse(prompt, spans, [1, 2], 8)[0].first_block == 2
    assert plan_reuse(prompt, spans, [1, 2], 1000) == []
    for wrong in (reused[::-1], [Graft(start=20, end=70, first_block=1, end_block=2)]):
        with pytest.raises(ValueError, match="does not fit"):
            reused_positions(wrong, 200)


@pytest.mark.parametrize(
    ("ratio", "blocks"),
    [
        (0, [(1, 6), (7, 12), (13, 18)]),
        (0.01, [(1, 6), (7, 12), (14, 18)]),
        (0.16, [(1, 6), (7, 12), (16, 18)]),
        (0.38, [(1, 6), (9, 12)]),
        (1, [(1, 6)]),  # the first passage's KV is exact as it is
    ],
)
def test_a_ratio_is_spent_on_the_last_passages_each_from_its_start(ratio, blocks):
    prompt, spans = random_tokens(340), [range(10, 100), range(100, 200), range(200, 300)]
    reused = plan_reuse(prompt, spans, prompt[:10], 4, ratio)
    assert [(own.first_block, own.end_block) for own in reused] == blocks
    assert len(reused_positions(reused, 340)) == len(blocks)


def test_a_ratio_passes_over_passages_too_short_to_reuse_and_can_cover_all():
    prompt, spans = random_tokens(240), [range(10, 100), range(100, 200), range(200, 205)]
    reused = plan_reuse(prompt, spans, [1], 4, 0.1)
    assert reused_positions(reused, 240) == (range(16, 96), range(144, 192))
    assert plan_reuse(prompt, spans, [1], 0, 1) == []


def test_root_covers_the_head_and_the_policy():
    prompt, spans = random_tokens(200), [range(10, 100), range(100, 180)]
    reuses = [
        Reuse(head=head, grafts=plan_reuse(prompt, own, head, *policy))
        for head, own, *policy in (
            ([1], spans, 4),
            ([2], spans, 4),
            ([1], spans, 20),
            ([1], spans, 4, 0.05),
            ([1], spans, 4, 0.15),
            ([1], spans[:1], 4),
            ([1], [], 4),
        )
    ]
    roots = [root_of(Handoff(system_fingerprint="f", reuse=reuse)) for reuse in reuses]
    assert len(set(roots)) == len(roots)
    assert roots[-1] == root_of(Handoff(system_fingerprint="f"))


def test_a_step_spends_its_budget_only_between_passages_and_preemption_loads_again():
    scheduler = Scheduler(PagePool(8), Limits(step_tokens=20, sequences=4))
    older = Sequence(random_tokens(16), b"a", Generation(None))
    preloaded = Sequence(
        random_tokens(100), b"b", Generation(None), preloaded=(range(16, 48), range(64, 96))
    )
    for sequence in (older, preloaded):
        scheduler.add(sequence)
    for sequence in scheduler.reserve():
        scheduler.start(sequence, sequence.page_generation, int(sequence is older))
    assert dict(scheduler.plan())[preloaded] == 52
    assert preloaded.runs_within(52) == [range(16), range(48, 52)]
    scheduler.advance(preloaded, 52)
    assert dict(scheduler.plan())[preloaded] == 48
    older.append(0)
    scheduler.plan()
    scheduler.remove(older)
    assert scheduler.reserve() == [preloaded]
    assert preloaded.state is State.LOADING
