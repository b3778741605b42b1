"""Under `--gpu-numerics cpu`, processes on both back ends give an all-CPU cluster's replies."""

import os
import signal

import pytest
import torch

from tests.cluster.harness import HOST, Launcher, at_once, bits, free_port, tokens, wait_for
from tests.gpu.devices import ON_CARD, slow

# In the interpreter, a worker's self-test and warm-up take minutes.
pytestmark = [slow, pytest.mark.timeout(2400)]
PROMPTS = [tokens(own, seed=own) for own in ((17, 256, 257, 1000) if ON_CARD else (17, 257))]
ENGINE = {"max_num_seqs": 8, "threads": 1, "kv_cache_memory": "16MiB", "gpu_numerics": "cpu"}
ENGINE |= {} if ON_CARD else {"max_num_batched_tokens": 64, "watchdog_timeout": 300}
ENV = {} if ON_CARD else {"KVRELAY_CUDA_ON_CPU": "1"}
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "seed": 1, "logprobs": 2, "ignore_eos": True}
PATIENCE = 1800


def serve(launch, **settings):
    settings |= ENGINE | {"min_prefill_tokens": 1, "queue_timeout": PATIENCE}
    return launch.serve(env=ENV, wait=False, **settings)


def replies_of(cluster):
    def ask(prompt):
        return cluster.client.generate(prompt, max_tokens=8, **SAMPLED)

    cluster.wait_until_ready(4, PATIENCE)
    for prompt, reply in zip(PROMPTS, replies := at_once(ask, PROMPTS), strict=True):
        assert reply.reproducible and reply.trace.prefill_worker
        assert reply.trace.pulled_tokens == (len(prompt) - 1) // 16 * 16
    greedy = cluster.client.generate(PROMPTS[0], max_tokens=8, temperature=0, ignore_eos=True)
    cluster.assert_untroubled()
    assert not any(worker.get("problem") for worker in cluster.workers())
    return [(bits(reply), reply.system_fingerprint) for reply in replies], greedy.token_ids


@pytest.mark.parametrize(
    ("prefill", "decode", "options"),
    [("cuda", "native", {"quantization": "q4_0"}), ("native", "cuda", {})],
)
def test_prefill_feeds_decode_and_no_bit_changes(llama, tmp_path, prefill, decode, options):
    with Launcher(tmp_path, tmp_path / "cache", llama) as launch:
        mixed = serve(launch, prefill_backend=prefill, decode_backend=decode, **options)
        assert replies_of(serve(launch, backend="native", **options)) == replies_of(mixed)
        assert [mixed.worker(role)["backend"] for role in ("prefill", "decode")] == [
            prefill,
            decode,
        ]


def test_a_sharded_worker_on_gpus_feeds_a_cpu_and_no_bit_changes(llama, tmp_path):
    if ON_CARD and torch.cuda.device_count() < 2:
        pytest.skip("a sharded worker needs two GPUs")
    with Launcher(tmp_path, tmp_path / "cache", llama) as launch:
        backends = {"prefill_backend": "cuda", "decode_backend": "native"}
        mixed = serve(launch, prefill_tensor_parallel_size=2, **backends)
        assert replies_of(serve(launch, backend="native")) == replies_of(mixed)


@pytest.mark.parametrize(("first", "second"), [("cuda", "native"), ("native", "cuda")])
def test_a_reply_fails_over_to_the_other_back_end(llama, tmp_path, first, second):
    """The second worker starts only when the first has been killed, so the reply waits for it."""
    request = SAMPLED | {"max_tokens": 2000 if ON_CARD else 150, "timeout": PATIENCE}
    with Launcher(tmp_path, tmp_path / "cache", llama) as launch:
        address, port = launch.service("decode", env=ENV, backend=first, **ENGINE), free_port()
        router = launch.router(peers=f"{address},{HOST}:{port}", queue_timeout=PATIENCE)
        on_cpus = serve(launch, backend="native").wait_until_ready()
        expected = on_cpus.client.generate(PROMPTS[0], **request)
        wait_for(
            lambda: router.readiness() == 200 or "is lost" in router.process.log,
            "a start",
            PATIENCE,
        )
        (pid,) = (own["pid"] for own in router.workers("decode", "ready"))
        for number, chunk in enumerate(router.client.stream(PROMPTS[0], **request)):
            if number == 5:
                os.kill(pid, signal.SIGKILL)
                launch.service("decode", env=ENV, backend=second, grpc_port=port, **ENGINE)
            reply = chunk.reply
        assert (reply.trace.resumes, reply.reproducible) == (1, True)
        assert (bits(reply), reply.system_fingerprint) == (
            bits(expected),
            expected.system_fingerprint,
        )
        assert [own["backend"] for own in router.workers("decode", "ready")] == [second]
