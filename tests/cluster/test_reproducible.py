"""You cannot tell from the output how the work was done."""

from contextlib import closing

import pytest

import kvrelay
from tests.cluster.harness import (
    ENDLESS,
    REAL_MODEL,
    SAMPLED,
    TINY_BLOCK_BYTES,
    at_once,
    bits,
    new_salt,
    tokens,
)
from tests.released import RELEASES
from tests.released.replies import changed, recorded

PROMPTS = [tokens(length, seed=length) for length in (1, 15, 16, 17, 32, 33, 200, 513, 1500)]


def alone(cluster, prompts, **options):
    return [cluster.client.generate(prompt, **SAMPLED | options) for prompt in prompts]


def batched(cluster, prompts, **options):
    return at_once(lambda prompt: cluster.client.generate(prompt, **SAMPLED | options), prompts)


def assert_same(replies, expected):
    assert [bits(reply) for reply in replies] == [bits(reply) for reply in expected]
    assert {(r.system_fingerprint, r.reproducible) for r in replies} == {
        (expected[0].system_fingerprint, True)
    }


@pytest.fixture(scope="module")
def colocated(module_launch):
    return module_launch.serve(prefill_workers=0, store_nodes=0)


@pytest.fixture(scope="module")
def expected(colocated):
    """Alone, cold and on one worker."""
    replies = alone(colocated, PROMPTS)
    assert not any(reply.usage.cached_tokens or reply.trace.prefill_worker for reply in replies)
    return replies


def test_another_seed_or_first_token_changes_the_reply(colocated, expected):
    for reply, usual in zip(alone(colocated, PROMPTS, seed=8), expected, strict=True):
        assert reply.token_ids != usual.token_ids
    first, *rest = PROMPTS[4]
    assert alone(colocated, [[first ^ 1, *rest]])[0].logprobs != expected[4].logprobs


def test_reply_is_the_same_in_a_batch(colocated, expected):
    with closing(colocated.client.stream("company", **ENDLESS)) as company:
        next(company)
        assert_same(batched(colocated, PROMPTS, cache_salt=new_salt()), expected)
        assert colocated.worker("decode")["active_requests"] >= 1
    colocated.assert_untroubled()


def test_reply_is_the_same_from_the_cache(colocated, expected):
    replies = alone(colocated, PROMPTS)
    assert_same(replies, expected)
    assert [r.usage.cached_tokens for r in replies] == [(len(p) - 1) // 16 * 16 for p in PROMPTS]


def test_score_is_the_same_with_no_prefill_worker(colocated, expected):
    for prompt, reply in zip(PROMPTS, expected, strict=True):
        score = colocated.client.score(prompt, reply.token_ids, logprobs=3)
        assert (score.logprobs, score.trace.prefill_worker) == (reply.logprobs, None)
    colocated.assert_untroubled()


def test_reply_is_the_same_when_split(cluster, expected):
    salt = new_salt()
    cold = alone(cluster, PROMPTS, cache_salt=salt)
    assert_same(cold, expected)
    assert [bool(r.trace.prefill_worker) for r in cold] == [len(p) > 64 for p in PROMPTS]
    cached = batched(cluster, PROMPTS, cache_salt=salt)
    assert_same(cached, expected)
    assert not any(reply.trace.prefill_worker for reply in cached)


@pytest.mark.parametrize("index", ["redis", pytest.param("embedded", marks=pytest.mark.slow)])
def test_reply_is_the_same_on_two_of_everything(launch, program, expected, index):
    url = launch.redis(program("redis-server")) if index == "redis" else "none"
    wide = launch.serve(
        prefill_workers=2, decode_workers=2, store_nodes=2, redis_url=url, min_prefill_tokens=1
    )
    cold = batched(wide, PROMPTS)
    assert_same(cold, expected)
    assert [bool(r.trace.prefill_worker) for r in cold] == [len(p) > 16 for p in PROMPTS]
    assert_same(batched(wide, PROMPTS), expected)
    assert_same(alone(wide, PROMPTS, cache_salt=new_salt()), expected)
    choices = wide.client.generate(tokens(300), n=6, **SAMPLED).trace
    assert (choices.prefilled_tokens, choices.pulled_tokens) == (288, 288)
    assert wide.status()["index"] == index
    wide.assert_untroubled()


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_batched_tokens": 7, "threads": 3},
        {"max_num_batched_tokens": 2048, "threads": 1, "isa": "portable"},
    ],
    ids=["small-chunks", "portable"],
)
def test_reply_is_the_same_for_any_chunk_size_threads_and_isa(launch, expected, settings):
    other = launch.serve(**settings)
    assert_same(batched(other, PROMPTS), expected)
    if "isa" in settings:
        assert other.worker("decode")["isa"] == other.worker("prefill")["isa"] == settings["isa"]
    other.assert_untroubled()


