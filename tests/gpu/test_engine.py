"""The engine on the cuda ops: each reply is right, and has the bits that it has alone."""

import asyncio
from functools import partial

import numpy as np
import pytest
import torch

from common.engine.core.events import EngineError
from common.engine.images import ImageFeatures
from common.engine.ops.cuda.ops import JUST_SAMPLED
from common.engine.speculation.costs import Costs
from common.engine.speculation.ngram import NgramDrafter
from common.engine.speculation.speculator import Speculator
from common.kv.tiles import Tile, TileSpan
from tests.cluster.harness import wait_for
from tests.engine import test_engine
from tests.engine.decoders import random_tokens
from tests.engine.test_engine import (
    generate,
    generate_together,
    new_job,
    prefill,
    running,
    score_reply,
)
from tests.gpu.devices import ON_CARD, ChosenDevice, by_name, cuda_ops, graph_decoder, slow

on_a_loop = partial(test_engine.on_a_loop, seconds=290)  # for the interpreter

TEXT = random_tokens(700)
NEW = 12 if ON_CARD else 8


def job_for(prompt, **sampling):
    return new_job(prompt, **{"max_tokens": NEW} | sampling)


def on_graphs(llama, **options):
    """As a worker runs."""
    return running(llama, load=graph_decoder, **options)


async def alone(llama, prompt, **sampling):
    """Cold, with no graph, and one step at a time."""
    async with running(llama, ops=cuda_ops()) as engine:
        return await generate(engine, job_for(prompt, **sampling))


async def drift(llama, prompt, reply):
    """How far the reply's logprobs are from what the native ops give its tokens."""
    async with running(llama) as engine:
        scored = await score_reply(engine, prompt, reply)
    return np.mean([abs(a.logprob - b.logprob) for a, b in zip(reply, scored, strict=True)])


async def assert_right(llama, prompts, replies):
    for prompt, reply in zip(prompts, replies, strict=True):
        assert await drift(llama, prompt, reply) < 0.06


@slow
@on_a_loop
async def test_cached_prefix_is_shared_by_wide_page_and_copied_beyond(llama):
    prompts = [TEXT[:600], TEXT[:300] + TEXT[:100], TEXT[:300] + TEXT[:250], TEXT[:40], TEXT[:513]]
    async with on_graphs(llama, pages=160, step_tokens=200) as engine:
        jobs = [job_for(prompt) for prompt in prompts]
        replies = [await generate(engine, job) for job in jobs]
    reused = [len(job.tokens) - 1 - job.computed_here for job in jobs]
    assert reused == [0, 288, 400, 32, 512]
    await assert_right(llama, prompts, replies)
    assert replies[2] == await alone(llama, prompts[2])
    assert await drift(llama, TEXT[1:601], replies[0]) > 0.3


@slow
@on_a_loop
async def test_twins_share_work_and_a_full_pool_preempts(llama):
    prompts = [TEXT[:506]] * 3
    async with on_graphs(llama, pages=7 * 16, step_tokens=150) as engine:
        jobs = [job_for(prompt, seed=seed) for seed, prompt in enumerate(prompts)]
        await assert_right(llama, prompts, await generate_together(engine, jobs))
        assert sum(job.computed_here for job in jobs) < 2 * 506
    prompts = [TEXT[:250], TEXT[1:251]]
    async with on_graphs(llama, pages=3 * 16) as engine:
        jobs = [job_for(prompt) for prompt in prompts]
        await assert_right(llama, prompts, replies := await generate_together(engine, jobs))
        assert engine.scheduler.preemptions > 0
    assert replies[1] == await alone(llama, prompts[1])


@slow
@on_a_loop
async def test_drafts_are_checked_across_the_end_of_a_wide_page(llama):
    prompt, speculator = [5, 6] * 125, Speculator(NgramDrafter(), Costs(0.08, 0.08))
    async with on_graphs(llama, plugins=[speculator]) as engine:
        reply = await generate(engine, job_for(prompt, max_tokens=24, logit_bias={9: 50}))
        assert engine.counters["speculation_accepted_tokens"] > 10
    await assert_right(llama, [prompt], [reply])
    assert reply == await alone(llama, prompt, max_tokens=24, logit_bias={9: 50})


def note_steps(engine):
    """Each step's first token, which shows whether it was queued ahead, and its rows."""
    steps, forward = [], engine.decoder.forward

    def noted(chunks):
        steps.append((chunks[0].tokens[0], len(chunks)))
        return forward(chunks)

    engine.decoder.forward = noted
    return steps


