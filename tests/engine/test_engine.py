"""The engine with its real thread, scheduler and decoder."""

import asyncio
import functools
import math
import threading
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager

import pytest

from common.engine.client import EngineClient, Job
from common.engine.core.events import EngineError, NotFiniteError, Progress, Reservation
from common.engine.core.pacing import Pacing
from common.engine.core.scheduler import Limits
from common.engine.core.seams import StepPlugin
from common.engine.goals import Fill, Generation, GivenTokens, Scoring
from common.engine.speculation.speculator import Speculator
from common.machine.step_time import Work
from common.sampling.policy import SamplingPolicy
from common.worker.loading import new_runner
from kvrelay.v1.inference_pb2 import Sampling
from tests.engine.decoders import (
    KERNELS,
    every_layer,
    load_decoder,
    native_ops,
    random_tokens,
    read_kv,
)

PROMPTS = [random_tokens(length, seed=length) for length in (1, 15, 16, 17, 32, 33, 250, 530)]
NEW_TOKENS = 40


def on_a_loop(test, seconds=120):
    @functools.wraps(test)
    def run(*args, **kwargs):
        return asyncio.run(asyncio.wait_for(test(*args, **kwargs), seconds))

    return run


class GatedPolicy(SamplingPolicy):
    """Holds up the engine's thread while `gate` is clear, so that a test fixes who goes first."""

    def __init__(self, sampling, prompt_tokens):
        super().__init__(sampling, prompt_tokens)
        self.gate = threading.Event()
        self.gate.set()

    def sampling_params(self, tokens):
        assert self.gate.wait(60)
        return super().sampling_params(tokens)


def new_job(prompt, *, so_far=(), root=b"root", **sampling):
    defaults = {"max_tokens": NEW_TOKENS, "temperature": 1.0, "top_p": 0.95, "seed": 7}
    policy = GatedPolicy(Sampling(**defaults | sampling, logprobs=3), len(prompt))
    return Job([*prompt, *so_far], root, Generation(policy))


@asynccontextmanager
async def running(
    folder,
    *,
    ops=None,
    pages=128,
    step_tokens=1024,
    sequences=32,
    load=load_decoder,
    plugins=(),
    **options,
):
    decoder = load(folder, ops, pages=pages)
    speculates = any(isinstance(plugin, Speculator) for plugin in plugins)
    runner = new_runner(decoder, pages, Limits(step_tokens, sequences), speculates=speculates)
    engine = EngineClient(runner, lambda changes: None, plugins, **options)
    try:
        yield engine
        if not engine.failed.is_set():
            await settled(engine)
            assert engine.scheduler.pool.pinned == 0
    finally:
        await engine.stop()


async def settled(engine):
    """Commands are obeyed in order, so an answer means that all earlier ones are done."""
    async with engine.pinned([]):
        pass


async def next_result(engine, job):
    """Starts it again whenever it has been preempted, as its worker would."""
    while isinstance(event := await job.next_event(), Reservation):
        await engine.start(job, event.page_generation, event.cached_blocks)
    return event


async def samples_of(engine, job):
    samples = []
    while True:
        event = await next_result(engine, job)
        samples.append(event.sample)
        if event.finish_reason:
            return samples


async def generate(engine, job, kv=b""):
    """`kv` stands for what a pull would bring: whole blocks, from the first."""
    with engine.admit(job):
        while True:
            reservation = await job.next_event()
            pulled = len(kv) // engine.decoder.layout.block_bytes
            engine.write(
                job, reservation.page_generation, *every_layer(engine.decoder, range(pulled)), kv
            )
            if await engine.start(
                job, reservation.page_generation, max(pulled, reservation.cached_blocks)
            ):
                return await samples_of(engine, job)


