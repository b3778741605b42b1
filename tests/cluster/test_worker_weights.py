"""A worker loads, serves and retires versions of its weights while it runs."""

import json
import mmap
import shutil
import sys
from contextlib import ExitStack
from itertools import islice

import grpc
import psutil
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from common.cluster.settings import EngineSettings, ModelSettings, ShardSettings, WorkerSettings
from common.worker.loading import load_model
from kvrelay.v1.cluster_pb2 import WeightsSource
from kvrelay.v1.decode_pb2 import Grammar
from kvrelay.v1.weights_pb2 import LoadWeightsRequest
from kvrelay.v1.weights_pb2_grpc import WeightsStub
from tests.cluster.harness import (
    TINY_CONTEXT,
    Cluster,
    at_once,
    free_port,
    tokens,
    wait_for,
)
from tests.cluster.one_process import expected_bits
from tests.cluster.weights_calls import WorkerCalls, token_bits, update_to
from tests.engine.decoders import load_decoder
from tests.tiny_models import save_tiny_llama

PROMPT = tokens(40, seed=1)
OPTIONS = {"max_tokens": 12, "temperature": 0.9, "seed": 7, "logprobs": 2}


def save(folder, seed, **overrides):
    return save_tiny_llama(folder, seed=seed, max_position_embeddings=TINY_CONTEXT, **overrides)


