"""The block types of GGUF files, and how to unpack each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from common.model.quantization.formats import Format, Quantized, plain_format

Bytes = NDArray[np.uint8]
Arrays = dict[str, NDArray[Any]]  # fields of a Quantized, in any shape that keeps their order

_WEIGHTS_AT_ONCE = 1 << 18  # so that the temporaries stay in the cache
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
# Half of each E8M0 scale, to go with the doubled levels. All 256 are exact in bfloat16.
E8M0_HALVED = np.ldexp(1.0, np.arange(-128, 128)).astype(ml_dtypes.bfloat16)


def _split(packed: Bytes, bits: int, run: int) -> Bytes:
    """Gives each field of `bits` bits a byte of its own.

    Each `run` bytes hold `run` values in their lowest fields, the next `run` in the fields above,
    and so on.
    """
    # numpy is slow on short rows, so a run is moved as one item.
    item = np.dtype(f"V{run}")
    values = np.empty((packed.size // run, 8 // bits), item)
    words, mask = packed.view(np.uint16), 0x0101 * ((1 << bits) - 1)
    for field in range(8 // bits):
        values[:, field] = (words >> field * bits & mask).view(item)
    return values.view(np.uint8).ravel()


def _join(low: Bytes, high: Bytes, low_bits: int) -> Bytes:
    return low | high * np.uint8(1 << low_bits)


def _centred(six_bits: Bytes) -> NDArray[np.int8]:
    return six_bits.view(np.int8) - np.int8(32)


def _q8(codes: Bytes) -> Arrays:
    return {"codes": codes ^ np.uint8(128)}


def _q4(codes: Bytes) -> Arrays:
    return {"codes": _split(codes, 4, 16)}


def _q5(high: Bytes, codes: Bytes) -> Arrays:
    return {"codes": _join(_split(codes, 4, 16), np.unpackbits(high, bitorder="little"), 4)}


def _mxfp4(exponent: Bytes, codes: Bytes) -> Arrays:
    return _q4(codes) | {"scales": E8M0_HALVED[exponent]}


def _q2_k(factors: Bytes, codes: Bytes) -> Arrays:
    return {
        "codes": _split(codes, 2, 32),
        "sub_scales": (factors & 15).view(np.int8),
        "sub_offsets": (factors >> 4).view(np.int8),
    }


def _q3_k(high: Bytes, codes: Bytes, factors: Bytes, high_factors: Bytes) -> Arrays:
    return {
        "codes": _join(_split(codes, 2, 32), _split(high, 1, 32), 2),
        "sub_scales": _centred(_join(_split(factors, 4, 8), _split(high_factors, 2, 4), 4)),
    }


def _q4_k(factors: Bytes, codes: Bytes) -> Arrays:
    """The 12 bytes of `factors` hold eight sub-scales and eight sub-offsets, of six bits each.

    The first four of each kind have a byte to themselves. The other four have their low bits in the
    last four bytes, and their high bits in the spare bits of the first four.
    """
    scales, offsets, shared = factors.view(np.uint32).reshape(-1, 3).T

    def eight(own: NDArray[Any], low: NDArray[Any]) -> NDArray[np.int8]:
        halves = own & 0x3F3F3F3F, low & 0x0F0F0F0F | own >> 2 & 0x30303030
        return np.stack(halves, axis=1).view(np.int8)

    return {
        "codes": _split(codes, 4, 32),
        "sub_scales": eight(scales, shared),
        "sub_offsets": eight(offsets, shared >> 4),
    }


def _q5_k(factors: Bytes, high: Bytes, codes: Bytes) -> Arrays:
    arrays = _q4_k(factors, codes)
    return arrays | {"codes": _join(arrays["codes"], _split(high, 1, 32), 4)}


def _q6_k(codes: Bytes, high: Bytes, factors: Bytes) -> Arrays:
    return {
        "codes": _join(_split(codes, 4, 64), _split(high, 2, 32), 4),
        "sub_scales": factors.view(np.int8),
    }


def _iq4_xs(high_factors: Bytes, factors: Bytes, codes: Bytes) -> Arrays:
    sub_scales = _join(_split(factors, 4, 1), _split(high_factors, 2, 1), 4)
    return _q4(codes) | {"sub_scales": _centred(sub_scales)}


class _BlockType(NamedTuple):
    format: Format
    layout: np.dtype[np.void]
    decode: Callable[..., Arrays]  # takes the bytes of each field that is not a float16


def _blocks(form: Format, decode: Callable[..., Arrays], **field_bytes: int) -> _BlockType:
    """`field_bytes` lists a block's fields in order. `scale`, `min` and `dmin` are float16."""
    return _BlockType(form, np.dtype([(key, f"V{n}") for key, n in field_bytes.items()]), decode)