async def generate_together(engine, jobs):
    """No job gets a token until all have been started."""

    async def finish(job, stack):
        with stack:
            return await samples_of(engine, job)

    stacks, starts = [ExitStack() for _ in jobs], []
    for job, stack in zip(jobs, stacks, strict=True):
        job.goal.policy.gate.clear()
        stack.enter_context(engine.admit(job))
        reservation = await job.next_event()
        starts.append(engine.start(job, reservation.page_generation, reservation.cached_blocks))
    started = asyncio.gather(*starts)
    await asyncio.sleep(0)
    for job in jobs:
        job.goal.policy.gate.set()
    assert all(await started)
    return await asyncio.gather(*map(finish, jobs, stacks))


async def prefill(engine, prompt):
    """The KV of the prompt's full blocks, and the progress that was reported on the way."""
    with engine.admit(Job(list(prompt), b"root", Fill())) as job:
        reservation = await job.next_event()
        assert await engine.start(job, reservation.page_generation, reservation.cached_blocks)
        blocks, events = len(job.hashes), []
        while Progress(blocks, blocks, 0) not in events:
            events.append(await job.next_event())
        return read_kv(engine.decoder, job.pages[:blocks]), events


async def score(engine, tokens, first):
    """The samples that report on `tokens[first:]`."""
    job = Job(tokens[:-1], b"root", Scoring(first - 1, GivenTokens(tokens, 3)))
    with engine.admit(job):
        samples = []
        while len(samples) < len(tokens) - first:
            samples += (await next_result(engine, job)).samples
        return samples


def score_reply(engine, prompt, reply):
    return score(engine, prompt + [sample.token for sample in reply], len(prompt))


@pytest.fixture(scope="module")
@on_a_loop
async def replies(llama):
    """Each prompt's tokens and logprobs, alone and cold."""
    async with running(llama) as engine:
        return [await generate(engine, new_job(prompt)) for prompt in PROMPTS]


@on_a_loop
async def test_another_seed_gives_another_reply(llama, replies):
    async with running(llama) as engine:
        for prompt, reply in zip(PROMPTS, replies, strict=True):
            assert len(reply) == NEW_TOKENS
            assert all(sample.logprob < 0 and len(sample.top) == 3 for sample in reply)
            assert await generate(engine, new_job(prompt, seed=8)) != reply


@pytest.mark.parametrize("step_tokens", [1, 3, 16, 17, 63, 64, 300, 1024])
@on_a_loop
async def test_reply_is_unchanged_in_a_batch_with_any_step_budget(llama, replies, step_tokens):
    async with running(llama, step_tokens=step_tokens) as engine:
        assert await generate_together(engine, [new_job(prompt) for prompt in PROMPTS]) == replies


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("kernels", KERNELS)
@on_a_loop
async def test_reply_is_unchanged_by_kernels_and_threads(llama, replies, kernels, threads):
    async with running(llama, ops=native_ops(kernels, threads)) as engine:
        assert await generate_together(engine, [new_job(prompt) for prompt in PROMPTS]) == replies


@on_a_loop
async def test_reply_is_unchanged_when_its_prompt_is_cached(llama, replies):
    async with running(llama) as engine:
        for prompt, reply in zip(PROMPTS, replies, strict=True):
            cold, warm, stranger = new_job(prompt), new_job(prompt), new_job(prompt, root=b"other")
            for job in (cold, warm, stranger):
                assert await generate(engine, job) == reply
            assert cold.computed_here == stranger.computed_here == len(prompt) + NEW_TOKENS - 1
            assert cold.computed_here - warm.computed_here == (len(prompt) - 1) // 16 * 16


@on_a_loop
async def test_twins_in_one_batch_share_work_and_get_the_same_reply(llama, replies):
    async with running(llama, step_tokens=100) as engine:
        twins = [new_job(PROMPTS[-1]) for _ in range(3)]
        assert await generate_together(engine, twins) == [replies[-1]] * 3
        assert sum(job.computed_here for job in twins) < 2 * len(PROMPTS[-1])


