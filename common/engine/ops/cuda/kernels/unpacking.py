"""Reads packed weights, whose layout is in layout.py.

`weight` is the arrays of a matrix. An output is named by its panel and its lane in that panel. An
input is named by `first`, which is a multiple of `DEPTH`, and by `AT`, which is below `DEPTH`. The
compiler merges the loads of one chunk or word that several values of `AT` make.

Triton would unpack one byte at a time. On a card, PTX does four at once.
"""

import triton
import triton.language as tl

from common.engine.ops.cuda import layout
from common.engine.ops.cuda.kernels.arithmetic import INTERPRETED, narrow
from common.engine.ops.cuda.kernels.elementary import from_bits
from common.engine.ops.cuda.layout import Layout
from common.model.quantization import formats

GROUP, PANEL = tl.constexpr(formats.GROUP), tl.constexpr(layout.PANEL)
_EACH_BYTE = 0x01010101


@triton.constexpr_function
def _chunk_inputs(own: Layout, plane: int) -> int:
    return own.chunk_inputs(own.planes[plane])


@triton.constexpr_function
def _kind(own: Layout, factor: int) -> layout.Factor | None:
    return own.factors[factor]


@triton.constexpr_function
def _move(own: Layout, plane: int, at: int) -> tuple[int, int]:
    """The left shift, which may be negative, and the mask that take a plane's bits to a level."""
    width, below = own.planes[plane]
    place = below + own.shift
    return place - at // formats.GROUP * width % 8, (1 << width) - 1 << place


@triton.constexpr_function
def _levels_ptx(own: Layout, at: int) -> str:
    lines = ["mov.b32 levels, 0"]
    for plane in range(len(own.planes)):
        shift, mask = _move(own, plane, at)
        lines += [
            f"{'shl' if shift > 0 else 'shr'}.b32 bits, ${plane + 1}, {abs(shift)}",
            f"and.b32 bits, bits, {mask * _EACH_BYTE:#x}",
            "or.b32 levels, levels, bits",
        ]
    return f"{{ .reg .b32 bits, levels; {'; '.join(lines)}; mov.b32 $0, levels; }}"


@triton.constexpr_function
def _table_ptx(own: Layout, at: int) -> str:
    """`prmt` picks among eight bytes, so a code's low bits pick twice and its high bit once more.

    This looks up both groups of the chunk, and the assembler shares that work between them.
    """
    entries = bytes(level & 255 for level in own.table)
    words = [hex(int.from_bytes(entries[first : first + 4], "little")) for first in (0, 4, 8, 12)]
    lines = [
        "and.b32 low, $1, 0x77777777",
        "shr.b32 high, $1, 1; and.b32 high, high, 0x44444444; or.b32 high, high, 0x32103210",
    ]
    for half in ("front", "back"):
        lines += [
            f"prmt.b32 one, {words[0]}, {words[1]}, low",
            f"prmt.b32 other, {words[2]}, {words[3]}, low",
            f"prmt.b32 {half}, one, other, high",
            "shr.b32 low, low, 16; shr.b32 high, high, 16",
        ]
    lines.append(f"prmt.b32 $0, front, back, {0x7531 if at // formats.GROUP % 2 else 0x6420:#x}")
    return f"{{ .reg .b32 low, high, one, other, front, back; {'; '.join(lines)}; }}"


@triton.constexpr_function
def _fp8_ptx(half: int) -> str:
    """An E4M3's bits, moved into a bfloat16, stand for 2 ** -120 times its value."""
    return f"""{{ .reg .b32 code, size, gain, zero;
        shl.b32 code, $1, {0 if half else 8}; shr.b32 size, code, 4;
        and.b32 size, size, 0x07f007f0; and.b32 code, code, 0x80008000; or.b32 code, code, size;
        mov.b32 gain, 0x7b807b80; mov.b32 zero, 0x80008000;
        fma.rn.bf16x2 $0, code, gain, zero; }}"""


