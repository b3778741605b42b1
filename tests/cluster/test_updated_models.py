"""Weights that are loaded live have the fingerprint and the bits of a worker started on them."""

import random
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from common.kv.handoff import with_adapter
from common.model.adapters import open_adapter
from kvrelay.v1.adapters_pb2 import AdapterSource
from kvrelay.v1.store_pb2 import Tile
from tests.cluster.harness import at_once, tokens, wait_for
from tests.cluster.test_worker_weights import edit_tensor, refusal
from tests.cluster.weights_calls import WorkerCalls, update_to
from tests.drafters import save_likeness, save_with_mtp
from tests.quantization.gguf_models import write_tiny_gguf
from tests.quantization.safetensors_models import save_float, save_quantized
from tests.tiny_adapters import save_adapter
from tests.tiny_checkpoints import save_trained
from tests.tiny_families import TILE_TOKENS, save_tiny

PROMPTS = [tokens(length, seed=length) for length in (1, 70)]
slow = partial(pytest.param, marks=pytest.mark.slow)


def _generate(worker, fingerprint, prompt):
    return worker.generate(fingerprint, prompt)


def check_update(launch, first, second, ask=_generate, prompts=PROMPTS, **settings):
    """Returns the worker that was updated. Its first weights have been freed."""
    live = WorkerCalls(launch, first, cache_dir=launch.folder / "cache", **settings)
    started = WorkerCalls(launch, second, cache_dir=launch.folder / "its own cache", **settings)
    old, expected = live.ready().status(), started.ready().status()
    old_replies = [ask(live, old.system_fingerprint, prompt) for prompt in prompts]
    new_replies = [ask(started, expected.system_fingerprint, prompt) for prompt in prompts]
    assert all(map(list.__ne__, old_replies, new_replies))

    def both_at_once(*fingerprints):
        asked = [(own, prompt) for own in fingerprints for prompt in prompts]
        return at_once(lambda own: ask(live, *own), asked)

    with live.loaded(second) as version:
        assert version.system_fingerprint == expected.system_fingerprint
        replies = both_at_once(old.system_fingerprint, version.system_fingerprint)
        assert replies == old_replies + new_replies
        live.commit(update_to(version.source, old.weights))
    if first.is_dir():  # another load ends the first weights' lingering
        live.wait_until_idle()
        with live.loaded(save_trained(first, launch.folder / "third", 2)):
            assert old.weights not in live.digests()
    wait_for(lambda: live.digests() == {expected.weights}, "the other weights to go")
    assert both_at_once(expected.system_fingerprint) == new_replies
    status = live.status()
    for name in (
        "weights",
        "system_fingerprint",
        "numerics",
        "quantization",
        "text",
        "reproducible",
    ):
        assert getattr(status, name) == getattr(expected, name), name
    return live


def trained(tmp_path, family, save=save_tiny):
    first = save(family, tmp_path / "first")
    return first, save_trained(first, tmp_path / "second", 1)


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_moe_text",
        *map(slow, ("gpt2", "deepseek_v3", "gpt_oss", "gemma4_text", "nemotron_h", "phi3")),
    ],
)
def test_family(launch, tmp_path, family):
    check_update(launch, *trained(tmp_path, family))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"quantization": "q4_0"},
        {"kv_cache_dtype": "int8", "max_model_len": 100},
        {"backend": "torch", "max_num_seqs": 1},
        {"speculate": "ngram"},
    ],
    ids=str,
)
def test_setting(launch, tmp_path, settings):
    check_update(launch, *trained(tmp_path, "llama"), **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "stages", "columns"), [("llama", 2, 1), ("mixtral", 1, 2), ("idefics3", 2, 2)]
)
def test_sharded_worker(launch, tmp_path, family, stages, columns):
    first, second = trained(tmp_path, family)
    sizes = {"pipeline_parallel_size": stages, "tensor_parallel_size": columns, "threads": 1}
    live = check_update(launch, first, second, **sizes)
    fingerprint = live.status().system_fingerprint
    reply = live.generate(fingerprint, PROMPTS[1])
    for ending, value, cause in (
        ("embed_tokens.weight", torch.nan, "values that are not finite"),
        ("model.norm.weight", 3e38, "trial prompt"),
    ):
        damaged = save_trained(first, tmp_path / "damaged", 3)
        name = next(own for own in load_file(first / "model.safetensors") if own.endswith(ending))
        edit_tensor(damaged, name, partial(torch.fill_, value=value))
        assert cause in refusal(live, damaged).details()
    assert live.generate(fingerprint, PROMPTS[1]) == reply
    # Each rank has a file of its own, and the one with the head another for a vision encoder.
    kept = stages * columns + (family == "idefics3")
    packed = launch.folder / "cache" / "weights"
    wait_for(
        lambda: len(list(packed.glob("*.update.packed"))) == kept, "each rank's old files to go"
    )


@pytest.mark.parametrize("family", ["deepseek_v3", slow("qwen3_next")])
def test_mtp_head(launch, tmp_path, family):
    live = check_update(launch, *trained(tmp_path, family, save_with_mtp), speculate="mtp")
    assert "speculation_drafted_tokens" in live.status().counters


@pytest.mark.slow
def test_draft_model(launch, tmp_path):
    first, second = trained(tmp_path, "llama")
    check_update(launch, first, second, speculate=save_likeness(second, tmp_path / "draft"))


@pytest.mark.slow
def test_vision_encoder(launch, tmp_path):
    def see(worker, fingerprint, prompt):
        tile = Tile(start=3, pixels=random.Random(0).randbytes(3 * 40 * 40))
        return worker.generate(fingerprint, prompt, tiles=[tile])

    prompts = [tokens(TILE_TOKENS + 10, seed=0)]
    live = check_update(launch, *trained(tmp_path, "idefics3"), see, prompts)
    assert live.status().counters["encoded_tiles"] == 2


def test_adapter_goes_on_working(launch, tmp_path):
    first, second = trained(tmp_path, "llama")
    folder = save_adapter(first, tmp_path / "adapter")
    adapter = AdapterSource(path=str(folder), digest=open_adapter(folder).digest)

    def adapted(worker, fingerprint, prompt):
        return worker.generate(with_adapter(fingerprint, adapter), prompt, adapter=adapter)

    live = check_update(launch, first, second, adapted)
    status = live.status()
    assert status.counters["adapter_loads"] == 1
    asked = live, status.system_fingerprint, PROMPTS[1]
    assert adapted(*asked) != _generate(*asked)


@pytest.mark.slow
def test_other_gguf_types(launch, tmp_path):
    first, second = (
        write_tiny_gguf(tmp_path / f"{own}.gguf", types=(own,)) for own in ("Q8_0", "Q4_0")
    )
    assert check_update(launch, first, second).status().quantization == "Q4_0"


@pytest.mark.slow
def test_floats_to_a_quantised_checkpoint(launch, tmp_path):
    first = save_float("llama", tmp_path / "first")
    save_quantized("llama", "awq", second := tmp_path / "second")
    assert check_update(launch, first, second).status().quantization == "AWQ4"