@pytest.mark.parametrize(("pages", "preempted"), [(11, True), (128, False)])
@on_a_loop
async def test_reply_is_unchanged_when_it_is_preempted(llama, replies, pages, preempted):
    async with running(llama, pages=pages) as engine:
        jobs = [new_job(prompt) for prompt in PROMPTS[:6]]
        assert await generate_together(engine, jobs) == replies[:6]
        assert (engine.scheduler.preemptions > 0) == preempted


@on_a_loop
async def test_reply_is_unchanged_when_it_has_to_queue(llama, replies):
    async with running(llama, pages=36, sequences=2) as engine:
        queued = [generate(engine, new_job(prompt)) for prompt in PROMPTS]
        assert await asyncio.gather(*queued) == replies


@pytest.mark.parametrize("done", [1, 6, 39])
@on_a_loop
async def test_reply_resumes_elsewhere_from_its_tokens(llama, replies, done):
    async with running(llama) as engine:
        for prompt, reply in zip(PROMPTS, replies, strict=True):
            job = new_job(prompt, so_far=[sample.token for sample in reply[:done]])
            assert await generate(engine, job) == reply[done:]


@on_a_loop
async def test_reply_is_unchanged_on_kv_from_another_engine(llama, replies):
    async with running(llama, step_tokens=100) as filler, running(llama) as engine:
        kv, _ = await prefill(filler, PROMPTS[-1])
        job = new_job(PROMPTS[-1])
        assert await generate(engine, job, kv) == replies[-1]
        assert job.computed_here == len(PROMPTS[-1]) % 16 + NEW_TOKENS - 1

        wrong, _ = await prefill(filler, PROMPTS[-1][::-1])
        assert await generate(engine, new_job(PROMPTS[-1], root=b"other"), wrong) != replies[-1]


@pytest.mark.parametrize("step_tokens", [1, 17, 100, 1024])
@on_a_loop
async def test_score_is_what_generation_reported_cold_cached_and_among_streams(
    llama, replies, step_tokens
):
    async with running(llama, step_tokens=step_tokens) as engine:
        for _ in ("cold", "cached"):
            scores = map(functools.partial(score_reply, engine), PROMPTS, replies)
            streams = (generate(engine, new_job(prompt)) for prompt in PROMPTS[:4])
            assert await asyncio.gather(*scores, *streams) == replies + replies[:4]


@on_a_loop
async def test_score_of_a_whole_text_needs_few_rows_of_logits(llama, replies):
    tokens = PROMPTS[-1] + [sample.token for sample in replies[-1]]
    async with running(llama) as engine:
        samples = await score(engine, tokens, 1)
        assert len(engine.decoder.logits.numpy()) == 32
    assert [sample.token for sample in samples] == tokens[1:]
    assert samples[-NEW_TOKENS:] == replies[-1]


@on_a_loop
async def test_score_is_unchanged_when_it_is_preempted(llama, replies):
    tokens = random_tokens(513)
    async with running(llama) as engine:
        expected = await score(engine, tokens, 1)
    async with running(llama, pages=35, step_tokens=2) as engine:
        stream = new_job(PROMPTS[3])
        stream.goal.policy.gate.clear()
        with engine.admit(stream):
            assert await engine.start(stream, (await stream.next_event()).page_generation, 0)
            scoring = asyncio.create_task(score(engine, tokens, 1))
            await asyncio.sleep(0)
            stream.goal.policy.gate.set()
            assert await samples_of(engine, stream) == replies[3]
        assert await scoring == expected
        assert engine.scheduler.preemptions > 0


