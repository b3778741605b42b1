"""Live weights on a GPU."""

import grpc
import pytest

from kvrelay.v1.cluster_pb2 import DescribeRequest
from kvrelay.v1.cluster_pb2_grpc import WorkerStub
from tests.cluster.harness import Launcher, tokens
from tests.cluster.test_updated_models import check_update, trained
from tests.cluster.test_worker_weights import edit_tensor
from tests.cluster.weights_calls import WorkerCalls
from tests.gpu.devices import ON_CARD, slow
from tests.quantization.gguf_models import write_tiny_gguf
from tests.tiny_checkpoints import save_trained

pytestmark = [slow, pytest.mark.timeout(2400)]
on_card = pytest.mark.skipif(not ON_CARD, reason="the interpreter would take many minutes")
PROMPTS = [tokens(length, seed=length) for length in ((1, 300) if ON_CARD else (5,))]
SETTINGS = {"backend": "cuda", "max_model_len": 512, "max_num_seqs": 4, "kv_cache_memory": "16MiB"}
SETTINGS |= {} if ON_CARD else {"max_num_batched_tokens": 16, "watchdog_timeout": 600, "threads": 1}


@pytest.fixture
def settings(kernel_cache):
    env = {"TRITON_CACHE_DIR": str(kernel_cache)} | (
        {} if ON_CARD else {"KVRELAY_CUDA_ON_CPU": "1"}
    )
    return SETTINGS | {"env": env}


@pytest.fixture
def launch(tmp_path):
    with Launcher(tmp_path, tmp_path / "cache", None) as launcher:
        yield launcher


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5_moe_text", marks=on_card)])
def test_new_weights_have_the_bits_of_a_new_worker(launch, settings, tmp_path, family):
    check_update(launch, *trained(tmp_path, family), prompts=PROMPTS, **settings)


@on_card
def test_new_formats_are_tested_beside_the_old(launch, settings, tmp_path):
    paths = (write_tiny_gguf(tmp_path / f"{own}.gguf", types=(own,)) for own in ("Q8_0", "Q4_0"))
    check_update(launch, *paths, prompts=PROMPTS, **settings)


@on_card
def test_memory_is_flat_over_updates_and_refusals(launch, settings, llama, tmp_path):
    worker = WorkerCalls(launch, llama, **settings).ready()

    def update(seed):
        version = worker.update(folder := save_trained(llama, tmp_path / str(seed), seed))
        edit_tensor(folder, "model.norm.weight", lambda values: values.fill_(3e38))
        with pytest.raises(grpc.RpcError, match="trial prompt"), worker.loaded(folder):
            pass
        assert len(worker.generate(version.system_fingerprint, PROMPTS[1])) == 12
        described = WorkerStub(worker.channel).Describe(DescribeRequest(with_memory=True))
        return described.memory[-1].allocated_bytes

    used = [update(seed) for seed in range(8)]
    # Any version that stayed would hold at least its weights.
    assert used[-1] - used[1] < (llama / "model.safetensors").stat().st_size
