"""A worker's start on the cuda ops: the size of its pool, what it says, and what it refuses."""

import logging

import pytest
import torch
from safetensors.numpy import save_file

from common.cluster.settings import EngineSettings, ModelSettings, ShardSettings, WorkerSettings
from common.engine.ops.cuda.device import Memory
from common.engine.runner.decoder import Decoder
from common.machine.errors import StartupError
from common.model.families import FAMILIES
from common.worker.gpu_memory import kv_budget
from common.worker.loading import load_model
from tests.gpu.devices import ON_CARD, ChosenDevice, slow
from tests.tiny_families import save_tiny

GIB, MIB = 1 << 30, 1 << 20
WIDE_PAGE_BYTES = 16 * 6144


def load(folder, backend="cuda", **engine):
    engine |= {"max_num_batched_tokens": 30}
    settings = EngineSettings(
        backend, cuda_on_cpu=not ON_CARD, cache_dir=str(folder / "cache"), threads=1, **engine
    )
    model = ModelSettings(str(folder), max_model_len=300)
    return load_model(WorkerSettings(model, settings, ShardSettings(), samples=True))


def test_budget_is_the_workers_share_less_what_it_holds_and_what_steps_need():
    alone = Memory(total=80 * GIB, free=63 * GIB, held=16 * GIB, working=2 * GIB)
    assert kv_budget(alone, "auto", 0.9) == (72 - 16 - 2) * GIB
    assert kv_budget(alone, "auto", 0.45) == (36 - 16 - 2) * GIB
    assert kv_budget(alone._replace(free=20 * GIB), "auto", 0.9) == (19 - 2) * GIB
    assert kv_budget(alone, "55GiB", 0.1) == 55 * GIB
    with pytest.raises(StartupError, match=r"asks for 60 GiB, but only 57\.85 GiB"):
        kv_budget(alone, "60GiB", 0.9)


@slow
def test_pool_is_sized_after_the_largest_steps_and_the_log_says_what_runs(
    llama, monkeypatch, caplog
):
    most_rows, queue = [0], Decoder.queue

    def watched_queue(self, chunks):
        most_rows[0] = max(most_rows[0], sum(len(chunk.tokens) for chunk in chunks))
        queue(self, chunks)

    monkeypatch.setattr(Decoder, "queue", watched_queue)
    monkeypatch.setattr(
        ChosenDevice, "memory", lambda _: Memory(10 * MIB, 9 * MIB, MIB, most_rows[0] * 100_000)
    )
    with caplog.at_level(logging.INFO):
        loaded = load(llama)
    assert loaded.pages == (9 * MIB - MIB - 30 * 100_000) // WIDE_PAGE_BYTES * 16
    assert loaded.decoder.kv_pages.count == loaded.pages
    assert (loaded.identity.backend, loaded.identity.reproducible) == ("cuda", True)
    assert loaded.decoder.graphs
    assert "passed the self-test in" in caplog.text
    assert f"with {loaded.decoder.ops.attention.name}" in caplog.text


@slow
@pytest.mark.parametrize("family", FAMILIES if ON_CARD else ["lfm2"])
def test_every_family_passes_the_self_test_and_its_groups_share_the_memory(
    family, tmp_path, caplog
):
    with caplog.at_level(logging.WARNING):
        loaded = load(save_tiny(family, tmp_path), kv_cache_memory="4MiB", max_num_seqs=2)
    assert loaded.identity.reproducible and loaded.decoder.graphs
    assert "slower" not in caplog.text and "not using" not in caplog.text
    groups, capacity = loaded.decoder.own_pages.values(), loaded.decoder.capacity
    assert 3.5 * MIB < sum(own.count * own.layout.block_bytes for own in groups) <= 4 * MIB
    counts = zip(groups, (loaded.pages, *capacity.tail_pages), strict=True)
    assert all(count <= own.count < count + 16 for own, count in counts)


@slow
def test_only_mixed_numerics_gives_two_back_ends_one_fingerprint(llama):
    def identities(**engine):
        small = {"kv_cache_memory": "1MiB", "max_num_seqs": 2}
        return [load(llama, own, **small, **engine).identity for own in ("native", "cuda")]

    apart, mixed = identities(), identities(mixed_numerics=True)
    assert mixed[0].system_fingerprint == mixed[1].system_fingerprint
    assert len({own.system_fingerprint for own in apart + mixed}) == 3
    assert [own.reproducible for own in apart + mixed] == [True, True, False, False]


@slow
def test_too_little_memory_is_one_clear_line(llama, monkeypatch):
    with pytest.raises(StartupError, match="64 KiB is left for KV, and 256 tokens need 96 KiB"):
        load(llama, kv_cache_memory="64KiB", max_num_seqs=2)

    def full(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(ChosenDevice, "launch", full)
    with pytest.raises(StartupError, match="the GPU has no room for"):
        load(llama)


def test_draft_head_is_refused_by_name(llama, tmp_path):
    notes = {"kvrelay_head": "1", "config": (llama / "config.json").read_text()}
    save_file({}, tmp_path / "head", notes)
    with pytest.raises(StartupError, match="cuda back end cannot --speculate with a head"):
        load(llama, speculate=str(tmp_path / "head"))
