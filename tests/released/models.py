"""Tiny models whose files have the same bytes on every machine and with every library's version.

A model's weights are named by their file's hash, so even the safetensors header is written here.
"""

import hashlib
import json
import math
import shutil

import numpy as np

# The model that the stored files belong to. It is a mixture, so that it has every metric.
STORED = "stored"


def noise(name, size):
    return hashlib.shake_128(name.encode()).digest(size)


def _tensor(name, dtype, shape):
    """Uniform within 0.25 of 0, or for a norm's gain within 0.5 of 1. Both are exact in float32."""
    values = np.frombuffer(noise(name, 2 * math.prod(shape)), "<i2") / (1 << 17)
    if len(shape) == 1 and name.endswith("weight"):
        values = 1 + 2 * values
    if dtype == "BF16":
        return values.astype("<f4").view("<u2")[1::2].tobytes()
    return values.astype({"F16": "<f2", "F32": "<f4"}[dtype]).tobytes()


def _safetensors(dtype, shapes):
    header, data = {}, bytearray()
    for name, shape in shapes.items():
        start = len(data)
        data += _tensor(name, dtype, shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data


def build_model(release, name, parent):
    folder = parent / release.name / name
    recipe = json.loads((release / "models" / f"{name}.json").read_text())
    shutil.copytree(release / "tokenizers" / recipe["tokenizer"], folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(recipe["config"]))
    (folder / "model.safetensors").write_bytes(_safetensors(recipe["dtype"], recipe["tensors"]))
    return folder
