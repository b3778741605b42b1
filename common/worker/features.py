"""Gets a job its tiles' features: from the store, or else from the tower and into the store."""

import secrets
from contextlib import suppress
from functools import partial

import numpy as np

from common.engine.engine import Engine
from common.engine.job import Job
from common.kv.blocks import features_hash
from common.kv.client import StoreClient, StoreError, hold_stored
from common.kv.layout import FeatureLayout
from common.kv.tiles import Tile
from common.worker.transfers import Stores


async def prepare_features(
    job: Job, first_position: int, engine: Engine, stores: Stores, address: str
) -> None:
    """For the tiles that reach `first_position` or beyond. `address` may be empty."""
    spec = engine.decoder.spec
    assert spec.vision
    tokens = spec.vision.tokens
    reaching = (tile for tile in job.tiles if tile.start + tokens > first_position)
    tiles = list({t.digest: t for t in reaching if t.digest not in job.features}.values())
    store = None
    if tiles and address:
        hashes = [features_hash(job.root, tile.digest) for tile in tiles]
        layout = FeatureLayout(4 * tokens * spec.hidden_size)
        store = StoreClient(stores(address), secrets.token_hex(12), hashes, layout)
        with suppress(StoreError):
            await _pull(job, tiles, store, tokens)
    for index, tile in enumerate(tiles):
        if tile.digest not in job.features:
            await engine.encode(job, tile)
            if store:
                with suppress(StoreError):
                    await _push(job.features[tile.digest].tobytes(), index, store)


async def _pull(job: Job, tiles: list[Tile], store: StoreClient, tokens: int) -> None:
    def keep(found: list[bytes], layers: list[int], blocks: list[int], data: bytes) -> None:
        found += [data] if layers else []

    async with hold_stored(store.store, store.request_key, store.hashes):
        for index, tile in enumerate(tiles):
            found: list[bytes] = []
            if not (await store.pull(range(index, index + 1), partial(keep, found))).shortfall:
                job.features[tile.digest] = np.frombuffer(found[0], np.float32).reshape(tokens, -1)


async def _push(features: bytes, index: int, store: StoreClient) -> None:
    async with store.push(range(index, index + 1), lambda *_: features) as send:
        if send:
            await send([(0, index)])
