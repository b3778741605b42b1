"""Computes passages alone: for their pooled keys, and for their KV, which goes to a store."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

import numpy as np
from numpy.typing import NDArray

import kvrelay
from common.cluster.rpc import Context, handler
from common.corpora.passages import passage_sequence
from common.engine.client import Job
from common.engine.core.events import Progress
from common.engine.goals import Fill
from common.engine.ops.interface import Floats
from common.engine.runner.kv_shift import KvShift, Pieces
from common.kv.client import StoreError
from common.worker.transfers import Route
from common.worker.worker import Worker
from kvrelay.v1 import encoder_pb2 as pb
from kvrelay.v1.encoder_pb2_grpc import add_EncoderServicer_to_server
from kvrelay.v1.shelf_pb2 import PooledKeys
from kvrelay.v1.store_pb2 import Handoff


@asynccontextmanager
async def computed(worker: Worker, tokens: list[int], handoff: Handoff) -> AsyncIterator[Job]:
    """Computes the tokens' KV, and yields the finished job, whose pages are safe to read."""
    async with worker.admit(tokens, 0, handoff, Fill()) as job:
        await worker.load(job, handoff, 0)
        while await job.next_event() != Progress(len(job.hashes), len(job.hashes), 0):
            pass
        yield job


def read_pieces(worker: Worker, layers: Sequence[int], pages: list[int]) -> Pieces:
    data = worker.engine.decoder.pages.read(
        [layer for layer in layers for _ in pages], pages * len(layers)
    )
    return np.frombuffer(data, np.uint8).reshape(len(layers), len(pages), -1)


async def push_whole(worker: Worker, job: Job, handoff: Handoff) -> str:
    """Pushes all of a job's blocks. Returns why that failed, or an empty string."""
    route = Route(handoff.store_address, handoff.request_key, job.hashes)
    held = partial(job.locked_pages, job.page_generation)
    try:
        await worker.transfers.push_whole(route, range(len(job.hashes)), held)
    except StoreError as error:
        return error.cause
    return ""


class Encoder:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def register(self) -> None:
        self._worker.service.add(add_EncoderServicer_to_server, self, pb.DESCRIPTOR, "Encoder")

    @handler
    async def Encode(self, request: pb.EncodeRequest, context: Context) -> pb.EncodeResponse:
        model = self._worker.model
        if reason := model.identity.cannot_encode:
            raise kvrelay.InvalidRequestError(reason)
        layers, passages = request.key_layers, [list(each.token_ids) for each in request.passages]
        if not layers or not 0 <= min(layers) <= max(layers) < len(model.decoder.spec.layers):
            raise kvrelay.InvalidRequestError("no such layers", "key_layers")
        if request.chunk_tokens < 1 or not all(passages):
            raise kvrelay.InvalidRequestError("a chunk or a passage has no tokens", "passages")
        # All are admitted at once, so that the engine packs them into its steps.
        encodings = (self._encode(request, passage) for passage in passages)
        response = pb.EncodeResponse()
        for outcome in await asyncio.gather(*encodings, return_exceptions=True):
            if isinstance(outcome, kvrelay.Error) and not outcome.retryable:
                response.passages.add(problem=str(outcome))
            elif isinstance(outcome, BaseException):
                raise outcome
            else:
                response.passages.append(outcome)
        return response

    async def _encode(self, request: pb.EncodeRequest, passage: list[int]) -> pb.EncodedPassage:
        worker, handoff, decoder = self._worker, request.handoff, self._worker.engine.decoder
        async with computed(worker, passage_sequence(request.head, passage), handoff) as job:
            pieces = read_pieces(worker, request.key_layers, job.pages)
            fallback = await push_whole(worker, job, handoff) if handoff.store_address else ""
        own = range(len(request.head), len(request.head) + len(passage))
        keys = KvShift(decoder.spec, decoder.layout).unrotated_keys(pieces, request.key_layers, own)
        if not np.isfinite(keys).all():
            raise kvrelay.ServerError("the model's keys are not finite")
        pooled = pool_keys(keys, request.chunk_tokens)
        message = PooledKeys(chunks=len(pooled), heads=pooled.shape[1], data=pooled.tobytes())
        return pb.EncodedPassage(keys=message, fallback=fallback)


def pool_keys(keys: Floats, chunk_tokens: int) -> NDArray[np.int8]:
    """The mean direction of the keys in each chunk of a passage.

    The chunks are of equal length, because a very short last one would match any question.
    """
    chunks = np.array_split(keys.astype(np.float64), -(-len(keys) // chunk_tokens))
    sums = np.stack([chunk.cumsum(0)[-1] for chunk in chunks])  # `sum` promises no order
    lengths = np.sqrt((sums * sums).cumsum(-1)[..., -1:])
    pooled: NDArray[np.int8] = np.rint(127 * sums / np.maximum(lengths, 1e-30)).astype(np.int8)
    return pooled