def test_preempted_reply_is_the_same(launch, colocated):
    tight = launch.serve(kv_cache_memory=32 * TINY_BLOCK_BYTES, roles="fixed")
    prompts = [tokens(100 + extra) for extra in range(6)]
    assert_same(batched(tight, prompts, max_tokens=300), alone(colocated, prompts, max_tokens=300))
    assert (before := tight.counters("decode")["preemptions"]) > 0
    # Beyond their prompts' 6 blocks each, which is all that is pulled when nobody is preempted.
    assert tight.counters("decode")["pulled_blocks"] > 6 * len(prompts)
    shaped = {"structured_outputs": {"regex": "([a-m][n-z]){150}"}, "frequency_penalty": 0.1}
    shaped |= {"n": 4, "max_tokens": 300, "ignore_eos": False, "repetition_penalty": 1.2}
    crowded, roomy = (alone(each, prompts[:1], **shaped)[0] for each in (tight, colocated))
    assert crowded.choices == roomy.choices
    assert tight.counters("decode")["preemptions"] > before
    before, restricted = tight.counters("decode"), {"bad_words": ["ab"], "max_tokens": 300}
    restricted |= {"allowed_token_ids": [64, 65, 66]}
    ranked = at_once(
        lambda at: alone(tight, [prompts[at]], priority=-at, **restricted)[0], range(3)
    )
    assert_same(ranked, alone(colocated, prompts[:3], **restricted))
    assert (tight.counters("decode") - before)["preemptions"]
    with pytest.raises(kvrelay.ContextLengthError, match=r"1,100 .*kv-cache-memory.* 512"):
        tight.client.score(tokens(1100))
    tight.assert_untroubled()


def test_unseeded_reply_reports_a_seed_that_repeats_it(cluster):
    first, second = alone(cluster, ["Once"] * 2, seed=None)
    assert first.seed != second.seed
    assert_same(alone(cluster, ["Once"], seed=first.seed), [first])


def test_default_model_replies_as_the_last_release_did(real_cluster):
    released = recorded(RELEASES[-1])
    revisions = released["revision"], real_cluster.worker("decode")["revision"]
    assert not changed(real_cluster.client, released["default"]), f"at revisions {revisions}"


@pytest.mark.slow
def test_real_model_gives_the_same_reply_colocated_and_split(launch, real_cluster):
    story = "The keeper climbed the stairs, cleaned the lens and lit the lamp. "
    prompts = ["Hi", story, story * 8, [{"role": "user", "content": story * 20 + "Who lit it?"}]]
    single = launch.serve(
        REAL_MODEL, prefill_workers=0, store_nodes=0, threads=1, max_num_batched_tokens=50
    )
    expected = alone(single, prompts, max_tokens=12)
    salt = new_salt()
    cold = batched(real_cluster, prompts, max_tokens=12, cache_salt=salt)
    assert_same(cold, expected)
    assert cold[-1].trace.pulled_tokens > 200
    assert_same(alone(real_cluster, prompts, max_tokens=12, cache_salt=salt), expected)
