"""Gets a job its tiles' features: from the store, or else from the encoder and into the store."""

import secrets
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from functools import partial

import numpy as np

import kvrelay
from common.engine.client import EngineClient, Job
from common.engine.images import ImageFeatures
from common.kv.blocks import BLOCK_TOKENS, features_hash
from common.kv.client import StoreClient, StoreError, hold_stored
from common.kv.layout import FeatureLayout
from common.kv.pieces import Grid, sink_of, source_of
from common.kv.tiles import Tile
from common.kv.transports.links import StoreLinks
from common.model.spec import Vision
from common.worker.loaders import Load
from kvrelay.v1 import store_pb2
from kvrelay.v1.store_pb2 import Handoff


def read_tiles(messages: Iterable[store_pb2.Tile], vision: Vision | None) -> tuple[Tile, ...]:
    tiles, free = tuple(Tile.of(tile.start, tile.pixels) for tile in messages), 0
    for tile in tiles:
        if not vision or len(tile.pixels) != 3 * vision.tile_size**2 or tile.start < free:
            raise kvrelay.InvalidRequestError("a tile does not fit this model", "tiles")
        free = tile.start + vision.tokens
    return tiles


class ImageLoader:
    def __init__(self, engine: EngineClient, images: ImageFeatures, stores: StoreLinks) -> None:
        self._engine, self._images, self._stores = engine, images, stores

    def preloaded(self, handoff: Handoff, tokens: int) -> tuple[range, ...]:
        return ()

    def begin(self, job: Job, handoff: Handoff, claims: AsyncExitStack) -> Load | None:
        return partial(self._load, job, handoff.store_address) if job.tiles else None

    async def _load(self, job: Job, address: str, page_generation: int, first_block: int) -> bool:
        """A tile that ends before `first_block` is skipped, since its KV is already there."""
        tokens, store = self._images.encoder.tokens, None
        reaching = (tile for tile in job.tiles if tile.start + tokens > first_block * BLOCK_TOKENS)
        tiles = list({t.digest: t for t in reaching if t.digest not in job.features}.values())
        if tiles and address:
            hashes = [features_hash(job.root, tile.digest) for tile in tiles]
            layout = FeatureLayout(4 * tokens * self._engine.decoder.spec.hidden_size)
            store = StoreClient(self._stores(address), secrets.token_hex(12), hashes, layout)
            with suppress(StoreError):
                await _pull(job, tiles, store, tokens)
        for index, tile in enumerate(tiles):
            if tile.digest not in job.features:
                await self._engine.run_between_steps(job, self._images.encode(job, tile))
                job.encoded_tiles += 1
                if store:
                    with suppress(StoreError):
                        await _push(job.features[tile.digest].tobytes(), index, store)
        return True


async def _pull(job: Job, tiles: list[Tile], store: StoreClient, tokens: int) -> None:
    def keep(found: list[bytes], layers: list[int], blocks: list[int], data: bytes) -> None:
        found.append(data)

    async with hold_stored(store.link.stub, store.request_key, store.hashes):
        for index, tile in enumerate(tiles):
            found: list[bytes] = []
            if not (
                await store.pull(range(index, index + 1), sink_of(partial(keep, found)))
            ).shortfall:
                job.features[tile.digest] = np.frombuffer(found[0], np.float32).reshape(tokens, -1)


async def _push(features: bytes, index: int, store: StoreClient) -> None:
    async with store.push(range(index, index + 1), source_of(lambda *_: features)) as send:
        if send:
            await send([Grid([index], range(1))])
