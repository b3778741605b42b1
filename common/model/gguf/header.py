"""Reads and checks the start of a GGUF file: its metadata, and where each tensor is."""

import math
import struct
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

from common.machine.errors import StartupError
from common.model.quantization.ggml import SUPPORTED_TYPES

# Each is several times what any real model has. They bound the work that a damaged count can cause.
_MOST_BYTES = 128 << 20
_MOST_ITEMS = 4 << 20  # of all arrays together
_MOST_ENTRIES = 1 << 14  # of keys, and of tensors

_READ_AHEAD = 1 << 20
_PREAMBLE = struct.Struct("<4sIQQ")
_LENGTH = struct.Struct("<Q")
_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}


class Source(Protocol):
    """A file on disk or on the hub."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    def read(self, offset: int, count: int) -> bytes:
        """Exactly `count` bytes, which must lie within the file."""


class StoredTensor(NamedTuple):
    source: Source
    type_name: str
    shape: tuple[int, ...]  # outermost axis first, which is the reverse of the file's order
    offset: int

    def bytes_of(self, weights: int) -> int:
        block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[self.type_name]]
        return weights // block * block_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


class _Reader(GGUFReader):
    """The library's reader, changed to fetch only the header and to trust no length.

    It also reads arrays in bulk, where the library would take seconds over a vocabulary.
    """

    def __init__(self, source: Source) -> None:  # the library's would map the whole file
        self._source, self._buffer, self._items = source, bytearray(), 0
        self._arrays: dict[int, list[Any]] = {}  # by the offset of their key's value
        self.fields = OrderedDict()

    def _fetch_to(self, end: int) -> None:
        have, size = len(self._buffer), self._source.size
        if end > size:
            raise ValueError(f"its header needs {end:,} bytes, and the file has {size:,}")
        if end > _MOST_BYTES:
            raise ValueError(f"its header claims {end:,} bytes, and the limit is {_MOST_BYTES:,}")
        if end > have:
            self._buffer += self._source.read(have, min(end + -end % _READ_AHEAD, size) - have)

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: object = None
    ) -> NDArray[Any]:
        self._fetch_to(end := offset + int(count) * np.dtype(dtype).itemsize)
        return np.frombuffer(self._buffer[offset:end], dtype)

    def _strings(self, at: int, count: int) -> tuple[list[str], int]:
        buffer, length_at, strings = self._buffer, _LENGTH.unpack_from, []
        for _ in range(count):
            if (start := at + 8) > len(buffer):
                self._fetch_to(start)
            if (at := start + length_at(buffer, at)[0]) > len(buffer):
                self._fetch_to(at)
            strings.append(buffer[start:at].decode("utf-8", "replace"))
        return strings, at

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, int(raw_type))
        kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12).tobytes())
        self._items += count
        if self._items > _MOST_ITEMS:
            raise ValueError(f"it claims an array of {count:,} items")
        if kind == GGUFValueType.STRING:
            self._arrays[orig_offs], end = self._strings(orig_offs + 12, count)
        elif scalar := self.gguf_scalar_to_np.get(kind):
            values = self._get(orig_offs + 12, scalar, count)
            self._arrays[orig_offs], end = values.tolist(), orig_offs + 12 + values.nbytes
        else:
            raise ValueError(f"it has an array of the unknown type {kind}")
        return end - orig_offs, [], [], [GGUFValueType.ARRAY]

    def _value(self, field: ReaderField) -> Any:
        match field.types[0]:
            case GGUFValueType.ARRAY:
                return self._arrays[field.offset + sum(part.nbytes for part in field.parts)]
            case GGUFValueType.STRING:
                return field.parts[-1].tobytes().decode(errors="replace")
            case GGUFValueType.FLOAT32:  # its shortest decimal is what config.json had
                return float(str(field.parts[-1][0]))
        return field.contents()

    def read(self) -> Header:
        _, _, tensor_count, key_count = _PREAMBLE.unpack(
            self._get(0, np.uint8, _PREAMBLE.size).tobytes()
        )
        if max(tensor_count, key_count) > _MOST_ENTRIES:
            raise ValueError(f"it claims {tensor_count:,} tensors and {key_count:,} keys")
        end = self._build_fields(_PREAMBLE.size, key_count)
        end, entries = self._build_tensor_info(end, tensor_count)
        metadata = {key: self._value(field) for key, field in self.fields.items()}
        alignment = metadata.get("general.alignment", self.alignment)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError("its general.alignment is not a power of two")
        return Header(metadata, _place(self._source, entries, end + -end % alignment, alignment))


def _tensor(source: Source, entry: ReaderField, data_start: int) -> StoredTensor:
    *_, axes, (kind,), (offset,) = entry.parts
    name, type_name = f"{entry.name!r:.100}", _TYPE_NAMES.get(int(kind), f"number {kind}")
    if not 1 <= len(axes) <= 4 or not axes.all():
        raise ValueError(f"the tensor {name} has an impossible shape")
    if type_name not in SUPPORTED_TYPES:
        raise StartupError(
            f"cannot serve {source.name}: the tensor {name} has the type {type_name}; kvrelay "
            f"reads {', '.join(SUPPORTED_TYPES)}"
        )
    if int(axes[0]) % GGML_QUANT_SIZES[GGMLQuantizationType[type_name]][0]:
        raise ValueError(f"the rows of {name} are not whole blocks of {type_name}")
    return StoredTensor(source, type_name, tuple(axes[::-1].tolist()), data_start + int(offset))


def _place(
    source: Source, entries: list[ReaderField], data_start: int, alignment: int
) -> dict[str, StoredTensor]:
    """As in llama.cpp, each tensor must follow the last. That exposes a wrong type or shape too."""
    tensors, expected, end = dict[str, StoredTensor](), data_start, 0
    for entry in entries:
        name, tensor = f"{entry.name!r:.100}", _tensor(source, entry, data_start)
        if entry.name in tensors:
            raise ValueError(f"it has two tensors called {name}")
        if tensor.offset != expected:
            fault = "overlaps" if tensor.offset < expected else "does not follow"
            raise ValueError(f"the tensor {name} {fault} the one before it")
        tensors[entry.name] = tensor
        end = tensor.offset + tensor.bytes_of(math.prod(tensor.shape))
        expected = end + -end % alignment
    if end > source.size:
        raise ValueError(f"its tensors need {end:,} bytes, and the file has {source.size:,}")
    return tensors


def _check_kind(source: Source) -> None:
    start = source.read(0, min(source.size, 24))
    version = int.from_bytes(start[4:8], "little")
    if start.startswith(b"version https://git-lfs"):
        problem = "is a Git LFS pointer, not the file itself; run `git lfs pull`"
    elif not start.startswith(b"GGUF"):
        problem = f"is not a GGUF file: it begins with {start[:4]!r}; give one, or a model's folder"
    elif version and not version & 0xFFFF:
        problem = "is big-endian; convert it with gguf-convert-endian"
    elif version not in (2, 3) and len(start) >= 8:
        problem = f"is of GGUF version {version}; kvrelay reads versions 2 and 3"
    else:
        return
    raise StartupError(f"{source.name} {problem}")


def read_header(source: Source) -> Header:
    _check_kind(source)
    try:
        return _Reader(source).read()
    except (KeyError, ValueError) as error:  # the library raises KeyError for a repeated key
        raise StartupError(
            f"{source.name} is truncated or damaged: {error!s:.200}; fetch it again"
        ) from None
