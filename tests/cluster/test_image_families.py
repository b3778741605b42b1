"""Gemma 3's and Qwen3.5's pictures go through prefill's encoder, the store and decode."""

import os
import signal

import numpy as np
import pytest
import torch

from tests.cluster.harness import SAMPLED, at_once, bits
from tests.cluster.test_images import ask, tiles_encoded
from tests.pictures import chat, noise
from tests.tiny_vision import save_seeing, transformers_view

pytestmark = pytest.mark.slow

# In most of these, the prompt's last block begins inside the last picture.
CHATS = [
    chat("." * count, noise(seed=count), "?", noise(100, 70, seed=99)) for count in range(0, 16, 3)
] + [chat("Hi")]


@pytest.fixture(scope="module", params=["gemma3", "qwen3_5"])
def folder(request, tmp_path_factory):
    return save_seeing(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def split(module_launch, folder):
    """Its prefill worker is cut both ways, and its steps are shorter than a picture."""
    sharded = {"prefill_pipeline_parallel_size": 2, "overlap_tokens": 4}
    sharded["prefill_tensor_parallel_size"] = 2
    return module_launch.serve(folder, max_num_batched_tokens=20, speculate="ngram", **sharded)


def test_logprobs_match_transformers(split, folder):
    tokens, logits = transformers_view(folder, CHATS[1])
    reply = split.client.generate(CHATS[1], **SAMPLED | {"max_tokens": 1, "logprobs": 20})
    top, expected = reply.logprobs[0].top, torch.tensor(logits[-1]).log_softmax(0).numpy()
    assert reply.usage.prompt_tokens == len(tokens)
    assert np.mean([abs(own.logprob - expected[own.token_id]) for own in top]) < 0.02


def test_features_and_kv_are_stored_and_decode_encodes_nothing(split, folder):
    picture, before = noise(100, 70), tiles_encoded(split)
    first = ask(split, picture, "What is it, and why is it there?")
    again = ask(split, picture, "What is it, and why is it there?")
    assert again.usage.cached_tokens == (first.usage.prompt_tokens - 1) // 16 * 16
    assert bits(again) == bits(first)
    past_the_blocks = set()
    for padding in range(1, 17):  # so that the last full block ends at every place near the end
        reply = ask(split, "." * padding, picture, max_tokens=1)
        assert reply.trace.pulled_tokens == (reply.usage.prompt_tokens - 1) // 16 * 16
        past_the_blocks.add(reply.trace.prefilled_tokens - reply.trace.pulled_tokens)
    # After Gemma's tile come four tokens, so up to 12 of its own lie past the full blocks.
    assert past_the_blocks == set(range(13 if "gemma3" in folder.name else 1))
    assert tiles_encoded(split) == [before[0] + 1, before[1]]
    assert ask(split, noise(100, 70), "What is it, and why is it there?").usage.cached_tokens == 0
    split.assert_untroubled()


def test_reply_is_the_same_in_any_topology_and_after_a_failover(split, launch, folder):
    single = launch.serve(folder, prefill_workers=0, store_nodes=0, threads=1)
    expected = [bits(single.client.generate(messages, **SAMPLED)) for messages in CHATS]
    for _ in ("cold", "cached"):
        replies = at_once(lambda messages: split.client.generate(messages, **SAMPLED), CHATS)
        assert list(map(bits, replies)) == expected
    assert (
        split.client.score(CHATS[0], replies[0].token_ids, logprobs=3).logprobs
        == replies[0].logprobs
    )
    split.assert_untroubled()

    options, pid = SAMPLED | {"max_tokens": 700}, split.worker("decode")["pid"]
    next(chunks := split.client.stream(CHATS[0], **options))
    os.kill(pid, signal.SIGKILL)
    *_, last = chunks
    assert bits(last.reply) == bits(single.client.generate(CHATS[0], **options))
    assert last.reply.trace.resumes == 1
