"""A shard's pages, addressed by the model's own layer numbers."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from common.engine.ops.interface import Pages
from common.kv.layout import BlockLayout
from common.model.shards import Shard


class ShardPages:
    """`write` takes whole pieces and keeps this rank's heads. `read` gives only those heads."""

    def __init__(self, pages: Pages, layout: BlockLayout, shard: Shard) -> None:
        self._pages, self._shard, self._piece_bytes = pages, shard, layout.piece_bytes
        sizes = list(layout.parts.values())
        # For each column, the offsets in a whole piece of the bytes that hold its heads.
        starts = accumulate(sizes, initial=0)
        parts = (np.arange(at, at + size) for at, size in zip(starts, sizes, strict=False))
        self._byte_offsets = np.hstack([part.reshape(shard.columns, -1) for part in parts])

    def _local_layers(self, layers: list[int]) -> list[int]:
        return [layer - self._shard.layers.start for layer in layers]

    def read(self, layers: list[int], pages: list[int]) -> bytes:
        return self._pages.read(self._local_layers(layers), pages)

    def write(self, layers: list[int], pages: list[int], data: bytes) -> None:
        if self._shard.columns > 1:
            pieces = np.frombuffer(data, np.uint8).reshape(-1, self._piece_bytes)
            data = pieces.take(self._byte_offsets[self._shard.column], 1).tobytes()
        self._pages.write(self._local_layers(layers), pages, data)

    def join(self, columns: Sequence[NDArray[np.uint8]]) -> bytes:
        """Reassembles whole pieces from the heads that each column's `read` returned."""
        side_by_side = np.hstack(
            [part.reshape(-1, self._byte_offsets.shape[1]) for part in columns]
        )
        return side_by_side.take(np.argsort(self._byte_offsets.ravel()), 1).tobytes()
