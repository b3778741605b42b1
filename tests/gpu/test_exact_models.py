"""Under `--gpu-numerics cpu`, whole models have the CPU's bits, and workers its fingerprint."""

import pytest

from common.cluster.settings import EngineSettings, ModelSettings, ShardSettings, WorkerSettings
from common.engine.core.chunk import ScheduledChunk
from common.engine.gpu import exact_selftest
from common.engine.gpu.exact_selftest import certify_native_bits
from common.engine.gpu.graphs import GraphDecoder
from common.engine.gpu.selftest import SelfTestError
from common.engine.ops.cuda.attention import PagedAttention
from common.engine.ops.cuda.exact.ops import ExactOps
from common.engine.ops.cuda.ops import CudaOps
from common.engine.selftest.probes import PROBES
from common.machine.errors import StartupError
from common.model.families import FAMILIES
from common.model.quantization.formats import plain_format
from common.worker import gpu_ops
from common.worker.loading import load_model
from tests.engine.decoders import load_decoder, random_tokens, read_needed, same_bits, step
from tests.gpu.devices import ON_CARD, SMALL_SPEC, pages_of, slow
from tests.gpu.exact import exact_ops
from tests.tiny_families import save_tiny

pytestmark = [slow, pytest.mark.timeout(2400)]
LENGTH = 608 if ON_CARD else 32
TOKENS, PAGES = random_tokens(LENGTH), pages_of(3, 0, 2)


def load(folder, backend, quantization=None, **engine):
    engine |= {
        "gpu_numerics": "cpu",
        "cuda_on_cpu": not ON_CARD,
        "cache_dir": str(folder / "cache"),
    }
    engine |= {"max_num_batched_tokens": 30, "max_num_seqs": 2, "kv_cache_memory": "2MiB"}
    model = ModelSettings(str(folder), max_model_len=300, quantization=quantization)
    settings = EngineSettings(backend, threads=1, **engine)
    return load_model(WorkerSettings(model, settings, ShardSettings(), samples=True))


@pytest.mark.parametrize(
    ("family", "quantization", "int8"),
    [
        *((own, None, False) for own in FAMILIES),
        ("llama", "q4_0", False),
        ("qwen3", "q8_0", True),
        ("mixtral", "q4_0", False),
        ("deepseek_v3", "q8_0", False),
    ],
)
def test_logits_and_kv_are_the_native_ones(family, quantization, int8, tmp_path):
    folder = save_tiny(family, tmp_path)
    native = load_decoder(folder, int8=int8, quantization=quantization)
    ops = exact_ops(int8=int8, float32_inputs=native.spec.float32_inputs)
    card = load_decoder(folder, ops, kind=GraphDecoder, quantization=quantization)
    card.capture_graphs()
    for start, end in ((0, LENGTH - 4), (LENGTH - 4, LENGTH - 1), (LENGTH - 1, LENGTH)):
        chunk = ScheduledChunk(TOKENS[start:end], start, PAGES, min(end - start, 8))
        assert same_bits(step(card, [chunk]), step(native, [chunk]))
    used = PAGES[: LENGTH // 16]
    assert read_needed(card, used) == read_needed(native, used)


@pytest.mark.parametrize("probe", [own for own in PROBES if not own.on_host], ids=lambda p: p.name)
def test_a_probe_gives_the_cpus_answer(probe):
    ops = exact_ops()
    assert probe.digest(ops) == probe.digest(ops.native)


@pytest.mark.parametrize(
    ("family", "quantization", "kv"),
    [
        ("qwen3", "q4_0", "int8"),
        *((own, None, "auto") for own in ("llama", "gpt2", "gpt_oss", "qwen3_next", "idefics3")),
        ("deepseek_v3", "q8_0", "auto"),
    ],
)
def test_a_worker_has_the_cpus_fingerprint(family, quantization, kv, tmp_path):
    folder = save_tiny(family, tmp_path)
    cpu, card = (load(folder, own, quantization, kv_cache_dtype=kv) for own in ("native", "cuda"))
    assert card.identity.system_fingerprint == cpu.identity.system_fingerprint
    assert (card.identity.backend, card.identity.reproducible) == ("cuda", True)
    assert card.decoder.graphs


def fast_products(ops, monkeypatch):
    monkeypatch.setattr(ExactOps, "_float_weight", CudaOps._float_weight)


def fast_attention(ops, monkeypatch):
    ops.attention = PagedAttention(ops.device)


def fast_float_formats(ops, monkeypatch):
    def weight(self, matrix, weights):
        is_plain = weights.format(matrix.parts[0].name) is None
        return (exact if is_plain else CudaOps._float_weight)(self, matrix, weights)

    exact = ExactOps._float_weight
    monkeypatch.setattr(ExactOps, "_float_weight", weight)
    monkeypatch.setattr(exact_selftest, "attention_trials", lambda spec: [])


def fault_that_no_trial_meets(ops, monkeypatch):
    monkeypatch.setattr(exact_selftest, "_checks", lambda *_: [])
    fast_attention(ops, monkeypatch)


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        (fast_products, "matmul"),
        (fast_attention, "attention"),
        (fast_float_formats, "the product of F16 weights"),
        (fault_that_no_trial_meets, "the self-test's model"),
    ],
)
def test_a_kernel_with_other_bits_is_named_and_the_worker_stops(fault, name, monkeypatch):
    fault(ops := exact_ops(), monkeypatch)
    with pytest.raises(SelfTestError, match=f"{name} lacks the CPU's bits"):
        certify_native_bits(ops, SMALL_SPEC, [plain_format("float16")])
    assert not ops.reproducible


def test_without_the_native_ops_the_mode_is_refused(llama, monkeypatch):
    monkeypatch.setattr(gpu_ops, "has_native_ops", lambda: False)
    with pytest.raises(StartupError, match="--gpu-numerics cpu needs the native ops"):
        load(llama, "cuda")
