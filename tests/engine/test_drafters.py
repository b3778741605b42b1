"""Draft models and MTP heads in an engine that is loaded as a worker's is."""

import json
import math
from collections import Counter
from contextlib import ExitStack, asynccontextmanager
from statistics import median

import pytest

from common.cluster.settings import EngineSettings, ModelSettings, ShardSettings, WorkerSettings
from common.engine.client import EngineClient, Job
from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import SamplingParams
from common.engine.core.scheduler import Limits
from common.engine.goals import Generation
from common.engine.speculation.costs import Costs
from common.engine.speculation.speculator import Speculator
from common.machine.errors import StartupError
from common.sampling.policy import SamplingPolicy
from common.sampling.restrictions import Restrictions
from common.worker.loading import load_model, new_runner
from kvrelay.v1.inference_pb2 import Sampling
from tests.drafters import TorchMtp, save_likeness, save_with_mtp
from tests.engine.decoders import load_decoder, random_tokens
from tests.engine.test_engine import generate, generate_together, new_job, on_a_loop
from tests.quantization.gguf_models import write_tiny_gguf
from tests.tiny_families import save_tiny
from tests.tiny_models import save_tiny_llama

CHEAP = Costs(0.01, 0.01, 0.01, 0.002)
PROMPTS = [random_tokens(length, seed=length) for length in (1, 31, 300)]
GREEDY = {"temperature": 0}


def load(folder, speculate, *, samples=True, shards=None, quantization=None, **engine):
    engine = {"kv_cache_memory": "4MiB", "cache_dir": str(folder.parent / "cache")} | engine
    settings = EngineSettings(speculate=str(speculate), threads=1, **engine)
    model = ModelSettings(str(folder), max_model_len=1024, quantization=quantization)
    return load_model(WorkerSettings(model, settings, shards or ShardSettings(), samples))


@asynccontextmanager
async def speculating(folder, speculate, costs=CHEAP, **options):
    """The engine gains `guesses`, each with its tokens and earlier drafts, and `passes`."""
    loaded, guesses, passes = load(folder, speculate, **options), [], []
    drafter, guess, predict = loaded.drafter, loaded.drafter.guess, loaded.drafter.network.predict

    def noting_guesses(asked, most_tokens):
        for own, found in zip(asked, made := guess(asked, most_tokens), strict=True):
            guesses.extend([(list(own.sequence.tokens), own.drafts, found)] if found else [])
        return made

    def noting_passes(chunks, params, *, guessed):
        passes.append([len(chunk.tokens) for _, chunk in chunks])
        return predict(chunks, params, guessed=guessed)

    drafter.guess, drafter.network.predict = noting_guesses, noting_passes
    runner = new_runner(loaded.decoder, loaded.pages, Limits(256, 32), speculates=True)
    engine = EngineClient(runner, lambda changes: None, [Speculator(drafter, costs)])
    engine.guesses, engine.passes = guesses, passes
    try:
        yield engine
    finally:
        await engine.stop()
    drafter.settle()
    pools = [drafter.scheduler.pool, *(own.pool for own in drafter.scheduler.tails.groups)]
    assert not any(pool.pinned for pool in pools)


async def replies(engine, prompts=PROMPTS, **sampling):
    return await generate_together(engine, [new_job(prompt, **sampling) for prompt in prompts])


async def plain_replies(folder, prompts=PROMPTS, **sampling):
    async with speculating(folder, folder, Costs(1, 1)) as engine:
        found = await replies(engine, prompts, **sampling)
        assert not engine.passes
        return found


def acceptance(engine):
    counts = Counter(engine.counters)
    return counts["speculation_accepted_tokens"] / counts["speculation_drafted_tokens"]


@pytest.fixture(scope="module")
def likeness(llama, tmp_path_factory):
    return save_likeness(llama, tmp_path_factory.mktemp("likeness") / "model")


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
@on_a_loop
async def test_draft_model_guesses_as_it_would_alone_and_changes_no_reply(family, tmp_path):
    model = save_tiny(family, tmp_path / "model")
    drafter = save_likeness(model, tmp_path / "drafter")
    async with speculating(model, drafter) as engine:
        for sampling in (GREEDY, {"top_k": 4}):
            assert await replies(engine, **sampling) == await plain_replies(model, **sampling)
        assert 0.2 < acceptance(engine) < 1
        assert max(map(len, engine.passes)) == len(PROMPTS), "all are guessed for in one pass"
    # A state or a window that kept a trace of a wrong guess would change the later ones.
    alone = load_decoder(drafter)
    for tokens, drafts, guess in engine.guesses[::9]:
        alone.queue([ScheduledChunk([*tokens, *drafts], 0, list(range(32)), 1)])
        (sample,) = alone.sample([SamplingParams(top_logprobs=0, forced_token=guess.token)])
        assert guess.chance == math.exp(sample.logprob)


