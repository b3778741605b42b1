"""Finds the tensors that together hold each quantised matrix, from a checkpoint's headers alone."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, cast

from common.machine.errors import StartupError
from common.model.quantization.formats import FloatType, Format
from common.model.safetensors.schemes import Scheme, Schemes, unsupported
from common.model.weight_files import FLOAT_TYPES, TensorInfo

Role = Literal["codes", "scales", "zeros", "groups", "shape"]
Tensors = Mapping[str, TensorInfo]

BY_COLUMN = ("awq", "gptq", "gptq_v2")  # the layouts that store a column for each output
# These follow the module's name.
_COLUMN_SUFFIXES: dict[str, Role] = {
    ".qweight": "codes",
    ".scales": "scales",
    ".qzeros": "zeros",
    ".g_idx": "groups",
}
# These follow the weight's name, which for a stack of experts may not end in `.weight`.
_ROW_SUFFIXES: dict[str, Role] = {
    "_packed": "codes",
    "_scale": "scales",
    "_scale_inv": "scales",  # despite its name, this too multiplies the codes
    "_zero_point": "zeros",
    "_g_idx": "groups",
    "_shape": "shape",
}
_OF_ACTIVATIONS = re.compile(
    r"(\.(input|output|q|k|v|kv|prob)|[._]activation)_(scale|zero_point|global_scale)$"
)
_CODE_TYPES = {"int8": "int8", "fp8": "float8_e4m3fn"}  # the other layouts pack int32 words
_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "gptq_v2": "GPTQ", "packed": "INT", "int8": "INT"}


@dataclass(frozen=True)
class StoredMatrix:
    scheme: Scheme
    keys: dict[Role, str]
    shape: tuple[int, ...]  # [outputs][inputs], or [experts][outputs][inputs]
    format: Format


def words(count: int, bits: int) -> int:
    """How many int32 words hold this many codes."""
    return -(-count * bits // 32)


def scale_grid(scheme: Scheme, outputs: int, inputs: int) -> tuple[int, int]:
    """How many scales there are down and across a matrix. The last blocks may be smaller."""
    return -(-outputs // (scheme.block_rows or outputs)), -(-inputs // (scheme.block or inputs))


def _format(scheme: Scheme, scale_type: FloatType) -> Format:
    if is_float := scheme.layout == "fp8":
        name, zero = "FP8", 0
    else:
        name = f"{_NAMES[scheme.layout]}{scheme.bits}"
        zero = 1 << (scheme.bits - 1) if scheme.symmetric or scheme.bits == 8 else 0
    return Format(
        name,
        scheme.bits,
        float_codes="float8_e4m3fn" if is_float else None,
        zero=zero,
        block=scheme.block,
        scale_type=scale_type,
        offset=None if scheme.symmetric else "zero point",
        reordered=scheme.act_order,
    )


@dataclass(frozen=True)
class _Headers:
    """One matrix's tensors, to be checked against its scheme."""

    name: str
    scheme: Scheme
    keys: dict[Role, str]
    tensors: Tensors

    def info(self, role: Role, *dtypes: str) -> TensorInfo:
        if role not in self.keys:
            raise StartupError(f"the checkpoint lacks {self._usual_key(role)}; fetch it again")
        info = self.tensors[key := self.keys[role]]
        if info.dtype not in dtypes:
            needed = " or ".join(dtypes)
            raise StartupError(f"{key} is {info.dtype}, but its quantisation needs {needed}")
        return info

    def _usual_key(self, role: Role) -> str:
        layout = self.scheme.layout
        if layout in BY_COLUMN:
            stem, suffixes = self.name.removesuffix(".weight"), _COLUMN_SUFFIXES
        elif role == "codes" and layout != "packed":
            return self.name
        else:
            stem, suffixes = self.name, _ROW_SUFFIXES
        return " or ".join(stem + suffix for suffix, own in suffixes.items() if own == role)

    def check_shape(self, role: Role, *shapes: tuple[int, ...]) -> None:
        if (found := self.tensors[self.keys[role]].shape) not in shapes:
            raise StartupError(
                f"{self.keys[role]} has shape {found}, but {self.keys['codes']} and the "
                f"quantisation config imply {shapes[0]}"
            )

    def matrix_shape(self) -> tuple[int, ...]:
        layout, bits = self.scheme.layout, self.scheme.bits
        shape = self.info("codes", _CODE_TYPES.get(layout, "int32")).shape
        if len(shape) not in ((2,) if layout in BY_COLUMN else (2, 3)) or 0 in shape:
            raise StartupError(f"{self.keys['codes']} has shape {shape}, which is no matrix's")
        if layout == "awq":
            return shape[1] * 32 // bits, shape[0]
        if layout in BY_COLUMN:
            return shape[1], shape[0] * 32 // bits
        return (*shape[:-1], shape[-1] * 32 // bits) if layout == "packed" else shape

    def check_by_column(self, outputs: int, inputs: int) -> None:
        _, blocks = scale_grid(self.scheme, outputs, inputs)
        self.check_shape("scales", (blocks, outputs))
        self.info("zeros", "int32")
        self.check_shape("zeros", (blocks, words(outputs, self.scheme.bits)))

    def check_by_row(self, shape: tuple[int, ...]) -> None:
        scheme, stack = self.scheme, shape[:-2]
        down, across = scale_grid(scheme, *shape[-2:])
        grids = [(*stack, down, across)]
        if across == 1:  # tools differ in whether they keep axes of length 1
            grids += [(*stack, down), *([stack] if down == 1 else [])]
        self.check_shape("scales", *grids)
        if "zeros" in self.keys or not scheme.symmetric:
            packed = ["int32"] if scheme.layout == "packed" else []
            zeros = self.info("zeros", _CODE_TYPES.get(scheme.layout, "int8"), *packed)
            in_words = [(*stack, words(down, scheme.bits), across)]
            self.check_shape("zeros", *(in_words if zeros.dtype == "int32" else grids))
        if "shape" in self.keys or scheme.layout == "packed":
            self.info("shape", "int64", "int32")
            self.check_shape("shape", (len(shape),))

    def matrix(self) -> StoredMatrix:
        shape, scales = self.matrix_shape(), self.info("scales", *FLOAT_TYPES.values())
        if self.scheme.layout in BY_COLUMN:
            self.check_by_column(*shape)
        else:
            self.check_by_row(shape)
        if "groups" in self.keys or self.scheme.act_order:
            self.info("groups", "int32", "int64")
            self.check_shape("groups", shape[-1:])
        own = _format(self.scheme, cast(FloatType, scales.dtype))
        return StoredMatrix(self.scheme, self.keys, shape, own)


def _owner(key: str, info: TensorInfo) -> tuple[str, Role] | None:
    """The matrix that a tensor is part of, and which part. None for a tensor of its own."""
    for suffix, role in _COLUMN_SUFFIXES.items():
        if key.endswith(suffix):
            return key.removesuffix(suffix) + ".weight", role
    for suffix, role in _ROW_SUFFIXES.items():
        if key.endswith(suffix) and (name := key.removesuffix(suffix)).endswith(
            (".weight", "_proj")
        ):
            return name, role
    is_codes = info.dtype.startswith(("int8", "float8")) and key.endswith((".weight", "_proj"))
    return (key, "codes") if is_codes else None


def find_matrices(schemes: Schemes, tensors: Tensors) -> dict[str, StoredMatrix]:
    """The quantised matrices, under the names that they have in a float checkpoint."""
    found: dict[str, dict[Role, str]] = defaultdict(dict)
    for key, info in tensors.items():
        if key.endswith(".act.scales"):
            raise unsupported(f"a scaled activation ({key})", "use this model's GPTQ or GGUF form")
        if owner := _owner(key, info):
            name, role = owner
            if (other := found[name].setdefault(role, key)) != key:
                raise StartupError(f"the checkpoint has both {other} and {key}, but needs one")
    matrices = {}
    for name, keys in found.items():
        if (scheme := schemes.of(name.removesuffix(".weight"))) is None:
            raise StartupError(
                f"{name} is stored quantised, but the {schemes.method} config leaves it out"
            )
        if name in tensors and keys.setdefault("codes", name) != name:
            raise StartupError(f"the checkpoint has both {name} and {keys['codes']}, but needs one")
        matrices[name] = _Headers(name, scheme, keys, tensors).matrix()
    return matrices


def joined_tensors(matrices: Mapping[str, StoredMatrix], tensors: Tensors) -> dict[str, TensorInfo]:
    """`tensors`, with each matrix in place of its parts, and without activation and KV scales.

    A matrix's dtype is that of its scales, which is the type that its own library expands it to.
    """
    parts = {key for matrix in matrices.values() for key in matrix.keys.values()}
    plain = {
        key: info
        for key, info in tensors.items()
        if key not in parts and not _OF_ACTIVATIONS.search(key)
    }
    return plain | {
        name: TensorInfo(str(matrix.format.scale_type), matrix.shape, matrix.format)
        for name, matrix in matrices.items()
    }
