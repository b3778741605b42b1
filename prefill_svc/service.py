"""Computes a prompt's KV into its home store."""

from collections.abc import Callable

from common.cluster.rpc import Context, handler
from common.cluster.service import Service
from common.cluster.settings import ServiceSettings, WorkerSettings
from common.corpora.worker_side import serve_corpora
from common.engine.goals import Fill
from common.kv.client import StoreError
from common.worker.scorer import Scorer
from common.worker.text_encoders import TextEncoders
from common.worker.worker import Worker
from kvrelay import InvalidRequestError
from kvrelay.v1 import prefill_pb2 as pb
from kvrelay.v1.prefill_pb2_grpc import add_PrefillServicer_to_server
from prefill_svc.pushing import push_as_computed


class Prefill:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    @handler
    async def Fill(self, request: pb.FillRequest, context: Context) -> pb.FillResponse:
        handoff = request.handoff
        if not handoff.store_address or handoff.stored_blocks < 0:
            raise InvalidRequestError("a fill needs a store", "handoff")
        async with self._worker.admit(
            request.token_ids, 0, handoff, Fill(), tiles=request.tiles
        ) as job:
            reservation, pulled = await self._worker.load(job, handoff, handoff.stored_blocks)
            fallbacks = [pulled.shortfall] if pulled.shortfall else []
            lacking = range(min(handoff.stored_blocks, pulled.end), len(job.hashes))
            try:
                await push_as_computed(
                    job, reservation.page_generation, self._worker, handoff, lacking
                )
            except StoreError as error:
                fallbacks.append(error.cause)
            return pb.FillResponse(
                computed_tokens=job.computed_here,
                fallbacks=fallbacks,
                recomputed_passages=job.recomputed_passages,
            )


async def run(
    service: ServiceSettings, settings: WorkerSettings, serve_streams: Callable[[Worker], None]
) -> None:
    """`serve_streams` adds the Decode service, so that this worker can help while it is idle."""
    worker = Worker(Service("prefill", service), settings)
    worker.service.add(add_PrefillServicer_to_server, Prefill(worker), pb.DESCRIPTOR, "Prefill")
    serve_streams(worker)
    Scorer(worker).register()
    TextEncoders(worker, settings).register()
    serve_corpora(worker)
    await worker.run()