@pytest.mark.parametrize("fails", [False, True])
@on_a_loop
async def test_policy_that_is_slow_to_prepare_holds_up_only_its_own_job(llama, replies, fails):
    async with running(llama) as engine:
        slow, pending = new_job(PROMPTS[3]), Future()
        slow.goal.policy.prepare = lambda tokens: pending
        with engine.admit(slow):
            assert await engine.start(slow, (await slow.next_event()).page_generation, 0)
            first = (await slow.next_event()).sample
            assert await generate(engine, new_job(PROMPTS[4])) == replies[4]
            assert slow.events.empty()
            if fails:
                pending.set_exception(KeyError("too complex"))
                with pytest.raises(KeyError):
                    await slow.next_event()
            else:
                pending.set_result(None)
                assert [first, *await samples_of(engine, slow)] == replies[3]
        assert not engine.failed.is_set()


@on_a_loop
async def test_prefill_reports_each_chunk_and_each_layer_of_the_last(llama, monkeypatch):
    monkeypatch.setattr("common.engine.core.loop._REPORT_SECONDS", 0)  # as if layers were slow
    async with running(llama, step_tokens=40) as engine:
        _, events = await prefill(engine, random_tokens(70))
    last_chunk = [Progress(2, 4, layers) for layers in (1, 2, 3)]
    assert events == [Progress(0, 2, 3), *last_chunk, Progress(4, 4, 0)]


@on_a_loop
async def test_prefill_reports_layers_of_any_chunk_once_enough_kv_is_unreported(llama, monkeypatch):
    async with running(llama, step_tokens=32) as engine:
        two_layers = 2 * 2 * engine.decoder.layout.piece_bytes
        monkeypatch.setattr("common.engine.core.loop._REPORT_BYTES", two_layers)
        _, events = await prefill(engine, random_tokens(70))
    assert events[:2] == [Progress(0, 2, 2), Progress(0, 2, 3)]


@on_a_loop
async def test_stop_token_or_max_tokens_may_end_a_reply_at_its_first_token(llama, replies):
    first = replies[3][0]
    async with running(llama) as engine:
        assert await generate(engine, new_job(PROMPTS[3], stop_token_ids=[first.token])) == [first]
        assert await generate(engine, new_job(PROMPTS[3], max_tokens=1)) == [first]


@on_a_loop
async def test_write_after_a_job_has_ended_touches_no_page(llama):
    async with running(llama, pages=2) as engine:
        piece = b"\x01" * engine.decoder.layout.piece_bytes
        with engine.admit(new_job(PROMPTS[3])) as job:
            page_generation = (await job.next_event()).page_generation
            empty = read_kv(engine.decoder, [0, 1])
            engine.write(job, page_generation, [0], [0], piece)
            written = read_kv(engine.decoder, [0, 1])
            assert written != empty
        engine.write(job, page_generation, [1], [0], piece)
        await settled(engine)
        engine.write(job, page_generation, [1], [0], piece)
        assert read_kv(engine.decoder, [0, 1]) == written


@on_a_loop
async def test_write_for_pages_that_were_taken_back_touches_no_page(llama, replies):
    async with running(llama, pages=4) as engine:
        piece, pages = b"\x01" * engine.decoder.layout.piece_bytes, [0, 1, 2, 3]
        older = asyncio.create_task(generate(engine, new_job(PROMPTS[2])))
        await asyncio.sleep(0)
        with engine.admit(new_job(PROMPTS[3])) as victim:
            stale = await victim.next_event()
            assert await older == replies[2]
            fresh = await victim.next_event()
            before = read_kv(engine.decoder, pages)

            engine.write(victim, stale.page_generation, [0], [0], piece)
            assert read_kv(engine.decoder, pages) == before
            assert not await engine.start(victim, stale.page_generation, 1)

            engine.write(victim, fresh.page_generation, [0], [0], piece)
            assert read_kv(engine.decoder, pages) != before
            assert await engine.start(victim, fresh.page_generation, 0)
            assert await samples_of(engine, victim) == replies[3]

            # Once it has run, its pages may be shared, so even its own page_generation is no use.
            before = read_kv(engine.decoder, pages)
            engine.write(victim, fresh.page_generation, [0], [0], piece)
            assert read_kv(engine.decoder, pages) == before


