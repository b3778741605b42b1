"""An image reaches the workers as tiles, each of which stands for a run of tokens."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from common.kv.blocks import BLOCK_TOKENS


class TileSpan(NamedTuple):
    """A tile's tokens, which go along each of its rows in turn."""

    start: int  # the position of the first
    rows: int
    columns: int
    bidirectional: bool = False  # each of them attends to all the others

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens


class Tiling(Protocol):
    """How a model makes tokens of pixels. A spec's Vision is one."""

    @property
    def bidirectional(self) -> bool: ...
    def grid(self, rgb_bytes: int, width: int) -> tuple[int, int]: ...


class Tile(NamedTuple):
    span: TileSpan
    pixels: bytes  # [channel][row][column]
    width: int  # in pixels; 0 if all of the model's tiles have one size
    digest: bytes

    @classmethod
    def of(cls, tiling: Tiling, start: int, pixels: bytes, width: int = 0) -> "Tile":
        span = TileSpan(start, *tiling.grid(len(pixels), width), tiling.bidirectional)
        # The same bytes in another shape are another picture.
        digest = hashlib.sha256(b"%d:" % width if width else b"")
        digest.update(pixels)
        return cls(span, pixels, width, digest.digest())

    @property
    def start(self) -> int:
        return self.span.start


def tile_cut_at(spans: Iterable[TileSpan], end: int) -> range:
    """The bidirectional tile that an `end` here would cut, or else an empty range at `end`.

    Its tokens' KV depends on all of it, so computing may begin inside it but never stop there.
    """
    cut = (own for own in spans if own.bidirectional and own.start < end < own.end)
    return next((range(own.start, own.end) for own in cut), range(end, end))


def tile_marks(tiles: Iterable[Tile]) -> dict[int, bytes]:
    """The `marks` for `extend_chain`: by block, the slot and digest of each tile starting there."""
    marks: dict[int, bytes] = {}
    for tile in tiles:
        block, slot = divmod(tile.start, BLOCK_TOKENS)
        marks[block] = marks.get(block, b"") + bytes([slot]) + tile.digest
    return marks
