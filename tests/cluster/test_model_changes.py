"""Routers and workers whose models differ, and folders that change under a cluster."""

import json
import os
import re
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.cluster.harness import SAMPLED, TINY_CONTEXT, bits, run, wait_for
from tests.cluster.mock_hub import mock_hub
from tests.tiny_models import byte_tokenizer, save_tiny_llama

DIGITS = {"max_tokens": 8, "structured_outputs": {"regex": "[0-9]{4}"}}


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def reverse_vocabulary(folder):
    def change(tokenizer):
        pieces = tokenizer["model"]["vocab"]
        pieces.update(zip(pieces, reversed(list(pieces.values())), strict=True))
        return tokenizer

    edit(folder / "tokenizer.json", change)


@pytest.fixture
def copy(tiny_model, tmp_path):
    return lambda name: shutil.copytree(tiny_model, tmp_path / name)


def test_router_uses_only_workers_with_its_vocabulary_and_says_what_else_differs(
    launch, cluster, copy
):
    foreign, newer, silent = copy("foreign"), copy("newer"), copy("silent")
    reverse_vocabulary(foreign)
    # The same vocabulary, in a file with other bytes.
    edit(newer / "tokenizer.json", lambda own: dict(reversed(own.items())))
    (newer / "chat_template.jinja").write_text("{{ messages[0].content }}")
    edit(newer / "generation_config.json", lambda own: own | {"temperature": 0.5})
    # Like a worker of release 0.1, this one reports no digests.
    for path in silent.glob("tokenizer*"):
        path.unlink()
    addresses = [launch.service("decode", folder) for folder in (foreign, newer, silent)]
    router = launch.router(peers=",".join(addresses), queue_timeout=0.1).wait_until_ready(4)
    by_address = {worker["address"]: worker for worker in router.workers()}
    foreign, newer, silent = (by_address[address] for address in addresses)
    assert "unused: its vocabulary" in foreign["problem"]
    assert newer["problem"] == silent["problem"] == ""
    lag = router.worker("router")["problem"]
    assert re.search(f"chat template and generation defaults.*{newer['id']}.*older", lag)
    assert not cluster.worker("router")["problem"]

    def stop(worker):
        os.kill(worker["pid"], signal.SIGKILL)
        lost = lambda: [each["id"] for each in router.workers(state="lost")]  # noqa: E731
        wait_for(lambda: worker["id"] in lost(), "its loss")

    stop(newer)
    assert not router.worker("router")["problem"]
    reply = router.client.generate("Hi", **SAMPLED)
    assert reply.trace.decode_worker == silent["id"]
    assert bits(reply) == bits(cluster.client.generate("Hi", **SAMPLED))
    stop(silent)
    assert router.readiness() == router.http("/v1/completions", {"prompt": "Hi"}).status == 503


def test_restarted_worker_has_the_clusters_weights_or_says_why_not(launch, copy, tmp_path):
    folder, link = copy("first"), tmp_path / "latest"
    other = save_tiny_llama(tmp_path / "second", seed=1, max_position_embeddings=TINY_CONTEXT)
    reverse_vocabulary(other)
    link.symlink_to(folder)
    cluster = launch.serve(link, prefill_workers=0, store_nodes=0)
    before, kept = cluster.client.generate("Hi", **SAMPLED), copy("kept")

    shutil.copytree(other, folder, dirs_exist_ok=True)
    # The first grammar comes only now, and must not read the new tokenizer.
    assert re.fullmatch("[0-9]{4}", cluster.client.generate("Hi", **DIGITS).text)
    os.kill(cluster.worker("decode")["pid"], signal.SIGKILL)
    reason = "changed since the cluster started"
    wait_for(lambda: reason in cluster.worker("decode")["problem"], "the reason in status")
    wait_for(lambda: reason in cluster.process.log, "the reason in the log")
    assert cluster.readiness() == 503

    link.unlink()
    link.symlink_to(other)
    shutil.copytree(kept, folder, dirs_exist_ok=True)
    after = cluster.wait_until_ready().client.generate("Hi", **SAMPLED)
    assert (bits(after), after.system_fingerprint) == (bits(before), before.system_fingerprint)


@pytest.mark.slow
def test_folder_in_older_formats_is_fetched_and_served_with_grammars(launch, tmp_path):
    folder = save_tiny_llama(tmp_path / "model")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    byte_tokenizer().backend_tokenizer.model.save(str(folder))
    for name in ("model.safetensors", "tokenizer.json"):
        (folder / name).unlink()
    config = {"tokenizer_class": "GPT2Tokenizer", "unk_token": "<s>"}
    edit(folder / "tokenizer_config.json", lambda own: own | config)
    with mock_hub(folder) as url:
        env = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        cluster = launch.serve("test/open", env=env, prefill_workers=0, store_nodes=0)
    assert re.fullmatch("[0-9]{4}", cluster.client.generate("Hi", **DIGITS).text)
    assert "parameters" in run("plan", folder).stdout


@pytest.mark.slow
def test_untied_head_and_unused_tensor_are_served_and_named(launch, cluster, copy):
    folder = copy("model")
    edit(folder / "config.json", lambda own: own | {"tie_word_embeddings": True})
    tensors = {name: own.clone() for name, own in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"score.weight": torch.ones(2)}, folder / "model.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone"}}')
    served = launch.serve(folder, decode_pipeline_parallel_size=2)
    ours, usual = (each.client.generate("Hi" * 200, **SAMPLED) for each in (served, cluster))
    assert bits(ours) == bits(usual)
    assert re.search("WARNING.*lm_head.weight(?s:.*)WARNING.*score.weight", served.process.log)


@pytest.mark.slow
def test_image_settings_may_be_in_the_processors_file(launch, family_model, tmp_path):
    folder = shutil.copytree(family_model("idefics3"), tmp_path / "model")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    models = (folder, family_model("idefics3"))
    clusters = [launch.serve(own, prefill_workers=0, store_nodes=0) for own in models]
    nested, apart = (each.client.generate("Hi", max_tokens=1) for each in clusters)
    assert nested.system_fingerprint == apart.system_fingerprint