def _k(name: str, bits: int, sub_block: int, **options: Any) -> Format:
    return Format(name, bits, block=256, sub_block=sub_block, **options)


_BLOCK_TYPES = {
    own.format.name: own
    for own in (
        _blocks(Format("Q8_0", 8, zero=128), _q8, scale=2, codes=32),
        _blocks(Format("Q4_0", 4, zero=8), _q4, scale=2, codes=16),
        _blocks(Format("Q4_1", 4, offset="minimum"), _q4, scale=2, min=2, codes=16),
        _blocks(Format("Q5_0", 5, zero=16), _q5, scale=2, high=4, codes=16),
        _blocks(Format("Q5_1", 5, offset="minimum"), _q5, scale=2, min=2, high=4, codes=16),
        _blocks(
            _k("Q2_K", 2, 16, offset="minimum", sub_bits=4),
            _q2_k,
            factors=16,
            codes=64,
            scale=2,
            dmin=2,
        ),
        _blocks(
            _k("Q3_K", 3, 16, zero=4), _q3_k, high=32, codes=64, factors=8, high_factors=4, scale=2
        ),
        _blocks(_k("Q4_K", 4, 32, offset="minimum"), _q4_k, scale=2, dmin=2, factors=12, codes=128),
        _blocks(
            _k("Q5_K", 5, 32, offset="minimum"),
            _q5_k,
            scale=2,
            dmin=2,
            factors=12,
            high=32,
            codes=128,
        ),
        _blocks(_k("Q6_K", 6, 16, zero=32), _q6_k, codes=128, high=64, factors=16, scale=2),
        _blocks(Format("IQ4_NL", 4, table=_IQ4_LEVELS), _q4, scale=2, codes=16),
        _blocks(
            _k("IQ4_XS", 4, 32, table=_IQ4_LEVELS),
            _iq4_xs,
            scale=2,
            high_factors=2,
            factors=4,
            codes=128,
        ),
        _blocks(
            Format("MXFP4", 4, table=_E2M1_DOUBLED, scale_type="bfloat16"),
            _mxfp4,
            exponent=1,
            codes=16,
        ),
    )
}

# A matrix of each type is kept in this format. BF16 needs none, since no back end rounds it.
FORMATS: dict[str, Format] = {
    **{name: own.format for name, own in _BLOCK_TYPES.items()},
    "F16": plain_format("float16"),
    "F32": plain_format("float32"),
}
SUPPORTED_TYPES = (*FORMATS, "BF16")


def _decode(kind: _BlockType, data: Bytes) -> Arrays:
    blocks = data.reshape(-1).view(kind.layout)
    fields = {key: blocks[key].copy().view(np.uint8) for key in kind.layout.names or ()}
    arrays: Arrays = {}
    if "scale" in fields:
        arrays["scales"] = fields.pop("scale").view(np.float16)
    if "min" in fields:
        arrays["offsets"] = fields.pop("min").view(np.float16)
    if "dmin" in fields:  # K-quants subtract theirs. Flipping the sign bit is faster than negating.
        arrays["offsets"] = (fields.pop("dmin").view(np.uint16) ^ 0x8000).view(np.float16)
    arrays |= kind.decode(**fields)
    return {key: values.reshape(len(data), -1) for key, values in arrays.items()}


def unpack(type_name: str, data: Bytes) -> Quantized:
    """Unpacks one or more rows, given as [row][byte], of any type in FORMATS."""
    form, data = FORMATS[type_name], np.ascontiguousarray(data)
    if form.float_codes:
        return Quantized(form, data.view(form.float_codes))
    kind, whole = _BLOCK_TYPES[type_name], dict[str, Any]()
    step = max(1, _WEIGHTS_AT_ONCE // (data.shape[1] // kind.layout.itemsize * form.block))
    for first in range(0, len(data), step):
        for key, values in _decode(kind, data[first : first + step]).items():
            if key not in whole:
                whole[key] = np.empty((len(data), values.shape[1]), values.dtype)
            whole[key][first : first + step] = values
    return Quantized(form, **whole)
