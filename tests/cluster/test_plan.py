"""`kvrelay plan` against what workers really load."""

import json

import pytest
from safetensors import safe_open

from common.engine.runner.decoder import Capacity, Decoder
from common.engine.runner.footprint import weight_values
from common.model.families import FAMILIES, read_spec
from common.model.files import ModelFiles
from common.model.shards import Shard
from common.model.weights import Checkpoint
from kvrelay_cli.plan import PlanSettings, make_plan
from tests.cluster.harness import run
from tests.engine.decoders import native_ops


class Watched(Checkpoint):
    def __init__(self, folder):
        super().__init__(ModelFiles(folder, "").weight_files(), folder)
        self.cache, self.read = None, {}

    def tensor(self, name, *shape, index=None):
        values = super().tensor(name, *shape, index=index)
        self.read[name, index] = values.nbytes
        return values


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "idefics3"])
def test_each_shard_reads_only_its_own_tensors_and_as_many_bytes_as_planned(family_model, family):
    folder = family_model(family)
    spec = read_spec(ModelFiles(folder, "").json("config.json"))
    for shard in make_plan(spec, 64, PlanSettings(pipeline_parallel_size=3))["shards"]:
        weights, layer = Watched(folder), shard["first_layer"]
        Decoder(spec, weights, native_ops(), Capacity(16, 1, 64, 4), Shard(range(layer, layer + 1)))
        assert shard["weight_bytes"] == pytest.approx(sum(weights.read.values()), rel=0.02)
        numbers = ([word for word in name.split(".") if word.isdigit()] for name, _ in weights.read)
        assert {own[0] for own in numbers if own} == {str(layer)}


def test_plan_counts_the_encoder_and_prints_the_models_figures(family_model):
    folder = family_model("idefics3")
    with safe_open(folder / "model.safetensors", "numpy") as file:
        parameters = sum(file.get_tensor(name).size for name in list(file.keys()))
    spec = read_spec(ModelFiles(folder, "").json("config.json"))
    assert weight_values(spec, Shard.whole(spec)) == pytest.approx(parameters, rel=0.02)
    printed = run("plan", folder, "--pipeline-parallel-size", 2).stdout
    assert f"3 layers, 4 heads (2 for KV), {parameters:,} parameters" in printed


def test_plan_that_cannot_fit_says_by_how_much_and_that_is_enough(tiny_model):
    def plan(memory):
        return run(
            "plan", tiny_model, "--max-model-len", 64, "--reserve", 0, "--memory", memory, "--json"
        )

    shard = json.loads(plan("1GiB").stdout)["shards"][0]
    needed = shard["weight_bytes"] + shard["kv_bytes"]
    assert plan(needed).returncode == 0
    short = plan(needed - 10 * 1024)
    assert (short.returncode, short.stdout) == (1, "")
    assert "does not fit, by 10 KiB" in short.stderr
