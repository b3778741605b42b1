"""How quantised weights lie on a GPU. This imports neither torch nor Triton.

Outputs are in panels of 16, and every array is [panel][part or word][output in the panel].

Integer codes are cut into planes of 8, 4, 2 and 1 bits. A plane's *chunk* is 32 bytes. Its byte k
has input k of as many consecutive groups as fit, the first in its lowest bits. So a shift and a
mask turn a chunk into a group's operand, with no byte changing its place. FP8's chunk is one span,
in which the first half's inputs alternate with the second half's. A chunk lies in *parts* of 16
bytes, which tensor cores can read from shared memory with no conflict between its banks.

Each kind of factor, such as the scales, is an array of 32-bit words that hold consecutive entries.
"""

import math
from dataclasses import dataclass

from common.model.quantization.formats import GROUP, Format

PANEL = 16
PART_BYTES = 16
STRIP = 256  # inputs. No factor covers more, and no step of a kernel takes more.
_FP8_SPAN = 128
_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8, "uint4": 4}


def is_packed(format: Format | None) -> bool:
    """Formats without scales are plain floats, which are rounded to bfloat16."""
    return format is not None and format.scale_type is not None


@dataclass(frozen=True)
class Factor:
    dtype: str
    covers: int  # how many inputs share an entry

    @property
    def bits(self) -> int:
        return _BITS[self.dtype]

    @property
    def word_inputs(self) -> int:
        return 32 // self.bits * self.covers


@dataclass(frozen=True)
class Plane:
    bits: int
    below: int  # how many of a code's bits are in earlier planes
    covers = GROUP


@dataclass(frozen=True)
class Layout:
    """What the kernels need to know of a format. They are compiled once for each."""

    bits: int
    span: int
    is_fp8: bool
    is_by_row: bool  # one scale covers a whole row
    # Signed levels are unpacked into a byte's highest bits, so they come out 2 ** shift too large.
    shift: int
    table: tuple[int, ...]
    scales: Factor
    offsets: Factor | None  # minimums, or int8 zero points
    sub_scales: Factor | None
    sub_offsets: Factor | None

    @staticmethod
    def of(format: Format) -> "Layout":
        is_fp8 = format.float_codes == "float8_e4m3fn"
        is_integer = not format.float_codes and format.zero in (0, 1 << format.bits - 1)
        if not format.scale_type or not (is_fp8 or is_integer):
            raise ValueError(f"there is no kernel for {format.name}")
        scales = Factor(format.scale_type, math.gcd(format.block, STRIP))
        offsets = {"minimum": scales, "zero point": Factor("int8", scales.covers), None: None}
        subs = Factor("int8" if format.sub_bits == 8 else "uint4", format.sub_block)
        return Layout(
            format.bits,
            math.gcd(format.block, _FP8_SPAN) if is_fp8 else format.sub_block or GROUP,
            is_fp8,
            is_fp8 and not format.block,
            8 - format.bits if format.zero else 0,
            format.table,
            scales,
            offsets[format.offset],
            subs if format.sub_block else None,
            subs if format.sub_block and format.offset else None,
        )

    @property
    def factors(self) -> tuple[Factor | None, ...]:
        return self.scales, self.offsets, self.sub_scales, self.sub_offsets

    @property
    def planes(self) -> list[Plane]:
        widths = [width for width in (8, 4, 2, 1) if self.bits & width]
        return [Plane(width, sum(widths[:at])) for at, width in enumerate(widths)]

    def chunk_inputs(self, plane: Plane) -> int:
        return self.span if self.is_fp8 else 8 // plane.bits * GROUP

    def bytes(self, outputs: int, inputs: int) -> int:
        chunks = ((self.chunk_inputs(own), own.bits) for own in self.planes)
        codes = sum(math.ceil(inputs / size) * size * width // 8 for size, width in chunks)
        words = sum(math.ceil(inputs / own.word_inputs) for own in self.factors if own)
        return math.ceil(outputs / PANEL) * PANEL * (codes + 4 * words)
