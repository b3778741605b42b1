"""The planner and the splitter."""

import copy
import json
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.engine.core.chunk import ScheduledChunk
from common.engine.sharding.microbatches import split_step
from common.machine.errors import StartupError
from common.model.families import read_spec
from common.model.plans import choose_grid, cut_layers
from common.model.shards import Grid

SPEC = read_spec(
    {
        "model_type": "llama",
        "vocab_size": 100,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
    }
)


def excess(layers, rooms, cuts):
    loads = (sum(layers[first:end]) for first, end in pairwise(cuts))
    return sum(max(0, load - room) for load, room in zip(loads, rooms, strict=True))


def test_small_worker_is_not_overfilled():
    assert cut_layers([1] * 12, [4, 4, 4, 1])[-2] == 11


def test_layers_go_in_proportion_to_memory():
    assert cut_layers([10] * 28, [2400, 2400, 800]) == (0, 12, 24, 28)


@given(st.lists(st.integers(1, 50), min_size=4, max_size=10), st.data())
def test_cut_covers_the_layers_in_order_and_fits_whenever_any_cut_does(layers, data):
    rooms = data.draw(st.lists(st.integers(-20, 200), min_size=1, max_size=4))
    cuts = cut_layers(layers, rooms)
    every = [(0, *own, len(layers)) for own in combinations(range(1, len(layers)), len(rooms) - 1)]
    assert cuts in every
    assert excess(layers, rooms, cuts) == min(excess(layers, rooms, other) for other in every)


@given(st.integers(1, 4), st.sampled_from([1, 2, 4]))
def test_ranks_share_out_each_layer_once_and_rank_0_has_the_head(stages, columns):
    grid = choose_grid(SPEC, stages, columns, None)
    shards = [grid.shard(rank) for rank in range(grid.size)]
    held = [(layer, head) for own in shards for layer in own.layers for head in own.share(4)]
    assert sorted(held) == [(layer, head) for layer in range(4) for head in range(4)]
    assert [own.has_head(SPEC) for own in shards] == [True] + [False] * (grid.size - 1)
    assert sum(own.embeds for own in shards) == 1


def _plan(*stages, version=1):
    shards = [{"first_layer": first, "end_layer": end} for first, end in stages]
    return json.dumps({"version": version, "shards": shards}, indent=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plan_is_read_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "plan").write_text(_plan((0, 3), (3, 4)), encoding, newline="\r\n")
    assert choose_grid(SPEC, None, 1, str(path)) == Grid((0, 3, 4))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "is not what"),
        ("[]", "is not what"),
        (_plan((0, 4), version=2), "has version 2"),
        (_plan(), "does not cover"),
        (_plan((0, 2), (3, 4)), "does not cover"),
        (_plan((0, 2), (2, 5)), "does not cover"),
        (_plan((0, 4), (4, 4)), "does not cover"),
    ],
)
def test_wrong_plan_is_refused(tmp_path, text, problem):
    (path := tmp_path / "plan").write_text(text)
    with pytest.raises(StartupError, match=problem):
        choose_grid(SPEC, None, 1, str(path))


@st.composite
def steps(draw):
    """Each sequence has a page of its own, which names it."""
    chunks = []
    for number in range(draw(st.integers(1, 5))):
        start, tokens, features = draw(st.integers(0, 99)), [], []
        for is_image, size in draw(
            st.lists(st.tuples(st.booleans(), st.integers(1, 12)), min_size=1, max_size=4)
        ):
            if is_image:
                features.append((start + len(tokens), np.full((size, 1), size, np.float32)))
            tokens += range(len(tokens), len(tokens) + size)
        logits = draw(st.integers(0, len(tokens)))
        chunks.append(ScheduledChunk(tokens, start, [number], logits, tuple(features)))
    return chunks


def rows(chunks):
    """All that the decoder is told of each token."""
    found = []
    for chunk in chunks:
        end = chunk.start + len(chunk.tokens)
        assert all(chunk.start <= at <= end - len(own) for at, own in chunk.features)
        images = {at + row: own[row, 0] for at, own in chunk.features for row in range(len(own))}
        for at, token in enumerate(chunk.tokens, chunk.start):
            found.append((chunk.pages, at, token, at >= end - chunk.logits, images.get(at)))
    return found


@given(steps(), st.integers(0, 60))
def test_halves_are_the_step_nearly_equal_and_cut_no_image(step, least):
    before = rows(copy.deepcopy(step))
    halves = split_step(step, least)
    assert rows(step) == before == [row for half in halves for row in rows(half)]
    sizes = [len(rows(half)) for half in halves]
    assert all(chunk.tokens for half in halves for chunk in half)
    if not 0 < least <= len(before):
        assert sizes == [len(before)]
    else:
        image = max((len(own) for chunk in step for _, own in chunk.features), default=0)
        assert len(sizes) <= 2
        assert abs(2 * sizes[0] - len(before)) <= image + 1
