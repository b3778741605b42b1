"""Each family's GGUF file gives the logits that transformers gives for the same weights."""

import math
from dataclasses import replace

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
from tests.engine.decoders import LLAMA3_ROPE, load_decoder, logits_after, random_tokens
from tests.quantization.gguf_metadata import GGUF_FAMILIES, IMAGE_MEAN, IMAGE_STD
from tests.quantization.gguf_models import EVERY_TYPE, Tensor, tiny_gguf
from tests.tiny_families import OLDER_FAMILIES, YARN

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


_NO_MAMBA = {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}
_NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
_PLAIN_GEMMA4 = {
    "enable_moe_block": False,
    "num_experts": None,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
}
_SHORT_YARN = YARN | {"factor": 32.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
_SCALED_QUERIES = {
    "rope_parameters": _SHORT_YARN
    | {"mscale": 1, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.5}
}
# transformers takes the long divisors only for a text beyond the original context.
_ALWAYS_LONG = {"original_max_position_embeddings": 64}
VARIANTS = {family: (family, {}) for family in GGUF_FAMILIES} | {
    "phi3": ("phi3", _ALWAYS_LONG),
    "ministral3": ("ministral3", _SCALED_QUERIES),
    "granite 4 without mamba": ("granitemoehybrid", _NO_MAMBA),
    "granite 4 without experts": ("granitemoehybrid", _NO_EXPERTS | {"mamba_n_groups": 1}),
    "granite 4 without either": ("granitemoehybrid", _NO_MAMBA | _NO_EXPERTS),
    "plain gemma4": ("gemma4_text", _PLAIN_GEMMA4),
    "qwen3_next with ssm_in": ("qwen3_next", {"older": True}),
    "qwen3_5 with heads of whole blocks": (
        "qwen3_5_text",
        {"linear_value_head_dim": 32, "linear_num_value_heads": 6},
    ),
    "dense nemotron_h": (
        "nemotron_h",
        {"layers_block_type": ["linear_attention", "mlp", "full_attention"]},
    ),
    "mixtral with a short window": ("mixtral", {"sliding_window": 20}),
    "deepseek_v2 with attn_kv_b": ("deepseek_v2", {"older": True}),
    "deepseek_v3 with attn_kv_b": ("deepseek_v3", {"older": True}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "tied llama": ("llama", {"tie_word_embeddings": True}),
    "sequential gpt_neox": ("gpt_neox", {"use_parallel_residual": False}),
}


_QUICK = (*OLDER_FAMILIES, "gemma4_text", "qwen3_5_moe_text", "gpt_oss")


def cases(rows):
    """Each row begins with a family."""
    return [pytest.param(*row, marks=[] if row[0] in _QUICK else pytest.mark.slow) for row in rows]


@pytest.mark.parametrize(("family", "options"), cases(VARIANTS.values()), ids=VARIANTS)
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
    cases(
        [
            ("llama", {"rope_parameters": LLAMA3_ROPE}, "rope_freqs.weight"),
            ("qwen2", {}, "qwen2.attention.sliding_window_pattern"),
            ("granite", {}, "granite.residual_scale"),
            ("deepseek_v3", {}, "deepseek2.rope.scaling.yarn_log_multiplier"),
            ("gemma3_text", {}, "gemma3.rope.freq_base_swa"),
            ("olmo3", {}, "olmo2.attention.sliding_window_pattern"),
            ("smollm3", {}, "smollm3.attention.rope_pattern"),
            ("phi3", _ALWAYS_LONG, "phi3.rope.scaling.attn_factor"),
            ("ministral3", _SCALED_QUERIES, "mistral3.attention.temperature_scale"),
            ("granitemoehybrid", {}, "granitehybrid.rope.scaling.finetuned"),
        ]
    ),
)
def test_a_file_that_lacks_an_option_gives_other_logits(tmp_path, family, options, lost):
    model = tiny_gguf(family, **options)
    del (model.text.tensors if lost in model.text.tensors else model.text.metadata)[lost]
    assert error(model, model.write(tmp_path / "model.gguf")) > 1e-2


_EVERY_SIXTH = (["sliding_attention"] * 5 + ["full_attention"]) * 2
_EVERY_FOURTH = {"num_hidden_layers": 5, "layer_types": None}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "changes"),
    [
        (
            "gpt_oss",
            {},
            {"rope.scaling.yarn_truncate": None, "attention.sliding_window_pattern": None},
        ),
        (
            "gemma3_text",
            {"num_hidden_layers": 7, "layer_types": _EVERY_SIXTH[:7]},
            {"attention.sliding_window_pattern": None},
        ),
        ("olmo3", {}, {"rope.scaling.attn_factor": 1 + 0.1 * math.log(YARN["factor"])}),
        (
            "smollm3",
            _EVERY_FOURTH | {"no_rope_layers": None, "no_rope_layer_interval": 4},
            {"attention.rope_pattern": None},
        ),
        ("qwen3_5_text", {}, {"attention.recurrent_layers": None, "full_attention_interval": 2}),
        ("qwen3_5_moe_text", {}, {"feed_forward_length": None}),
    ],
)
def test_what_earlier_converters_wrote_means_the_same(tmp_path, family, options, changes):
    model = tiny_gguf(family, **options)
    metadata = model.text.metadata
    for key, value in changes.items():
        key = f"{metadata['general.architecture']}.{key}"
        metadata.pop(key) if value is None else metadata.update({key: value})
    assert error(model, model.write(tmp_path / "model.gguf")) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "scalar"), [(61, 24), (62, 16)])
