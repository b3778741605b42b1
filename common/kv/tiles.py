"""An image reaches the workers as square tiles, each of which stands for a run of tokens."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from common.kv.blocks import BLOCK_TOKENS


class Tile(NamedTuple):
    start: int  # the position of its first token
    pixels: bytes  # [channel][row][column]
    digest: bytes

    @classmethod
    def of(cls, start: int, pixels: bytes) -> "Tile":
        return cls(start, pixels, hashlib.sha256(pixels).digest())


def tile_marks(tiles: Iterable[Tile]) -> dict[int, bytes]:
    """The `marks` for `extend_chain`: by block, the slot and digest of each tile starting there."""
    marks: dict[int, bytes] = {}
    for tile in tiles:
        block, slot = divmod(tile.start, BLOCK_TOKENS)
        marks[block] = marks.get(block, b"") + bytes([slot]) + tile.digest
    return marks
