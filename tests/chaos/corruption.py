"""Damages blocks that requests are about to want, with only a store's own calls and files."""

import secrets
from contextlib import suppress

import grpc

from common.kv.blocks import chain_root, extend_chain, tail_hash
from common.kv.client import StoreError, hold_stored
from kvrelay.v1 import store_pb2 as pb
from kvrelay.v1.store_pb2_grpc import StoreStub

_MOST_LAYERS = 8


def chains(upcoming, fingerprint):
    return [
        extend_chain([], chain_root(fingerprint, salt.encode()), request.prompt[:-1])
        for request, salt in upcoming
    ]


def _flip(data, rng):
    damaged = bytearray(data)
    damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(damaged)


async def corrupt_memory(node, wanted, reaches, rng):
    """For a model with a tail group, half of the blocks that it damages are that group's."""
    store = StoreStub(node.channel)
    for names in filter(None, wanted):
        with suppress(StoreError, grpc.aio.AioRpcError):  # a full store refuses
            async with hold_stored(store, secrets.token_hex(8), names, reaches) as end:
                is_tail = reaches and rng.random() < 0.5
            if end:
                name = tail_hash(names[end - 1], 1) if is_tail else names[end - 1]
                await _corrupt_block(store, name, rng)


async def _corrupt_block(store, name, rng):
    """Stores the block again with one bit flipped, under the checksums that it had."""
    async with hold_stored(store, key := secrets.token_hex(8), [name]) as is_there:
        if not is_there:
            return
        pull = pb.PullRequest(request_key=key, end_block=1, end_layer=_MOST_LAYERS)
        frame, _ = [response.frame async for response in store.Pull(pull)]
    frame.data, layers = _flip(frame.data, rng), len(frame.layers)
    parts = [pb.Part(name="kv", size=len(frame.data) // layers)]
    header = pb.PushHeader(block_hashes=[name], layers=layers, parts=parts)
    await store.Discard(pb.DiscardRequest(block_hashes=header.block_hashes))
    async for _ in store.Push(iter([pb.PushRequest(header=header), pb.PushRequest(frame=frame)])):
        pass


def corrupt_disk(node, wanted, rng):
    for names in wanted:
        tails = (tail_hash(name, 1) for name in names)
        paths = [node.folder / "blocks" / f"{name.hex()}.kv" for name in (*names, *tails)]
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
