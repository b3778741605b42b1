"""A worker's embedding and rerank models."""

import logging
from functools import cache

import numpy as np

import kvrelay
from common.cluster.rpc import Context, handler
from common.cluster.settings import EngineSettings, WorkerSettings
from common.engine.backends import choose_ops
from common.engine.core.events import EngineError
from common.engine.ops.interface import Ops
from common.engine.runner.stored_model import short_digest
from common.engine.runner.text_encoder import Text, TextEncoder
from common.engine.selftest.encoders import encoder_numerics
from common.machine.folders import cache_folder
from common.machine.limits import usable_cores
from common.model.encoders import EncoderChoice
from common.model.encoders.lookup import find_encoder, naming_flag
from common.model.encoders.spec import EncoderSpec
from common.model.weights import Checkpoint
from common.worker.encoder_queue import EncoderQueue
from common.worker.worker import Worker
from kvrelay.v1 import text_encoder_pb2 as pb
from kvrelay.v1.cluster_pb2 import EncoderStatus, WorkerStatus
from kvrelay.v1.text_encoder_pb2_grpc import add_TextEncoderServicer_to_server

log = logging.getLogger(__name__)


def host_ops(engine: EngineSettings) -> Ops:
    """Encoders have ops of their own, so that their bits do not depend on the language model."""
    backend = "auto" if engine.backend == "cuda" else engine.backend
    threads = engine.threads or usable_cores()
    return choose_ops(backend, engine.isa, "float32", threads, engine.core_share)


def load_encoder(
    choice: EncoderChoice, engine: EngineSettings, ops: Ops
) -> tuple[TextEncoder, EncoderStatus]:
    found = find_encoder(choice, weights=True)

    @cache
    def weights_in(folder: str) -> Checkpoint:
        paths = found.weight_files(folder)
        return Checkpoint(paths, cache_folder(engine.cache_dir), engine.cache_bytes)

    with naming_flag(choice):
        encoder = TextEncoder(found.spec, weights_in, ops)
    folders = ["", *(dense.folder for dense in found.spec.head)]
    weights = short_digest(found.digest, *(weights_in(own).identity for own in folders))
    return encoder, EncoderStatus(
        task=choice.task,
        model=choice.names[0],
        settings=found.digest,
        weights=weights,
        system_fingerprint=short_digest(weights, encoder_numerics(ops)),
        reproducible=ops.reproducible,
    )


def _read_text(wire: pb.EncoderInput, spec: EncoderSpec, sigmoid: bool) -> Text:
    tokens, backbone = list(wire.token_ids), spec.backbone
    if not (
        0 <= wire.unpooled < len(tokens) <= spec.max_tokens
        and 0 <= min(tokens) <= max(tokens) < backbone.model.vocab_size
    ):
        raise kvrelay.InvalidRequestError("an input does not fit this encoder", "inputs")
    return Text(tokens, wire.second_type * (backbone.token_types > 1), wire.unpooled, sigmoid)


class TextEncoders:
    """The worker's SideModel, and its TextEncoder service."""

    def __init__(self, worker: Worker, settings: WorkerSettings) -> None:
        self._worker, self._settings = worker, settings
        self._statuses: list[EncoderStatus] = []
        self._queues: dict[str, EncoderQueue] = {}  # by fingerprint

    def register(self) -> None:
        if self._settings.model.encoders:
            service = self._worker.service
            service.add(add_TextEncoderServicer_to_server, self, pb.DESCRIPTOR, "TextEncoder")
            self._worker.side_models.append(self)

    def load(self) -> None:
        ops = host_ops(self._settings.engine)
        for choice in self._settings.model.encoders:
            encoder, status = load_encoder(choice, self._settings.engine, ops)
            self._statuses.append(status)
            self._queues[status.system_fingerprint] = EncoderQueue(encoder)
            log.info("the %s model is %s, on %s ops", choice.task, status.model, ops.backend)
        ops.rest()

    def describe(self, status: WorkerStatus) -> None:
        status.encoders.extend(self._statuses)
        for own in self._statuses:
            queue = self._queues[own.system_fingerprint]
            status.active_requests += queue.open_calls
            status.counters[f"encoder_tokens.{own.task}"] = queue.encoded_tokens

    @handler
    async def Run(self, request: pb.RunRequest, context: Context) -> None:
        self._worker.model  # noqa: B018 (refuses while the worker is starting)
        if (queue := self._queues.get(request.system_fingerprint)) is None:
            raise kvrelay.UnavailableError("this worker has no encoder of that system_fingerprint")
        spec = queue.encoder.spec
        if not request.inputs or (request.sigmoid and spec.dimensions > 1):
            raise kvrelay.InvalidRequestError("these inputs do not fit this encoder", "inputs")
        texts = [_read_text(own, spec, request.sigmoid) for own in request.inputs]
        with queue.submit(self._worker.engine, request.tenant, texts) as call:
            await call.begun.wait()
            await context.write(pb.RunResponse())
            await call.ended.wait()
        if isinstance(call.error, EngineError):
            raise kvrelay.UnavailableError(str(call.error))
        if call.error:
            raise call.error
        if not np.isfinite(rows := np.array(call.rows, "<f4")).all():
            raise kvrelay.ServerError("the encoder's results are not finite")
        await context.write(pb.RunResponse(rows=rows.tobytes()))
