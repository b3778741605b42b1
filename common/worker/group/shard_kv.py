"""One rank's part in a transfer: it moves its layers directly between its pages and the store."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from typing import Any

from common.engine.sharding.decoder import ShardDecoder
from common.engine.sharding.microbatches import Microbatches
from common.kv.blocks import BLOCK_TOKENS, blocks_covering
from common.kv.client import StoreClient, StoreError
from common.kv.frames import grids_in
from common.kv.pieces import ReadPieces, WritePieces, sink_of, source_of, split_pieces
from common.kv.transports.links import StoreLinks
from kvrelay.v1.group_pb2 import Transfer, Transferred

Outcome = Coroutine[Any, Any, Transferred]


class ShardKv:
    """Pulls and pushes one rank's KV.

    The methods are called on the event loop, in the order in which rank 0 gave out the pages.
    `pull` and `push` do whatever depends on that order before they return, and leave the rest to
    the coroutine that they return.
    """

    def __init__(self, decoder: ShardDecoder, stores: StoreLinks) -> None:
        self._decoder, self._stores = decoder, stores
        # For each page, the id of the one pull that may write to it.
        self._pulling: dict[int, int] = {}
        self._pulling_lock = threading.Lock()  # a pull's thread holds it from check to write
        # A single thread, so that every rank does its gathers in the same order.
        self._gatherer = ThreadPoolExecutor(1, "gather")

    def revoke_pulls_for(self, microbatches: Microbatches) -> None:
        """Stops any pull from writing its late frames to the pages that this step writes."""
        for chunk in (
            (chunk for microbatch in microbatches for chunk in microbatch) if self._pulling else ()
        ):
            first, end = (
                chunk.start // BLOCK_TOKENS,
                blocks_covering(chunk.start + len(chunk.tokens)),
            )
            with self._pulling_lock:
                for page in chunk.pages[first:end]:
                    self._pulling.pop(page, None)

    def _client(self, transfer: Transfer) -> StoreClient:
        hashes = [b""] * transfer.first_block + list(transfer.block_hashes)
        store = self._stores(transfer.store_address)
        return StoreClient(store, transfer.key, hashes, self._decoder.layout)

    def pull(self, transfer: Transfer, write: WritePieces | None = None) -> Outcome:
        """Pulls this rank's layers.

        Rank 0 passes `write`, because its engine has its own guard against late frames.
        """
        pages, first = list(transfer.pages), transfer.first_block
        with self._pulling_lock:
            self._pulling.update(dict.fromkeys(pages, transfer.id))

        def write_if_owner(layers: list[int], blocks: list[int], data: bytes) -> None:
            wanted = [pages[block - first] for block in blocks]
            with self._pulling_lock:
                owned = [self._pulling.get(page) == transfer.id for page in wanted]
                if not all(owned):
                    data = b"".join(compress(split_pieces(data, len(layers)), owned))
                    layers, wanted = list(compress(layers, owned)), list(compress(wanted, owned))
                self._decoder.pages.write(layers, wanted, data)

        async def finish() -> Transferred:
            blocks, layers = range(first, first + len(pages)), self._decoder.shard.layers
            sink = sink_of(write or write_if_owner)
            pulled = await self._client(transfer).pull(blocks, sink, layers)
            for page in pages:
                if self._pulling.get(page) == transfer.id:
                    del self._pulling[page]
            return Transferred(id=transfer.id, end_block=pulled.end, problem=pulled.shortfall)

        return finish()

    def push(self, transfer: Transfer) -> Outcome:
        decoder, layers, blocks = self._decoder, list(transfer.layers), list(transfer.blocks)
        pages = [transfer.pages[block - transfer.first_block] for block in blocks]
        local, gathering = decoder.pages.read(layers, pages), None
        if decoder.shard.columns > 1:
            gathering = self._gatherer.submit(self._gather, local)

        async def finish() -> Transferred:
            # The gather is shielded, since the other ranks would hang if one rank skipped it.
            data = await asyncio.shield(asyncio.wrap_future(gathering)) if gathering else local
            try:
                if data:
                    source = source_of(_reader_of(layers, blocks, data))
                    await self._client(transfer).add_to_push(grids_in(layers, blocks), source)
            except StoreError as error:
                return Transferred(id=transfer.id, problem=error.cause)
            return Transferred(id=transfer.id)

        return finish()

    def _gather(self, local: bytes) -> bytes:
        columns = self._decoder.links.gather_pieces(local)
        return self._decoder.pages.join(columns) if columns else b""


def _reader_of(layers: list[int], blocks: list[int], data: bytes) -> ReadPieces:
    pieces = dict(
        zip(zip(layers, blocks, strict=True), split_pieces(data, len(layers)), strict=True)
    )
    return lambda *wanted: b"".join([pieces[piece] for piece in zip(*wanted, strict=True)])