def expected(folder, prompt=PROMPT, **options):
    return expected_bits(load_decoder(folder), prompt, OPTIONS | options)


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensor(folder, name, change):
    tensors = load_file(path := folder / "model.safetensors")
    change(tensors[name])
    save_file({key: own.clone() for key, own in tensors.items()}, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


def refusal(worker, path, **source):
    with pytest.raises(grpc.RpcError) as refused, worker.loaded(path, **source):
        pass
    return refused.value


@pytest.fixture(scope="module")
def cache(module_launch):
    return module_launch.folder / "cache"


@pytest.fixture(scope="module")
def worker(module_launch, cache):
    first = save(module_launch.folder / "first", seed=100)
    started = WorkerCalls(module_launch, first, cache_dir=cache).ready()
    shutil.rmtree(first)
    return started


def test_streams_of_two_versions_run_together_and_keep_their_bits(worker, tmp_path):
    old_folder, new_folder = save(tmp_path / "old", 1), save(tmp_path / "new", 2)
    old, before = worker.update(old_folder), worker.status()
    stream = worker.stream(old.system_fingerprint, PROMPT, 100_000)
    begun = list(islice(running := token_bits(stream), 3))
    new, status = worker.update(new_folder), worker.status()
    assert (status.weights, status.system_fingerprint) == (
        new.source.weights,
        new.system_fingerprint,
    )
    assert status.kv_bytes_total == before.kv_bytes_total
    assert [own.active_requests for own in status.weights_state.versions] == [1, 0]
    asked = [(own, tokens(length, length)) for own in (old, new) for length in (1, 33, 600)]
    replies = at_once(lambda own: worker.generate(own[0].system_fingerprint, own[1]), asked)
    assert replies == [
        expected(old_folder if own is old else new_folder, prompt) for own, prompt in asked
    ]
    assert replies[:3] != replies[3:]
    assert [*begun, *islice(running, 297)] == expected(old_folder, max_tokens=300)
    stream.cancel()


def test_old_version_lingers_until_another_load_begins(worker, tmp_path):
    old, new = (worker.update(save(tmp_path / str(seed), seed)) for seed in (3, 4))
    assert worker.generate(old.system_fingerprint, PROMPT) == expected(tmp_path / "3")
    worker.wait_until_idle()
    with worker.loaded(save(tmp_path / "5", 5)) as offered:
        assert worker.digests() == {new.source.weights, offered.source.weights}
        assert worker.status().weights == new.source.weights
    wait_for(lambda: worker.digests() == {new.source.weights}, "an unused version to go", 8)
    with pytest.raises(grpc.RpcError, match="does not serve that system_fingerprint"):
        worker.generate(old.system_fingerprint, PROMPT)


def test_folder_that_is_overwritten_in_place_gives_its_new_content(worker, tmp_path):
    def changed():
        version = worker.update(tmp_path)
        reply = worker.generate(version.system_fingerprint, PROMPT)
        assert reply == expected(tmp_path)
        return version, reply

    save(tmp_path, 6)
    first, first_reply = changed()
    save(tmp_path, 7)
    with (tmp_path / "model.safetensors").open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        data[-2] ^= 0x40  # once its page is dirty, a write leaves the file's times as they are
        second, _ = changed()
        assert worker.generate(first.system_fingerprint, PROMPT) == first_reply
        data[-2] ^= 0x40
        third, _ = changed()
    assert len({own.source.weights for own in (first, second, third)}) == 3
    stale = refusal(worker, tmp_path, weights=first.source.weights)
    assert "no longer those weights" in stale.details()


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def with_tensor(name, change):
    return lambda folder: edit_tensor(folder, f"model.{name}.weight", change)


def with_config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


DAMAGE = {
    "no model folder": shutil.rmtree,
    "has no weights": lambda folder: (folder / "model.safetensors").unlink(),
    "cannot read": truncate,
    "header": lambda folder: (folder / "model.safetensors").write_bytes(b"\xff" * 64),
    "not valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "is an adapter": lambda folder: (folder / "adapter_config.json").write_text("{}"),
    "it has 2 layers": with_config(num_hidden_layers=2),
    "its vocab_size is 300": with_config(vocab_size=300),
    "norm.eps is 0.5": with_config(rms_norm_eps=0.5),
    "embed_tokens.weight has values that are not finite": with_tensor(
        "embed_tokens", lambda values: values[200, 3].fill_(torch.nan)
    ),
    "down_proj.weight has values that are not finite": with_tensor(
        "layers.2.mlp.down_proj", lambda values: values[0, 0].fill_(-torch.inf)
    ),
    "model.norm.weight has values that are not finite": with_tensor(
        "norm", lambda values: values[0].fill_(torch.inf)
    ),
    "not finite on a trial prompt": with_tensor("norm", lambda values: values.fill_(3e38)),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_bad_checkpoint_is_refused_and_changes_nothing(worker, cache, tmp_path, cause):
    DAMAGE[cause](folder := save(tmp_path / "model", 8))
    before, files = worker.status(), files_in(cache)
    error = refusal(worker, folder)
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in error.details()
    assert files_in(cache) <= files
    assert worker.status().weights == before.weights
    assert len(worker.generate(before.system_fingerprint, PROMPT)) == 12


def test_weights_that_a_start_has_packed_are_checked_and_kept(worker, cache, tmp_path):
    sound, damaged = (save(tmp_path / name, 32) for name in ("sound", "damaged"))
    edit_tensor(damaged, "model.embed_tokens.weight", lambda values: values[200].fill_(torch.nan))
    before = set(cache.glob("weights/*.packed"))
    for folder in (sound, damaged):
        engine = EngineSettings(kv_cache_memory="1MiB", cache_dir=str(cache))
        load_model(WorkerSettings(ModelSettings(str(folder)), engine, ShardSettings(), False))
    assert len(packed := set(cache.glob("weights/*.v1.packed")) - before) == 2
    with worker.loaded(sound):
        mapped = {own.path for own in psutil.Process(worker.status().pid).memory_maps()}
        assert len(mapped & set(map(str, packed))) == 1
    assert "not finite" in refusal(worker, damaged).details()
    assert packed <= files_in(cache)


def test_checkpoint_as_a_trainer_saves_it_is_accepted(worker, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder := save(tmp_path, 9), dtype=torch.float32)
    wanted, model.config.use_cache = expected(folder), False
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert worker.generate(worker.update(folder).system_fingerprint, PROMPT) == wanted


def test_new_tokenizer_is_served_from_the_commit_on(worker, tmp_path):
    def spelt():
        call = worker.stream(old.system_fingerprint, PROMPT, 1, grammar=Grammar(lark='start: "a"'))
        return next(token_bits(call))[0]

    old, tokenizer = worker.update(save(tmp_path, 10)), tmp_path / "tokenizer.json"
    vocabulary = (model := json.loads(tokenizer.read_text())["model"])["vocab"]
    vocabulary["b"], vocabulary["a"] = a, b = vocabulary["a"], vocabulary["b"]
    edit_json(tokenizer, model=model)
    loads = worker.status().counters["weight_loads"]
    with worker.loaded(tmp_path) as new:
        assert new.system_fingerprint == old.system_fingerprint
        assert new.text.vocabulary != old.text.vocabulary
        assert (worker.status().text, spelt()) == (old.text, a)
        worker.commit(update_to(new.source, worker.status().weights_state.started_on))
    assert (worker.status().text, spelt()) == (new.text, b)
    assert worker.status().counters["weight_loads"] == loads
    process = psutil.Process(worker.status().pid)
    assert len(process.children()) == 2
    with worker.loaded(save(tmp_path / "next", 31)):  # which retires the lingering version
        wait_for(lambda: len(process.children()) == 1, "the old tokenizer's process to end")


def test_fifth_version_is_refused(worker, tmp_path):
    with ExitStack() as calls:
        for seed in (11, 12, 13):
            calls.enter_context(worker.loaded(save(tmp_path / str(seed), seed)))
        assert "at most 4 versions" in refusal(worker, save(tmp_path / "14", 14)).details()
    worker.update(tmp_path / "14")


def test_latest_update_wins_and_binds_only_workers_that_it_replaces(worker, tmp_path):
    first = worker.status().weights_state.started_on
    with worker.loaded(save(tmp_path / "a", 15)) as a, worker.loaded(save(tmp_path / "b", 16)) as b:
        earlier, later = update_to(a.source, first), update_to(b.source, first)
        worker.commit(later)
        worker.commit(earlier)
        assert worker.status().weights_state.update == later
        worker.commit(foreign := update_to(a.source, "another deployment's"))
        status = worker.status()
        assert (status.weights, status.weights_state.update) == (b.source.weights, foreign)


def test_router_has_the_worker_load_and_keep_what_it_needs(worker, tmp_path):
    old, new = (worker.update(save(tmp_path / str(seed), seed)) for seed in (17, 18))
    first = worker.status().weights_state.started_on
    with worker.loaded(save(tmp_path / "19", 19)) as newest:
        assert old.source.weights not in worker.digests()
    gone = WeightsSource(path=str(tmp_path / "gone"), weights="0" * 32)
    with worker.followed(update=update_to(new.source, first), in_use=[old.source, gone]) as say:
        wait_for(lambda: old.source.weights in worker.digests(), "a version in use")
        failures = wait_for(lambda: worker.status().weights_state.failures, "the failure")
        assert "no model folder" in failures[gone.weights]
        assert not worker.status().problem
        update = update_to(newest.source, first)

        def follow_late():
            wait_for(lambda: worker.status().weights == newest.source.weights, "the update")
            say(update=update, in_use=[old.source])

        assert at_once(lambda call: call(), [lambda: worker.commit(update), follow_late])[0] == []
        assert not worker.status().weights_state.failures
        assert worker.generate(old.system_fingerprint, PROMPT) == expected(tmp_path / "17")


def test_memory_and_disk_stay_flat(worker, cache, tmp_path):
    process = psutil.Process(worker.status().pid)

    def usage():
        packed = [own for own in process.memory_maps() if ".packed" in own.path]
        return len(files_in(cache)), len(packed), process.num_fds()

    def update(seed):
        worker.generate(worker.update(save(tmp_path / str(seed), seed)).system_fingerprint, PROMPT)
        worker.wait_until_idle()
        return usage()

    *_, settled = map(update, range(20, 23))
    assert settled[1] == 2
    assert [update(seed) for seed in range(23, 29)] == [settled] * 6


def test_workers_on_one_machine_pack_once_and_the_last_to_stop_clears_up(launch, tmp_path):
    cache = tmp_path / "cache"
    workers = [WorkerCalls(launch, role=own, cache_dir=cache) for own in ("prefill", "decode")]
    processes = [psutil.Process(own.ready().status().pid) for own in workers]
    before, folder = files_in(cache), save(tmp_path / "new", 33)
    at_once(lambda own: own.update(folder), workers)
    logs = "".join(path.read_text() for path in launch.folder.glob("*.log"))
    assert logs.count(".update.packed") == 1
    for process in processes:
        assert len(list(cache.glob("weights/*.update.packed"))) == 1
        process.terminate()
        wait_for(lambda own=process: own.status() == psutil.STATUS_ZOMBIE, "the worker to stop")
    assert files_in(cache) == before


def test_load_that_is_cancelled_leaves_nothing(worker, cache, tmp_path):
    with worker.loaded(folder := save(tmp_path, 34)) as version:
        files, others = files_in(cache), worker.digests() - {version.source.weights}
    wait_for(lambda: len(files - files_in(cache)) == 4, "the unused version's files to go")
    (lock,) = {path for path in files - files_in(cache) if path.name.endswith(".update.lock")}
    files, asked = files_in(cache), LoadWeightsRequest(source=WeightsSource(path=str(folder)))
    with FileLock(lock):  # as while a neighbour packs
        call = WeightsStub(worker.channel).LoadWeights(asked)
        wait_for(lambda: any(own.suffix == ".json" for own in files_in(cache) - files), "a digest")
        call.cancel()
    wait_for(lambda: files_in(cache) <= files and worker.digests() == others, "it to clear up")


def test_weights_that_do_not_fit_are_refused(launch, tmp_path):
    code = (
        "import runpy, common.worker.updates.loader as own\n"
        "own.available_memory = lambda: 400_000\n"
        "runpy.run_module('kvrelay_cli', run_name='__main__')"
    )
    cramped = WorkerCalls(launch, command=(sys.executable, "-P", "-c", code)).ready()
    error = refusal(cramped, save(tmp_path, 35))
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "no room for these weights" in error.details()
    assert len(cramped.digests()) == 1


@pytest.mark.slow
def test_commit_names_the_routers_that_have_not_followed(worker, tmp_path):
    with worker.loaded(save(tmp_path, 36)) as version, worker.followed("frozen"):
        update = update_to(version.source, worker.status().weights_state.started_on)
        with worker.followed("prompt", update=update):
            wait_for(lambda: worker.status().weights_state.update == update, "the routers")
            assert worker.commit(update) == ["frozen"]


def test_worker_that_joins_gets_the_update_before_it_is_ready(worker, launch, tiny_model, tmp_path):
    version = worker.update(folder := save(tmp_path / "new", 30))
    with worker.loaded(tiny_model) as first:
        update = update_to(version.source, first.source.weights)
    folder.rename(away := tmp_path / "away")
    joining = WorkerCalls(launch, role="prefill", metrics_port=(port := free_port()))
    probes = Cluster(None, port, 0)
    with joining.followed(update=update):
        status = joining.ready().status()
        assert (status.model, status.weights) == ("tiny", first.source.weights)
        wait_for(lambda: "no model folder" in joining.status().problem, "the problem")
        assert probes.http("/ready").status == 503
        away.rename(folder)
        wait_for(lambda: joining.status().weights == version.source.weights, "another try")
        assert (joining.status().problem, probes.http("/ready").status) == ("", 200)
    assert joining.generate(version.system_fingerprint, PROMPT) == expected(folder)
    probes.close()
