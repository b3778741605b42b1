"""`--quantization` gives what the gguf package makes of a float checkpoint's matrices."""

import re
from functools import cache

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, quants
from safetensors.torch import load_file

from common.engine.layers.parameters import matrices_of
from common.engine.ops.reference import TorchOps
from common.engine.runner.decoder import Capacity, Decoder
from common.engine.runner.footprint import tensor_names
from common.machine.errors import StartupError
from common.model.edits import with_context
from common.model.families import FAMILIES, read_spec
from common.model.files import ModelFiles
from common.model.on_load import quantize_on_load, tensors_on_load
from common.model.opening import open_weights
from common.model.weight_files import TensorInfo
from tests.engine.decoders import logits_after, random_tokens
from tests.engine.test_accuracy import transformers_logits
from tests.quantization.safetensors_models import (
    FORMATS,
    opened,
    pack_tensors,
    save_float,
    write_checkpoint,
)
from tests.tiny_families import tiny_config

NAME = "model.layers.0.mlp.up_proj.weight"
TOKENS, ENDS = random_tokens(40), [1, 17, 40]


@cache
def spec_of(family):
    return read_spec(tiny_config(family).to_dict())


def through_gguf(values, type_name):
    kind = GGMLQuantizationType[type_name]
    return quants.dequantize(quants.quantize(values.float().contiguous().numpy(), kind), kind)


def on_load(folder, tensors, choice, family="llama", config=None):
    write_checkpoint(folder, tensors, config or {})
    return quantize_on_load(spec_of(family), opened(folder), choice)[1]


@pytest.mark.parametrize("choice", ["q8_0", "q4_0"])
@pytest.mark.parametrize(
    ("family", "name", "shape"),
    [
        ("llama", NAME, (1100, 96)),
        ("gpt2", "transformer.h.0.mlp.c_fc.weight", (40, 64)),
        ("granitemoe", "model.layers.0.block_sparse_moe.input_linear.weight", (5, 6, 64)),
    ],
)
def test_any_rows_are_those_that_gguf_makes(family, name, shape, choice, tmp_path):
    floats = torch.randn(shape).bfloat16()
    weights = on_load(tmp_path, {name: floats.T if family == "gpt2" else floats}, choice, family)
    expected = through_gguf(floats, choice.upper())
    assert np.array_equal(weights.tensor(name, *shape), expected)
    for rows in (slice(1, 2), slice(3, 5000)):
        part = weights.quantized(name, *shape, rows=rows)
        assert part.format == weights.format(name)
        assert np.array_equal(part.values(), expected[rows].reshape(-1, shape[-1]))


def formats_by_name(spec, choice):
    parts = [part for matrix in matrices_of(Decoder.tensors(spec)) for part in matrix.parts]
    tensors = dict.fromkeys(tensor_names(spec), TensorInfo("bfloat16", (64, 64)))
    _, chosen = tensors_on_load(spec, tensors, choice)
    names = {name: info.format.name for name, info in chosen.items() if info.format}
    formats = {part.name: names.get(part.name) for part in parts}
    return formats, names.keys() - formats.keys()


_ROUTERS = r"\.gate\.|router|shared_expert_gate"
_SMALL = r"in_proj_(a|b|ba)\.|latent_proj|per_layer_(input_gate|projection|model_projection)"
_STAYS = f"{_ROUTERS}|{_SMALL}|kv_b_proj|wpe"


@pytest.mark.parametrize("family", FAMILIES)
def test_every_matrix_is_quantised_but_routers_small_ones_positions_and_kv_b_proj(family):
    spec = spec_of(family)
    formats, others = formats_by_name(spec, "q4_0")
    head = spec.names.embedding if spec.tied_embeddings else spec.names.head
    assert formats.pop(f"{head}.weight") == "Q8_0"
    for name, own in formats.items():
        assert own == (None if re.search(_STAYS, name) else "Q4_0"), name
    assert others <= {f"{spec.names.head}.weight"}  # which a tied model may store too


def test_a_matrix_whose_inputs_are_not_whole_blocks_stays_as_it_is(tmp_path):
    name, floats = "h.0.mlp.c_proj.weight", torch.randn(48, 64)  # 48 inputs
    weights = on_load(tmp_path, {name: floats}, "q8_0", "gpt2")
    assert weights.format(name) is None
    assert np.array_equal(weights.tensor(name, 64, 48), floats.T)


def test_each_choice_has_an_identity_of_its_own(tmp_path):
    tensors = {NAME: torch.randn(8, 32)}
    found = [on_load(tmp_path, tensors, own).identity for own in (None, "q8_0", "q4_0", "q4_0")]
    assert opened(tmp_path).identity == found[0]
    assert len(set(found)) == 3


def test_a_quantised_checkpoint_is_not_quantised_again(tmp_path):
    tensors, _ = pack_tensors({NAME: torch.randn(8, 32)}, FORMATS["awq"])
    with pytest.raises(StartupError, match=r"quantised already \(AWQ4\)"):
        on_load(tmp_path, tensors, "q8_0", config={"quantization_config": FORMATS["awq"].config})


@pytest.mark.parametrize("choice", ["q8_0", "q4_0"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e9])
def test_a_weight_that_no_scale_can_hold_is_named(value, choice, tmp_path):
    floats = torch.randn(8, 32)
    floats[3, 5] = value
    with pytest.raises(StartupError, match=f"{NAME} has values that are not finite, or too large"):
        on_load(tmp_path, {NAME: floats}, choice).tensor(NAME, 8, 32)


@pytest.mark.parametrize(
    "family",
    [own if own == "gpt2" else pytest.param(own, marks=pytest.mark.slow) for own in FAMILIES],
)
def test_logits_match_transformers_on_the_rounded_weights(family, tmp_path):
    folder = save_float(family, tmp_path / "model")
    config = ModelFiles(folder, "").json("config.json")
    spec, weights = open_weights(ModelFiles(folder, ""), folder / "cache", None, "q4_0")
    rounded = load_file(folder / "model.safetensors")
    for name, values in rounded.items():
        if own := weights.format(name):
            is_turned = (family == "gpt2" and ".h." in name) or (
                family == "gpt_oss" and values.ndim == 3
            )
            turn = (lambda own: own.mT.contiguous()) if is_turned else torch.clone
            rounded[name] = turn(torch.from_numpy(through_gguf(turn(values), own.name)))
    expected = transformers_logits(
        write_checkpoint(tmp_path / "rounded", rounded, config), TOKENS, ENDS
    )
    decoder = Decoder(
        with_context(spec, 64), weights, TorchOps("float32", 1), Capacity(64, 1, 64, 4)
    )
    assert np.abs(logits_after(decoder, TOKENS, ENDS) - expected).max() < 1e-4
    assert np.abs(transformers_logits(folder, TOKENS, ENDS) - expected).max() > 0.05
