"""`kvrelay plan` against what workers really load."""

import json

import pytest
from safetensors import safe_open

from common.engine.runner.decoder import Capacity, Decoder
from common.engine.runner.footprint import weight_values
from common.model.families import FAMILIES, read_spec
from common.model.files import ModelFiles
from common.model.opening import open_weights
from common.model.shards import Shard
from kvrelay_cli.plan import PlanSettings, make_plan
from tests.cluster.harness import run
from tests.engine.decoders import native_ops
from tests.tiny_families import save_tiny


def watch(weights):
    """Returns the size of each tensor that has been read since."""
    read, real = {}, weights.tensor

    def tensor(name, *shape, index=None):
        values = real(name, *shape, index=index)
        read[name, index] = values.nbytes
        return values

    weights.cache, weights.tensor = None, tensor
    return read


# The first has an encoder too, and the second cannot be a pipeline.
@pytest.mark.parametrize(
    "family", [own for own in FAMILIES if own not in ("idefics3", "gemma4_text")]
)
def test_each_shard_reads_only_its_own_tensors_and_as_many_bytes_as_planned(tmp_path, family):
    folder = save_tiny(family, tmp_path)
    spec = read_spec(ModelFiles(folder, "").json("config.json"))
    for shard in make_plan(spec, 64, PlanSettings(pipeline_parallel_size=3))["shards"]:
        _, weights = open_weights(ModelFiles(folder, ""), folder, None, None)
        read, layers = watch(weights), range(shard["first_layer"], shard["end_layer"])
        Decoder(spec, weights, native_ops(), Capacity(16, 1, 64, 4), Shard(layers))
        assert shard["weight_bytes"] == pytest.approx(sum(read.values()), rel=0.02)
        numbers = ([word for word in name.split(".") if word.isdigit()] for name, _ in read)
        assert {int(own[0]) for own in numbers if own} == set(layers)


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