@triton.jit
def _piece(
    array: tl.tensor,
    outputs: tl.tuple,
    inputs: tl.tensor,
    first: tl.tensor,
    AT: tl.constexpr,
    INPUTS: tl.constexpr,
    SIZE: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """Each output's chunk or word, which has `SIZE` elements for `INPUTS` inputs."""
    panels, lanes = outputs
    places = array + (panels.to(tl.int64) * tl.cdiv(inputs, INPUTS) * PANEL + lanes) * SIZE
    if SIZE > 1:
        places = places[:, None] + tl.arange(0, SIZE)[None, :]
    places = places + first // INPUTS * (PANEL * SIZE) + AT // INPUTS * (PANEL * SIZE)
    if EVEN:
        return tl.load(places)
    else:
        return tl.load(places, first < inputs - AT // INPUTS * INPUTS, 0)


@triton.jit
def _moved(chunk: tl.tensor, MOVE: tl.constexpr) -> tl.tensor:
    return (chunk.to(tl.int32) << 8 + MOVE[0] >> 8) & MOVE[1]


@triton.jit
def levels(
    weight: tl.tuple,
    outputs: tl.tuple,
    inputs: tl.tensor,
    first: tl.tensor,
    AT: tl.constexpr,
    LAYOUT: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """A group's int8 levels, times `2 ** LAYOUT.shift`, as [output][input]."""
    low = _piece(weight[0], outputs, inputs, first, AT, _chunk_inputs(LAYOUT, 0), GROUP, EVEN)
    high = low
    if weight[1] is not None:
        high = _piece(weight[1], outputs, inputs, first, AT, _chunk_inputs(LAYOUT, 1), GROUP, EVEN)
    if LAYOUT.bits == 8:
        return low.to(tl.int8, bitcast=True)
    elif INTERPRETED:
        codes = _moved(low, _move(LAYOUT, 0, AT))
        if weight[1] is not None:
            codes |= _moved(high, _move(LAYOUT, 1, AT))
        found = codes
        for code, level in enumerate(LAYOUT.table):
            found = tl.where(codes == code, level, found)
        return found.to(tl.int8)
    else:
        PTX: tl.constexpr = _unpacking_ptx(LAYOUT, AT)
        return tl.inline_asm_elementwise(PTX, "=r,r,r", [low, high], tl.int8, True, 4)


@triton.constexpr_function
def _unpacking_ptx(own: Layout, at: int) -> str:
    ptx: str = (_table_ptx if own.table else _levels_ptx)(own, at)
    return ptx


@triton.jit
def fp8_half(
    weight: tl.tuple,
    outputs: tl.tuple,
    inputs: tl.tensor,
    first: tl.tensor,
    AT: tl.constexpr,
    LAYOUT: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """Half a span's codes, exactly, as bfloat16 [output][input]."""
    pairs = _piece(weight[0], outputs, inputs, first, AT, LAYOUT.span, LAYOUT.span // 2, EVEN)
    HALF: tl.constexpr = 2 * AT // LAYOUT.span % 2
    if INTERPRETED:
        code = pairs.to(tl.int32) >> 8 * HALF
        return narrow(from_bits((code & 0x80) << 24 | (code & 0x7F) << 20) * 2.0**120, tl.bfloat16)
    else:
        return tl.inline_asm_elementwise(_fp8_ptx(HALF), "=r,r", [pairs], tl.bfloat16, True, 2)


@triton.jit
def _factor(
    words: tl.tensor,
    outputs: tl.tuple,
    inputs: tl.tensor,
    first: tl.tensor,
    AT: tl.constexpr,
    FACTOR: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    word = _piece(words, outputs, inputs, first, AT, FACTOR.word_inputs, 1, EVEN)
    if FACTOR.word_inputs > DEPTH:
        word >>= first % FACTOR.word_inputs // FACTOR.covers * FACTOR.bits
    word >>= AT % FACTOR.word_inputs // FACTOR.covers * FACTOR.bits
    if FACTOR.dtype == "float32":
        return from_bits(word)
    elif FACTOR.dtype == "bfloat16":
        return from_bits(word << 16)
    elif FACTOR.dtype == "float16":
        return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif FACTOR.dtype == "int8":
        return (word << 24 >> 24).to(tl.float32)
    else:
        return (word & 15).to(tl.float32)


@triton.jit
def factors(
    weight: tl.tuple,
    outputs: tl.tuple,
    inputs: tl.tensor,
    first: tl.tensor,
    AT: tl.constexpr,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Columns of scales and offsets, such that a span's weights are `scale * level + offset`.

    The offsets mean nothing if the layout has none.
    """
    scale = _factor(weight[2], outputs, inputs, first, AT, _kind(LAYOUT, 0), DEPTH, EVEN)
    offset = scale
    if weight[3] is not None:
        offset = _factor(weight[3], outputs, inputs, first, AT, _kind(LAYOUT, 1), DEPTH, EVEN)
        if LAYOUT.offsets.dtype == "int8":
            offset = 0.0 - scale * offset
    if weight[4] is not None:
        scale *= _factor(weight[4], outputs, inputs, first, AT, _kind(LAYOUT, 2), DEPTH, EVEN)
    if weight[5] is not None:
        offset *= _factor(weight[5], outputs, inputs, first, AT, _kind(LAYOUT, 3), DEPTH, EVEN)
    return scale[:, None], offset[:, None]
