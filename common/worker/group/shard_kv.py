"""One rank's part in a transfer: it moves its layers directly between its pages and the store."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from typing import Any

from common.engine.sharding.decoder import ShardDecoder
from common.engine.sharding.microbatches import Microbatches
from common.engine.sharding.pages import ShardPages
from common.kv.blocks import BLOCK_TOKENS, blocks_covering
from common.kv.client import Pulled, StoreClient, StoreError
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
        # For each cache group and page, the id of the one pull that may write to it.
        self._pulling: dict[tuple[int, int], int] = {}
        self._pulling_lock = threading.Lock()  # a pull's thread holds it from check to write
        # A single thread, so that every rank does its gathers in the same order.
        self._gatherer = ThreadPoolExecutor(1, "gather")

    def revoke_pulls_for(self, microbatches: Microbatches) -> None:
        """Stops any pull from writing its late frames to the pages that this step writes."""
        chunks = (chunk for microbatch in microbatches for chunk in microbatch)
        for chunk in chunks if self._pulling else ():
            blocks = slice(chunk.start // BLOCK_TOKENS, blocks_covering(chunk.end))
            tails = (chunk.window_pages or [])[blocks], [page for _, page in chunk.states]
            with self._pulling_lock:
                for group, pages in enumerate([chunk.pages[blocks], *filter(None, tails)]):
                    for page in pages:
                        self._pulling.pop((group, page), None)

    def _client(self, transfer: Transfer) -> StoreClient:
        hashes = [b""] * transfer.first_block + list(transfer.block_hashes)
        store, layout = (
            self._stores(transfer.store_address),
            self._decoder.groups[transfer.group].layout,
        )
        return StoreClient(store, transfer.key, hashes, layout)

    def pull(self, transfer: Transfer, write: WritePieces | None = None) -> Outcome:
        """Pulls this rank's layers.

        Rank 0 passes `write`, because its engine has its own guard against late frames.
        """
        pages, first, group = list(transfer.pages), transfer.first_block, transfer.group
        memory, places = self._decoder.shard_pages[group], [(group, page) for page in pages]
        with self._pulling_lock:
            self._pulling.update(dict.fromkeys(places, transfer.id))

        def write_if_owner(layers: list[int], blocks: list[int], data: bytes) -> None:
            wanted = [pages[block - first] for block in blocks]
            with self._pulling_lock:
                owned = [self._pulling.get((group, page)) == transfer.id for page in wanted]
                if not all(owned):
                    data = b"".join(compress(split_pieces(data, len(layers)), owned))
                    layers, wanted = list(compress(layers, owned)), list(compress(wanted, owned))
                memory.write(layers, wanted, data)

        async def finish() -> Transferred:
            blocks, sink = range(first, first + len(pages)), sink_of(write or write_if_owner)
            pulled = Pulled(blocks.stop)
            if memory.pieces:  # a stage may have no layer in this group
                pulled = await self._client(transfer).pull(blocks, sink, memory.pieces)
            for place in places:
                if self._pulling.get(place) == transfer.id:
                    del self._pulling[place]
            return Transferred(id=transfer.id, end_block=pulled.end, problem=pulled.shortfall)

        return finish()

    def push(self, transfer: Transfer) -> Outcome:
        decoder, layers, blocks = self._decoder, list(transfer.layers), list(transfer.blocks)
        pages = [transfer.pages[block - transfer.first_block] for block in blocks]
        memory, gathering = decoder.shard_pages[transfer.group], None
        local = memory.read(layers, pages) if memory.is_split or not decoder.shard.column else b""
        if memory.is_split:
            gathering = self._gatherer.submit(self._gather, memory, local)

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

    def _gather(self, memory: ShardPages, local: bytes) -> bytes:
        columns = self._decoder.links.gather_pieces(local)
        return memory.join(columns) if columns else b""


def _reader_of(layers: list[int], blocks: list[int], data: bytes) -> ReadPieces:
    pieces = dict(
        zip(zip(layers, blocks, strict=True), split_pieces(data, len(layers)), strict=True)
    )
    return lambda *wanted: b"".join([pieces[piece] for piece in zip(*wanted, strict=True)])