@on_a_loop
async def test_guesses_are_drawn_as_the_reply_is(llama):
    sampling = {"temperature": 1.5, "top_k": 50, "repetition_penalty": 1.3, "logit_bias": {5: 2}}
    async with speculating(llama, llama) as engine:
        assert await replies(engine, **sampling) == await plain_replies(llama, **sampling)
        assert acceptance(engine) == 1


@on_a_loop
async def test_draft_model_may_be_a_gguf_file_or_run_on_torch(llama, tmp_path):
    gguf = write_tiny_gguf(tmp_path / "model.gguf")
    for model, backend in [(gguf, "native"), (llama, "torch")]:
        async with speculating(model, model, backend=backend) as engine:
            await replies(engine, PROMPTS[:1], **GREEDY)
            assert acceptance(engine) > 0.7
    with pytest.raises(
        StartupError, match="--speculate mtp: kvrelay reads no MTP head from a GGUF"
    ):
        load(gguf, "mtp")


@pytest.mark.parametrize("padded", ["model", "drafter"])
@on_a_loop
async def test_padding_may_differ(llama, tmp_path, padded):
    wide = save_tiny_llama(tmp_path / "wide", vocab_size=512)
    model, drafter = (wide, llama) if padded == "model" else (llama, wide)
    last = 511 if padded == "model" else 257
    sampling = {"logit_bias": {last: 1}, "suppress_tokens": [last - 1], "presence_penalty": 0.1}
    async with speculating(model, drafter) as engine:
        assert await replies(engine, **sampling) == await plain_replies(model, **sampling)
        assert engine.counters["speculation_drafted_tokens"]


@on_a_loop
async def test_mask_of_allowed_tokens_serves_a_drafter_with_more_padding(llama, tmp_path):
    wide, allowed = save_tiny_llama(tmp_path / "wide", vocab_size=512), [5, 6, 257]
    sampling, restrictions = Sampling(max_tokens=30), Restrictions(allowed, [], 258)
    job = Job([1], b"root", Generation(SamplingPolicy(sampling, 1, restrictions=restrictions)))
    async with speculating(llama, wide) as engine:
        await generate(engine, job)
        assert engine.counters["speculation_drafted_tokens"]
    assert len(job.tokens) == 31 and set(job.tokens[1:]) <= set(allowed)


@on_a_loop
async def test_reply_outgrows_a_drafters_context(llama, tmp_path):
    short = save_tiny_llama(tmp_path / "short", max_position_embeddings=64)
    async with speculating(llama, short) as engine:
        assert await replies(engine, max_tokens=80) == await plain_replies(llama, max_tokens=80)
        assert engine.counters["speculation_accepted_tokens"] > 20


@on_a_loop
async def test_guesses_survive_preemption(llama, likeness):
    prompts, sampling = [random_tokens(60, seed) for seed in range(3)], GREEDY | {"max_tokens": 100}
    async with speculating(llama, likeness, kv_cache_memory="192KiB") as engine:
        found = await replies(engine, prompts, **sampling)
        assert engine.scheduler.preemptions
        assert engine.counters["speculation_accepted_tokens"] > 50
    assert found == await plain_replies(llama, prompts, **sampling)


@on_a_loop
async def test_long_prompt_is_read_in_parts_once_and_only_if_that_can_pay(llama, likeness):
    prompt, costs = random_tokens(800), Costs(0.05, 0.1, 0.05, 0.01)
    async with speculating(llama, likeness, costs) as engine:
        await generate(engine, new_job(prompt, max_tokens=20))
        assert not engine.passes
        await generate(engine, new_job(prompt, max_tokens=100))
        assert max(map(sum, engine.passes)) <= 52
        assert engine.counters["speculation_accepted_tokens"]
        engine.passes.clear()
        await generate(engine, new_job([*prompt, 1, 2, 3], max_tokens=20))
        assert engine.passes[0] == [4]
        await generate(engine, new_job([*prompt, 1, 2, 3], max_tokens=20, root=b"another salt"))
        assert engine.passes.count([4]) == 1


