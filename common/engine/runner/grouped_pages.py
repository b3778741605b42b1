"""The pages of several cache groups, read and written as one block."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from common.engine.ops.interface import Pages
from common.kv.layout import BlockLayout

_Share = tuple[Pages, NDArray[np.intp], list[int], list[int]]


class GroupedPages:
    def __init__(self, layout: BlockLayout, groups: Sequence[Pages]) -> None:
        """`groups` has the pages of each of the layout's groups, in order."""
        self._piece_bytes = layout.piece_bytes
        self._groups = list(zip(groups, (pieces for _, pieces in layout.groups), strict=True))

    def read(self, layers: list[int], pages: list[int]) -> bytes:
        pieces = np.empty((len(layers), self._piece_bytes), np.uint8)
        for group, places, group_layers, group_pages in self._by_group(layers, pages):
            pieces[places] = self._as_pieces(group.read(group_layers, group_pages))
        return pieces.tobytes()

    def write(self, layers: list[int], pages: list[int], data: bytes) -> None:
        pieces = self._as_pieces(data)
        for group, places, group_layers, group_pages in self._by_group(layers, pages):
            group.write(group_layers, group_pages, pieces[places].tobytes())

    def _as_pieces(self, data: bytes) -> NDArray[np.uint8]:
        return np.frombuffer(data, np.uint8).reshape(-1, self._piece_bytes)

    def _by_group(self, layers: list[int], pages: list[int]) -> Iterator[_Share]:
        """Each group, where its pieces stand in the lists, and their layers and pages within it."""
        all_layers, all_pages = np.array([layers, pages], np.intp)
        for group, pieces in self._groups:
            places = np.flatnonzero((pieces.start <= all_layers) & (all_layers < pieces.stop))
            own_layers = all_layers[places] - pieces.start
            yield group, places, own_layers.tolist(), all_pages[places].tolist()
