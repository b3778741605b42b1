"""Models with sliding windows or recurrent layers, through prefill, the store and decode."""

import os
import signal

import pytest

from tests.cluster.corpus_checks import assert_only_recompute_works
from tests.cluster.harness import SAMPLED, at_once, bits, new_salt, tokens, wait_for
from tests.cluster.one_process import SPLIT, assert_replies_as_one_process_does
from tests.tiny_families import save_long

WINDOWED, RECURRENT = "gemma3_text", "qwen3_5_text"
WINDOW = 512
LAYER_BYTES = 2 * 2 * 24 * 2  # a token's keys and values, for two heads


@pytest.fixture(scope="module")
def windowed(module_launch, tmp_path_factory):
    """Shaped as Gemma 3 is: five sliding layers to one full."""
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    options = {"sliding_window": WINDOW, "layer_types": kinds, "num_hidden_layers": 6}
    folder = save_long(WINDOWED, tmp_path_factory.mktemp("windowed"), **options)
    return module_launch.serve(folder, **SPLIT), folder


@pytest.fixture(scope="module")
def recurrent(module_launch, tmp_path_factory):
    folder = save_long(RECURRENT, tmp_path_factory.mktemp("recurrent"))
    return module_launch.serve(folder, speculate="ngram", **SPLIT), folder


@pytest.fixture(params=["windowed", "recurrent"])
def served(request):
    return request.getfixturevalue(request.param)


def test_at_16000_tokens_memory_and_transfers_are_within_15_percent_of_the_windows_need(windowed):
    cluster, _ = windowed
    trace = cluster.client.generate(tokens(16_001), max_tokens=1).trace
    assert (trace.prefilled_tokens, trace.pulled_tokens) == (16_000, 16_000)
    need, slack = LAYER_BYTES * (16_000 + 5 * WINDOW), LAYER_BYTES * 5 * 256
    wait_for(lambda: cluster.counters("store")["pushed_bytes"] == need + slack, "the last push")
    assert cluster.counters("store")["pulled_bytes"] == need
    cluster.assert_untroubled()
    for role in ("prefill", "store", "decode"):
        assert need <= cluster.worker(role)["kv_bytes_used"] < 1.15 * need


def test_replies_are_those_of_one_process(served):
    cluster, folder = served
    assert_replies_as_one_process_does(cluster, folder)
    assert_only_recompute_works(cluster, "some of this model's layers")


def test_next_turn_and_a_shared_system_prompt_recompute_a_few_hundred_tokens(served):
    cluster, _ = served
    generate, system = cluster.client.generate, tokens(1500)
    first = generate(prompt := system + tokens(100), **SAMPLED | {"max_tokens": 300})
    cluster.wait_until_idle()
    for later, shared in ((prompt + first.token_ids, 1900), (system, 1500)):
        reply = generate(later := later + tokens(40), **SAMPLED)
        assert shared - 256 < reply.usage.cached_tokens <= shared
        assert bits(reply) == bits(generate(later, cache_salt=new_salt(), **SAMPLED))
    cluster.assert_untroubled()


def test_prompts_with_one_cold_prefix_compute_it_about_once(served):
    cluster, _ = served
    system, before = tokens(3000), cluster.counters("prefill")["computed_tokens"]
    at_once(lambda _: cluster.client.generate(system + tokens(40), max_tokens=2), range(5))
    assert cluster.counters("prefill")["computed_tokens"] - before < 3040 + 4 * (40 + 256)
    cluster.assert_untroubled()


def test_rejected_drafts_leave_no_trace_in_the_state(recurrent):
    cluster, folder = recurrent
    options = {"logit_bias": {5: 12.0, 6: 11.0}, "max_tokens": 300}  # so that n-grams repeat
    assert_replies_as_one_process_does(cluster, folder, prompts=[tokens(200, 1)], **options)
    counters = cluster.counters("decode")
    assert 0 < counters["speculation_accepted_tokens"] < counters["speculation_drafted_tokens"]


@pytest.mark.slow  # a worker has to start again
def test_failover_recomputes_a_few_hundred_tokens(served):
    """It is the last test of each cluster, since it leaves a resume in the counts."""
    cluster, _ = served
    prompt, options = tokens(1000), SAMPLED | {"max_tokens": 2500, "logprobs": 0}
    expected = bits(cluster.client.generate(prompt, cache_salt=new_salt(), **options))
    pid, before = cluster.worker("decode")["pid"], cluster.counters("prefill")["computed_tokens"]
    chunks, count = cluster.client.stream(prompt, **options), 0
    while count < 700:
        count += len(next(chunks).token_ids)
    os.kill(pid, signal.SIGKILL)
    *_, last = chunks
    assert bits(last.reply) == expected
    assert (last.reply.trace.resumes, last.reply.trace.fallbacks) == (1, 0)
    assert cluster.counters("prefill")["computed_tokens"] - before < 1000 + 512


@pytest.mark.slow
@pytest.mark.parametrize("family", [WINDOWED, RECURRENT])
def test_little_memory_preempts_and_spills_to_disk_and_changes_no_bit(launch, tmp_path, family):
    folder, options = save_long(family, tmp_path / "model"), SAMPLED | {"max_tokens": 1200}
    sizes = {"kv_cache_memory": "600KiB", "store_memory": "3MiB", "store_disk": "64MiB"}
    cluster = launch.serve(folder, roles="fixed", **SPLIT | sizes)
    prompts = [tokens(300, seed) for seed in range(5)]

    def generate(prompt, salt="first"):
        return cluster.client.generate(prompt, cache_salt=salt, **options)

    expected = [bits(generate(prompt)) for prompt in prompts]
    assert list(map(bits, at_once(lambda own: generate(own, "second"), prompts))) == expected
    assert cluster.counters("decode")["preemptions"]
    again = generate(prompts[0])
    assert (bits(again), again.usage.cached_tokens) == (expected[0], 288)
    assert cluster.counters("store")["hit_blocks.disk"]
    cluster.assert_untroubled()
