"""Damages blocks that requests are about to want, with only a store's own calls and files."""

import secrets
from contextlib import suppress

import grpc

from common.kv.blocks import chain_root, extend_chain
from common.kv.client import Hold, StoreError
from kvrelay.v1 import store_pb2 as pb
from kvrelay.v1.store_pb2_grpc import StoreStub
from tests.cluster.harness import TINY_BLOCK_BYTES

_LAYERS = 3


def chains(upcoming, fingerprint):
    return [
        extend_chain([], chain_root(fingerprint, salt.encode()), request.prompt[:-1])
        for request, salt in upcoming
    ]


def _flip(data, rng):
    damaged = bytearray(data)
    damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(damaged)


async def corrupt_memory(node, wanted, rng):
    store = StoreStub(node.channel)
    for names in filter(None, wanted):
        with suppress(StoreError, grpc.aio.AioRpcError):  # a full store refuses
            await _corrupt_last_stored_block(store, names, rng)


async def _corrupt_last_stored_block(store, names, rng):
    """Stores the block again with one bit flipped, under the checksums that it had."""
    hold, key = Hold(store), secrets.token_hex(8)
    try:
        if not (end := await hold.open(key, names)):
            return
        pull = pb.PullRequest(
            request_key=key, first_block=end - 1, end_block=end, end_layer=_LAYERS
        )
        (frame,) = [response.frame async for response in store.Pull(pull)]
    finally:
        hold.release()
    frame.data = _flip(frame.data, rng)
    header = pb.PushHeader(
        first_block=end - 1,
        block_hashes=[names[end - 1]],
        layers=_LAYERS,
        parts=[pb.Part(name="kv", size=TINY_BLOCK_BYTES // _LAYERS)],
    )
    await store.Discard(pb.DiscardRequest(block_hashes=header.block_hashes))
    async for _ in store.Push(iter([pb.PushRequest(header=header), pb.PushRequest(frame=frame)])):
        pass


def corrupt_disk(node, wanted, rng):
    for names in wanted:
        paths = [node.folder / "blocks" / f"{name.hex()}.kv" for name in names]
        if not (present := [path for path in paths if path.exists()]):
            continue
        path, how = rng.choice(present), rng.choice(["flip", "flip", "cut", "delete"])
        with suppress(FileNotFoundError), path.open("r+b") as file:  # the block may just be evicted
            data = file.read()
            if how == "delete" or not data:
                path.unlink()
            elif how == "cut":
                file.truncate(rng.randrange(len(data)))
            else:
                file.seek(0)
                file.write(_flip(data, rng))
