"""Hand-offs between real processes, on random weights and the embedded index."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.cluster.harness import Launcher, at_once, bits, tokens
from tests.engine.decoders import load_decoder, logits_after
from tests.gpu.devices import ON_CARD, slow
from tests.tiny_families import save_tiny

# In the interpreter, each worker's self-test and warm-up take minutes.
pytestmark = [slow, pytest.mark.timeout(2400)]
PROMPTS = [
    tokens(length, seed=length) for length in ((17, 256, 257, 1000) if ON_CARD else (17, 257))
]
SETTINGS = {"max_model_len": 1024, "max_num_seqs": 8, "min_prefill_tokens": 1, "threads": 1}
SETTINGS |= {} if ON_CARD else {"max_num_batched_tokens": 64, "queue_timeout": 120}


def serve(launch, *flags, **settings):
    switches = {f"KVRELAY_{name}": "1" for name in (*flags, *["CUDA_ON_CPU"] * (not ON_CARD))}
    cluster = launch.serve(env=switches, wait=False, kv_cache_memory="16MiB", **SETTINGS | settings)
    return cluster.wait_until_ready(seconds=900)


def check_hand_off(cluster, folder, *, reproducible):
    def ask(prompt):
        return cluster.client.generate(prompt, max_tokens=8, seed=1, logprobs=1, ignore_eos=True)

    native = load_decoder(folder)
    for prompt, reply in zip(PROMPTS, replies := at_once(ask, PROMPTS), strict=True):
        assert reply.reproducible == reproducible
        assert reply.trace.prefill_worker
        assert reply.trace.pulled_tokens == (len(prompt) - 1) // 16 * 16
        ends = range(len(prompt), len(prompt) + 8)
        logits = torch.tensor(logits_after(native, prompt + reply.token_ids, ends))
        expected = logits.log_softmax(1)[range(8), reply.token_ids].numpy()
        assert np.median(abs(expected - [own.logprob for own in reply.logprobs])) < 0.06
    cluster.assert_untroubled()
    assert not any(worker.get("problem") for worker in cluster.workers())
    assert "passed the self-test" in cluster.process.log
    return [(bits(reply), reply.system_fingerprint) for reply in replies]


@pytest.mark.parametrize(
    ("prefill", "decode"), [("cuda", "native"), ("native", "cuda"), ("cuda", "cuda")]
)
def test_prefill_feeds_decode(llama, tmp_path, prefill, decode):
    with Launcher(tmp_path, tmp_path / "cache", llama) as launch:
        mixed = ["MIXED_NUMERICS"] * (prefill != decode)
        cluster = serve(launch, *mixed, prefill_backend=prefill, decode_backend=decode)
        backends = [cluster.worker(role)["backend"] for role in ("prefill", "decode")]
        assert backends == [prefill, decode]
        check_hand_off(cluster, llama, reproducible=not mixed)
        if sys.platform == "linux":
            for role, backend in (("prefill", prefill), ("decode", decode)):
                mapped = Path(f"/proc/{cluster.worker(role)['pid']}/maps").read_text()
                assert ("libtorch" in mapped) == (backend == "cuda")


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text"])
@pytest.mark.parametrize(
    ("prefill", "decode"), [("cuda", "native"), ("native", "cuda"), ("cuda", "cuda")]
)
def test_windows_and_states_are_handed_over_too(tmp_path, family, prefill, decode):
    folder, mixed = save_tiny(family, tmp_path / "model"), ["MIXED_NUMERICS"] * (prefill != decode)
    with Launcher(tmp_path, tmp_path / "cache", folder) as launch:
        cluster = serve(launch, *mixed, prefill_backend=prefill, decode_backend=decode)
        check_hand_off(cluster, folder, reproducible=not mixed)


@pytest.mark.parametrize("family", ["mixtral", "lfm2", "gemma3_text"])
def test_pipeline_of_two_feeds_a_tensor_parallel_pair_and_no_bit_changes(tmp_path, family):
    if ON_CARD and torch.cuda.device_count() < 2:
        pytest.skip("a sharded worker needs two GPUs")
    folder = save_tiny(family, tmp_path / "model")
    with Launcher(tmp_path, tmp_path / "cache", folder) as launch:
        shards = {"prefill_pipeline_parallel_size": 2, "decode_tensor_parallel_size": 2}
        sharded = serve(launch, backend="cuda", overlap_tokens=50, **shards)
        replies = check_hand_off(sharded, folder, reproducible=True)
    with Launcher(tmp_path, tmp_path / "cache", folder) as launch:
        assert check_hand_off(serve(launch, backend="cuda"), folder, reproducible=True) == replies
