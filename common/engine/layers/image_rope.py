"""Ropes in which a token has a row and a column, where text has only a position."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from common.engine.core.chunk import ScheduledChunk
from common.engine.layers.rope import rope_rows
from common.engine.layers.workspace import Workspace
from common.model.spec import AnyAttentionSpec

Integers = NDArray[np.int_]


def coordinates(chunk: ScheduledChunk) -> Integers:
    """Each token's time, row and column. In text all three are the same.

    A tile takes up only as many positions as its longer side has tokens, so it moves every later
    token back. A block's hash covers the shapes of the tiles before it, and so covers this.
    """
    positions = np.arange(chunk.start, chunk.end)
    found = positions[:, None].repeat(3, 1)
    for tile in chunk.tiles:
        first, end = (max(0, own - chunk.start) for own in (tile.start, tile.end))
        if len(offsets := positions[first:end] - tile.start):
            found[first:end] -= offsets[:, None]
            found[first:end, 1:] += np.stack(divmod(offsets, tile.columns), 1)
        found[end:] -= tile.tokens - max(tile.rows, tile.columns)
    return found


def text_positions(chunks: Sequence[ScheduledChunk]) -> Integers:
    """Where each token stands for rope, if none of them is in a tile."""
    return np.concatenate([coordinates(chunk)[:, 0] for chunk in chunks])


class InterleavedRope:
    """Qwen's M-RoPE. The frequencies take turns to follow a token's time, row and column."""

    def __init__(self, spec: AnyAttentionSpec, sections: Sequence[int], space: Workspace) -> None:
        """`sections` has how many frequencies each coordinate gets. Time gets any left over."""
        assert spec.rope
        self._rope, self._rope_dim, self._space = spec.rope, spec.rope_dim, space
        turns = (divmod(frequency, 3) for frequency in range(spec.rope_dim // 2))
        self._axes = [axis if turn < sections[axis] else 0 for turn, axis in turns]
        self._angles = space.rows("angles", spec.rope_dim)

    def prepare(self, chunks: Sequence[ScheduledChunk]) -> None:
        """Sets a step's angles. Text gets the same bits here as from the table of positions."""
        self._space.row_angles = None
        if any(chunk.tiles for chunk in chunks):
            positions = np.concatenate(list(map(coordinates, chunks)))[:, self._axes]
            angles = rope_rows(self._rope, self._rope_dim, positions)
            self._space.ops.from_numpy(angles, self._angles)
            self._space.row_angles = self._angles


class AxialRope:
    """A vision encoder's. Half of a head follows a patch's row, and half follows its column."""

    def __init__(self, spec: AnyAttentionSpec, space: Workspace) -> None:
        assert spec.rope
        self._rope, self._half, self._ops = spec.rope, spec.head_dim // 2, space.ops
        self._angles = space.row_angles = space.rows("angles", spec.head_dim)

    def prepare(self, rows: Integers, columns: Integers) -> None:
        """They have each patch's place."""
        table = rope_rows(self._rope, self._half, np.arange(max(rows.max(), columns.max()) + 1))
        halves = np.hsplit(table, 2)  # the cosines, and the sines
        angles = np.hstack([half[places] for half in halves for places in (rows, columns)])
        self._ops.from_numpy(angles, self._angles)