@on_a_loop
async def test_pages_cannot_be_read_for_a_push_once_they_are_released(llama):
    async with running(llama) as engine:
        with engine.admit(Job(list(PROMPTS[5]), b"root", Fill())) as job:
            page_generation = (await job.next_event()).page_generation
            with job.locked_pages(page_generation) as pages:
                assert len(pages) == 3
        await settled(engine)
        with pytest.raises(EngineError, match="lost its pages"), job.locked_pages(page_generation):
            pass


@on_a_loop
async def test_jobs_that_leave_at_any_stage_leave_no_trace(llama, replies):
    async with running(llama, step_tokens=70) as engine:
        for stages in range(4):
            with engine.admit(new_job(PROMPTS[-1])) as job:
                if stages > 0:
                    reservation = await job.next_event()
                if stages > 1:
                    await engine.start(job, reservation.page_generation, reservation.cached_blocks)
                if stages > 2:
                    await job.next_event()
            await settled(engine)
            assert engine.scheduler.pool.pinned == 0
        assert await generate(engine, new_job(PROMPTS[-1])) == replies[-1]


@on_a_loop
async def test_pinned_blocks_survive_while_others_are_evicted(llama):
    async with running(llama, pages=8) as engine:
        job = new_job(PROMPTS[5])
        await generate(engine, job)
        async with engine.pinned(job.hashes[:2]) as pages:
            before = read_kv(engine.decoder, pages)
            await generate(engine, new_job(random_tokens(50)))
            await settled(engine)
            assert read_kv(engine.decoder, pages) == before
            assert engine.cached_blocks & set(job.hashes) == set(job.hashes[:2])


@on_a_loop
async def test_logits_that_are_not_finite_fail_only_their_own_job(llama, replies):
    async with running(llama) as engine:
        nan = b"\xc0\x7f" * (engine.decoder.layout.block_bytes // 2)
        poisoned, healthy = await asyncio.gather(
            generate(engine, new_job(PROMPTS[3]), nan),
            generate(engine, new_job(PROMPTS[4])),
            return_exceptions=True,
        )
        assert isinstance(poisoned, NotFiniteError)
        assert healthy == replies[4]
        assert not engine.failed.is_set()


@on_a_loop
async def test_engine_whose_thread_dies_fails_every_job(llama):
    async with running(llama) as engine:
        with engine.admit(new_job(PROMPTS[1])) as bystander:
            reservation = await bystander.next_event()
            fatal = new_job(PROMPTS[2])
            fatal.goal.policy.sampling_params = lambda tokens: 1 / 0
            with pytest.raises(EngineError, match="ZeroDivisionError"):
                await generate(engine, fatal)
            with pytest.raises(EngineError, match="died"):
                await bystander.next_event()
            with pytest.raises(EngineError):
                await engine.start(bystander, reservation.page_generation, 0)
        assert engine.failed.is_set()
        with pytest.raises(EngineError):
            await generate(engine, new_job(PROMPTS[1]))


@on_a_loop
async def test_replies_are_unchanged_when_steps_are_cut_to_a_time_limit(llama, replies):
    async def single_tokens(gap_target):
        chunks = []

        class Watcher(StepPlugin):
            def before_step(self, step, scheduler):
                chunks.extend(scheduled.count for scheduled in step)

        pacing = Pacing([(Work.of([(0, n)], 1), 0.01 * n) for n in (1, 64)], gap_target)
        async with running(llama, plugins=[Watcher()], pacing=pacing) as engine:
            jobs = [new_job(PROMPTS[0]), new_job(PROMPTS[-1])]
            assert await generate_together(engine, jobs) == [replies[0], replies[-1]]
        return chunks.count(1)

    # The prompt advances a token at a time for as long as the stream lasts.
    assert await single_tokens(1e-6) > await single_tokens(math.inf) + NEW_TOKENS / 2
