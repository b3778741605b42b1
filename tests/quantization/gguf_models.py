"""Writes tiny GGUF files as llama.cpp's converter lays them out, beside their reference models."""

import copy
import math
import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoConfig

from common.model.quantization.ggml import FORMATS
from tests.quantization.gguf_metadata import (
    architecture_of,
    model_metadata,
    projector_metadata,
    tokenizer_metadata,
)
from tests.quantization.gguf_tensors import changed, gguf_name, pieces, rope_tensors
from tests.tiny_families import YARN, auto_class, tiny_config

EVERY_TYPE = (*FORMATS, "BF16")
_SPREAD = 0.12  # at a width of 64, as in save_tiny
# The converter loses these options, so a GGUF file cannot have the values of tiny_families.py.
_EXPRESSIBLE = {
    "qwen3_moe": {"norm_topk_prob": True},
    "deepseek_v3": {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "smollm3": {"use_sliding_window": False, "sliding_window": None, "layer_types": None},
    "gpt_oss": {"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
    "qwen3_next": {"norm_topk_prob": True},
    "lfm2": {"block_auto_adjust_ff_dim": False, "conv_bias": False},
    "olmo2": {"attention_bias": False},
    "nemotron_h": {
        "first_k_dense_replace": None,
        "time_step_limit": [0.0, math.inf],
        "layers_block_type": ["linear_attention", "moe", "full_attention"],
    },
}
_WIDTHS = ("hidden_size", "intermediate_size", "moe_intermediate_size", "n_embd", "n_inner")
_KEPT_AS_FLOATS = re.compile(r"gate_inp|position|norm|conv(1d)?\.weight|ssm_[ad]$|bias")
_RANKS = ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim")


@dataclass
class Tensor:
    data: np.ndarray  # bytes, if it is quantised
    type_name: str = "F32"


@dataclass
class Contents:
    """A file that is yet to be written, so that a test can change it."""

    metadata: dict
    tensors: dict[str, Tensor]

    def write(self, path: Path, tensors_per_part=0, **options) -> Path:
        """Returns the path of the first part."""
        path.parent.mkdir(parents=True, exist_ok=True)
        metadata = dict(self.metadata)
        architecture = metadata.pop("general.architecture")
        writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part, **options)
        for key, value in metadata.items():
            is_count = type(value) is int and value >= 0
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for name, tensor in self.tensors.items():
            writer.add_tensor(name, tensor.data, raw_dtype=Type[tensor.type_name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


@dataclass
class TinyGguf:
    reference: torch.nn.Module  # transformers' model, with exactly the file's values in float32
    text: Contents
    projector: Contents | None

    def write(self, path: Path, tensors_per_part=0) -> Path:
        if self.projector:
            self.projector.write(path.with_name(f"mmproj-{path.name}"))
        return self.text.write(path, tensors_per_part)

    def logits(self, tokens, lengths):
        with torch.inference_mode():
            return self.reference(torch.tensor([tokens])).logits[0].numpy()[np.array(lengths) - 1]


def _random_blocks(kind, shape, spread, random):
    """Random bytes, whose float16 factors are chosen to give values of about this spread."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    data = random.integers(0, 256, (np.prod(shape) // block, block_bytes), np.uint8)
    first = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}.get(kind.name, 0)
    # A minimum of about half the codes' range centres the values.
    ratios = {"Q2_K": [1, 1.5], "Q4_K": [1, 7.5], "Q5_K": [1, 15.5]}.get(kind.name, [1])
    factors = data[:, first : first + 2 * len(ratios)].view(np.float16)
    factors[:] = ratios
    found = gguf.dequantize(data[:16].copy(), kind).std()
    factors[:] = random.uniform(0.7, 1.3, factors.shape) * ratios * spread / found
    return data.reshape(*shape[:-1], -1)


def _store(values, type_name, spread, random):
    """Returns the stored tensor, and the values that it stands for."""
    kind = Type[type_name]
    if type_name.startswith("IQ") or type_name.endswith("_K"):  # the library cannot make these
        data = _random_blocks(kind, values.shape, spread, random)
    else:
        data = gguf.quantize(np.ascontiguousarray(values), kind)
    return Tensor(data, type_name), gguf.dequantize(data, kind)


def _config(family, width, options):
    """Every matrix's inputs are a multiple of `width`, apart from the vision encoder's."""
    whole = copy.deepcopy(tiny_config(family).to_dict())
    text = whole.get("text_config", whole)
    for key in (*_WIDTHS, *_RANKS):
        if text.get(key):
            text[key] += -text[key] % width
    if "kv_lora_rank" in text:
        text["v_head_dim"] = max(text["v_head_dim"], width // 4)
        text.pop("qk_head_dim", None)
    elif "head_dim" in text:
        text["head_dim"] = text["hidden_size"] // 4 if width > 32 else text["head_dim"]
    if "query_pre_attn_scalar" in text:
        text["query_pre_attn_scalar"] = text["head_dim"]
    if family == "phi3":  # wider heads have more frequencies
        for key in ("short_factor", "long_factor"):
            text["rope_parameters"][key] *= text["hidden_size"] // 64
    if "mamba_d_head" in text:
        text["mamba_d_head"] = "auto"
    text |= copy.deepcopy(_EXPRESSIBLE.get(family, {}) | options)
    return AutoConfig.for_model(**whole)


def tiny_gguf(family, types=("Q8_0",), *, width=32, older=False, **options) -> TinyGguf:
    """A random model whose matrices take `types` in turn. K-quants and IQ4_XS need `width=256`.

    Routers, vectors and matrices whose rows are not whole blocks are F32. With `older`, the layout
    is that of earlier converters. `options` change the language model's config.
    """
    config = _config(family, width, options)
    text, random, turn = config.get_text_config(), np.random.default_rng(0), 0
    model, spread = auto_class(config).from_config(config).eval(), _SPREAD
    spread *= (64 / text.hidden_size) ** 0.5
    architecture = next(
        key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture_of(text)
    )
    tables = [gguf.get_tensor_name_map(own, 8) for own in (architecture, gguf.MODEL_ARCH.MMPROJ)]
    files = [{}, {}]
    for name, parameter in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        flat, is_vision = parameter.numpy().reshape(-1), "vision" in name or "connector" in name
        is_gain = parameter.ndim == 1 and name.endswith(("weight", "scale", "scalar"))
        flat[:] = (
            random.uniform(0.5, 1.5, flat.size) if is_gain else random.normal(0, spread, flat.size)
        )
        places = np.arange(flat.size).reshape(parameter.shape)
        for stored, own in pieces(
            gguf_name(name, tables[is_vision], text), places, text, older=older
        ).items():
            type_name = "F32"
            if own.ndim in (2, 3) and not _KEPT_AS_FLOATS.search(stored):
                chosen, turn = types[turn % len(types)], turn + 1
                type_name = (
                    "F32" if own.shape[-1] % gguf.GGML_QUANT_SIZES[Type[chosen]][0] else chosen
                )
            files[is_vision][stored], flat[own] = _store(flat[own], type_name, spread, random)
            if type_name == "F32":
                files[is_vision][stored] = Tensor(changed(stored, flat[own], text))
    metadata = model_metadata(text, older=older) | tokenizer_metadata(text.vocab_size)
    for name, divisors in rope_tensors(model, text).items():
        files[0][f"{name}.weight"] = Tensor(np.array(divisors, np.float32))
    projector = Contents(projector_metadata(config), files[1]) if files[1] else None
    return TinyGguf(model, Contents(metadata, files[0]), projector)


def write_tiny_gguf(path: Path, family="llama", types=("Q8_0",), **options) -> Path:
    """Writes a file that `kvrelay serve` takes, with the tokenizer of tests/tiny_models.py."""
    return tiny_gguf(family, types, **options).write(path)
