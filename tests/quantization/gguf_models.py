"""Writes tiny GGUF files as llama.cpp's converter lays them out, beside their reference models."""

import copy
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
    ARCHITECTURES,
    model_metadata,
    projector_metadata,
    tokenizer_metadata,
)
from tests.tiny_families import YARN, auto_class, tiny_config

EVERY_TYPE = (*FORMATS, "BF16")
_SPREAD = 0.12  # at a width of 64, as in save_tiny
# The converter loses these options, so a GGUF file cannot have the values of tiny_families.py.
_EXPRESSIBLE = {
    "qwen3_moe": {"norm_topk_prob": True},
    "deepseek_v3": {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
}
_WIDTHS = ("hidden_size", "intermediate_size", "moe_intermediate_size", "n_embd", "n_inner")
_RANKS = ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim")
# From the endings of transformers' names, where the library's table does not have them.
_MLP_NAMES = {
    r"experts\.gate_up_proj|input_linear\.weight": "ffn_gate_up_exps.weight",
    r"experts\.down_proj|output_linear\.weight": "ffn_down_exps.weight",
    r"(mlp|moe)\.(gate|router|router\.layer)\.weight": "ffn_gate_inp.weight",
    r"e_score_correction_bias": "exp_probs_b.bias",
    **{rf"mlp\.{kind}_proj\.weight": f"ffn_{kind}.weight" for kind in ("gate", "up", "down")},
}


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


def _gguf_name(name, table):
    for ending, stored in _MLP_NAMES.items():
        if re.search(f"({ending})$", name):
            return f"blk.{re.search(r'[0-9]+', name)[0]}.{stored}"
    found = table.get_name(name.replace("text_model.", ""), try_suffixes=(".weight", ".bias"))
    assert found, name
    return found


def _pieces(name, places, config, *, older):
    """The tensors that the converter makes of one. `places` numbers that one's values."""
    heads, rest = config.num_attention_heads, places.shape[1:]
    architecture = ARCHITECTURES[config.model_type]
    is_paired = architecture in ("llama", "granite", "granitemoe")
    if is_paired and (letter := re.match(r"blk.*attn_([qk])\.", name)):
        count = heads if letter[1] == "q" else config.num_key_value_heads
        return {name: places.reshape(count, 2, -1, *rest).swapaxes(1, 2).reshape(places.shape)}
    if architecture == "gptneox" and "attn_qkv" in name:
        return {name: places.reshape(heads, 3, -1, *rest).swapaxes(0, 1).reshape(places.shape)}
    if architecture == "gpt2" and name.startswith("blk"):
        return {name: places.T}
    if "gate_up_exps" in name and (older or architecture != "deepseek2"):
        halves = zip(("gate", "up"), np.split(places, 2, axis=1), strict=True)
        return {name.replace("gate_up", kind): half for kind, half in halves}
    if "attn_kv_b" in name and not older:
        keys, values = np.split(places.reshape(heads, -1, *rest), [config.qk_nope_head_dim], axis=1)
        return {
            name.replace("kv_b", "k_b"): keys.swapaxes(1, 2),
            name.replace("kv_b", "v_b"): values,
        }
    if older and name.startswith("v.") and (kind := re.search("_(up|down)", name)):
        return {name.replace(kind[0], "_down" if kind[1] == "up" else "_up"): places}
    return {name: places}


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
        key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == ARCHITECTURES[text.model_type]
    )
    tables = [gguf.get_tensor_name_map(own, 4) for own in (architecture, gguf.MODEL_ARCH.MMPROJ)]
    files = [{}, {}]
    for name, parameter in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        flat, is_vision = parameter.numpy().reshape(-1), "vision" in name or "connector" in name
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        flat[:] = (
            random.uniform(0.5, 1.5, flat.size) if is_gain else random.normal(0, spread, flat.size)
        )
        places = np.arange(flat.size).reshape(parameter.shape)
        for stored, own in _pieces(
            _gguf_name(name, tables[is_vision]), places, text, older=older
        ).items():
            type_name = "F32"
            if own.ndim in (2, 3) and not re.search("gate_inp|position", stored):
                chosen, turn = types[turn % len(types)], turn + 1
                type_name = (
                    "F32" if own.shape[-1] % gguf.GGML_QUANT_SIZES[Type[chosen]][0] else chosen
                )
            files[is_vision][stored], flat[own] = _store(flat[own], type_name, spread, random)
    metadata = model_metadata(text, older=older) | tokenizer_metadata(text.vocab_size)
    if getattr(text, "rope_parameters", {}).get("rope_type") == "llama3":
        plain = text.rope_parameters["rope_theta"] ** -np.arange(0, 1, 2 / text.head_dim)
        divisors = plain / model.model.rotary_emb.inv_freq.numpy()
        files[0]["rope_freqs.weight"] = Tensor(divisors.astype(np.float32))
    projector = Contents(projector_metadata(config), files[1]) if files[1] else None
    return TinyGguf(model, Contents(metadata, files[0]), projector)


def write_tiny_gguf(path: Path, family="llama", types=("Q8_0",), **options) -> Path:
    """Writes a file that `kvrelay serve` takes, with the tokenizer of tests/tiny_models.py."""
    return tiny_gguf(family, types, **options).write(path)
