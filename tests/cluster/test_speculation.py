"""Guesses change how many steps a reply takes, and nothing else."""

import os
import runpy
import signal
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from tests.cluster.corpus_checks import assert_reuse_is_right
from tests.cluster.harness import SAMPLED, at_once, bits, free_port, new_salt, run, tokens
from tests.cluster.one_process import PROMPTS, SPLIT, assert_replies_as_one_process_does
from tests.drafters import save_likeness, save_with_mtp
from tests.tiny_families import save_tiny

# With few tokens to choose from, a random model repeats itself, and guesses are often right.
NARROW = {"suppress_tokens": range(4, 258), "max_tokens": 150}


@pytest.fixture(scope="module")
def head(tiny_model, tmp_path_factory):
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "fit_head.py"))
    path = tmp_path_factory.mktemp("head") / "head.safetensors"
    script["fit_head"](str(tiny_model), path, tokens=4096, epochs=8, vocabulary=4)
    return path


@pytest.fixture(scope="module", params=["ngram", pytest.param("head", marks=pytest.mark.slow)])
def guessing(request, module_launch):
    speculate = request.getfixturevalue("head") if request.param == "head" else "ngram"
    return module_launch.serve(speculate=speculate, **SPLIT)


@pytest.fixture(scope="module")
def unguessed(shared_cluster):
    """Generates on a cluster that does not guess, once for both kinds of guess."""
    replies = {}

    def generate(prompt, **options):
        if (request := repr((prompt, options))) not in replies:
            replies[request] = shared_cluster.client.generate(prompt, **options)
            shared_cluster.assert_untroubled()
        return replies[request]

    return generate


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.5},
        {"temperature": 0.3, "frequency_penalty": 0.02, "repetition_penalty": 1.1},
    ],
    ids=["greedy", "sampled", "penalties"],
)
def test_reply_is_the_same_with_guesses(guessing, tiny_model, options):
    before = guessing.counters("decode")
    assert_replies_as_one_process_does(guessing, tiny_model, **NARROW | options)
    counts = guessing.counters("decode") - before
    assert 0 < counts["speculation_accepted_tokens"] < counts["speculation_drafted_tokens"]


@pytest.mark.parametrize(
    "options",
    [
        {"stop_token_ids": [2], "min_tokens": 40},
        {"stop": ["!!!", '""#'], "min_tokens": 30},
        {"n": 3},
        {"allowed_token_ids": [0, 1, 2], "bad_words": ['!!"', "##"], "suppress_tokens": []},
        {"structured_outputs": {"regex": '(!"){30}'}, "suppress_tokens": [], "ignore_eos": False},
    ],
    ids=["stop-token", "stop-string", "choices", "restricted", "grammar"],
)
def test_reply_ends_where_it_would_without_guesses(guessing, unguessed, options):
    def choices(generate):
        asked = SAMPLED | NARROW | {"temperature": 0.4} | options
        return [generate(prompt, **asked).choices for prompt in PROMPTS]

    assert choices(guessing.client.generate) == choices(unguessed)
    guessing.assert_untroubled()


def test_a_corpus_is_reused_beside_guesses(guessing):
    assert_reuse_is_right(guessing)


def test_guesses_stop_when_they_keep_failing(guessing):
    before = guessing.counters("decode")
    guessing.client.generate(tokens(100), **SAMPLED | {"temperature": 50, "max_tokens": 1000})
    assert (guessing.counters("decode") - before)["speculation_drafted_tokens"] < 50


def test_reply_with_guesses_survives_its_decode_worker(guessing, unguessed):
    prompt, options = (
        tokens(200, seed=1),
        SAMPLED | NARROW | {"temperature": 0.3, "max_tokens": 5000},
    )
    pid = guessing.worker("decode")["pid"]
    for number, chunk in enumerate(guessing.client.stream(prompt, **options)):
        if number == 300:
            os.kill(pid, signal.SIGKILL)
        reply = chunk.reply
    assert (bits(reply), reply.trace.resumes) == (bits(unguessed(prompt, **options)), 1)


@pytest.mark.slow  # fitting the head takes long
def test_hidden_states_travel_with_each_block_and_survive_preemption(launch, head, cluster):
    tight = launch.serve(speculate=head, kv_cache_memory="512KiB", roles="fixed", **SPLIT)
    tight.client.generate(tokens(17), max_tokens=1)
    assert tight.counters("store")["pulled_bytes"] == 16 * 2 * (3 * 2 * 2 * 16 + 64)

    options, prompts = SAMPLED | NARROW | {"max_tokens": 600}, [tokens(100) for _ in range(3)]
    replies = at_once(lambda prompt: tight.client.generate(prompt, **options), prompts)
    expected = [cluster.client.generate(p, cache_salt=new_salt(), **options) for p in prompts]
    assert list(map(bits, replies)) == list(map(bits, expected))
    assert tight.counters("decode")["preemptions"]
    tight.assert_untroubled()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "drafter", "settings"),
    [
        ("gemma3_text", "model", {"decode_pipeline_parallel_size": 2}),
        ("qwen3_5_text", "model", {"quantization": "q8_0"}),
        ("qwen3_5_text", "mtp", {}),
        ("deepseek_v3", "mtp", {"quantization": "q8_0"}),
    ],
)
def test_published_drafters_change_no_reply(launch, tmp_path, family, drafter, settings):
    if drafter == "mtp":
        folder = save_with_mtp(family, tmp_path / "model")
    else:
        folder = save_tiny(family, tmp_path / "model")
        drafter = save_likeness(folder, tmp_path / "drafter")
    cluster = launch.serve(folder, speculate=drafter, **SPLIT | settings)
    quantization = settings.get("quantization")
    assert_replies_as_one_process_does(cluster, folder, quantization=quantization, **NARROW)
    counts = cluster.counters("decode")
    assert 0 < counts["speculation_accepted_tokens"] < counts["speculation_drafted_tokens"]


@pytest.mark.slow
def test_serve_refuses_a_drafter_before_it_starts_a_process(tiny_model, tmp_path):
    ports = ("--port", free_port(), "--grpc-port", free_port())
    result = run("serve", tiny_model, "--speculate", "mtp", "--data-dir", tmp_path, *ports)
    assert result.returncode == 1
    assert "--speculate mtp: kvrelay knows of no MTP head" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("notes", "problem"),
    [
        (None, "is not off, ngram, mtp, a head's file or a model"),
        ({}, "is not a head"),
        ({"kvrelay_head": "2", "config": "{}"}, "has version 2; this kvrelay reads 1"),
    ],
)
def test_wrong_head_is_refused_in_one_line(tiny_model, tmp_path, notes, problem):
    if notes is not None:
        save_file({}, tmp_path / "head", notes)
    result = run("decode", tiny_model, "--speculate", tmp_path / "head", "--grpc-port", free_port())
    assert result.returncode == 1
    assert problem in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_processed_logprobs_and_receipts_are_the_same_with_guesses(guessing, unguessed):
    options = NARROW | {"temperature": 0.4, "top_p": 0.9, "frequency_penalty": 0.02, "seed": 1}
    options |= {"logprobs": 2, "logprobs_mode": "processed_logprobs", "return_receipt": True}
    before = guessing.counters("decode")["speculation_accepted_tokens"]
    reply = guessing.client.generate("Hi", **options)
    assert guessing.counters("decode")["speculation_accepted_tokens"] > before
    assert bits(reply) == bits(unguessed("Hi", **options))
    assert guessing.client.verify(reply).reproduced
