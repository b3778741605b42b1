"""Reads packed weights, whose layout is in layout.py.

`weight` is the arrays of a matrix, and `outputs` is the panels and lanes of some of its outputs.
A *step* is what they have for `DEPTH` inputs. `AT` counts inputs from the step's start.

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
_ARRAYS = tl.constexpr(6)  # two planes of codes, and then `Layout.factors`
_PART_BYTES = tl.constexpr(layout.PART_BYTES)
_EACH_BYTE = 0x01010101


@triton.constexpr_function
def _entry_in(own: Layout, array: int) -> layout.Plane | layout.Factor | None:
    return own.planes[array] if array < 2 else own.factors[array - 2]


@triton.constexpr_function
def _piece_inputs(own: Layout, array: int) -> int:
    """How many inputs a chunk or a word of this array covers."""
    entry = _entry_in(own, array)
    return int(own.chunk_inputs(entry) if array < 2 else entry.word_inputs)


@triton.constexpr_function
def _move(own: Layout, plane: int, at: int) -> tuple[int, int]:
    """The left shift, which may be negative, and the mask that take a plane's bits to a level."""
    width, place = own.planes[plane].bits, own.planes[plane].below + own.shift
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
def _unpacking_ptx(own: Layout, at: int) -> str:
    return str((_table_ptx if own.table else _levels_ptx)(own, at))


@triton.constexpr_function
def _fp8_ptx(half: int) -> str:
    """An E4M3's bits, moved into a bfloat16, stand for 2 ** -120 times its value."""
    return f"""{{ .reg .b32 code, size, gain, zero;
        shl.b32 code, $1, {0 if half else 8}; shr.b32 size, code, 4;
        and.b32 size, size, 0x07f007f0; and.b32 code, code, 0x80008000; or.b32 code, code, size;
        mov.b32 gain, 0x7b807b80; mov.b32 zero, 0x80008000;
        fma.rn.bf16x2 $0, code, gain, zero; }}"""


