"""An unsupported or damaged safetensors checkpoint is refused, and the error names the cause."""

import json
import re

import pytest
import torch

from common.machine.errors import StartupError
from common.model.files import ModelFiles
from common.model.safetensors.configs import check_quantization
from tests.quantization.safetensors_models import FORMATS, opened, pack_tensors, write_checkpoint

MODULE, SHAPE = "model.layers.0.mlp.up_proj", (64, 128)
AWQ, GPTQ = {"quant_method": "awq"}, {"quant_method": "gptq", "bits": 4}


def compressed(stored="pack-quantized", weights=(), **options):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, **dict(weights)}}
    config = {"quant_method": "compressed-tensors", "format": stored}
    return config | {"config_groups": {"group_0": group}} | options


def check(folder, options, choice=None):
    (folder / "config.json").write_text(json.dumps({"quantization_config": options}))
    check_quantization(ModelFiles(folder, ""), choice)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"bits": 4, "group_size": 64}, "no quant_method"),
        ("awq", "JSON object"),
        (AWQ | {"version": "GEMV"}, "gemv"),
        (AWQ | {"version": "marlin"}, "marlin"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"bits": 8}, "bits 8"),
        (GPTQ | {"bits": 5}, "bits 5"),
        (GPTQ | {"bits": "many"}, "wrong value: bits"),
        (GPTQ | {"group_size": 16}, "group size 16"),
        (GPTQ | {"group_size": 0}, "group size 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"is_marlin_format": True}, "marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"dynamic": {".*": {"bits": 6}}}, "bits 6"),
        (GPTQ | {"dynamic": {"(": {}}}, "pattern '('"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128, 16]}, "group size 16"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        (compressed("nvfp4-pack-quantized"), "nvfp4"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("dense"), "format dense"),
        (compressed(weights={"strategy": "tensor_group"}), "tensor_group"),
        (compressed(weights={"group_size": 48}), "group size 48"),
        (compressed(weights={"num_bits": 6}), "num_bits 6"),
        (compressed(weights={"type": "float"}), "type float"),
        (compressed("float-quantized", {"type": "float", "symmetric": False}), "asymmetric FP8"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
    ],
)
def test_the_config_alone_gets_an_unsupported_format_refused(options, named, tmp_path):
    with pytest.raises(StartupError, match=re.escape(named)):
        check(tmp_path, options)


@pytest.mark.parametrize(
    "options", [AWQ, GPTQ, compressed(sparsity_config={"format": "dense"}, transform_config={})]
)
def test_a_supported_config_passes_but_is_never_quantised_again(options, tmp_path):
    check(tmp_path, options)
    with pytest.raises(StartupError, match=f"q4_0 .* quantised already .{options['quant_method']}"):
        check(tmp_path, options, "q4_0")


def test_a_config_that_quantises_only_kv_is_a_float_checkpoints(tmp_path):
    check(tmp_path, compressed("dense", config_groups={}, kv_cache_scheme={"num_bits": 8}), "q4_0")


def first_set_to(value):
    def change(tensor):
        tensor = tensor.contiguous()
        tensor.view(-1)[0] = value
        return tensor

    return change


def missing(_):
    return None


def added(_):
    return torch.ones(SHAPE)


DAMAGE = [
    ("awq", "qzeros", missing, "lacks"),
    ("awq", "qweight", missing, "lacks"),
    ("awq", "qweight", torch.Tensor.float, "is float32"),
    ("awq", "qweight", torch.flatten, "no matrix"),
    ("awq", "qweight", lambda own: own[:0], "no matrix"),
    ("awq", "scales", lambda own: own[1:], "has shape"),
    ("awq", "scales", first_set_to(torch.inf), "not finite"),
    ("awq", "weight", added, "both"),
    ("awq", "act.scales", added, "scaled activation"),
    ("gptq", "qzeros", lambda own: own[:, 1:], "has shape"),
    ("gptq", "qzeros", first_set_to(0), "symmetric"),
    ("gptq", "scales", torch.Tensor.int, "is int32"),
    ("gptq", "g_idx", lambda own: own.flip(0), "no act-order"),
    ("gptq-act-order", "g_idx", missing, "lacks"),
    ("gptq-act-order", "g_idx", lambda own: own[1:], "has shape"),
    ("gptq-act-order", "g_idx", first_set_to(4), "outside 0 to 3"),
    ("gptq-act-order", "g_idx", first_set_to(-1), "outside 0 to 3"),
    ("gptq-act-order", "g_idx", lambda own: own // 2, "uneven"),
    ("w4a16", "weight_scale", missing, "lacks"),
    ("w4a16", "weight_shape", first_set_to(1 << 40), "says"),
    ("w4a16-asymmetric", "weight_zero_point", missing, "lacks"),
    ("w4a16-asymmetric", "weight_zero_point", lambda own: own.T, "has shape"),
    ("w4a16-act-order", "weight_g_idx", missing, "lacks"),
    ("w4a8", "weight", first_set_to(8), "fit in 4 bits"),
    ("w8a8", "weight_scale", lambda own: own[:1], "has shape"),
    ("w8a8", "weight_zero_point", lambda _: torch.ones(64, 1, dtype=torch.int8), "symmetric"),
    ("fp8-block", "weight_scale_inv", missing, "lacks"),
    ("fp8-block", "weight_scale", added, "both"),
    ("fp8-block", "weight", first_set_to(torch.nan), "NaN"),
    ("fp8-block", "weight", first_set_to(-torch.nan), "NaN"),
    ("fp8-block", "weight", lambda own: own.to(torch.float8_e5m2), "e5m2"),
    ("fp8-tensor", "weight", torch.Tensor.bfloat16, "is bfloat16"),
]


def read_all(folder, tensors, options):
    write_checkpoint(folder, tensors, {"quantization_config": options})
    return opened(folder).tensor(f"{MODULE}.weight", *SHAPE)


def packed(name):
    return pack_tensors({f"{MODULE}.weight": torch.randn(SHAPE)}, FORMATS[name])[0]


@pytest.mark.parametrize(("name", "part", "change", "problem"), DAMAGE)
def test_a_damaged_tensor_is_named(name, part, change, problem, tmp_path):
    tensors, key = packed(name), f"{MODULE}.{part}"
    if (changed := change(tensors.pop(key, None))) is not None:
        tensors[key] = changed
    with pytest.raises(StartupError, match=problem) as refusal:
        read_all(tmp_path, tensors, FORMATS[name].config)
    assert key in str(refusal.value)


def test_a_quantised_tensor_that_the_config_ignores_is_named(tmp_path):
    with pytest.raises(StartupError, match=f"{MODULE}.weight is stored quantised"):
        read_all(tmp_path, packed("w8a8"), FORMATS["w8a8"].config | {"ignore": ["re:.*up_proj"]})


def test_fp8_that_is_cut_short_after_it_was_opened_is_refused(tmp_path):
    write_checkpoint(
        tmp_path, packed("fp8-block"), {"quantization_config": FORMATS["fp8-block"].config}
    )
    weights, path = opened(tmp_path), tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"cannot read .*model\.safetensors"):
        weights.tensor(f"{MODULE}.weight", *SHAPE)
