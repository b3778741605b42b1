"""A shard's pages in one cache group, addressed by the whole group's piece numbers."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from common.engine.ops.interface import Pages
from common.kv.layout import BlockLayout, StateLayout, TailLayout
from common.model.shards import Shard


class ShardPages:
    """`write` takes whole pieces and keeps this rank's heads. `read` gives only those heads."""

    def __init__(
        self, pages: Pages, layout: BlockLayout | TailLayout, pieces: range, shard: Shard
    ) -> None:
        self._pages, self._layout, self._shard, self.pieces = pages, layout, shard, pieces
        # Every rank of a stage has the whole of a recurrent state.
        self.is_split = shard.columns > 1 and not isinstance(layout, StateLayout)

    @cached_property
    def _byte_offsets(self) -> NDArray[np.intp]:
        """For each column, the offsets in a whole piece of the bytes that hold its heads."""
        sizes = list(self._layout.parts.values())
        starts = accumulate(sizes, initial=0)
        parts = (np.arange(at, at + size) for at, size in zip(starts, sizes, strict=False))
        return np.hstack([part.reshape(self._shard.columns, -1) for part in parts])

    def _local_layers(self, layers: list[int]) -> list[int]:
        return [layer - self.pieces.start for layer in layers]

    def read(self, layers: list[int], pages: list[int]) -> bytes:
        return self._pages.read(self._local_layers(layers), pages)

    def write(self, layers: list[int], pages: list[int], data: bytes) -> None:
        if self.is_split:
            pieces = np.frombuffer(data, np.uint8).reshape(-1, self._layout.piece_bytes)
            data = pieces.take(self._byte_offsets[self._shard.column], 1).tobytes()
        self._pages.write(self._local_layers(layers), pages, data)

    def join(self, columns: Sequence[NDArray[np.uint8]]) -> bytes:
        """Reassembles whole pieces from the heads that each column's `read` returned."""
        side_by_side = np.hstack(
            [part.reshape(-1, self._byte_offsets.shape[1]) for part in columns]
        )
        return side_by_side.take(np.argsort(self._byte_offsets.ravel()), 1).tobytes()