@triton.jit
def unstack(stack: tl.tensor) -> tl.tuple:
    """The matrices along the first axis. On a card this only renames registers.

    One load of a stack is better than several of matrices, since only 63 can be awaited in turn.
    """
    if stack.shape[0] == 1:
        return (tl.reshape(stack, (stack.shape[1], stack.shape[2])),)
    else:
        halves = tl.reshape(stack, (2, stack.shape[0] // 2, stack.shape[1], stack.shape[2]))
        front, back = tl.split(tl.permute(halves, (1, 2, 3, 0)))
        return unstack(front) + unstack(back)


@triton.jit
def _read_array(
    weight: tl.tuple,
    outputs: tl.tuple,
    inputs: tl.tensor,
    first: tl.tensor,
    ARRAY: tl.constexpr,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tuple:
    INPUTS: tl.constexpr = _piece_inputs(LAYOUT, ARRAY)
    # A chunk is read in its parts, and a word is its own one part.
    SIZE: tl.constexpr = 1 if ARRAY >= 2 else _PART_BYTES // 2 if LAYOUT.is_fp8 else _PART_BYTES
    PARTS: tl.constexpr = (
        1 if ARRAY >= 2 else (LAYOUT.span if LAYOUT.is_fp8 else GROUP) // _PART_BYTES
    )
    PIECES: tl.constexpr = (DEPTH + INPUTS - 1) // INPUTS
    count, done = tl.cdiv(inputs, INPUTS) * PARTS, first // INPUTS * PARTS
    parts = tl.arange(0, PIECES * PARTS)[:, None, None]
    starts = (outputs[0].to(tl.int64) * count * PANEL + outputs[1])[:, None] * SIZE
    places = weight[ARRAY] + (starts + tl.arange(0, SIZE)[None, :])[None, :, :]
    places = places + parts * (PANEL * SIZE) + done * (PANEL * SIZE)
    stack = tl.load(places) if EVEN else tl.load(places, parts < count - done, 0)
    if PARTS > 1:
        stack = tl.permute(tl.reshape(stack, (PIECES, PARTS, starts.shape[0], SIZE)), (0, 2, 1, 3))
        stack = tl.reshape(stack, (PIECES, starts.shape[0], PARTS * SIZE))
    if INPUTS > DEPTH:  # earlier steps have had the lowest bits
        ENTRY: tl.constexpr = _entry_in(LAYOUT, ARRAY)
        shift = first % INPUTS // ENTRY.covers * ENTRY.bits
        if INTERPRETED or ARRAY >= 2:
            stack = (stack >> shift).to(stack.dtype)
        else:
            stack = tl.inline_asm_elementwise(
                "shr.b32 $0, $1, $2;", "=r,r,r,r,r,r", [stack, shift], tl.uint8, True, 4
            )
    return unstack(stack)


@triton.jit
def read_step(
    weight: tl.tuple,
    outputs: tl.tuple,
    inputs: tl.tensor,
    first: tl.tensor,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tuple:
    """Each array's chunks or words from input `first` on, as [output][element].

    `first` is a multiple of `DEPTH`. It may be a column, with a value for each output.
    """
    step: tl.tuple = ()
    for array in tl.static_range(_ARRAYS):
        if weight[array] is None:
            step += ((),)
        else:
            step += (_read_array(weight, outputs, inputs, first, array, LAYOUT, DEPTH, EVEN),)
    return step


@triton.jit
def _moved(chunk: tl.tensor, MOVE: tl.constexpr) -> tl.tensor:
    return (chunk.to(tl.int32) << 8 + MOVE[0] >> 8) & MOVE[1]


@triton.jit
def levels(step: tl.tuple, AT: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """A group's int8 levels, times `2 ** LAYOUT.shift`, as [output][input]."""
    LAST: tl.constexpr = 1 if len(step[1]) > 0 else 0
    low, high = (
        step[0][AT // _piece_inputs(LAYOUT, 0)],
        step[LAST][AT // _piece_inputs(LAYOUT, LAST)],
    )
    if LAYOUT.bits == 8:
        return low.to(tl.int8, bitcast=True)
    elif INTERPRETED:
        codes = _moved(low, _move(LAYOUT, 0, AT)) | _moved(high, _move(LAYOUT, LAST, AT))
        found = codes
        for code, level in enumerate(LAYOUT.table):
            found = tl.where(codes == code, level, found)
        return found.to(tl.int8)
    else:
        PTX: tl.constexpr = _unpacking_ptx(LAYOUT, AT)
        return tl.inline_asm_elementwise(PTX, "=r,r,r", [low, high], tl.int8, True, 4)


@triton.jit
def fp8_half(step: tl.tuple, AT: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """Half a span's codes, exactly, as bfloat16 [output][input]."""
    HALF: tl.constexpr = 2 * AT // LAYOUT.span % 2
    pairs = step[0][AT // LAYOUT.span]
    if INTERPRETED:
        code = pairs.to(tl.int32) >> 8 * HALF
        return narrow(from_bits((code & 0x80) << 24 | (code & 0x7F) << 20) * 2.0**120, tl.bfloat16)
    else:
        return tl.inline_asm_elementwise(_fp8_ptx(HALF), "=r,r", [pairs], tl.bfloat16, True, 2)


@triton.jit
def _factor(
    step: tl.tuple, AT: tl.constexpr, SPANS: tl.constexpr, ARRAY: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    FACTOR: tl.constexpr = _entry_in(LAYOUT, ARRAY)
    INPUTS: tl.constexpr = FACTOR.word_inputs
    at = AT + tl.arange(0, SPANS)[None, :] * LAYOUT.span if SPANS > 1 else AT
    word = step[ARRAY][AT // INPUTS]
    for later in tl.static_range(AT // INPUTS + 1, (AT + (SPANS - 1) * LAYOUT.span) // INPUTS + 1):
        word = tl.where(at // INPUTS == later, step[ARRAY][later], word)
    word >>= at % INPUTS // FACTOR.covers * FACTOR.bits
    if FACTOR.dtype == "float32":
        return word.to(tl.float32, bitcast=True)
    elif FACTOR.dtype == "bfloat16":
        return from_bits(word << 16)
    elif FACTOR.dtype == "float16":
        return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif FACTOR.dtype == "int8":
        return (word << 24 >> 24).to(tl.float32)
    else:
        return (word & 15).to(tl.float32)


@triton.jit
def scales(
    step: tl.tuple, AT: tl.constexpr, LAYOUT: tl.constexpr, SPANS: tl.constexpr = 1
) -> tl.tensor:
    """[output][span], such that a span's weights are `scale * level + offset`."""
    scale = _factor(step, AT, SPANS, 2, LAYOUT)
    if len(step[4]) > 0:
        scale *= _factor(step, AT, SPANS, 4, LAYOUT)
    return scale


@triton.jit
def offsets(
    step: tl.tuple, AT: tl.constexpr, LAYOUT: tl.constexpr, SPANS: tl.constexpr = 1
) -> tl.tensor:
    offset = _factor(step, AT, SPANS, 3, LAYOUT)
    if LAYOUT.offsets.dtype == "int8":
        offset = 0.0 - _factor(step, AT, SPANS, 2, LAYOUT) * offset
    if len(step[5]) > 0:
        offset *= _factor(step, AT, SPANS, 5, LAYOUT)
    return offset
