"""Copies pieces between a worker's pages and a transport's memory."""

from collections.abc import Sequence

from common.engine.ops.interface import ChecksummingPages, Pages
from common.kv.pieces import PieceSet, sink_of, source_of


class PageCopies:
    """A source and a sink, given `table`, which has each block's page.

    Native pages convert, checksum and copy in one call. Others go through a buffer of bytes.
    """

    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._native = pages if isinstance(pages, ChecksummingPages) and pages.can_copy() else None

    def copy_out(
        self, table: Sequence[int], pieces: PieceSet, memory: memoryview, offsets: Sequence[int]
    ) -> bytes:
        if self._native:
            return self._native.copy_out(*_places(table, pieces), offsets, memory)

        def read(layers: list[int], blocks: list[int]) -> bytes:
            return self._pages.read(layers, [table[block] for block in blocks])

        return source_of(read)(pieces, memory, offsets)

    def copy_in(
        self,
        table: Sequence[int],
        pieces: PieceSet,
        memory: memoryview,
        offsets: Sequence[int],
        checksums: bytes,
    ) -> list[int]:
        if self._native:
            corrupt = self._native.copy_in(*_places(table, pieces), offsets, memory, checksums)
            return [pieces.blocks[nth] for nth in corrupt]

        def write(layers: list[int], blocks: list[int], data: bytes) -> None:
            self._pages.write(layers, [table[block] for block in blocks], data)

        return sink_of(write)(pieces, memory, offsets, checksums)


def _places(table: Sequence[int], pieces: PieceSet) -> tuple[int, int, list[int], Sequence[int]]:
    pages = [table[block] for block in pieces.blocks]
    return pieces.layers.start, len(pieces.layers), pages, pieces.seeds
