"""Windows and recurrent states in the engine: each reply has the bits that it has alone."""

from concurrent.futures import Future
from functools import cache
from threading import Timer

import pytest
import torch

from common.engine.core.events import EngineError
from common.engine.core.seams import StepPlugin
from common.engine.ops.cuda.ops import JUST_SAMPLED
from common.engine.speculation.costs import Costs
from common.engine.speculation.ngram import NgramDrafter
from common.engine.speculation.speculator import Speculator
from tests.engine.test_engine import generate, generate_together, prefill, running
from tests.gpu.devices import ON_CARD, ChosenDevice, cuda_ops, slow
from tests.gpu.test_engine import TEXT, alone, drift, job_for, note_steps, on_a_loop, on_graphs
from tests.tiny_families import save_tiny

pytestmark = slow
FAMILIES = ["gemma3_text", "lfm2"]
FAMILIES += ["gemma4_text", "gpt_oss", "qwen3_5_text", "nemotron_h"] * ON_CARD
LONG = 250 if ON_CARD else 42  # its reply crosses the end of a block, and on a card of a snapshot
DRAFTS = ("drafted", "accepted")
NEW = {"max_tokens": 40 if ON_CARD else 9}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: save_tiny(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(params=FAMILIES)
def folder(request, saved):
    return saved(request.param)


def assert_no_page_is_held(engine):
    assert not any(group.pool.pinned for group in engine.scheduler.tails.groups)


def pause_at(job, *lengths):
    """The job sits out some steps at each of these lengths, as it would for a slow grammar."""

    def prepare(tokens):
        if len(tokens) in lengths:
            Timer(0.1, (done := Future()).set_result, [None]).start()
            return done

    job.goal.policy.prepare = prepare


@on_a_loop
async def test_steps_ahead_that_are_kept_or_dropped_change_no_bit_and_no_snapshot(folder):
    prompts = [TEXT[:LONG], TEXT[3:17]]
    async with on_graphs(folder) as engine:
        steps, jobs = note_steps(engine), [job_for(prompt, **NEW) for prompt in prompts]
        pause_at(jobs[0], LONG + 2, LONG + 6, LONG + 7)
        pause_at(jobs[1], 16, 17, 20)
        replies = await generate_together(engine, jobs)
        assert (JUST_SAMPLED, 2) in steps
        next_turn = job_for(later := jobs[0].tokens[: LONG + 8] + TEXT[:3], max_tokens=2)
        again = await generate(engine, next_turn)
        assert next_turn.computed_here < 30
    assert_no_page_is_held(engine)
    assert replies == [await alone(folder, prompt, **NEW) for prompt in prompts]
    assert again == await alone(folder, later, max_tokens=2)
    assert await drift(folder, prompts[0], replies[0]) < 0.06


class Preempter(StepPlugin):
    """Preempts the first sequence to reach each of some lengths."""

    def __init__(self, *lengths):
        self._lengths = list(lengths)

    def before_step(self, step, scheduler):
        self._scheduler = scheduler

    def after_step(self, counters):
        for sequence in list(self._scheduler.running):
            if self._lengths and sequence.computed >= self._lengths[0]:
                self._lengths.pop(0)
                self._scheduler.preempt(sequence)


@pytest.mark.parametrize("speculates", [False, True])
@on_a_loop
async def test_preemption_and_drafts_change_no_bit(folder, speculates):
    prompts, sampling = [[5, 6] * (LONG // 2), [6, 5] * 4], NEW | {"logit_bias": {5: 7, 6: 7}}
    plugins = [Speculator(NgramDrafter(), Costs(0.01, 0.01))] * speculates
    plugins.append(Preempter(13, LONG + 3))
    async with on_graphs(folder, plugins=plugins, step_tokens=30) as engine:
        replies = await generate_together(engine, [job_for(own, **sampling) for own in prompts])
        assert engine.scheduler.preemptions == 2
        drafted, accepted = (engine.counters[f"speculation_{own}_tokens"] for own in DRAFTS)
        assert (drafted > accepted > 0) == speculates
    assert_no_page_is_held(engine)
    assert replies == [await alone(folder, prompt, **sampling) for prompt in prompts]


class FullOnce(ChosenDevice):
    """Runs out of memory once, just after the convolution of this number has changed its state."""

    convolutions_left = -1

    def launch(self, kernel, grid, *arguments, **constants):
        super().launch(kernel, grid, *arguments, **constants)
        if kernel.__name__ == "convolve":
            self.convolutions_left -= 1
            if self.convolutions_left == 0:
                raise torch.OutOfMemoryError


@on_a_loop
async def test_step_that_runs_out_of_memory_leaves_no_half_changed_state_in_use(saved):
    folder, prompts, device = saved("lfm2"), [TEXT[:5], TEXT[1:8]], FullOnce()
    async with running(folder, ops=cuda_ops(device), step_tokens=20) as engine:
        device.convolutions_left = 9
        replies = await generate_together(engine, [job_for(prompt) for prompt in prompts])
        assert (engine.counters["out_of_memory"], engine.scheduler.preemptions) == (1, 2)
        device.convolutions_left = 9
        with pytest.raises(EngineError, match="out of device memory"):
            await prefill(engine, TEXT[:96])
    assert replies == [await alone(folder, prompt) for prompt in prompts]
