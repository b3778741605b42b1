"""Every family's images on the cuda ops, against transformers and bit for bit."""

import asyncio

import pytest

from common.engine.gpu.selftest import certify_kernels
from common.engine.images import ImageFeatures
from common.engine.ops.cuda.ops import JUST_SAMPLED
from common.kv.tiles import tile_cut_at
from tests.engine.decoders import same_bits
from tests.engine.test_engine import generate, generate_together, new_job, running
from tests.engine.test_images import (  # noqa: F401 (`case` is a fixture)
    all_logits,
    both_encoders,
    case,
    error,
    error_within,
    every_family,
    features_of,
    job_for,
    opened,
)
from tests.gpu.devices import ON_CARD, cuda_ops, slow
from tests.gpu.test_engine import note_steps, on_a_loop, on_graphs

pytestmark = slow


@every_family
def test_images_match_transformers_and_chunks_change_no_bit(case, family):  # noqa: F811
    own = case(family)
    logits = all_logits(own, cuda_ops())
    assert error(logits, own) < 0.02
    assert all(error_within(logits, own, tile) < 0.02 for tile in own.tiles)
    spans = [tile.span for tile in own.tiles]
    allowed = [end for end in range(1, len(own.tokens)) if not tile_cut_at(spans, end)]
    assert same_bits(all_logits(own, cuda_ops(), allowed[:: 7 if ON_CARD else 70]), logits)


@both_encoders
def test_self_test_passes_with_images(case, family):  # noqa: F811
    certify_kernels(ops := cuda_ops(), opened(case(family).folder).spec)
    assert ops.reproducible and not ops.attention.name.endswith("in one shape")


@pytest.mark.skipif(not ON_CARD, reason="the interpreter would take many minutes")
@both_encoders
@on_a_loop
async def test_reply_after_images_has_the_same_bits_in_graphs_and_ahead(case, family):  # noqa: F811
    own = await asyncio.to_thread(case, family)  # it runs an event loop of its own
    features = features_of(opened(own.folder), cuda_ops(), own.tiles)

    async with running(own.folder, ops=cuda_ops(), plugins=[ImageFeatures(None)]) as engine:
        alone = [await generate(engine, job) for job in (job_for(own, features), new_job([1]))]
    plugins = [ImageFeatures(None)]
    async with on_graphs(own.folder, plugins=plugins, step_tokens=9) as engine:
        steps = note_steps(engine)
        assert await generate_together(engine, [job_for(own, features), new_job([1])]) == alone
        assert await generate(engine, job_for(own, features)) == alone[0]
    assert (JUST_SAMPLED, 1) in steps
