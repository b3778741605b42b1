"""The tiles of quantised products. They differ in speed, and in no bit of any result."""

from collections.abc import Sequence
from typing import Any

from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.layout import Layout
from common.engine.ops.cuda.tiles import Tile
from common.model.quantization.formats import GROUP

# Given a limit, the assembler uses more registers, spills less and orders the FMAs better. Tiles of
# one row get fewer, so that seven programs fit on a multiprocessor.
_REGISTERS, _ROW_REGISTERS = 255, 144
_WARPS_TO_KEEP_BUSY = 3.8  # on each multiprocessor

# From the largest to the smallest.
INTEGER_TILES = (
    Tile(64, 64, 64, 2, 3),
    Tile(32, 64, 128, 2, 3),
    Tile(32, 32, 256, 2, 3),
    Tile(16, 32, 256, 2, 3),
    Tile(8, 32, 256, 2, 3),
    Tile(1, 32, 512, 2, 3),
    Tile(1, 16, 512, 2, 4),
)
FP8_TILES = (
    Tile(128, 64, 128, 4, 3),
    Tile(64, 64, 128, 4, 5),
    Tile(16, 32, 256, 4, 4),
)


def tiles_for(layout: Layout, device: Device) -> Sequence[Tile]:
    """Two planes, short spans, and FP8 before Hopper leave no registers for the largest tile."""
    if layout.is_fp8:
        return FP8_TILES[not device.has_tma :]
    return INTEGER_TILES[len(layout.planes) > 1 or layout.span < GROUP :]


def choose_tile(
    layout: Layout, float_tiles: Sequence[Tile], rows: int, outputs: int, device: Device
) -> Tile:
    """The largest tile that the rows mostly fill, and that has enough warps to keep the card busy.

    Where the self-test has left bfloat16 products one tile, FP8's keep to one as well.
    """
    if layout.is_fp8 and len(float_tiles) == 1:
        return FP8_TILES[1]
    tiles, least = tiles_for(layout, device), min(rows, 64 if layout.is_fp8 else 16)
    *larger, smallest = (own for own in tiles if own.rows >= least)
    wanted = _WARPS_TO_KEEP_BUSY * device.processors
    busy = (own for own in larger if own.programs(rows, outputs) * own.warps >= wanted)
    return next((own for own in busy if own.rows < 2 * rows), smallest)


def constants(tile: Tile, layout: Layout, inputs: int, device: Device) -> dict[str, Any]:
    # Short spans are twice as many, and a large tile has no registers for all their factors.
    depth = tile.depth // 2 if layout.span < GROUP and tile.rows >= 32 else tile.depth
    row_bytes = 2 * depth if layout.is_fp8 else depth // layout.span * (GROUP + 8)
    stage_bytes = tile.rows * row_bytes + layout.bytes(tile.columns, depth)
    return {
        "LAYOUT": layout,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "DEPTH": depth,
        "EVEN": inputs % depth == 0,
        "STAGES": min(tile.stages, device.shared_bytes // stage_bytes),
        "num_warps": tile.warps,
        "maxnreg": None if layout.is_fp8 else _ROW_REGISTERS if tile.rows == 1 else _REGISTERS,
    }
