"""The shapes of the matmul's tiles. They differ in speed, and in no bit of any result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from common.engine.ops.cuda.device import Device

_ALIGNMENT = 16


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int  # how many loads are pipelined, if shared memory has room for so many

    def constants(self, inputs: int, device: Device) -> dict[str, Any]:
        # Triton loads unaligned rows one value to a register, so those get a shallow tile.
        depth = self.depth if inputs % _ALIGNMENT == 0 else _ALIGNMENT
        if depth > 128 and 6 * depth * (self.rows + self.columns) > device.shared_bytes:
            depth //= 2  # so that three stages fit
        stage_bytes = 2 * depth * (self.rows + self.columns)
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "DEPTH": depth,
            "EVEN": inputs % depth == 0,
            "num_warps": self.warps,
            "num_stages": min(self.stages, device.shared_bytes // stage_bytes),
        }

    def programs(self, rows: int, outputs: int) -> int:
        return -(-rows // self.rows) * -(-outputs // self.columns)


# From the largest to the smallest.
TILES = (
    Tile(128, 256, 64, 8, 4),
    Tile(64, 128, 128, 4, 4),
    Tile(64, 64, 128, 4, 6),
    Tile(32, 64, 256, 4, 4),
    Tile(16, 64, 256, 4, 5),
)
# The tile for every product on a card where the self-test finds that tile shapes change the bits.
SAFE_TILE = Tile(64, 64, 128, 4, 6)


def choose_tile(tiles: Sequence[Tile], rows: int, outputs: int, device: Device) -> Tile:
    """The largest tile that the rows mostly fill, and that keeps most multiprocessors busy."""
    fitting = [tile for tile in tiles if tile.rows < 2 * rows] or tiles[-1:]
    wanted = 0.7 * device.processors
    return next((tile for tile in fitting if tile.programs(rows, outputs) >= wanted), fitting[-1])
