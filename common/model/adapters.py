"""A LoRA adapter as PEFT saves it."""

import hashlib
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, deserialize

from common.model.weights import plain_name

ADAPTER_FILES = _CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MAX_RANK = 256

_FOLLOWED = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
# These matter only to training, or say which tensors there are, which the file itself shows. Any
# other option that is set is refused, so that one which a later PEFT adds is never ignored.
_IGNORED = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "runtime_config", "eva_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying"),
}
# The other ways to initialise an adapter also change the base model's weights.
_HARMLESS = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


class AdapterError(ValueError):
    pass


class LowRank(NamedTuple):
    """What an adapter adds to a module's product: `scale * up @ down @ x`."""

    down: NDArray[Any]  # [rank][input]
    up: NDArray[Any]  # [output][rank]
    scale: float


@dataclass(frozen=True)
class StoredAdapter:
    modules: dict[str, LowRank]  # by the plain name of the base's weight
    digest: str


def open_adapter(folder: Path) -> StoredAdapter:
    """Reads it whole, so that a later change to the files changes nothing."""
    config, sides = _read_config(folder), dict[str, dict[str, NDArray[Any]]]()
    for key, values in _read_tensors(folder).items():
        if not (match := _TENSOR.fullmatch(key)):
            raise AdapterError(f"{key} is not a LoRA matrix of a linear layer")
        sides.setdefault(match[1], {})[match[2]] = values
    if not sides:
        raise AdapterError(f"{_WEIGHTS} has no tensors")
    modules, digest = {}, hashlib.sha256()
    for module, pair in sorted(sides.items()):
        if (name := plain_name(f"{module}.weight")) in modules:
            raise AdapterError(f"{module} is adapted twice, under two names")
        modules[name] = own = _low_rank(config, module, pair)
        digest.update(repr((name, own.scale)).encode())
        for values in (own.down, own.up):
            digest.update(f"{values.dtype} {values.shape}".encode() + values.tobytes())
    return StoredAdapter(modules, digest.hexdigest())


def _read(folder: Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except OSError as error:
        raise AdapterError(f"cannot read {name}: {error.strerror}") from None


def _read_config(folder: Path) -> dict[str, Any]:
    text = _read(folder, _CONFIG)
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{_CONFIG} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise AdapterError(f"{_CONFIG} is not a JSON object")
    if config.get("peft_type") != "LORA":
        raise AdapterError(f"peft_type is {config.get('peft_type')}, and only LORA is supported")
    if config.get("use_rslora") not in (None, False, True):
        raise AdapterError("use_rslora must be true or false")
    for key, value in config.items():
        if value and key not in _FOLLOWED | _IGNORED and value not in _HARMLESS.get(key, ()):
            raise AdapterError(f"{key} is not supported, and {_CONFIG} has {json.dumps(value)}")
    return config


def _read_tensors(folder: Path) -> dict[str, NDArray[Any]]:
    try:
        stored = deserialize(_read(folder, _WEIGHTS))  # type: ignore[no-untyped-call,unused-ignore]
    except SafetensorError as error:
        raise AdapterError(f"{_WEIGHTS} is damaged: {error}") from None
    tensors = {}
    for key, own in stored:
        if own["dtype"] not in _TYPES:
            raise AdapterError(f"{key} is {own['dtype']}, not one of {', '.join(_TYPES)}")
        tensors[key] = np.frombuffer(own["data"], _TYPES[own["dtype"]]).reshape(own["shape"])
        if not np.isfinite(tensors[key]).all():
            raise AdapterError(f"{key} has values that are not finite")
    return tensors


def _low_rank(config: dict[str, Any], module: str, pair: dict[str, NDArray[Any]]) -> LowRank:
    if len(pair) < 2 or any(values.ndim != 2 for values in pair.values()):
        raise AdapterError(f"{module} needs two matrices, lora_A and lora_B")
    down, up = pair["A"], pair["B"]
    rank = _setting(config, "r", "rank_pattern", module)
    if not 0 < len(down) == up.shape[1] == rank:
        raise AdapterError(
            f"{module} has matrices of {down.shape} and {up.shape}, but a rank of {rank:g} in "
            f"{_CONFIG}"
        )
    if rank > MAX_RANK:
        raise AdapterError(f"{module} has a rank of {rank:g}, and the limit is {MAX_RANK}")
    alpha = _setting(config, "lora_alpha", "alpha_pattern", module)
    return LowRank(down, up, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _setting(config: dict[str, Any], key: str, patterns: str, module: str) -> float:
    """The value of the first pattern that ends the module's name, or else the usual one."""
    try:
        matching = (
            value
            for pattern, value in dict(config.get(patterns) or {}).items()
            if re.fullmatch(rf"(.*\.)?({pattern})", module)
        )
        value = float(next(matching, config.get(key, 8)))
    except (TypeError, ValueError, OverflowError, re.error) as error:
        raise AdapterError(f"{key} or {patterns} is not valid: {error}") from None
    if not math.isfinite(value):
        raise AdapterError(f"{key} is {value} for {module}")
    return value
