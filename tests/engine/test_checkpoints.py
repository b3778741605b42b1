"""Folders in each shape that transformers loads, against what it makes of them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from common.engine.runner.decoder import Capacity, Decoder
from common.engine.runner.stored_model import open_model
from common.machine.errors import StartupError
from common.model.families import FAMILIES
from common.model.files import ModelFiles
from common.model.lookup import find_model
from tests.engine.decoders import last_logits, native_ops, random_tokens, rms, same_bits
from tests.engine.test_accuracy import transformers_logits
from tests.tiny_families import save_tiny
from tests.tiny_models import save_tiny_llama

TOKENS = random_tokens(20)
WEIGHTS, EMBEDDING, HEAD = "model.safetensors", "model.embed_tokens.weight", "lm_head.weight"


def opened(folder):
    return open_model(ModelFiles(folder, ""), folder / "cache")


def logits(folder):
    stored = opened(folder)
    decoder = Decoder(stored.spec, stored.checkpoint, native_ops(), Capacity(32, 1, 32, 2))
    return last_logits(decoder, TOKENS)


def is_as_in_transformers(ours, folder):
    (expected,) = transformers_logits(folder, TOKENS, [len(TOKENS)])
    return rms(ours - expected) < 0.05 * rms(expected)


def take_tensors(folder):
    tensors = {name: values.clone() for name, values in load_file(folder / WEIGHTS).items()}
    (folder / WEIGHTS).unlink()
    return tensors


def rewrite(folder, change):
    save_file(change(take_tensors(folder)), folder / WEIGHTS, {"format": "pt"})


def write_index(path, weight_map):
    path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


@pytest.fixture
def tied(tmp_path):
    return save_tiny_llama(tmp_path, tie_word_embeddings=True)


def test_tied_head_that_differs_from_the_embeddings_is_used(tied):
    before = logits(tied)
    rewrite(tied, lambda own: own | {HEAD: own[EMBEDDING].flip(0)})
    assert is_as_in_transformers(logits(tied), tied)
    assert not is_as_in_transformers(before, tied)


def test_tied_head_is_compared_to_its_last_value(tmp_path):
    folder = save_tiny_llama(tmp_path, tie_word_embeddings=True, vocab_size=5000)
    rewrite(folder, lambda own: own | {HEAD: own[EMBEDDING].float()})
    assert opened(folder).spec.tied_embeddings

    def change_last(own):
        own[HEAD][-1, -1] += 1
        return own

    rewrite(folder, change_last)
    assert not opened(folder).spec.tied_embeddings


def test_gpt_neox_may_have_its_head_under_either_name(tmp_path):
    before = logits(folder := save_tiny("gpt_neox", tmp_path))
    rewrite(folder, lambda own: {HEAD: own.pop("embed_out.weight")} | own)
    assert same_bits(logits(folder), before)
    assert is_as_in_transformers(before, folder)


def stale_index(folder):
    write_index(folder / f"{WEIGHTS}.index.json", {HEAD: "model-00001-of-00002.safetensors"})


def index_of_older_shards(folder):
    older = {name: values * 2 for name, values in load_file(folder / WEIGHTS).items()}
    save_file(older, folder / "model-1.safetensors")
    write_index(folder / f"{WEIGHTS}.index.json", dict.fromkeys(older, "model-1.safetensors"))


def named_in_config(folder):
    (folder / WEIGHTS).rename(folder / "chosen.safetensors")
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps(config | {"transformers_weights": "chosen.safetensors"}))


def only_the_head(folder):
    rewrite(folder, lambda own: {HEAD if name == EMBEDDING else name: own[name] for name in own})


def base_model(folder):
    rewrite(folder, lambda own: {name.removeprefix("model."): own[name] for name in own})


def torch_file(folder):
    tensors = take_tensors(folder)
    torch.save(tensors | {HEAD: tensors[EMBEDDING]}, folder / "pytorch_model.bin")


def torch_shards_in_the_old_format(folder):
    tensors = {name: values.float() for name, values in take_tensors(folder).items()}
    homes = {name: f"part-{number % 2}.bin" for number, name in enumerate(tensors)}
    for file in set(homes.values()):
        own = {name: tensors[name] for name in tensors if homes[name] == file}
        torch.save(own, folder / file, _use_new_zipfile_serialization=False)
    write_index(folder / "pytorch_model.bin.index.json", homes)


@pytest.mark.parametrize(
    "change",
    [
        *(stale_index, index_of_older_shards, named_in_config, only_the_head, base_model),
        *(torch_file, torch_shards_in_the_old_format),
    ],
    ids=lambda change: change.__name__,
)
def test_same_weights_give_the_same_logits_however_they_are_saved(tied, change):
    before = logits(tied)
    change(tied)
    assert same_bits(logits(tied), before)
    assert is_as_in_transformers(before, tied)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen3_moe", "deepseek_v3"])
def test_experts_may_be_stacked_as_transformers_holds_them(tmp_path, family):
    folder, stacked = save_tiny(family, tmp_path / "apart"), tmp_path / "stacked"
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(stacked, save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file(stacked / WEIGHTS))
    assert same_bits(logits(stacked), logits(folder))


@pytest.mark.parametrize("content", [b"", b"junk", b"PK\3\4 cut short"])
def test_damaged_torch_file_is_refused(tied, content):
    take_tensors(tied)
    (tied / "pytorch_model.bin").write_bytes(content)
    with pytest.raises(StartupError, match=r"pytorch_model\.bin.*fetch it again"):
        opened(tied)


@pytest.mark.parametrize("family", FAMILIES)
def test_only_tensors_that_are_not_used_are_named(tmp_path, family, caplog):
    extra = [f"model.layers.{layer}.self_attn.gain.weight" for layer in range(3)] + ["score.bias"]
    rewrite(save_tiny(family, tmp_path), lambda own: own | {name: torch.ones(2) for name in extra})
    caplog.clear()
    opened(tmp_path).report_unused_tensors()
    named = [record.message.rpartition(": ")[2] for record in caplog.records]
    assert named == [f"{extra[0]}, and 2 like it", "score.bias"]


def test_adapter_is_refused_by_name(tied):
    (tied / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    for weights in (False, True):
        with pytest.raises(StartupError, match=r"adapter_config\.json.*--lora-modules"):
            find_model(str(tied), None, weights=weights)


def test_file_that_is_overwritten_in_mid_load_is_refused_and_not_cached(tied, tmp_path_factory):
    stored, other = opened(tied), tmp_path_factory.mktemp("other")
    (tied / WEIGHTS).touch()
    stored.checkpoint.tensor(EMBEDDING, 258, 64)
    shutil.copy(save_tiny_llama(other, seed=1, tie_word_embeddings=True) / WEIGHTS, tied)
    with pytest.raises(StartupError, match="overwritten while"):
        Decoder(stored.spec, stored.checkpoint, native_ops(), Capacity(32, 1, 32, 2))
    assert not list(tied.rglob("*.packed*"))