def test_gemma3_27b_is_known_by_its_layers_and_scales_queries_by_its_width(
    tmp_path, layers, scalar
):
    file = tiny_gguf("gemma3_text").text
    del file.metadata["gemma3.attention.sliding_window_pattern"]
    file.metadata["gemma3.block_count"] = layers
    first = {name[6:]: own for name, own in file.tensors.items() if name.startswith("blk.0.")}
    file.tensors |= {f"blk.{at}.{name}": own for at in range(layers) for name, own in first.items()}
    spec = opened(file.write(tmp_path / "model.gguf")).spec
    assert {mixer.scale for mixer in spec.mixers} == {1 / math.sqrt(scalar)}


@pytest.mark.slow
def test_outer_axes_of_length_one_may_be_left_out(tmp_path):
    model = tiny_gguf("qwen3_5_moe_text")
    gate = model.text.tensors["blk.0.ffn_gate_inp_shexp.weight"]
    (gate.data,) = gate.data
    assert error(model, model.write(tmp_path / "model.gguf")) < 1e-4


@pytest.mark.slow
def test_qwen3_5s_recurrent_projections_may_be_joined(tmp_path):
    model = tiny_gguf("qwen3_5_text")
    tensors = model.text.tensors
    joins = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    for joined, names in joins.items():
        parts = [tensors.pop(f"blk.0.{name}.weight").data for name in names]
        tensors[f"blk.0.{joined}.weight"] = Tensor(np.concatenate(parts), "Q8_0")
    assert error(model, model.write(tmp_path / "model.gguf")) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K", "IQ4_XS"])
def test_value_heads_that_share_a_block_stay_quantised_on_the_native_ops(tmp_path, kind):
    """As in the published models, two heads of the output's inputs are in each block."""
    sizes = {"linear_value_head_dim": 128, "num_hidden_layers": 2, "layer_types": None}
    model = tiny_gguf("qwen3_5_text", (kind,), full_attention_interval=2, **sizes)
    path = model.write(tmp_path / "model.gguf")
    stored = opened(path).checkpoint.format("model.layers.0.linear_attn.out_proj.weight")
    assert stored == replace(FORMATS[kind], reordered=True)
    assert error(model, path) < 1e-4
    expected = model.logits(TOKENS, ENDS)
    errors = logits_after(load_decoder(path), TOKENS, ENDS) - expected
    assert errors.std() < 0.05 * expected.std()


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
