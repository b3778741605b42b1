"""Reads each method's options, and refuses by name whatever kvrelay cannot unpack."""

import re
from collections.abc import Callable
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, ValidationError

from common.machine.errors import StartupError
from common.model.safetensors.compressed_config import read_compressed_tensors
from common.model.safetensors.schemes import (
    EVERY_MODULE,
    Layout,
    Scheme,
    Schemes,
    block_of,
    require_among,
    unsupported,
)

_Options = dict[str, Any]


class _Awq(BaseModel):
    bits: int = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))


def _awq(options: _Options) -> Schemes:
    for option in ("version", "format", "checkpoint_format"):
        require_among("awq", option, str(options.get(option) or "gemm").lower(), "gemm")
    if options.get("backend") == "llm-awq":
        raise unsupported("llm-awq", "it reads AutoAWQ's gemm layout")
    awq = _Awq.model_validate(options)
    require_among("awq", "bits", awq.bits, 4)
    scheme = Scheme("awq", awq.bits, block_of("awq", awq.group_size), symmetric=False)
    return Schemes("awq", [(EVERY_MODULE, scheme)])


class _Gptq(BaseModel):
    bits: int
    group_size: int = -1
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False  # groups were fixed before act-order sorted the inputs
    dynamic: dict[str, _Options] | None = None  # options for the modules that match a pattern


def _gptq_scheme(options: _Options, layout: Layout) -> Scheme:
    gptq = _Gptq.model_validate(options)
    require_among("gptq", "bits", gptq.bits, 2, 3, 4, 8)
    block = block_of("gptq", gptq.group_size)
    act_order = gptq.desc_act and block > 0 and not gptq.static_groups
    return Scheme(layout, gptq.bits, block, symmetric=gptq.sym, act_order=act_order)


def _gptq(options: _Options) -> Schemes:
    stored = options.get("checkpoint_format") or options.get("format") or "gptq"
    stored = "marlin" if options.get("is_marlin_format") else str(stored).lower()
    require_among("gptq", "format", stored, "gptq", "gptq_v2")
    require_among("gptq", "pack_dtype", options.get("pack_dtype") or "int32", "int32")
    for option in ("rotation", "adapter"):
        if options.get(option):
            raise unsupported(f"gptq's {option}", "use a checkpoint that was made without it")
    layout: Layout = "gptq_v2" if stored == "gptq_v2" else "gptq"
    overrides = [
        (
            re.compile(pattern.removeprefix("+:").removeprefix("-:")),
            None if pattern.startswith("-:") else _gptq_scheme(options | own, layout),
        )
        for pattern, own in (_Gptq.model_validate(options).dynamic or {}).items()
    ]
    return Schemes("gptq", [*overrides, (EVERY_MODULE, _gptq_scheme(options, layout))])


class _Fp8(BaseModel):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None


def _fp8(options: _Options) -> Schemes:
    stored = options.get("fmt") or options.get("format") or "e4m3"
    require_among("fp8", "format", stored, "e4m3", "float8_e4m3fn")
    rows, inputs = _Fp8.model_validate(options).weight_block_size or (0, -1)
    return Schemes("fp8", [(EVERY_MODULE, Scheme("fp8", 8, block_of("fp8", inputs), rows))])


def _mxfp4(options: _Options) -> Schemes:
    """Only gpt-oss's experts are stored so, and interleaved.py knows them by their names."""
    return Schemes("mxfp4", [])


_METHODS: dict[str, Callable[[_Options], Schemes]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": read_compressed_tensors,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
}


def _method(options: _Options) -> str:
    if method := options.get("quant_method"):
        return str(method).lower()
    is_bitsandbytes = options.get("load_in_8bit") or options.get("load_in_4bit")
    return "bitsandbytes" if is_bitsandbytes else "a config that names no quant_method"


def read_method(options: object) -> Schemes:
    if not isinstance(options, dict):
        raise StartupError("the model's quantization_config should be a JSON object")
    if (method := _method(options)) not in _METHODS:
        raise unsupported(method, f"it reads {', '.join(_METHODS)} and GGUF")
    try:
        return _METHODS[method](options)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except re.error as error:
        problem = f"the pattern {error.pattern!r}: {error}"
    raise StartupError(f"the model's {method} config has a wrong value: {problem}")
