"""Quantised models go through prefill, the store and decode, and no bit changes on the way."""

import os
import signal

import pytest

from tests.cluster.harness import SAMPLED, bits, new_salt, run, tokens, wait_for
from tests.cluster.one_process import SPLIT, assert_replies_as_one_process_does
from tests.quantization.gguf_models import EVERY_TYPE, write_tiny_gguf
from tests.quantization.safetensors_models import save_float, save_quantized

NARROW = {"suppress_tokens": range(4, 258)}  # so that replies repeat, and n-grams are guessed


def assert_survives_a_killed_decode_worker(cluster):
    options, prompt = SAMPLED | {"max_tokens": 600, "logprobs": 0}, tokens(100)
    expected, pid = (
        bits(cluster.client.generate(prompt, **options)),
        cluster.worker("decode")["pid"],
    )
    for number, chunk in enumerate(cluster.client.stream(prompt, cache_salt=new_salt(), **options)):
        if number == 0:
            os.kill(pid, signal.SIGKILL)
        reply = chunk.reply
    assert bits(reply) == expected
    wait_for(lambda: cluster.counters("router")["resumes"] == 1, "the resume to be counted")


@pytest.mark.slow
def test_gguf_file_replies_as_one_process_does_while_speculating_and_after_a_kill(launch, tmp_path):
    path = write_tiny_gguf(tmp_path / "model.gguf", "llama", EVERY_TYPE, width=256)
    cluster = launch.serve(path, speculate="ngram", **SPLIT)
    assert {"Q4_K", "Q6_K", "MXFP4"} < set(cluster.worker("decode")["quantization"].split(", "))
    assert_replies_as_one_process_does(cluster, path, **NARROW)
    assert cluster.counters("decode")["speculation_accepted_tokens"]
    assert_survives_a_killed_decode_worker(cluster)


@pytest.mark.parametrize(
    ("family", "kind", "cut"),
    [
        ("llama", "q4_0", {"decode_tensor_parallel_size": 2}),
        *(
            pytest.param(*own, marks=pytest.mark.slow)
            for own in (
                ("llama", "gguf", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
                ("llama", "gptq-act-order", {"prefill_tensor_parallel_size": 2}),
                ("mixtral", "awq", {"decode_tensor_parallel_size": 2}),
                ("gpt2", "q8_0", {"prefill_tensor_parallel_size": 2}),
                ("gpt_neox", "w8a8", {"decode_tensor_parallel_size": 2}),
                ("deepseek_v3", "fp8-block", {"pipeline_parallel_size": 3}),
                ("deepseek_v2", "gguf", {"decode_pipeline_parallel_size": 2}),
            )
        ),
    ],
)
def test_shards_reply_as_one_process_does(launch, tmp_path, family, kind, cut):
    path, choice = tmp_path, None
    if kind == "gguf":
        path = write_tiny_gguf(tmp_path / "model.gguf", family, EVERY_TYPE, width=256)
    elif kind in ("q8_0", "q4_0"):
        choice = save_float(family, tmp_path) and kind
    else:
        save_quantized(family, kind, tmp_path)
    cluster = launch.serve(path, quantization=choice, **SPLIT | cut)
    assert cluster.worker("prefill")["quantization"]
    assert_replies_as_one_process_does(cluster, path, quantization=choice)


def test_quantised_checkpoint_is_not_quantised_again(tmp_path):
    refused = run("serve", save_quantized("llama", "awq", tmp_path), "--quantization", "q4_0")
    assert refused.returncode == 1
    assert "quantised already (awq)" in refused.stderr
    assert "Traceback" not in refused.stderr