@slow
@on_a_loop
async def test_streams_run_ahead_and_one_that_ends_changes_no_bit_of_the_other(llama):
    asked = [([1, 2], {"max_tokens": 2}), ([3], {"max_tokens": 4, "repetition_penalty": 1.5})]
    async with on_graphs(llama) as engine:
        steps = note_steps(engine)
        replies = await generate_together(engine, [job_for(text, **own) for text, own in asked])
    assert (JUST_SAMPLED, 2) in steps and steps[-1] == (JUST_SAMPLED, 1)
    assert replies[1] == await alone(llama, asked[1][0], **asked[1][1])


@slow
@on_a_loop
async def test_newcomer_joins_streams_that_run_ahead_past_a_wide_page_and_to_the_contexts_end(
    llama,
):
    async def later(engine, first):
        await asyncio.to_thread(wait_for, lambda: len(first.tokens) >= 253, "two tokens")
        return await generate(engine, job_for(TEXT[5:25], max_tokens=3))

    def load(folder, ops, pages):
        return graph_decoder(folder, ops, pages=pages, context=262)

    async with running(llama, load=load, step_tokens=262) as engine:
        first, steps = job_for(TEXT[:251], max_tokens=12), note_steps(engine)
        replies = await asyncio.gather(generate(engine, first), later(engine, first))
    assert sum(token == JUST_SAMPLED for token, _ in steps) >= 9
    assert replies[0] == await alone(llama, TEXT[:251], max_tokens=12)
    assert replies[1] == await alone(llama, TEXT[5:25], max_tokens=3)


class Cramped(ChosenDevice):
    """Runs out of memory in the middle of any step of more than `room` tokens."""

    room = 1000

    def launch(self, kernel, grid, *arguments, **constants):
        if constants.get("ADD") and by_name(kernel, arguments, constants)["rows"] > self.room:
            if ON_CARD:
                torch.empty(1 << 42, dtype=torch.uint8, device=self.where)
            raise torch.OutOfMemoryError
        super().launch(kernel, grid, *arguments, **constants)


@slow
@on_a_loop
async def test_out_of_memory_preempts_and_shrinks_steps_and_no_reply_is_lost(llama, monkeypatch):
    monkeypatch.setattr("common.engine.core.pressure._STEPS_TO_DOUBLE", 6)
    prompts, device = [TEXT[:300], TEXT[1:90], TEXT[2:9]], Cramped()
    async with on_graphs(llama, ops=cuda_ops(device), step_tokens=256) as engine:
        device.room, engine.decoder.mixed_graphs = 70, {}  # a graph needs no more memory
        jobs = [job_for(prompt) for prompt in prompts]
        await assert_right(llama, prompts, await generate_together(engine, jobs))
        assert engine.scheduler.preemptions == engine.counters["out_of_memory"] > 0
        device.room = 1000
        await generate(engine, job_for([1], max_tokens=24))
        assert engine.scheduler.limits.step_tokens == 256


@slow
@on_a_loop
async def test_fill_keeps_its_pages_when_memory_runs_out(llama):
    async with running(llama, ops=cuda_ops(device := Cramped())) as filler:
        device.room = 100
        kv, _ = await prefill(filler, TEXT[:300])
        assert (filler.counters["out_of_memory"], filler.scheduler.preemptions) == (2, 0)
    async with running(llama) as engine:
        reply = await generate(engine, job_for(TEXT[:300]), kv)
    await assert_right(llama, [TEXT[:300]], [reply])


@slow
@on_a_loop
async def test_request_ends_if_not_even_one_token_fits_and_the_worker_lives_on(llama):
    async with running(llama, ops=cuda_ops(device := Cramped())) as engine:
        device.room = 0
        with pytest.raises(EngineError, match="out of device memory"):
            await asyncio.wait_for(generate(engine, job_for(TEXT[:20])), 60)
        device.room = 1000
        await assert_right(llama, [TEXT[:20]], [await generate(engine, job_for(TEXT[:20]))])


@pytest.mark.slow
@on_a_loop
async def test_request_ends_if_its_picture_runs_out_of_memory_and_the_worker_lives_on(llama):
    class FullEncoder:
        encoded = 0

        def encode(self, tile):
            yield
            raise torch.OutOfMemoryError

    images, job = ImageFeatures(FullEncoder()), job_for([1])
    async with running(llama, ops=cuda_ops(), plugins=[images]) as engine:
        with pytest.raises(EngineError, match="out of device memory"):
            await engine.run_between_steps(
                job, images.encode(job, Tile(TileSpan(0, 1, 1), b"", 0, b""))
            )
        assert len(await generate(engine, job_for([1]))) == NEW
