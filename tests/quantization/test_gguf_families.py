"""Each family's GGUF file gives the logits that transformers gives for the same weights."""

import numpy as np
import pytest
import torch

from common.engine.ops.reference import TorchOps
from common.engine.runner.decoder import Capacity, Decoder
from common.engine.runner.footprint import tensor_names
from common.engine.runner.stored_model import open_model
from common.engine.runner.vision_encoder import VisionEncoder
from common.kv.tiles import Tile
from common.model.gguf.weights import describe
from common.model.lookup import find_model
from common.model.quantization.ggml import FORMATS
from tests.engine.decoders import LLAMA3_ROPE, logits_after, random_tokens
from tests.quantization.gguf_metadata import IMAGE_MEAN, IMAGE_STD
from tests.quantization.gguf_models import EVERY_TYPE, Tensor, tiny_gguf
from tests.tiny_families import OLDER_FAMILIES

TOKENS, ENDS = random_tokens(70), [1, 30, 70]
NARROW_TYPES = ("Q8_0", "Q4_0", "F16", "Q5_1", "BF16", "IQ4_NL", "MXFP4", "Q4_1", "Q5_0", "F32")


def opened(path):
    return open_model(find_model(str(path), None, weights=True), path.parent / "cache")


def error(model, path):
    stored = opened(path)
    decoder = Decoder(
        stored.spec, stored.checkpoint, TorchOps("float32", 1), Capacity(70, 1, 80, 5)
    )
    return np.abs(logits_after(decoder, TOKENS, ENDS) - model.logits(TOKENS, ENDS)).max()


VARIANTS = {family: (family, {}) for family in OLDER_FAMILIES} | {
    "mixtral with a short window": ("mixtral", {"sliding_window": 20}),
    "deepseek_v2 with attn_kv_b": ("deepseek_v2", {"older": True}),
    "deepseek_v3 with attn_kv_b": ("deepseek_v3", {"older": True}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "tied llama": ("llama", {"tie_word_embeddings": True}),
    "sequential gpt_neox": ("gpt_neox", {"use_parallel_residual": False}),
}


@pytest.mark.parametrize(("family", "options"), VARIANTS.values(), ids=VARIANTS)
def test_logits_match_transformers(tmp_path, family, options):
    model = tiny_gguf(family, NARROW_TYPES, **options)
    path = model.write(tmp_path / "model.gguf")
    assert error(model, path) < 1e-4
    stored = opened(path)
    assert not stored.checkpoint.other_than(tensor_names(stored.spec))


@pytest.mark.parametrize(
    "family",
    [pytest.param(own, marks=[] if own == "llama" else pytest.mark.slow) for own in OLDER_FAMILIES],
)
def test_every_type_may_be_mixed_in_split_files(tmp_path, family):
    model = tiny_gguf(family, EVERY_TYPE, width=256)
    assert {own.type_name for own in model.text.tensors.values()} >= set(EVERY_TYPE[:13])
    assert error(model, model.write(tmp_path / "model.gguf", tensors_per_part=9)) < 2e-4


@pytest.mark.parametrize(
    ("family", "options", "lost"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE}, "rope_freqs.weight"),
        ("qwen2", {}, "qwen2.attention.sliding_window_pattern"),
        ("granite", {}, "granite.residual_scale"),
        ("deepseek_v3", {}, "deepseek2.rope.scaling.yarn_log_multiplier"),
    ],
)
def test_a_file_that_lacks_an_option_gives_other_logits(tmp_path, family, options, lost):
    model = tiny_gguf(family, **options)
    del (model.text.tensors if lost in model.text.tensors else model.text.metadata)[lost]
    assert error(model, model.write(tmp_path / "model.gguf")) > 1e-2


def test_queries_keys_and_values_may_be_one_tensor(tmp_path):
    model = tiny_gguf("llama")
    tensors = model.text.tensors
    for kind in ("weight", "bias"):
        parts = [tensors.pop(f"blk.1.attn_{letter}.{kind}") for letter in "qkv"]
        joined = np.concatenate([part.data for part in parts])
        tensors[f"blk.1.attn_qkv.{kind}"] = Tensor(joined, parts[0].type_name)
    assert error(model, model.write(tmp_path / "model.gguf")) < 1e-4


def test_blocks_that_predict_further_tokens_are_left_out(tmp_path):
    model = tiny_gguf("deepseek_v3")
    model.text.metadata |= {"deepseek2.block_count": 4, "deepseek2.nextn_predict_layers": 1}
    model.text.tensors["blk.3.nextn.enorm.weight"] = Tensor(np.ones(64, np.float32))
    assert error(model, model.write(tmp_path / "model.gguf")) < 1e-4


@pytest.mark.parametrize("older", [False, True])
def test_an_mmproj_file_gives_transformers_image_features(tmp_path, older):
    model = tiny_gguf("idefics3", ("F16", "Q8_0"), older=older)
    stored = opened(model.write(tmp_path / "model.gguf"))
    ops, vision = TorchOps("float32", 1), stored.spec.vision
    encoder = VisionEncoder(vision, 64, stored.checkpoint, ops, stored.pixel_levels)
    pixels = np.random.default_rng(0).integers(0, 256, (3, 40, 40), np.uint8)
    steps = encoder.encode(Tile.of(vision, 0, pixels.tobytes()))
    with pytest.raises(StopIteration) as end:
        for _ in range(10):
            next(steps)
    levels = (pixels / 255 - np.c_[IMAGE_MEAN][:, None]) / np.c_[IMAGE_STD][:, None]
    with torch.inference_mode():
        inner = model.reference.model
        hidden = inner.vision_model(torch.tensor(levels[None], dtype=torch.float32))
        expected = inner.connector(hidden.last_hidden_state)[0].numpy()
    assert vision.image_token == 258
    assert np.abs(end.value.value - expected).max() < 1e-4


def test_matrices_stay_quantised_and_any_rows_can_be_read(tmp_path):
    path = tiny_gguf("mixtral", ("Q4_0",)).write(tmp_path / "model.gguf")
    stored = opened(path)
    spec, tensors = describe(find_model(str(path), None, weights=False).gguf)
    assert spec == stored.spec
    assert tensors["model.norm.weight"].format is None
    assert tensors["model.layers.0.block_sparse_moe.gate.weight"].format == FORMATS["F32"]
    for part in ("self_attn.q_proj", "mlp.experts.3.down_proj"):
        name = f"model.layers.1.{part}.weight"
        shape = tensors[name].shape
        some = stored.checkpoint.quantized(name, *shape, rows=slice(5, 37))
        assert some.format == tensors[name].format == FORMATS["Q4_0"]
        assert np.array_equal(some.values(), stored.checkpoint.tensor(name, *shape)[5:37])
