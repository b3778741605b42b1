"""Tiny random checkpoints of any family, in each quantised safetensors format."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from common.model.files import ModelFiles
from common.model.safetensors.checkpoint import open_checkpoint
from tests.quantization.safetensors_packers import Awq, Compressed, Fp8, Gptq
from tests.tiny_families import save_tiny, tiny_config

_W4 = {"num_bits": 4, "group_size": 32}
_W8 = {"num_bits": 8, "strategy": "channel"}
_FP8 = {"num_bits": 8, "type": "float"}
_ASYMMETRIC = {"symmetric": False}


def _linear(stored, weights):
    return Compressed(stored, {"Linear": weights}, ignore=["lm_head", "embed_out"])


FORMATS = {
    "awq": Awq(),
    "awq-rows": Awq(-1),
    "gptq": Gptq(),
    "gptq-2": Gptq(2, sym=False),
    "gptq-3": Gptq(3, sym=False),
    "gptq-8": Gptq(8),
    "gptq-8-asymmetric": Gptq(8, 64, sym=False),
    "gptq-rows": Gptq(4, -1, desc_act=True),
    "gptq-act-order": Gptq(4, sym=False, desc_act=True),
    "gptq-v2": Gptq(4, 64, sym=False, checkpoint_format="gptq_v2"),
    "w4a16": _linear("pack-quantized", _W4),
    "w4a16-asymmetric": _linear("pack-quantized", _W4 | _ASYMMETRIC),
    "w4a16-act-order": _linear("pack-quantized", _W4 | {"actorder": "group"}),
    "w3a16-asymmetric": _linear("pack-quantized", _W4 | _ASYMMETRIC | {"num_bits": 3}),
    "w8a16": _linear("pack-quantized", _W8),
    "w8a16-asymmetric": _linear("pack-quantized", _W8 | _ASYMMETRIC),
    "w8a8": _linear("int-quantized", _W8),
    "w8a8-tensor-asymmetric": _linear("int-quantized", {"strategy": "tensor"} | _ASYMMETRIC),
    "w4a8": _linear("int-quantized", _W4),
    "float-tensor": _linear("float-quantized", _FP8 | {"strategy": "tensor"}),
    "float-channel": _linear("float-quantized", _FP8 | {"strategy": "channel"}),
    "float-block": _linear(
        "float-quantized", _FP8 | {"strategy": "block", "block_structure": [48, 64]}
    ),
    # The embedding and the head too, with one matrix left out.
    "mixed": Compressed(
        "pack-quantized",
        {"Linear": _W4, "Embedding": _W8, "lm_head": _W8, "re:.*down_proj": _W8 | _ASYMMETRIC},
        ignore=[r"re:.*\.1\.self_attn\.o_proj"],
    ),
    "fp8-block": Fp8((128, 128)),
    "fp8-small-block": Fp8((48, 64)),
    "fp8-tensor": Fp8(),
}
# Real quantisers need widths that are whole groups.
_WIDTHS = {
    "intermediate_size": 160,
    "n_inner": 160,
    "moe_intermediate_size": 96,
    "head_dim": 32,
    "q_lora_rank": 64,
}
_NEVER_QUANTIZED = re.compile(r"vision_model|connector|wpe|\.gate$|router")
_TABLES = re.compile(r"embed_|wte|lm_head")


def save_float(family, folder, **options):
    """A bfloat16 checkpoint in which the inputs of every matrix are a multiple of 32."""
    config = tiny_config(family)
    text = config.get_text_config()
    for name, width in _WIDTHS.items():
        if vars(text).get(name) and not (name == "head_dim" and "deepseek" in family):
            setattr(text, name, width)
    for name, value in options.items():
        setattr(config, name, value)
    return save_tiny(family, folder, config=config)


def _is_stack(name, tensors):
    """Of experts, but not of gpt-oss's, which have biases and are published only as MXFP4."""
    return ".conv" not in name and f"{name}_bias" not in tensors


def pack_tensors(tensors, packer, *, inputs_first=False):
    """The tensors to store, and the values of those that were quantised as [outputs][inputs]."""
    stored, values = {}, {}
    for name, weight in tensors.items():
        module, packed = name.removesuffix(".weight"), None
        is_table = bool(_TABLES.search(module))
        is_wanted = not is_table or isinstance(packer, Compressed)
        if (
            is_wanted
            and weight.ndim == 2
            and module != name
            and not _NEVER_QUANTIZED.search(module)
        ):
            packed = packer.pack(module, weight.T if inputs_first and not is_table else weight)
        elif weight.ndim == 3 and isinstance(packer, Fp8 | Compressed) and _is_stack(name, tensors):
            parts, expanded = zip(*(packer.pack(module, own) for own in weight), strict=True)
            stack = {key: torch.stack([part[key] for part in parts]) for key in parts[0]}
            shape = {"weight_shape": torch.tensor(weight.shape)} if "weight_shape" in stack else {}
            packed = stack | shape, torch.stack(expanded)
        if packed:
            stored |= {f"{module}.{key}": own for key, own in packed[0].items()}
            values[name] = packed[1]
        else:
            stored[name] = weight
    return stored, values


def write_checkpoint(folder, tensors, config, *, shards=1):
    """Deals the tensors out in turn, so that with several shards a matrix's parts are apart."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").unlink(missing_ok=True)
    names = ["model.safetensors"]
    if shards > 1:
        names = [f"model-{at:05}-of-{shards:05}.safetensors" for at in range(1, shards + 1)]
    places = {key: names[at % shards] for at, key in enumerate(tensors)}
    for name in names:
        own = {key: tensors[key].contiguous() for key in tensors if places[key] == name}
        save_file(own, folder / name, {"format": "pt"})
    if shards > 1:
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def save_quantized(family, format_name, folder, *, shards=1, expanded=None):
    """Writes a checkpoint and its tokenizer in one of FORMATS, and returns its folder.

    The folder `expanded` gets a float32 checkpoint of the values that the format's library gives.
    """
    packer, floats = (
        FORMATS[format_name],
        load_file(save_float(family, folder) / "model.safetensors"),
    )
    config = json.loads((folder / "config.json").read_text())
    stored, values = pack_tensors(floats, packer, inputs_first=family == "gpt2")
    if expanded:
        if family == "gpt2":
            values = {key: own if _TABLES.search(key) else own.T for key, own in values.items()}
        shutil.copytree(folder, expanded)
        write_checkpoint(expanded, {k: v.float() for k, v in (floats | values).items()}, config)
    config["quantization_config"] = packer.config
    return write_checkpoint(folder, stored, config, shards=shards)


def opened(folder):
    return open_checkpoint(ModelFiles(folder, ""), folder / "cache")
