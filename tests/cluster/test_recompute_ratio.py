"""`corpus.recompute_ratio`: what it computes, and that nothing else changes its replies."""

import json
import math
import os
import signal

import pytest

import kvrelay
from tests.cluster.corpus_checks import DOCUMENTS, QUESTION, TEXTS, ask
from tests.cluster.harness import SAMPLED, at_once, bits, new_salt, run, wait_for

PLAIN = {"name": "mended", "mode": "reuse", "documents": list(TEXTS)}
# The last passage is computed whole, and the one before it in part.
MENDED = PLAIN | {"recompute_ratio": 0.35}
LONG = SAMPLED | {"max_tokens": 400, "logprobs": 0}
BLOCK_BYTES = 3 * 16 * 2 * 2 * 16 * 2


def add(cluster):
    cluster.client.corpus.add(PLAIN["name"], DOCUMENTS)


@pytest.fixture(scope="module", autouse=True)
def corpus(shared_cluster):
    add(shared_cluster)
    ask(shared_cluster.client, **PLAIN)  # which leaves the passages' KV in the store


def computed(reply):
    return reply.trace.prefilled_tokens + reply.trace.decode_prompt_tokens


def test_the_share_is_computed_and_its_blocks_pass_for_no_others(cluster):
    asked = [PLAIN, MENDED, PLAIN | {"recompute_ratio": 0.1}, PLAIN | {"mode": "recompute"}]
    cold, salt = [ask(cluster.client, **corpus) for corpus in asked], new_salt()
    plain, mended, *_ = cold
    passage_tokens = sum(len(text) + 2 for text in TEXTS.values())
    assert computed(mended) - computed(plain) == 16 * math.ceil(0.35 * passage_tokens / 16)
    assert (mended.approximate, mended.reproducible) == (True, True)
    assert len({repr(reply.logprobs) for reply in cold}) == len(asked)

    for corpus, alone in zip(asked, cold, strict=True):
        after_others = ask(cluster.client, salt=salt, **corpus)
        assert (bits(after_others), computed(after_others)) == (bits(alone), computed(alone))
    cached = ask(cluster.client, salt=salt, **MENDED)
    assert (bits(cached), cached.trace.prefilled_tokens) == (bits(mended), 0)


def test_a_ratio_of_0_is_plain_reuse_and_one_of_1_is_recompute(cluster):
    none, whole = (ask(cluster.client, **PLAIN, recompute_ratio=ratio) for ratio in (0, 1))
    assert bits(none) == bits(ask(cluster.client, **PLAIN))
    assert bits(whole) == bits(ask(cluster.client, **PLAIN | {"mode": "recompute"}))


def test_the_command_line_passes_the_ratio_on(cluster):
    def computed_at(ratio):
        named = [word for name in TEXTS for word in ("--document", name)]
        flags = ["--mode", "reuse", "--recompute-ratio", ratio, "--max-tokens", 1, *named]
        done = run("corpus", "ask", PLAIN["name"], "Why?", *flags, "--target", cluster.target)
        assert done.returncode == 0, done.stderr
        cluster.wait_until_idle()
        newest, *_ = json.loads(cluster.http("/kvrelay/v1/requests").text)["requests"]
        return newest["prefilled_tokens"] + newest["decode_prompt_tokens"]

    # Were the flag dropped, the second would find the first's blocks.
    assert computed_at(0.9) > 100 < computed_at(0.6)


def test_the_best_passage_is_the_first_to_be_computed(cluster):
    """Of two passages the first is exact, so to compute the other leaves nothing approximate."""

    def reply(**options):
        return ask(cluster.client, PLAIN["name"], selector="bm25", top=2, **options)

    exact, mended = reply(), reply(mode="reuse", recompute_ratio=0.6)
    assert bits(mended) == bits(exact) != bits(reply(mode="reuse", recompute_ratio=0.3))
    assert computed(mended) < computed(exact) - 150


def test_a_batch_and_http_give_the_same_reply(cluster):
    asked = [MENDED, PLAIN, MENDED]
    alone = [ask(cluster.client, **corpus) for corpus in asked]
    batched = at_once(lambda corpus: ask(cluster.client, **corpus), asked)
    assert list(map(bits, batched)) == list(map(bits, alone))
    body = SAMPLED | {"messages": QUESTION, "corpus": MENDED, "logprobs": True}
    reply = json.loads(cluster.http("/v1/chat/completions", body).text)
    logprobs = [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
    assert logprobs == [token.logprob for token in alone[0].logprobs]
    assert reply["kvrelay"]["approximate"] is True


@pytest.mark.parametrize("ratio", [-0.1, 1.01, math.nan, math.inf])
def test_a_ratio_out_of_range_is_refused(cluster, ratio):
    with pytest.raises(kvrelay.InvalidRequestError, match="recompute_ratio must be from 0 to 1"):
        ask(cluster.client, **PLAIN, recompute_ratio=ratio)


def generate(client, options):
    return client.generate(QUESTION, corpus=MENDED, cache_salt=new_salt(), **options)


def test_small_steps_on_decode_alone_and_preemption_change_nothing(cluster, launch):
    """The worker has room for two prompts, but not for their replies."""
    seeds = [LONG | {"seed": seed} for seed in range(2)]
    expected = [generate(cluster.client, options) for options in seeds]
    assert all(reply.trace.prefilled_tokens for reply in expected)
    memory = 128 * BLOCK_BYTES
    small = launch.serve(prefill_workers=0, max_num_batched_tokens=23, kv_cache_memory=memory)
    add(small)
    ask(small.client, **PLAIN)
    replies = at_once(lambda options: generate(small.client, options), seeds)
    assert list(map(bits, replies)) == list(map(bits, expected))
    assert small.counters("decode")["preemptions"]
    small.assert_untroubled()


@pytest.mark.slow
@pytest.mark.parametrize("roles", [["decode"], ["router", "decode", "store"]], ids="-".join)
def test_a_reply_goes_on_unchanged_after_a_crash(cluster, launch, roles):
    options, fleet = LONG | {"max_tokens": 3000}, launch.serve()
    # Until it says so, `serve` takes a crash for a failure to start, and restarts nothing.
    wait_for(lambda: "ready in" in fleet.process.log, "serve to be ready")
    add(fleet)
    doomed = [worker["pid"] for worker in fleet.workers() if worker["role"] in roles]
    chunks = fleet.client.stream(QUESTION, corpus=MENDED, **options)
    next(chunks)
    for pid in doomed:
        os.kill(pid, signal.SIGKILL)
    *_, last = chunks
    assert last.reply.trace.resumes
    assert bits(last.reply) == bits(generate(cluster.client, options))
