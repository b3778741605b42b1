"""Gets a job its tiles' features: from the store, or else from the encoder and into the store."""

import math
import secrets
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from functools import partial

import numpy as np

import kvrelay
from common.engine.client import EngineClient, Job
from common.engine.images import ImageFeatures
from common.engine.ops.interface import Floats
from common.kv.blocks import BLOCK_TOKENS, features_hash
from common.kv.client import StoreClient, StoreError, hold_stored
from common.kv.layout import FeatureLayout
from common.kv.pieces import Grid, sink_of, source_of
from common.kv.tiles import Tile, tile_cut_at
from common.kv.transports.links import StoreLink, StoreLinks
from common.model.spec import Vision
from common.worker.loaders import Load
from kvrelay.v1 import store_pb2
from kvrelay.v1.store_pb2 import Handoff

# A tile of any size is stored in blocks of this many tokens, since a store sets memory aside for
# each size of block that it has.
_STORED_TOKENS = 64


def read_tiles(messages: Iterable[store_pb2.Tile], vision: Vision | None) -> tuple[Tile, ...]:
    tiles: list[Tile] = []
    for message in messages:
        try:
            if not vision or message.start < (tiles[-1].span.end if tiles else 0):
                raise ValueError("a tile does not fit this model")
            tiles.append(Tile.of(vision, message.start, message.pixels, message.width))
        except ValueError as error:
            raise kvrelay.InvalidRequestError(str(error), "tiles") from None
    return tuple(tiles)


class ImageLoader:
    def __init__(self, engine: EngineClient, images: ImageFeatures, stores: StoreLinks) -> None:
        self._engine, self._images, self._stores = engine, images, stores
        vision = engine.decoder.spec.vision
        assert vision
        tokens = vision.tokens if vision.tile_size else _STORED_TOKENS
        self._block_shape = tokens, engine.decoder.spec.hidden_size

    def preloaded(self, handoff: Handoff, tokens: int) -> tuple[range, ...]:
        return ()

    def begin(self, job: Job, handoff: Handoff, claims: AsyncExitStack) -> Load | None:
        if tile_cut_at(job.tile_spans, len(job.tokens)):
            raise kvrelay.InvalidRequestError("the tokens end inside an image", "tiles")
        return partial(self._load, job, handoff.store_address) if job.tiles else None

    async def _load(self, job: Job, address: str, page_generation: int, first_block: int) -> bool:
        """A tile that ends before `first_block` is skipped, since its KV is already there."""
        reaching = (tile for tile in job.tiles if tile.span.end > first_block * BLOCK_TOKENS)
        tiles = list({t.digest: t for t in reaching if t.digest not in job.features}.values())
        stored = None
        if tiles and address:
            stored = _StoredFeatures(self._stores(address), job.root, tiles, self._block_shape)
            with suppress(StoreError):
                await stored.pull(job.features)
        for tile in tiles:
            if tile.digest not in job.features:
                await self._engine.run_between_steps(job, self._images.encode(job, tile))
                job.encoded_tiles += 1
                if stored:
                    with suppress(StoreError):
                        await stored.push(tile, job.features[tile.digest])
        return True


class _StoredFeatures:
    """Some tiles' features in a store. A tile's last block is padded with zeros."""

    def __init__(
        self, link: StoreLink, root: bytes, tiles: list[Tile], block_shape: tuple[int, int]
    ) -> None:
        self._tiles, self._block_shape, hashes = tiles, block_shape, list[bytes]()
        self._blocks: dict[bytes, range] = {}  # by the tile's digest
        for tile in tiles:
            count = math.ceil(tile.span.tokens / block_shape[0])
            self._blocks[tile.digest] = range(len(hashes), len(hashes) + count)
            suffixes = (b"%d" % part if part else b"" for part in range(count))
            hashes += (features_hash(root, tile.digest + suffix) for suffix in suffixes)
        layout = FeatureLayout(4 * math.prod(block_shape))
        self._store = StoreClient(link, secrets.token_hex(12), hashes, layout)

    async def pull(self, features: dict[bytes, Floats]) -> None:
        """Adds to `features` those of each tile that the store has whole."""
        store, found = self._store, dict[int, Floats]()

        def keep(layers: list[int], blocks: list[int], data: bytes) -> None:
            parts = np.frombuffer(data, np.float32).reshape(-1, *self._block_shape)
            found.update(zip(blocks, parts, strict=True))

        async with hold_stored(store.link.stub, store.request_key, store.hashes):
            for tile in self._tiles:
                blocks = self._blocks[tile.digest]
                if not (await store.pull(blocks, sink_of(keep))).shortfall:
                    rows = np.concatenate([found.pop(block) for block in blocks])
                    features[tile.digest] = rows[: tile.span.tokens]

    async def push(self, tile: Tile, features: Floats) -> None:
        own = self._blocks[tile.digest]
        padded = np.pad(features, ((0, -len(features) % self._block_shape[0]), (0, 0)))
        by_block = padded.reshape(len(own), -1)

        def read(layers: list[int], blocks: list[int]) -> bytes:
            return by_block[[block - own.start for block in blocks]].tobytes()

        async with self._store.push(own, source_of(read)) as send:
            if send:
                await send([Grid(own, range(1))])