@on_a_loop
async def test_drafter_does_not_run_for_a_large_batch(llama, likeness):
    prompts = [random_tokens(8, seed) for seed in range(16)]
    async with speculating(llama, likeness, Costs(0.08, 0.15, 0.08, 0.01)) as engine:
        await replies(engine, prompts)
        assert not engine.passes
        with ExitStack() as loading:
            for prompt in prompts[1:]:
                await loading.enter_context(engine.admit(new_job(prompt))).next_event()
            await replies(engine, prompts[:1])
        assert not engine.passes, "nor while such a batch is on its way"
        await replies(engine, prompts[:1])
        assert engine.passes


@on_a_loop
async def test_drafter_that_keeps_failing_is_seldom_run(llama, tmp_path):
    stranger = save_tiny_llama(tmp_path / "stranger", seed=1)
    async with speculating(llama, stranger, Costs(0.08, 0.15, 0.2, 0.01)) as engine:
        await replies(engine, PROMPTS[:1], max_tokens=500)
        assert len(engine.passes) < 50
        assert len(engine.guesses[-1][0]) > 400, "it is still tried now and then"


def test_draft_model_takes_memory_only_where_it_runs_and_keeps_the_fingerprint(llama, likeness):
    plain, drafting = load(llama, "off"), load(llama, likeness)
    prefill = load(llama, "/no/such/model", samples=False)
    assert len({own.identity.system_fingerprint for own in (plain, drafting, prefill)}) == 1
    assert (drafting.pages, prefill.pages) == (plain.pages // 2, plain.pages)


def _rewrite_tokenizer(folder, change):
    tokenizer = json.loads((path := folder / "tokenizer.json").read_text())
    change(tokenizer)
    path.write_text(json.dumps(tokenizer))


def test_another_vocabulary_is_refused_but_not_other_names_of_added_tokens(llama, tmp_path):
    drafter = save_likeness(llama, tmp_path / "drafter")
    _rewrite_tokenizer(drafter, lambda own: own["added_tokens"][1].update(content="<end>"))
    assert load(llama, drafter).drafter
    _rewrite_tokenizer(drafter, lambda own: own["model"]["vocab"].update({"!": 1, '"': 0}))
    with pytest.raises(StartupError, match=f"--speculate {drafter}: .* vocabulary: its token 0 is"):
        load(llama, drafter)


def test_what_cannot_work_is_refused_by_name(llama, tmp_path):
    deepseek = save_tiny("deepseek_v3", tmp_path / "deepseek")
    halves = ShardSettings(pipeline_parallel_size=2)
    for folder, speculate, options, problem in [
        (llama, "mtp", {}, "--speculate mtp: kvrelay knows of no MTP head in llama"),
        (deepseek, "mtp", {}, "has no MTP head, since it lacks model.layers.3.eh_proj.weight"),
        (deepseek, "mtp", {"shards": halves}, "a sharded worker cannot --speculate with a head"),
        (llama, deepseek, {"kv_cache_dtype": "int8"}, "int8 does not work with its latent"),
        (llama, llama, {"backend": "cuda", "cuda_on_cpu": True}, "cannot --speculate with a draft"),
        (llama, "/no/head.safetensors", {"samples": False}, "there is no such file"),
    ]:
        with pytest.raises(StartupError, match=problem):
            load(folder, speculate, **options)


@pytest.mark.parametrize(
    "family",
    [
        "deepseek_v3",
        "qwen3_5_text",
        *(
            pytest.param(own, marks=pytest.mark.slow)
            for own in ("glm4_moe", "qwen3_next", "qwen3_5_moe_text")
        ),
    ],
)
@on_a_loop
async def test_mtp_head_guesses_as_torch_does_and_changes_no_reply(family, tmp_path, caplog):
    model, prompts = save_with_mtp(family, tmp_path / "model"), PROMPTS[:2]
    # A random head is right only by chance, which is often when there are few tokens to choose.
    narrow = {"suppress_tokens": range(3, 258), "temperature": 2}
    async with speculating(model, "mtp") as engine:
        assert "not used" not in caplog.text
        found = await replies(engine, prompts, **narrow)
        assert 0.05 < acceptance(engine) < 1
    assert found == await plain_replies(model, prompts, **narrow)
    reference = TorchMtp(model)
    for depth in (0, 1):
        guesses = [own for own in engine.guesses if len(own[1]) == depth][:7]
        errors = [
            abs(math.log(guess.chance) - reference.logprobs(tokens, drafts)[guess.token].item())
            for tokens, drafts, guess in guesses
        ]
        assert median(errors) < 0.02  # a few are larger, where rounding changes an expert
