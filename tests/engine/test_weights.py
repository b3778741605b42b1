"""Checkpoints, their identity, and the cache of packed weights."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from common.engine.layers.parameters import matrices_of
from common.engine.ops.packing import SquaresLayout, packed_matrices
from common.engine.runner.decoder import Decoder
from common.machine.errors import StartupError
from common.model.families import read_spec
from common.model.files import ModelFiles
from common.model.weights import Checkpoint
from tests.engine.decoders import load_decoder


class CountingCheckpoint(Checkpoint):
    reads = 0

    def tensor(self, name, *shape, index=None):
        self.reads += 1
        return super().tensor(name, *shape, index=index)


@pytest.fixture
def model(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("cache"))


def open_weights(model):
    return CountingCheckpoint(ModelFiles(model, "").weight_files(), model / "cache")


def pack(model, *, is_temporary=False):
    """The packed bytes, and how many tensors had to be read for them."""
    weights, spec = open_weights(model), read_spec(ModelFiles(model, "").json("config.json"))
    layouts = [SquaresLayout(matrix) for matrix in matrices_of(Decoder.tensors(spec))]
    weights.cache = replace(weights.cache, is_temporary=is_temporary)
    return b"".join(packed_matrices(weights, layouts)), weights.reads


def flip(data, at):
    changed = bytearray(data)
    changed[at] ^= 1
    return bytes(changed)


def test_second_load_reads_no_tensor(model):
    packed, reads = pack(model)
    assert reads > 0
    assert pack(model) == (packed, 0)


def test_update_does_not_wait_for_good_on_a_neighbour_that_has_frozen(model, monkeypatch):
    monkeypatch.setattr("common.model.weight_cache._PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr("common.model.weight_files._LEAST_PATIENCE_SECONDS", 0.2)
    expected, _ = pack(model)
    (packed,), (noted,) = (model.glob(own) for own in ("*/weights/*.packed", "*/digests/*.json"))
    packed.unlink()
    with FileLock(packed.with_suffix(".update.lock")), FileLock(noted.with_suffix(".lock")):
        assert pack(model, is_temporary=True)[0] == expected
    assert not list(packed.parent.glob("*.packed"))
    assert pack(model, is_temporary=True)[0] == expected
    assert packed.with_suffix(".update.packed").exists()


DAMAGE = {
    "flipped-bit": lambda data: flip(data, len(data) // 2),
    "flipped-trailer": lambda data: flip(data, -1),
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "too-long": lambda data: data + b"\0",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_cache_is_rebuilt(model, damage):
    packed, reads = pack(model)
    (path,) = model.glob("cache/weights/*.packed")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert pack(model) == (packed, reads)
    assert pack(model) == (packed, 0)


def test_workers_that_start_together_pack_once(model):
    barrier = threading.Barrier(4)

    def start(_):
        barrier.wait(60)
        return pack(model)

    with ThreadPoolExecutor(4) as workers:
        results = list(workers.map(start, range(4)))
    assert len({packed for packed, _ in results}) == 1
    assert sum(reads > 0 for _, reads in results) == 1
    assert not list(model.rglob("*.partial"))


def test_cache_that_cannot_be_written_costs_only_a_private_copy(model, caplog):
    expected = pack(model)
    shutil.rmtree(model / "cache")
    (model / "cache").touch()  # unlike a folder's permissions, this stops root too
    assert pack(model) == expected
    assert "cannot cache packed weights" in caplog.text


def test_identity_follows_content_and_not_place(model, tmp_path):
    identity, (packed, _) = open_weights(model).identity, pack(model)
    assert open_weights(shutil.copytree(model, tmp_path / "copy")).identity == identity

    path = model / "model.safetensors"
    stat, data = path.stat(), path.read_bytes()
    path.write_bytes(flip(data, len(data) // 2))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert open_weights(model).identity != identity
    assert pack(model)[0] != packed


@pytest.mark.parametrize("junk", [b"", b"[]", b"{}", b"\xff\xfe{"])
def test_damaged_note_of_a_digest_is_ignored(model, junk):
    identity = open_weights(model).identity
    (note,) = model.glob("cache/digests/*.json")
    note.write_bytes(junk)
    assert open_weights(model).identity == identity


def test_truncated_checkpoint_is_refused(model):
    os.truncate(model / "model.safetensors", 5000)
    with pytest.raises(StartupError, match=r"model\.safetensors.*fetch it again"):
        open_weights(model)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (None, "no tensor lm_head.weight"),
        (torch.zeros(3, 64), r"lm_head.weight has shape \(3, 64\)"),
        (torch.zeros(258, 64, dtype=torch.int8), "lm_head.weight is int8"),
    ],
    ids=["missing", "shape", "type"],
)
def test_wrong_tensor_is_refused_by_name_and_leaves_no_cache(model, head, message):
    tensors = load_file(model / "model.safetensors") | {"lm_head.weight": head}
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, model / "model.safetensors")
    with pytest.raises(StartupError, match=message):
        load_decoder(model)
    assert not list(model.rglob("*.packed*"))


def test_cache_keeps_to_its_budget_but_never_drops_what_is_in_use(llama, tmp_path):
    matrices = matrices_of(Decoder.tensors(read_spec(ModelFiles(llama, "").json("config.json"))))
    data, folder = (llama / "model.safetensors").read_bytes(), tmp_path / "weights"
    names = {}

    def load(number, budget):
        (path := tmp_path / f"{number}.safetensors").write_bytes(flip(data, -1 - number))
        weights = Checkpoint([path], tmp_path, budget)
        names[weights.identity[:32]] = number
        return packed_matrices(weights, list(map(SquaresLayout, matrices)))

    def kept():
        return sorted(names[path.name[:32]] for path in folder.glob("*.packed"))

    in_use = load(0, None)
    (size,) = [path.stat().st_size for path in folder.glob("*.packed")]
    (folder / "killed.v1.packed.partial").write_bytes(bytes(size))
    for number in (1, 2, 3, 1, 4):
        load(number, 4 * size)
    assert kept() == [0, 1, 3, 4]
    assert not list(folder.glob("killed*"))
    load(5, 0)
    assert kept() == [0, 5]
    del in_use
    load(6, 0)
    assert kept() == [6]
    assert len(list(folder.iterdir())) <= 2
