"""The config of compressed-tensors, which gives each group of modules a scheme of its own."""

import re
from typing import Any

from pydantic import BaseModel, PositiveInt

from common.model.safetensors.schemes import (
    EVERY_MODULE,
    Layout,
    Scheme,
    Schemes,
    block_of,
    require_among,
    unsupported,
)

_METHOD = "compressed-tensors"
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_EMBEDDINGS = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|wpe|position_embedding)$")


class _Weights(BaseModel):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: bool | str | None = None


class _Group(BaseModel):
    targets: list[str]
    weights: _Weights | None = None
    format: str | None = None


class _Config(BaseModel):
    config_groups: dict[str, _Group] | None = None
    format: str = "dense"
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None


def _scale_block(weights: _Weights) -> tuple[int, int]:
    """How many inputs, and how many outputs, share a scale."""
    implied = {None: "tensor", -1: "channel"}.get(weights.group_size, "group")
    strategy = (weights.strategy or implied).lower()
    require_among(_METHOD, "strategy", strategy, "tensor", "channel", "group", "block")
    if strategy == "block":
        rows, inputs = weights.block_structure or (0, 0)
        return block_of(_METHOD, inputs), rows
    if strategy == "group":
        return block_of(_METHOD, weights.group_size or 0), 1
    return 0, int(strategy == "channel")


def _scheme(weights: _Weights, stored: str) -> Scheme:
    require_among(_METHOD, "format", stored, *_FORMATS)
    is_packed, kind = stored == "pack-quantized", weights.type.lower()
    require_among(stored, "type", kind, *(["int"] if is_packed else ["int", "float"]))
    layout: Layout = "packed" if is_packed else "int8" if kind == "int" else "fp8"
    require_among(stored, "num_bits", weights.num_bits, *([8] if layout == "fp8" else [2, 3, 4, 8]))
    if layout == "fp8" and not weights.symmetric:
        raise unsupported("asymmetric FP8", "it reads FP8 without zero points")
    block, block_rows = _scale_block(weights)
    # With "weight" or "static", only the quantiser saw the inputs in another order.
    act_order = block > 0 and str(weights.actorder).lower() in ("true", "group", "dynamic")
    return Scheme(layout, weights.num_bits, block, block_rows, weights.symmetric, act_order)


def _pattern(target: str) -> re.Pattern[str] | None:
    """None for a module's name. Every class but Embedding is taken for a linear layer."""
    if target.startswith("re:"):
        return re.compile(target.removeprefix("re:"))
    if target.isidentifier() and target[0].isupper():
        return _EMBEDDINGS if target == "Embedding" else EVERY_MODULE
    return None


def _precedence(target: str) -> tuple[bool, bool, bool, str]:
    """The library tries patterns in alphabetical order, and then classes."""
    return not target.startswith("re:"), target != "Embedding", target != "Linear", target


def read_compressed_tensors(options: dict[str, Any]) -> Schemes:
    config = _Config.model_validate(options)
    # Sparse weights that are stored with their zeros are read like any others.
    sparse = (config.sparsity_config or {}).get("format", "dense")
    require_among(_METHOD, "sparsity format", sparse, "dense")
    for option in ("transform_config", "moe_sparsity_config"):
        if options.get(option):
            raise unsupported(f"a {option}", "use a checkpoint that was made without one")
    schemes = {
        target: _scheme(group.weights, group.format or config.format)
        for group in (config.config_groups or {}).values()
        if group.weights
        for target in group.targets
    }
    # An ignored class is left out, because a name does not show which class its module has.
    ignored = [target for target in config.ignore or () if _pattern(target) is not EVERY_MODULE]
    rules: list[tuple[str, Scheme | None]] = [(target, None) for target in ignored]
    rules += [(target, schemes[target]) for target in sorted(schemes, key=_precedence)]
    by_pattern = [(pattern, scheme) for target, scheme in rules if (pattern := _pattern(target))]
    by_name = {target: scheme for target, scheme in reversed(rules) if not _pattern(target)}
    return Schemes(_METHOD, by_pattern, by_name)
