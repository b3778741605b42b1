"""On the cuda ops too, the decoder's bits depend on the tokens and on nothing else."""

import random
from functools import partial

import pytest

from common.engine.core.chunk import ScheduledChunk
from common.model.families import FAMILIES
from tests.engine.decoders import (
    last_logits,
    load_decoder,
    logits_after,
    random_tokens,
    read_kv,
    read_needed,
    same_bits,
    step,
)
from tests.engine.test_families import model  # noqa: F401 (a fixture)
from tests.gpu.devices import ON_CARD, cuda_ops, graph_decoder, pages_of, slow

# The interpreter would take minutes to get past a wide page's end for each family.
LENGTH = 1000 if ON_CARD else 50
TOKENS = random_tokens(LENGTH)


@slow
@pytest.mark.parametrize(
    ("family", "int8"), [*((own, False) for own in FAMILIES), ("qwen3", True), ("gpt_oss", True)]
)
def test_chunks_company_pages_and_graphs_change_no_bit(model, family, int8):  # noqa: F811
    folder, chance = model(family)[0], random.Random(family)
    alone = load_decoder(folder, cuda_ops(int8=int8))
    expected = step(alone, [ScheduledChunk(TOKENS[:32], 0, own_pages := pages_of(0, 1, 2, 3), 32)])
    last = last_logits(alone, TOKENS, pages=own_pages)

    busy, pages = graph_decoder(folder, cuda_ops(int8=int8)), pages_of(6, 2, 7, 4)
    start = 0
    for count, company in ((1, 0), (2, 1), (1, 30), (17, 0), (3, 2), (LENGTH - 25, 1), (1, 0)):
        wanted = count if start + count < 32 else 1
        other = ScheduledChunk(random_tokens(company, 1), 0, pages_of(0), min(company, 2))
        chunks = [ScheduledChunk(TOKENS[start : start + count], start, pages, wanted)]
        chunks.insert(at := chance.randrange(2) if company else 1, other)
        found = step(busy, [chunk for chunk in chunks if chunk.tokens])
        found = found[:wanted] if at else found[-wanted:]
        if wanted == count and start < 32:
            assert same_bits(found, expected[start : start + count])
        start += count
    assert same_bits(found[0], last)
    blocks = LENGTH // 16
    assert read_needed(busy, pages[:blocks]) == read_needed(alone, own_pages[:blocks])
    edited = [*TOKENS[:-9], TOKENS[-9] ^ 1, *TOKENS[-8:]]  # inside every window
    assert not same_bits(last_logits(alone, edited, pages=own_pages), last)


@slow
def test_padding_of_a_graph_stores_nothing_and_goes_to_no_expert(model):  # noqa: F811
    decoder, replayed = graph_decoder(model("mixtral")[0]), []
    graph = decoder.graphs[4]
    decoder.graphs[4] = graph._replace(replay=lambda: replayed.append(graph.replay()))
    found = step(decoder, [ScheduledChunk(TOKENS[:3], 0, pages_of(1), 3)])
    assert len(replayed) == 1
    assert sum(decoder.routed_tokens()[0]) == 3 * 2
    assert not any(read_kv(decoder, [page for page in range(128) if page != 16]))
    decoder.graphs, decoder.mixed_graphs = {}, {}
    assert same_bits(logits_after(decoder, TOKENS, [3], pages=pages_of(2)), found[2:])


@slow
@pytest.mark.parametrize("family", FAMILIES if ON_CARD else ["gemma4_text", "lfm2"])
def test_streams_and_prompts_share_a_graph_and_no_bit_changes(model, family):  # noqa: F811
    plain, busy = load_decoder(model(family)[0], cuda_ops()), graph_decoder(model(family)[0])
    replayed = []
    for rows, graph in busy.mixed_graphs.items():
        noted = partial(lambda own: (replayed.append(own.room.rows), own.replay()), graph)
        busy.mixed_graphs[rows] = graph._replace(replay=noted)
    # Each sequence's tokens in the step, and how many of them want logits.
    steps = [[(3, 0), (19, 0), (20, 2)], [(1, 1), (10, 1), (0, 0)], [(2, 2), (18, 0), (1, 1)]]
    starts = [0, 0, 0]
    for step_sizes in steps:
        chunks = []
        for at, (count, logits) in enumerate(step_sizes):
            tokens = random_tokens(50, at)[starts[at] : starts[at] + count]
            chunks += [ScheduledChunk(tokens, starts[at], pages_of(at + 1), logits)] * bool(count)
            starts[at] += count
        assert same_bits(step(busy, chunks), step(plain, chunks))
    assert replayed == [48, 32, 32]
    assert read_needed(busy, pages_of(2)[:2]) == read_needed(plain, pages_of(2)[:2])
