"""Quantised safetensors checkpoints give the values that their own libraries give."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from common.engine.ops.reference import TorchOps
from common.engine.runner.decoder import Capacity, Decoder
from common.engine.runner.footprint import tensor_names
from common.model.edits import with_context
from common.model.families import FAMILIES, read_spec
from common.model.files import ModelFiles
from common.model.opening import open_weights
from common.model.quantization.formats import Format
from common.model.safetensors.checkpoint import logical_tensors
from common.model.weight_files import header_info
from common.model.weights import Checkpoint
from tests.engine.decoders import logits_after, random_tokens
from tests.engine.test_accuracy import transformers_logits
from tests.quantization.safetensors_models import (
    FORMATS,
    opened,
    pack_tensors,
    save_float,
    save_quantized,
    write_checkpoint,
)
from tests.quantization.safetensors_packers import Fp8, Gptq, observe

NAME = "model.layers.0.mlp.up_proj.weight"
SHAPE = (168, 160)  # neither is a whole number of blocks of 48, 64 or 128
TOKENS, ENDS = random_tokens(40), [1, 17, 40]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def save(folder, packer, floats, **options):
    stored, values = pack_tensors(floats, packer)
    write_checkpoint(folder, stored, {"quantization_config": packer.config}, **options)
    return values


def equal(ours, theirs):
    return torch.equal(torch.from_numpy(ours).to(theirs.dtype), theirs)


@pytest.mark.parametrize("name", FORMATS)
def test_any_rows_have_the_librarys_values_though_their_parts_are_in_several_files(name, tmp_path):
    expected = save(tmp_path, FORMATS[name], {NAME: noise(*SHAPE)}, shards=2)[NAME]
    assert (expected - noise(*SHAPE)).std() < 0.55  # so the packer has kept the matrix
    weights = opened(tmp_path)
    assert list(weights.tensors) == [NAME]
    assert equal(weights.tensor(NAME, *SHAPE), expected)
    for rows in (slice(0, 32), slice(37, 38), slice(45, 131), slice(150, 1000)):
        part = weights.quantized(NAME, *SHAPE, rows=rows)
        assert equal(part.values(), expected[rows])
        own = part.format
        assert own == weights.format(NAME)
        assert part.codes.dtype == (own.float_codes or "uint8")
        assert own.float_codes or part.codes.max() < 1 << own.bits
        assert part.scales.dtype == own.scale_type
        assert part.scales.shape == (len(part), -(-SHAPE[1] // (own.block or SHAPE[1])))
        assert (part.order is not None) == own.reordered
        if own.offset:
            assert (part.offsets.dtype, part.offsets.shape) == (np.int8, part.scales.shape)
        else:
            assert part.offsets is None


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("awq", Format("AWQ4", 4, offset="zero point")),
        ("gptq", Format("GPTQ4", 4, zero=8)),
        ("gptq-rows", Format("GPTQ4", 4, zero=8, block=0)),
        ("gptq-8-asymmetric", Format("GPTQ8", 8, zero=128, block=64, offset="zero point")),
        ("w4a16-act-order", Format("INT4", 4, zero=8, scale_type="bfloat16", reordered=True)),
        ("w8a8", Format("INT8", 8, zero=128, block=0, scale_type="bfloat16")),
        ("fp8-block", Format("FP8", 8, "float8_e4m3fn", block=128, scale_type="float32")),
    ],
)
def test_headers_alone_give_the_format(name, expected, tmp_path):
    save(tmp_path, FORMATS[name], {NAME: noise(*SHAPE)})
    with safe_open(tmp_path / "model.safetensors", "numpy") as file:
        slices = {key: file.get_slice(key) for key in file.offset_keys()}
        headers = {key: header_info(s.get_dtype(), s.get_shape()) for key, s in slices.items()}
    (tmp_path / "model.safetensors").unlink()
    found = logical_tensors(ModelFiles(tmp_path, ""), headers)
    assert found == {NAME: (expected.scale_type, SHAPE, expected)}


@pytest.mark.parametrize("name", ["fp8-small-block", "fp8-tensor", "w4a16-asymmetric", "w8a8"])
def test_a_stack_of_experts_is_read_by_expert(name, tmp_path):
    shape = (3, 56, 96)
    expected = save(tmp_path, FORMATS[name], {NAME: noise(*shape)})[NAME]
    weights = opened(tmp_path)
    assert equal(weights.tensor(NAME, *shape, index=2), expected[2])
    assert equal(
        weights.quantized(NAME, *shape, rows=slice(1, 3)).values(), expected[1:].flatten(0, 1)
    )


def test_transformers_own_fp8_of_stacked_experts_is_read(tmp_path):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    class Quantizer:
        quantization_config = FineGrainedFP8Config(weight_block_size=(32, 64))

    name, shape = "model.layers.0.mlp.experts.gate_up_proj", (2, 64, 128)
    stored = Fp8Quantize(Quantizer).convert({name: noise(*shape)})
    parts = dict(zip(("weight", "weight_scale_inv"), stored.values(), strict=True))
    write_checkpoint(
        tmp_path, stored, {"quantization_config": Quantizer.quantization_config.to_dict()}
    )
    assert equal(
        opened(tmp_path).tensor(name, *shape), Fp8Dequantize(Quantizer).convert(parts)["weight"]
    )


def test_a_whole_model_that_compressed_tensors_saved_is_read(tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(save_float("llama", tmp_path))
    groups = {"W4A16_ASYM": ["Linear"], "W8A8": ["re:.*q_proj", "lm_head"], "FP8": ["re:.*up_proj"]}
    config = QuantizationConfig(config_groups=groups, ignore=["model.layers.1.mlp.down_proj"])
    config.config_groups["W4A16_ASYM"].weights.group_size = 32
    apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            scale, zero_point = observe(module.weight.data, scheme.weights)
            module.weight_scale.data, module.weight_zero_point.data = scale, zero_point
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    weights, expected = opened(tmp_path), model.state_dict()
    names = tensor_names(read_spec(json.loads((tmp_path / "config.json").read_text())))
    assert set(weights.tensors) == names
    for name in names:
        ours = weights.tensor(name, *expected[name].shape)
        assert equal(ours.astype(np.float32), expected[name]), name
    formats = {own.name if (own := weights.format(name)) else None for name in names}
    assert formats == {"INT4", "INT8", "FP8", None}
    assert weights.format("model.layers.1.mlp.down_proj.weight") is None


_QUICK = [("llama", "mixed"), ("gpt2", "gptq-act-order"), ("deepseek_v3", "fp8-small-block")]
_SLOW = [(family, name) for family in FAMILIES for name in ("awq", "fp8-block")]


@pytest.mark.parametrize(
    ("family", "name"), _QUICK + [pytest.param(*own, marks=pytest.mark.slow) for own in _SLOW]
)
def test_logits_match_transformers_on_the_expanded_weights(family, name, tmp_path):
    folder = save_quantized(
        family, name, tmp_path / "model", shards=3, expanded=tmp_path / "floats"
    )
    spec, weights = open_weights(ModelFiles(folder, ""), folder / "cache", None, None)
    assert weights.other_than(tensor_names(spec)) == []
    decoder = Decoder(
        with_context(spec, 64), weights, TorchOps("float32", 1), Capacity(64, 1, 64, 4)
    )
    expected = transformers_logits(tmp_path / "floats", TOKENS, ENDS)
    assert np.abs(logits_after(decoder, TOKENS, ENDS) - expected).max() < 1e-4


def test_gptq_takes_options_for_some_modules(tmp_path):
    other = NAME.replace("up_proj", "down_proj")
    stored, values = pack_tensors({NAME: noise(*SHAPE)}, Gptq())
    more, more_values = pack_tensors({other: noise(*SHAPE)}, Gptq(8, 64, sym=False))
    dynamic = {r"-:.*gate_proj": {}, r"+:.*\.down_": {"bits": 8, "group_size": 64, "sym": False}}
    write_checkpoint(
        tmp_path, stored | more, {"quantization_config": Gptq().config | {"dynamic": dynamic}}
    )
    for name, expected in (values | more_values).items():
        assert equal(opened(tmp_path).tensor(name, *SHAPE), expected)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_a_gptq_zero_point_of_zero_leaves_its_neighbours_alone(bits, tmp_path):
    weight = noise(*SHAPE)
    weight[::3] = weight[::3].abs()
    expected = save(tmp_path, Gptq(bits, sym=False), {NAME: weight})[NAME]
    assert equal(opened(tmp_path).tensor(NAME, *SHAPE), expected)


@pytest.mark.parametrize(
    ("name", "file", "options"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_an_older_checkpoint_has_its_options_in_a_file_of_their_own(name, file, options, tmp_path):
    stored, values = pack_tensors({NAME: noise(*SHAPE)}, FORMATS[name])
    (write_checkpoint(tmp_path, stored, {}) / file).write_text(json.dumps(options))
    assert equal(opened(tmp_path).tensor(NAME, *SHAPE), values[NAME])


@pytest.mark.parametrize("name", ["gptq-act-order", "fp8-block"])
def test_torchs_own_files_are_read_too(name, tmp_path):
    expected = save(tmp_path, FORMATS[name], {NAME: noise(*SHAPE)})[NAME]
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert equal(
        opened(tmp_path).quantized(NAME, *SHAPE, rows=slice(9, 70)).values(), expected[9:70]
    )


def test_only_tensors_that_would_matter_are_reported_as_unused(tmp_path):
    stored, _ = pack_tensors({NAME: noise(*SHAPE)}, Fp8())
    bias = NAME.replace("weight", "bias")
    stored["model.layers.0.self_attn.k_scale"] = torch.ones(())
    for values, unused in ((torch.zeros(168), []), (torch.ones(168), [bias])):
        write_checkpoint(tmp_path, stored | {bias: values}, {"quantization_config": Fp8().config})
        assert opened(tmp_path).other_than([NAME]) == unused


def test_identity_follows_the_options_that_change_values_and_no_others(tmp_path):
    stored, _ = pack_tensors({NAME: noise(*SHAPE)}, packer := Gptq(sym=False))

    def identity(tensors, **options):
        write_checkpoint(tmp_path, tensors, {"quantization_config": packer.config | options})
        return opened(tmp_path).identity

    assert identity(stored) == identity(stored, damp_percent=0.5)
    assert identity(stored) != identity(stored, checkpoint_format="gptq_v2")
    of_floats = identity({NAME: noise(*SHAPE)})
    assert of_floats == Checkpoint([tmp_path / "model.safetensors"], tmp_path).identity


def test_reading_does_not_import_torch(tmp_path):
    save(tmp_path, FORMATS["float-block"], {NAME: noise(*SHAPE)})
    script = f"""
import pathlib, sys
from common.model.files import ModelFiles
from common.model import on_load
from common.model.safetensors.checkpoint import open_checkpoint
folder = pathlib.Path(sys.argv[1])
weights = open_checkpoint(ModelFiles(folder, ""), folder)
print(weights.tensor({NAME!r}, *{SHAPE}).shape, "torch" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert printed == f"{SHAPE} False\n"


@pytest.mark.parametrize("file", ["quant_config.json", "hf_quant_config.json"])
def test_a_file_that_declares_no_quantised_weights_is_ignored(file, tmp_path):
    (write_checkpoint(tmp_path, {NAME: noise(*SHAPE)}, {}) / file).write_text('{"precision": 16}')
    assert opened(tmp_path).format(NAME) is None
